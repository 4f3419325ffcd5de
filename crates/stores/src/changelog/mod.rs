//! The change log: a folder of Parquet files that holds each captured row exactly once.
//!
//! A batch is streamed to staged files in a hidden folder, committed by one write to its lane's
//! [head](head) or to the [offsets](offsets), and then moved to its final names. So a name that ends in `.parquet` is always a
//! whole, committed file. It is replaced only by the same rows under a wider [schema](schema).

mod commit;
mod foreign;
mod head;
mod name;
mod offsets;
mod partition;
mod reader;
mod rewrite;
mod schema;
mod source;
mod staged;
mod target;

use std::path::PathBuf;
use std::sync::Arc;

use forebay_core::connector::{Endpoint, NameKind, Prefix, Role};
use forebay_core::{Fault, Made, Source, Target};
use forebay_rows::RowSpec;
pub use name::FileName;
pub use reader::{BatchReader, ChangeLog, LogBatch, Since};
pub(crate) use source::source;
pub(crate) use target::{TargetOptions, table, target};

pub use crate::pgp::PrivateKey;
use crate::{Folder, LocalFolder, Request, Service, ServiceConnector, Table};

pub(crate) const SOURCE: Endpoint = Endpoint::new::<source::SourceOptions>("Folder");
pub(crate) const TARGET: Endpoint = Endpoint::new::<TargetOptions>("Folder");

pub const CHANGE_LOG: ServiceConnector = ServiceConnector {
    kind: "changelog",
    title: "Change log",
    prefix: Prefix::BuiltIn(&["changelog"]),
    role: Role::ChangeLog,
    source: Some(SOURCE.named_by(NameKind::Folder)),
    target: Some(TARGET.named_by(NameKind::Folder)),
    connect: |settings| Ok(Arc::new(LocalDisk { base_dir: settings.base_dir.clone() })),
};

struct LocalDisk {
    base_dir: PathBuf,
}

impl Service for LocalDisk {
    fn source(&self, from: &Request) -> Made<dyn Source> {
        source(self.change_log(from.name)?, from)
    }

    fn target(&self, to: &Request, rows: RowSpec) -> Made<dyn Target> {
        target(self.change_log(to.name)?, to.options, rows)
    }

    fn table(&self, to: &Request, rows: RowSpec) -> Option<Made<dyn Table>> {
        Some(self.change_log(to.name).and_then(|folder| table(folder, to.options, rows)))
    }

    fn change_log(&self, name: &str) -> Made<dyn Folder> {
        Ok(Arc::new(LocalFolder::new(self.base_dir.join(name))))
    }
}

/// Of heads, and of the records of the schema and the offsets.
const FORMAT_VERSION: u32 = crate::parquet_file::VERSION;

fn newer_format(place: &str, version: impl std::fmt::Display) -> Fault {
    Fault::halt(format!(
        "{place} has format {version}, from a newer Forebay; this one reads {FORMAT_VERSION}, so upgrade it"
    ))
}
