//! The revisions of a topic's schema, which each message names in its attributes.

use std::sync::Arc;

use async_trait::async_trait;
use forebay_core::{Fault, SchemaRevision, SchemaRevisions};
use tonic::Code;

use super::client::Client;
use super::proto;
use super::settings::Project;

pub(super) struct Schemas(pub Arc<Project>);

#[async_trait]
impl SchemaRevisions for Schemas {
    async fn fetch(&self, name: &str) -> Result<Option<SchemaRevision>, Fault> {
        let client = Client::connect(&self.0, "name", name).await?;
        let request =
            proto::GetSchemaRequest { name: name.into(), view: proto::SchemaView::Full.into() };
        match client.call::<proto::Schema>(proto::GET_SCHEMA, request).await {
            Ok(schema) => Ok(Some(SchemaRevision {
                is_protobuf: schema.r#type() == proto::schema::Type::ProtocolBuffer,
                definition: schema.definition,
            })),
            Err(status) if matches!(status.code(), Code::NotFound | Code::InvalidArgument) => {
                Ok(None)
            }
            Err(status) => Err(client.fault(&status)),
        }
    }
}
