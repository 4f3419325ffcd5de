//! Rows that are marked as deleted, and stay in their files.

use std::collections::HashMap;
use std::sync::Arc;

use delta_kernel::actions::deletion_vector::DeletionVectorDescriptor;
use forebay_core::Fault;
use roaring::RoaringBitmap;

use super::delta::read_vector;
use super::format::{DataFile, View};
use super::iceberg::read_positions;

pub(super) const HAS_EQUALITY_DELETES: &str = "another writer has left equality deletes; have it \
    fold them into the files, with `rewrite_data_files`";

/// Where a data file's deleted rows are listed.
#[derive(Debug, Clone, PartialEq)]
pub(super) enum Deletes {
    Vector(Arc<DeletionVectorDescriptor>),
    /// By name.
    Positions(Vec<PositionFile>),
    /// Another writer's, which name rows by their values. We do not read them.
    Equality,
}

#[derive(Debug, Clone, PartialEq)]
pub(super) struct PositionFile {
    pub(super) name: String,
    pub(super) size_bytes: u64,
    pub(super) rows: u64,
    /// Whether it may have other data files' rows too.
    pub(super) is_shared: bool,
}

/// What a commit does to a file that keeps some of its rows.
pub(super) struct Deletion {
    pub(super) file: DataFile,
    pub(super) new: RoaringBitmap,
    /// With those that were deleted before.
    pub(super) all: RoaringBitmap,
}

impl DataFile {
    pub(super) fn has_equality_deletes(&self) -> bool {
        self.deletes == Some(Deletes::Equality)
    }

    /// The files of positions that are for it alone.
    pub(super) fn own_position_files(&self) -> impl Iterator<Item = &PositionFile> {
        let all = if let Some(Deletes::Positions(all)) = &self.deletes { &all[..] } else { &[] };
        all.iter().filter(|it| !it.is_shared)
    }

    /// Its rows, less those that the table's metadata counts as deleted.
    pub(super) fn live_rows(&self) -> u64 {
        self.rows.saturating_sub(match &self.deletes {
            Some(Deletes::Vector(vector)) => vector.cardinality as u64,
            _ => self.own_position_files().map(|it| it.rows).sum(),
        })
    }
}

/// For each file in turn.
pub(super) async fn deleted_rows(
    view: &View,
    files: &[DataFile],
) -> Result<Vec<RoaringBitmap>, Fault> {
    let mut deleted = vec![RoaringBitmap::new(); files.len()];
    // A shared one is read once for all of its data files.
    let mut by_position_file = HashMap::<_, Vec<_>>::new();
    for (place, file) in files.iter().enumerate() {
        match &file.deletes {
            None => {}
            Some(Deletes::Vector(vector)) => deleted[place] = read_vector(view, vector).await?,
            Some(Deletes::Positions(all)) => {
                all.iter().for_each(|it| by_position_file.entry(&it.name).or_default().push(place));
            }
            Some(Deletes::Equality) => {
                let table = view.folder.location();
                return Err(Fault::halt(format!("cannot change {table}: {HAS_EQUALITY_DELETES}")));
            }
        }
    }
    for (name, places) in by_position_file {
        let mut by_file = read_positions(view, name).await?;
        for place in places {
            deleted[place] |= by_file.remove(&files[place].name).unwrap_or_default();
        }
    }
    Ok(deleted)
}
