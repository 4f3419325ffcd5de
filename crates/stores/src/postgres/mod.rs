//! PostgreSQL: rows by binary COPY, with the lane's mark in the same transaction.
//!
//! A pooler may give each transaction another server connection. So nothing relies on a session,
//! and a statement that has a name is closed within its transaction and returns no columns.

mod catalog;
mod connection;
mod encode;
mod fit;
mod history;
mod keyed;
mod load;
mod marks;
mod names;
mod number;
mod offsets;
mod pass;
mod pool;
mod refusal;
mod reshape;
mod schema;
mod statements;
mod table;
mod target;
mod verifier;
mod widen;

use std::sync::Arc;

use async_trait::async_trait;
use forebay_core::connector::{Credentials, Endpoint, Prefix, Role};
use forebay_core::settings::{SettingError, Settings};
use forebay_core::{Database, Fault, LaneContext, Listing, Made, Target};
use forebay_rows::RowSpec;
use schemars::JsonSchema;

use self::connection::{Postgres, PostgresSettings, Session};
use self::names::column_names;
use self::pool::{Lease, Pool};
use crate::{Request, Service, ServiceConnector, Table};

pub const POSTGRES: ServiceConnector = ServiceConnector {
    kind: "postgres",
    title: "Postgres",
    prefix: Prefix::Connection(PostgresSettings::json_schema, Credentials::Own),
    role: Role::Database(|names| column_names(names.iter().copied())),
    source: None,
    target: Some(Endpoint::new::<target::TargetOptions>("Table")),
    connect: |settings| Ok(Arc::new(Server::new(settings)?)),
};

/// A database, and the connections that its lanes share.
#[derive(Clone, derive_more::Deref)]
struct Server {
    #[deref]
    postgres: Postgres,
    pool: Arc<Pool>,
}

impl Server {
    fn new(settings: &Settings) -> Result<Self, SettingError> {
        let postgres = Postgres::new(settings)?;
        Ok(Self { pool: Pool::of(settings, postgres.max_connections), postgres })
    }

    async fn lease(&self, lane: &LaneContext) -> Result<Lease, Fault> {
        self.pool.lease(&self.postgres, lane).await
    }
}

#[async_trait]
impl Service for Server {
    fn target(&self, to: &Request, rows: RowSpec) -> Made<dyn Target> {
        Ok(Arc::new(target::TableTarget::new(self.clone(), to, rows)?))
    }

    fn table(&self, to: &Request, rows: RowSpec) -> Option<Made<dyn Table>> {
        Some(target::TableTarget::new(self.clone(), to, rows).map(|it| Arc::new(it) as _))
    }

    async fn test(&self) -> Result<(), Fault> {
        self.connect().await.map(drop)
    }

    async fn list(&self) -> Result<Option<Listing>, Fault> {
        Ok(Some(Listing { sources: Vec::new(), targets: self.tables().await? }))
    }

    fn database(&self) -> Made<dyn Database> {
        Ok(Arc::new(self.postgres.clone()))
    }
}
