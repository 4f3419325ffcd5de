//! Internal to Forebay: a connector for each broker.
//!
//! Each protocol is a module and a feature, and each feature compiles alone.

#[cfg(feature = "amqp")]
mod amqp;
#[cfg(any(feature = "amqp", feature = "kafka", feature = "rabbitmq"))]
mod gap;
#[cfg(feature = "kafka")]
mod kafka;
#[cfg(any(feature = "amqp", feature = "rabbitmq"))]
mod listing;
#[cfg(feature = "msmq")]
mod msmq;
#[cfg(any(feature = "amqp", feature = "kafka"))]
mod namespace;
#[cfg(any(feature = "amqp", feature = "rabbitmq"))]
mod pace;
#[cfg(feature = "pubsub")]
mod pubsub;
#[cfg(feature = "rabbitmq")]
mod rabbitmq;
#[cfg(any(feature = "pubsub", feature = "sqs"))]
mod requests;
#[cfg(feature = "sqs")]
mod sqs;
#[cfg(any(feature = "amqp", feature = "rabbitmq"))]
mod stream_cursor;
#[cfg(any(feature = "amqp", feature = "rabbitmq"))]
mod stream_lag;

use forebay_core::connector::BrokerConnector;

/// Entry points for fuzzers. Each panics when it finds a fault, and only then.
pub mod fuzz {
    #[cfg(feature = "amqp")]
    pub use crate::amqp::fuzz::amqp;
    #[cfg(feature = "rabbitmq")]
    pub use crate::rabbitmq::fuzz::rabbitmq;
}

/// The brokers in this build. They are the first part of the node's catalog.
pub const BROKERS: &[BrokerConnector] = &[
    #[cfg(feature = "amqp")]
    amqp::AMQP,
    #[cfg(feature = "kafka")]
    kafka::EVENT_HUBS,
    #[cfg(feature = "kafka")]
    kafka::KAFKA,
    #[cfg(feature = "msmq")]
    msmq::MSMQ,
    #[cfg(feature = "pubsub")]
    pubsub::PUB_SUB,
    #[cfg(feature = "rabbitmq")]
    rabbitmq::RABBITMQ,
    #[cfg(feature = "amqp")]
    amqp::SERVICE_BUS,
    #[cfg(feature = "amqp")]
    amqp::SOLACE,
    #[cfg(feature = "sqs")]
    sqs::SQS,
];
