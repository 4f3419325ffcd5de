//! `forebay table show|compact`.

use std::path::Path;
use std::sync::Arc;

use clap::Subcommand;
use forebay_core::settings::Settings;
use forebay_node::config::Config;
use forebay_node::{Failure, catalog, plan};
use forebay_stores::{Description, LakeTable};
use indicatif::HumanBytes;

use crate::output::{self, counted};

#[derive(Subcommand)]
pub enum Table {
    /// Show its columns, partitions, files and snapshots
    Show {
        #[command(flatten)]
        table: Address,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Merge its small files and remove what has expired, beside any writers
    Compact {
        #[command(flatten)]
        table: Address,
    },
}

#[derive(clap::Args)]
pub struct Address {
    /// delta:FOLDER, STORE:FOLDER or CATALOG:NAMESPACE.TABLE
    address: String,
}

impl Table {
    pub async fn run(self, config_path: &Path) -> Result<(), Failure> {
        match self {
            Self::Show { table, json } => {
                let description = open(&table.address, config_path)?.describe().await?;
                if json { output::json(&description) } else { show(&description) }
            }
            Self::Compact { table } => {
                let table = open(&table.address, config_path)?;
                let before = counted(table.describe().await?.status.files, "file");
                table.compact().await?;
                let after = table.describe().await?.status;
                output::line(format_args!("It had {before}, and has {}.", summary(&after)))
            }
        }
    }
}

/// A table on a disk needs no config.
pub fn open(address: &str, config_path: &Path) -> Result<Arc<dyn LakeTable>, Failure> {
    let built_in = address
        .split_once(':')
        .and_then(|(prefix, name)| Some((catalog::by_prefix(prefix)?, name)));
    if let Some((connector, name)) = built_in.filter(|_| !config_path.exists()) {
        let service = connector.connect.call(&Settings::default());
        return service.and_then(|it| it.lake_table(name)).map_err(Failure::usage);
    }
    let config = Config::load(config_path)?;
    config
        .address(address)
        .and_then(|it| plan::lake_table(&config, &it))
        .map_err(|it| config.explain(it))
}

pub fn summary(table: &forebay_core::TableStatus) -> String {
    let (files, snapshots) = (counted(table.files, "file"), counted(table.snapshots, "snapshot"));
    format!("{files} ({}) and {snapshots}", HumanBytes(table.size_bytes))
}

fn show(table: &Description) -> Result<(), Failure> {
    let Description { format, location, partition_by, .. } = table;
    output::line(output::escape(&format!("{location} ({format})")))?;
    output::line(format_args!("{} in {}", counted(table.rows, "row"), summary(&table.status)))?;
    if !partition_by.is_empty() {
        output::line(output::escape(&format!("Partitioned by {}", partition_by.join(", "))))?;
    }
    let mut columns = output::Table::new(["COLUMN", "TYPE"]);
    table.columns.iter().for_each(|(name, kind)| columns.row([name, kind]));
    output::line(format_args!("\n{columns}"))
}
