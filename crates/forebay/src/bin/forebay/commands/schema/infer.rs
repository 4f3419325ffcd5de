//! `forebay schema infer`.

use std::path::Path;

use forebay_core::{DEFAULT_MAX_MESSAGE_BYTES, settings::Settings, text::encoding_for};
use forebay_node::{Failure, config::Config, plan, schemas};
use forebay_rows::{RowSpec, Schemas, StoredSchema};
use serde_json::json;

use crate::commands::sample::{self, SampleArgs};
use crate::output::{self, counted};

const FORMATS: [&str; 5] = ["json", "xml", "csv", "tsv", "avro"];

#[derive(clap::Args)]
pub struct Args {
    /// Whose `format`, `rows` and messages to use. A sample needs no consumer and no config
    #[arg(required_unless_present = "sample")]
    consumer: Option<String>,
    /// The target whose keys to use [default: the first that takes rows]
    #[arg(long, value_name = "NAME", requires = "consumer")]
    target: Option<String>,
    #[command(flatten)]
    sample: SampleArgs,
    /// The sample's format [default: by its file's name, or json]
    #[arg(long, value_parser = FORMATS, conflicts_with = "consumer")]
    format: Option<String>,
    /// The sample's encoding, such as windows-1252 [default: utf-8]
    #[arg(long, value_name = "LABEL", conflicts_with = "consumer")]
    encoding: Option<String>,
    /// Where the rows are in each document of the sample
    #[arg(long, value_name = "PATH", conflicts_with = "consumer")]
    rows: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub async fn run(args: Args, config_path: &Path) -> Result<(), Failure> {
    let (name, spec, batch) = if let Some(name) = &args.consumer {
        let config = Config::load(config_path)?;
        let consumer = config.consumer(name)?;
        let lane = schemas::inferring(consumer.lane(args.target.as_deref())?);
        let spec = plan::row_spec(&config, &consumer, &lane).map_err(|it| config.explain(it))?;
        let batch = sample::batch_of(args.sample.records(&config, &consumer).await?);
        (name.clone(), spec, batch.with_preprocessor(consumer.preprocessor(&lane)))
    } else {
        let path = args.sample.sample.clone().unwrap_or_default();
        let extension = path.extension().map(|it| it.to_string_lossy().to_lowercase());
        let format = args.format.or(extension.filter(|it| FORMATS.contains(&it.as_str())));
        let keys = json!({"mode": "payload", "format": format.as_deref().unwrap_or("json"), "rows": args.rows, "encoding": args.encoding});
        let spec = RowSpec::parse(&Settings::from_json(keys), &Schemas::default(), "");
        let bad_flag = |error| Failure::usage(format!("--{error}"));
        let spec = spec.map_err(bad_flag)?;
        let encoding = encoding_for(args.encoding.as_deref()).map_err(bad_flag)?;
        let stem = path.file_stem().filter(|stem| *stem != "-").unwrap_or("sample".as_ref());
        let records = args.sample.file_records(
            &path,
            DEFAULT_MAX_MESSAGE_BYTES,
            encoding,
            spec.csv_dialect(),
        )?;
        (stem.to_string_lossy().into_owned(), spec, sample::batch_of(records))
    };
    let outcome = sample::decode(&spec, &batch, |_| Ok(())).await?;
    let stored = StoredSchema::read(outcome.state.as_deref().unwrap_or_default())?;
    let Some(schema) = spec.columns_of(&stored) else {
        sample::report_rejections(&outcome)?;
        return Err(Failure::runtime(
            "the messages hold no value to infer a column from; check `rows`, or take others",
        ));
    };
    if args.json { output::json(&schema) } else { super::print_toml(&name, &schema) }?;
    if outcome.rescued > 0 {
        output::note(format_args!(
            "warning: inference puts {} of the sample into `_rescued`. Once this schema is declared, a \
             placeholder such as \"n/a\" among numbers makes a dead letter. `forebay preview` shows them.",
            counted(outcome.rescued, "value")
        ));
    }
    sample::report_rejections(&outcome)
}
