//! The flags that choose the messages to try a config on.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use forebay_core::{Message, Outcome, Record, SourceContext, text::Encoding};
use forebay_node::config::{Config, ConsumerConfig};
use forebay_node::plan::checks;
use forebay_node::sample::{FROM_SPOOL_OR_SOURCE, cost_of_peek, numbered, spooled};
pub use forebay_node::sample::{batch_of, decode, drain};
use forebay_node::{Failure, plan};
use forebay_rows::csv::Dialect;
use forebay_stores::FileSource;

use crate::output::{self, counted};

const FROM_FILE: usize = 10_000;

#[derive(clap::Args)]
pub struct SampleArgs {
    /// A file of messages, read as the `file:` source would; `-` is standard input
    #[arg(long, value_name = "FILE", conflicts_with = "peek")]
    pub sample: Option<PathBuf>,
    /// Take the spool's newest messages, or else those that wait at the source (the default)
    #[arg(long)]
    peek: bool,
    /// Peek even where the broker counts that as a delivery
    #[arg(long)]
    allow_redelivery: bool,
    /// How many messages to take [default: 10, or 10,000 from a file]
    #[arg(long, value_name = "N")]
    count: Option<std::num::NonZeroUsize>,
}

impl SampleArgs {
    pub async fn records(
        &self,
        config: &Config,
        consumer: &ConsumerConfig,
    ) -> Result<Vec<Record>, Failure> {
        if let Some(path) = &self.sample {
            let csv = plan::csv_dialect(config, consumer).map_err(|error| config.explain(error))?;
            return self.file_records(path, consumer.max_message_bytes, consumer.encoding, csv);
        }
        let count = self.count.map_or(FROM_SPOOL_OR_SOURCE, usize::from);
        if let Some(records) = spooled(config, &consumer.name, count)? {
            let messages = counted(records.len() as u64, "message");
            output::note(format_args!("Read {messages} from the spool."));
            return Ok(records);
        }
        let source = plan::source(config, consumer).map_err(|error| config.explain(error))?;
        let from = &consumer.from.shown;
        if checks::peek_is_a_delivery(&*source).await {
            let cost = cost_of_peek(from);
            if !self.allow_redelivery {
                let remedy = "give --sample FILE, or --allow-redelivery to peek all the same";
                return Err(Failure::usage(format!("the spool is empty, and {cost}; {remedy}")));
            }
            output::note(format_args!("warning: {cost}"));
        }
        let messages = source.peek(count).await?;
        if messages.is_empty() {
            let why = format!("no message waits at {from}; give --sample FILE");
            return Err(Failure::runtime(why));
        }
        Ok(numbered(messages.into_iter().map(|message| (message, None))))
    }

    pub fn file_records(
        &self,
        path: &Path,
        max_bytes: usize,
        encoding: &'static Encoding,
        csv: Option<Arc<Dialect>>,
    ) -> Result<Vec<Record>, Failure> {
        let shown = path.display();
        let path = if path == Path::new("-") { Path::new("/dev/stdin") } else { path };
        let unreadable = |error| Failure::usage(format!("cannot read the sample {shown}: {error}"));
        let kind = std::fs::metadata(path).map_err(unreadable)?;
        if path.starts_with("/dev") || !(kind.is_file() || kind.is_dir()) {
            let body = std::fs::read(path).map_err(unreadable)?;
            return Ok(numbered([(Message::new(body), None)]));
        }
        let mut context = SourceContext::new("sample");
        context.max_message_bytes = max_bytes;
        let count = self.count.map_or(FROM_FILE, usize::from);
        let source = FileSource::new(path).with_encoding(encoding, true).with_csv(csv);
        let mut messages = source.sample(&context, count.saturating_add(1))?;
        if messages.is_empty() {
            return Err(Failure::usage(format!("the sample {shown} holds no message")));
        }
        if messages.len() > count {
            messages.truncate(count);
            let first = counted(count as u64, "message");
            output::note(format_args!(
                "Read only the first {first} of {shown}; --count takes more."
            ));
        }
        Ok(numbered(messages.into_iter().map(|incoming| (incoming.message, incoming.defect))))
    }
}

/// Prints the first few reasons, and fails if there is any.
pub fn report_rejections(outcome: &Outcome) -> Result<(), Failure> {
    const SHOWN: usize = 20;
    for (seq, rejection) in outcome.rejections.iter().take(SHOWN) {
        let place = rejection.byte_offset.map(|at| format!(", byte {at}")).unwrap_or_default();
        output::note(format_args!("message {seq}{place}: {}", output::escape(&rejection.reason)));
    }
    match outcome.rejections.len() as u64 {
        0 => Ok(()),
        1 => Err(Failure::runtime("1 message would be a dead letter")),
        count => {
            Err(Failure::runtime(format!("{} would be dead letters", counted(count, "message"))))
        }
    }
}
