//! Iceberg tables in a REST catalog. Apache's crate reads and writes the metadata and manifests.
//!
//! The commits are ours: its transactions can only append, and try again after a conflict without
//! looking for our mark.

mod catalog;
mod commit;
mod expiry;
mod log;
mod manifests;
mod positions;
mod replies;
mod schema;
mod state;
mod storage;

use std::sync::Arc;

use async_trait::async_trait;
use forebay_core::connector::{Credentials, Endpoint, Prefix, Role};
use forebay_core::settings::SettingError;
use forebay_core::{Fault, Made, Notices, Target};
use forebay_rows::RowSpec;
use schemars::JsonSchema;

use self::catalog::{Catalog, CatalogSettings, TableName};
use self::log::{Iceberg, IcebergLog};
pub(super) use self::positions::read_positions;
use super::columns::Flavor;
use super::commands::lake_table;
use super::format::{Format, Layout, Log};
use super::options::TableOptions;
use super::target::LakeTarget;
use crate::folder::check_endpoint;
use crate::{LakeTable, Request, Service, ServiceConnector, Table};

pub const ICEBERG: ServiceConnector = ServiceConnector {
    kind: "iceberg",
    title: "Iceberg catalog",
    prefix: Prefix::Connection(CatalogSettings::json_schema, Credentials::Machine(check_endpoint)),
    role: Role::Lake,
    source: None,
    target: Some(Endpoint::new::<TableOptions>("Table")),
    connect: |settings| Ok(Arc::new(Tables(Arc::new(Catalog::new(settings)?)))),
};

struct Tables(Arc<Catalog>);

impl Tables {
    fn named(&self, name: &str) -> Result<Arc<Iceberg>, SettingError> {
        Ok(Arc::new(Iceberg {
            catalog: self.0.clone(),
            name: TableName::parse(name)?,
            notices: None,
        }))
    }
}

#[async_trait]
impl Service for Tables {
    fn target(&self, to: &Request, rows: RowSpec) -> Made<dyn Target> {
        Ok(LakeTarget::new(self.named(to.name)?, to.options, rows)?)
    }

    fn table(&self, to: &Request, rows: RowSpec) -> Option<Made<dyn Table>> {
        Some(self.named(to.name).and_then(|it| Ok(LakeTarget::new(it, to.options, rows)? as _)))
    }

    fn lake_table(&self, name: &str) -> Made<dyn LakeTable> {
        Ok(lake_table(self.named(name)?))
    }

    async fn test(&self) -> Result<(), Fault> {
        self.0.test().await
    }
}

#[async_trait]
impl Format for Iceberg {
    fn flavor(&self) -> Flavor {
        Flavor::Iceberg
    }

    fn label(&self) -> String {
        self.name.to_string()
    }

    fn reporting_to(&self, notices: &Notices) -> Arc<dyn Format> {
        Arc::new(Self { notices: Some(notices.clone()), ..self.clone() })
    }

    async fn open(&self, stream: &str) -> Result<Option<Box<dyn Log>>, Fault> {
        Ok(IcebergLog::open(self, stream).await?.map(|it| Box::new(it) as _))
    }

    async fn create(&self, layout: &Layout) -> Result<(), Fault> {
        self.catalog.create(&self.name, schema::creation(&self.name.table, layout)?).await
    }

    async fn test(&self) -> Result<(), Fault> {
        match self.open("").await? {
            Some(log) => log.view().folder.test_writing().await,
            None => Ok(()),
        }
    }
}
