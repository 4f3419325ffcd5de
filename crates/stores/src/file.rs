//! The prefix `file:`.

use std::sync::Arc;

use forebay_core::connector::{Endpoint, NameKind, NoOptions, Prefix, Role};
use forebay_core::{Made, Source, Target};
use forebay_rows::RowSpec;

use crate::file_target::file_target;
use crate::{FileSource, Request, Service, ServiceConnector};

pub const FILE: ServiceConnector = ServiceConnector {
    kind: "file",
    title: "File",
    prefix: Prefix::BuiltIn(&["file"]),
    role: Role::None,
    source: Some(Endpoint::new::<NoOptions>("File or folder").named_by(NameKind::File)),
    target: Some(Endpoint::new::<NoOptions>("File").named_by(NameKind::File)),
    connect: |_| Ok(Arc::new(Files)),
};

struct Files;

impl Service for Files {
    fn source(&self, from: &Request) -> Made<dyn Source> {
        from.options.require_empty()?;
        let source = FileSource::new(from.options.resolve(from.name))
            .keeping_brackets(from.reads_payloads)
            .with_csv(from.csv.cloned())
            .with_encoding(from.encoding, from.takes_rows);
        Ok(Arc::new(source))
    }

    fn target(&self, to: &Request, rows: RowSpec) -> Made<dyn Target> {
        file_target(to, rows.message_form())
    }
}
