//! The services that take `auth`, and what each asks of it.

use crate::AuthType::{self, Aws, Azure, Google, Oauth, Token};

#[derive(Clone, Copy)]
pub enum Audience<'a> {
    Kafka {
        broker: &'a str,
    },
    EventHubs {
        host: &'a str,
    },
    ServiceBus,
    RabbitMq,
    Postgres {
        host: &'a str,
        port: u16,
        user: &'a str,
    },
    Registry,
    Http,
    Catalog {
        host: &'a str,
    },
    /// S3 or SQS.
    AwsApi,
    /// Cloud Storage or Pub/Sub.
    GoogleApi,
    AzureBlob,
}

impl Audience<'_> {
    pub(crate) fn types(self) -> &'static [AuthType] {
        match self {
            Self::Kafka { .. } | Self::Postgres { .. } | Self::Catalog { .. } => {
                &[Oauth, Token, Aws, Azure, Google]
            }
            Self::Registry => &[Oauth, Token, Azure, Google],
            Self::RabbitMq | Self::Http => &[Oauth, Token, Azure],
            Self::EventHubs { .. } | Self::ServiceBus | Self::AzureBlob => &[Azure],
            Self::AwsApi => &[Aws],
            Self::GoogleApi => &[Google],
        }
    }

    /// `None` for a service that is not Azure's own.
    #[cfg(feature = "azure")]
    pub(crate) fn azure_scope(self) -> Option<String> {
        let host = match self {
            // Its Kafka endpoint takes only a token that is for the namespace itself.
            Self::EventHubs { host } => host,
            Self::ServiceBus => "servicebus.azure.net/",
            Self::Postgres { .. } => "ossrdbms-aad.database.windows.net",
            Self::AzureBlob => "storage.azure.com",
            _ => return None,
        };
        Some(format!("https://{host}/.default"))
    }
}
