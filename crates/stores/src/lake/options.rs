//! The keys beside a table's address.

use forebay_core::access::Access;
use forebay_core::settings::{self, SettingError, Settings, refuse_unknown_keys};
use forebay_core::units::{ByteSize, Span};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::changelog::TargetOptions as ChangeLogOptions;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct TableOptions {
    /// Columns, or `day(COLUMN)`, `hour`, `month` and `year`. Iceberg also has `bucket(N, COLUMN)`
    /// and `truncate(N, COLUMN)`.
    #[serde(default)]
    #[schemars(transform = Access::Plain)]
    pub(super) partition_by: Vec<String>,
    /// How long a table keeps earlier snapshots and their files. Default: the table's own, or `7d`.
    #[schemars(transform = Access::Plain)]
    pub(super) keep_snapshots: Option<Span>,
    /// Whether a table's small files are merged. Default: `true`.
    #[schemars(transform = Access::Plain)]
    pub(super) compact: Option<bool>,
    /// The largest table that is rewritten unaided to widen a column. Default: `1GiB`.
    #[schemars(transform = Access::Plain)]
    pub(super) max_rewrite: Option<ByteSize>,
}

/// A folder of a store is a change log or a Delta table.
#[derive(JsonSchema)]
#[expect(dead_code, reason = "it only describes the keys, which each kind reads itself")]
pub(crate) struct StoreOptions {
    /// `delta` makes it a Delta table, in place of a change log.
    #[schemars(transform = Access::Plain)]
    table: Option<TableFormat>,
    #[serde(flatten)]
    of_table: TableOptions,
    #[serde(flatten)]
    of_change_log: ChangeLogOptions,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(inline)]
enum TableFormat {
    Delta,
}

/// The other keys, if a store's target has `table`.
pub(crate) fn delta_options(options: &Settings) -> Result<Option<Settings>, SettingError> {
    let schema = schemars::schema_for!(StoreOptions);
    let keys = schema.get("properties").and_then(|it| it.as_object()).into_iter().flatten();
    refuse_unknown_keys(&options.table, &keys.map(|it| it.0.as_str()).collect::<Vec<_>>())?;
    let mut others = options.clone();
    let Some(format) = others.table.shift_remove("table") else {
        let needless =
            ["keep_snapshots", "compact"].into_iter().find(|it| others.table.contains_key(*it));
        let error =
            SettingError::new("a change log has no such option").help("add table = \"delta\"");
        return needless.map_or(Ok(None), |key| Err(error.at(key)));
    };
    let TableFormat::Delta = settings::parse(&format).map_err(|it| it.at("table"))?;
    Ok(Some(others))
}
