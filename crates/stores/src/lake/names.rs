//! The names of the files that we add to a table. They are a stored format, since upkeep tells by
//! them what a crash has left: `forebay-TABLE-STREAM-BATCH-WRITER-RANDOM.ENDING`.

use forebay_core::{LaneId, SpoolId};

const PREFIX: &str = "forebay-";

/// One lane's batches, as a table names them.
pub(super) fn stream_of(spool: SpoolId, lane: LaneId) -> String {
    format!("{spool}{lane}")
}

#[derive(Debug, Clone, PartialEq)]
pub(super) struct FileNames {
    pub(super) table: u32,
    pub(super) stream: String,
    /// The batch that is being written, or else the next.
    pub(super) batch: u64,
    /// Random for each writer.
    pub(super) writer: u32,
}

impl FileNames {
    pub(super) fn next(&self, ending: &str) -> String {
        let Self { table, stream, batch, writer } = self;
        let random = uuid::Uuid::new_v4().as_u64_pair().1;
        format!("{PREFIX}{table:08x}-{stream}-{batch}-{writer:08x}-{random:016x}.{ending}")
    }

    /// `None` for another program's file.
    pub(super) fn parse(path: &str) -> Option<Self> {
        let parts: Vec<_> = base_name(path).strip_prefix(PREFIX)?.split('-').collect();
        let [table, stream, batch, writer, _] = parts[..] else { return None };
        let [table, writer] = [table, writer].map(|it| u32::from_str_radix(it, 16).ok());
        Some(Self {
            table: table?,
            stream: stream.into(),
            batch: batch.parse().ok()?,
            writer: writer?,
        })
    }
}

pub(super) fn base_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// Whether a name from a table's metadata stays in the table's folder.
pub(super) fn is_inside(name: &str) -> bool {
    !name.contains(":/") && name.split('/').all(|part| !matches!(part, "" | "." | ".."))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_keeps_its_golden_form() {
        let stream = stream_of(SpoolId(0xAB), LaneId(1));
        let names = FileNames { table: 2, stream, batch: 30, writer: 4 };
        let name = names.next("parquet");
        assert!(name.starts_with("forebay-00000002-00000000000000ab00000001-30-00000004-"));
        assert_eq!(FileNames::parse(&format!("data/{name}")), Some(names));
        assert_eq!(FileNames::parse("forebay-export.parquet"), None);
    }

    #[test]
    fn no_name_leads_out_of_the_folder() {
        assert!(is_inside("day=1/a.parquet"));
        assert!(!["../a", "/etc/a", "s3://b/a", "file:/a", "a/../../b"].into_iter().any(is_inside));
    }
}
