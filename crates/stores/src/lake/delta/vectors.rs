//! Deletion vectors. Those of one commit share a file.

use std::sync::Arc;

use delta_kernel::actions::deletion_vector::{DeletionVectorDescriptor, DeletionVectorStorageType};
use delta_kernel::actions::deletion_vector_writer::{
    KernelDeletionVector, StreamingDeletionVectorWriter,
};
use forebay_core::Fault;
use roaring::RoaringBitmap;
use serde_json::{Value, json};
use uuid::Uuid;

use super::kernel::{Kernel, ROOT};
use crate::Folder;
use crate::lake::deletes::Deletion;
use crate::lake::format::View;
use crate::lake::names::FileNames;

pub(in crate::lake) async fn read_vector(
    view: &View,
    vector: &Arc<DeletionVectorDescriptor>,
) -> Result<RoaringBitmap, Fault> {
    let rows = Kernel::new(&*view.folder)?.deleted_rows(vector.clone()).await?;
    // A file with a higher row is refused when it is read.
    Ok(rows.bitmaps().find(|it| it.0 == 0).map(|it| it.1.clone()).unwrap_or_default())
}

/// Gives a vector for each deletion.
pub(super) async fn write_vectors(
    folder: &dyn Folder,
    names: &FileNames,
    deletions: &[Deletion],
) -> Result<Vec<DeletionVectorDescriptor>, Fault> {
    if deletions.is_empty() {
        return Ok(Vec::new());
    }
    let mut id = Uuid::new_v4().into_bytes();
    id[..4].copy_from_slice(&names.table.to_be_bytes());
    let (mut content, mut vectors) = (Vec::new(), Vec::new());
    let mut writer = StreamingDeletionVectorWriter::new(&mut content);
    for deletion in deletions {
        let mut rows = KernelDeletionVector::new();
        rows.add_deleted_row_indexes(deletion.all.iter().map(u64::from));
        let written = writer.write_deletion_vector(rows);
        let written = written.map_err(|it| Fault::halt(format!("cannot delete rows: {it}")))?;
        vectors.push(DeletionVectorDescriptor {
            storage_type: DeletionVectorStorageType::PersistedRelative,
            path_or_inline_dv: z85::encode(id),
            offset: Some(written.offset),
            size_in_bytes: written.size_in_bytes,
            cardinality: written.cardinality,
        });
    }
    let mut upload = folder.create(&file_of(&vectors[0]).expect("it is in the table")).await?;
    upload.write(content).await?;
    upload.finish().await.map(|()| vectors)
}

/// The name of its file, if it has one in the table's folder.
pub(super) fn file_of(vector: &DeletionVectorDescriptor) -> Option<String> {
    if vector.storage_type != DeletionVectorStorageType::PersistedRelative {
        return None;
    }
    let url = vector.absolute_path(&ROOT.parse().ok()?).ok()??;
    Some(url.path().trim_start_matches('/').to_owned())
}

/// Delta fixes the name but for a UUID, which we begin with the table's hash.
pub(in crate::lake) fn is_own_vector(name: &str, names: &FileNames) -> bool {
    name.starts_with(&format!("deletion_vector_{:08x}-", names.table))
}

/// As the log spells it.
pub(super) fn to_json(vector: &DeletionVectorDescriptor) -> Value {
    let mut json = json!({
        "storageType": vector.storage_type.to_string(),
        "pathOrInlineDv": vector.path_or_inline_dv,
        "sizeInBytes": vector.size_in_bytes,
        "cardinality": vector.cardinality,
    });
    vector.offset.into_iter().for_each(|it| json["offset"] = it.into());
    json
}
