//! The keys that the node reads itself. A connector declares its own, and `RowSettings` has those
//! that shape rows. Doc comments here are the text of the reference.

use std::num::{NonZeroU64, NonZeroUsize};
use std::path::PathBuf;

use forebay_core::access::{Access, plain_keys};
use forebay_core::settings::Secret;
use forebay_core::tls::ServerTls;
use forebay_core::units::{ByteSize, Span};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::Deserialize;
use serde_json::Value;

#[derive(Deserialize, JsonSchema)]
pub struct TopKeys {
    /// Spools, dead letters and stored secrets. Default: `forebay-data`.
    #[schemars(transform = Access::Shown)]
    pub data_dir: Option<String>,
    /// The master key, made on the first run. Default: `forebay.key`.
    #[schemars(transform = Access::CredentialFile)]
    pub key_file: Option<String>,
    /// How long a run goes on delivering what it holds after SIGTERM or SIGINT. Default: `25s`.
    #[schemars(transform = Access::Shown)]
    pub stop_timeout: Option<Span>,
    /// What large messages are fitted into. Default: the cgroup's limit, or the machine's memory.
    #[schemars(transform = Access::Shown)]
    pub memory_limit: Option<ByteSize>,
}

/// The manager, the API, metrics and inboxes. Without this table nothing listens.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Server")]
pub struct ServerKeys {
    /// The address and port. Default: `127.0.0.1:7411`.
    #[schemars(transform = Access::Shown)]
    pub listen: Option<String>,
    /// Opens the manager and the API. Default: generated, and printed by `forebay token`.
    pub token: Option<Secret>,
    /// Opens `/metrics` and nothing else.
    pub metrics_token: Option<Secret>,
    /// The host names by which the manager is reached, besides `localhost` and IP addresses.
    #[serde(default)]
    pub allowed_hosts: Vec<String>,
    /// Serves HTTPS in place of HTTP.
    pub tls: Option<ServerTls>,
    /// The folder under which the manager may set paths. Default: `files`.
    #[allow(dead_code, reason = "it is read with each edit")]
    files_root: Option<PathBuf>,
}

/// What consumers and the trigger have in common.
#[derive(Deserialize, JsonSchema)]
#[schemars(transform = plain_keys)]
pub struct IntakeKeys {
    /// Where messages come from.
    #[schemars(schema_with = "source")]
    pub from: Value,
    /// `false` keeps it from running.
    pub enabled: Option<bool>,
    /// Decompresses each body.
    pub decompress: Option<Compression>,
    /// How a redelivery is recognised.
    #[serde(default)]
    pub dedup: DedupKeys,
    /// The encrypted log on disk.
    #[serde(default)]
    pub spool: SpoolKeys,
    /// After this much silence the source is probed. Default: `60s`.
    pub watchdog: Option<Span>,
}

#[derive(Deserialize, JsonSchema)]
#[schemars(transform = plain_keys)]
pub struct ConsumerKeys {
    /// Where messages go.
    #[schemars(schema_with = "targets", transform = Access::Table)]
    pub to: Value,
    /// When a batch goes out. Default: each target's own.
    pub batch: Option<BatchKeys>,
    /// When the source is acknowledged. Default: `spooled`.
    #[serde(default)]
    pub ack: AckWhen,
    /// The target that takes dead letters, each with its reason. Default: they stay on this disk.
    #[serde(default)]
    #[schemars(schema_with = "target")]
    pub dead_letters_to: Option<Value>,
    /// Lets `dead_letters_to` have whole messages although a target has a `mask`.
    #[serde(default)]
    pub dead_letters_unmasked: bool,
    /// A larger body is a dead letter. Default: `32MiB`.
    pub max_message_size: Option<ByteSize>,
    /// The encoding of text that has no byte-order mark or XML declaration: any WHATWG label, such
    /// as `windows-1252`. Default: `utf-8`.
    pub encoding: Option<String>,
    /// The `spark` connection that runs its watermark, window and change log.
    pub engine: Option<String>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum AckWhen {
    #[default]
    Spooled,
    Delivered,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Compression {
    Gzip,
}

#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Batch")]
pub struct BatchKeys {
    /// A batch goes out when it holds this many messages.
    pub messages: Option<NonZeroU64>,
    /// A batch goes out when it is this large.
    pub bytes: Option<ByteSize>,
    /// A batch goes out when its oldest message is this old.
    pub ttl: Span,
}

#[derive(Clone, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(inline)]
pub struct SpoolKeys {
    /// At this size the source is paused. Default: `10GiB`.
    pub max_size: Option<ByteSize>,
    /// How long delivered messages stay. Default: `24h`, within 256 MiB.
    pub keep: Option<Span>,
}

#[derive(Clone, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(inline)]
pub struct DedupKeys {
    /// The header that holds a message's id.
    pub header: Option<String>,
    /// The property that holds a message's id.
    pub property: Option<String>,
    /// How long an id is remembered. Default: `24h`.
    pub window: Option<Span>,
    /// How many ids are remembered. Default: a million.
    pub max_ids: Option<NonZeroUsize>,
}

/// Beside `address` in any `from`.
#[derive(Clone, Deserialize, JsonSchema)]
#[schemars(transform = plain_keys)]
pub struct SourceKeys {
    /// The most messages in a micro-batch.
    pub max_messages: Option<NonZeroUsize>,
    /// The most messages not yet acknowledged. Default: 10,000, and 20,000 from Kafka.
    pub max_in_flight: Option<NonZeroUsize>,
}

/// Beside `address` in any `to`.
#[derive(Deserialize, JsonSchema)]
#[schemars(transform = plain_keys)]
pub struct TargetKeys {
    /// The target's name in status and commands. Default: its address.
    pub name: Option<String>,
    /// Replaces the consumer's batch.
    pub batch: Option<BatchKeys>,
    /// How many tables or files an address with a `{column}` may have. Default: 100.
    pub max_routes: Option<std::num::NonZeroUsize>,
    /// A job to run after each commit to this target.
    pub run_job: Option<forebay_jobs::JobCallKeys>,
}

/// What the trigger has and a consumer has not.
#[derive(Default, Deserialize, JsonSchema)]
#[schemars(transform = plain_keys)]
pub struct JobKeys {
    /// Where the results of successful runs go.
    pub success: Option<TopicKeys>,
    /// Where the results of failed runs go.
    pub failure: Option<TopicKeys>,
    /// Different jobs at once. Default: 16.
    pub max_running_jobs: Option<NonZeroUsize>,
    /// How long a run stays in the history. Default: `30d`.
    pub keep_history: Option<Span>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "ResultTopic")]
pub struct TopicKeys {
    /// Whether results are published. Default: `true`.
    pub enabled: Option<bool>,
    /// A broker's address.
    #[serde(default)]
    #[schemars(schema_with = "target")]
    pub to: Option<Value>,
    /// Whether the body is gzipped.
    #[serde(default)]
    pub compress: bool,
}

/// Refers to a definition of the config's JSON Schema.
pub fn defined(name: &str) -> Schema {
    Schema::new_ref(format!("#/definitions/{name}"))
}

fn source(_: &mut SchemaGenerator) -> Schema {
    defined("Source")
}

fn target(_: &mut SchemaGenerator) -> Schema {
    defined("Target")
}

fn targets(_: &mut SchemaGenerator) -> Schema {
    json_schema!({"type": "array", "minItems": 1, "items": defined("Target")})
}
