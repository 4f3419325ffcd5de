//! `forebay schema widen`.

use forebay_node::config::{Config, ConsumerConfig, LaneConfig, Mode};
use forebay_node::tables::WideningPlan;
use forebay_node::{Failure, plan};
use forebay_rows::parse_type;

use crate::commands::changelog::KeyArgs;
use crate::output::{self, counted};

#[derive(clap::Args)]
pub struct Args {
    consumer: String,
    /// A column, or a field such as `price.net` [default: what the config and the dead letters need]
    #[arg(requires = "kind")]
    column: Option<String>,
    /// Its new type, as a schema spells it
    #[arg(value_name = "TYPE")]
    kind: Option<String>,
    /// The target to widen [default: each that takes rows]
    #[arg(long, value_name = "NAME", alias = "lane")]
    target: Option<String>,
    #[command(flatten)]
    key: KeyArgs,
    /// Confirm it
    #[arg(long)]
    yes: bool,
}

pub async fn run(args: Args, config: &Config) -> Result<(), Failure> {
    let consumer = config.consumer(&args.consumer)?;
    let kind = args.kind.as_deref().map(parse_type).transpose().map_err(Failure::usage)?;
    let column = args.column.as_deref().zip(kind.as_ref());
    let mut plans = Vec::new();
    for lane in lanes(&consumer, args.target.as_deref())? {
        for widening in WideningPlan::of_lane(config, &consumer, lane, column).await? {
            for change in widening.widenings() {
                output::line(output::escape(&format!("{}: {change}", widening.own.label(lane))))?;
            }
            plans.push(widening);
        }
    }
    let letters = counted(plans.iter().map(|it| it.letters.len() as u64).sum(), "dead letter");
    let columns = counted(plans.iter().map(|it| it.widenings().len() as u64).sum(), "column");
    if !args.yes {
        return Err(Failure::usage(format!(
            "this would widen {columns}, rewrite the rows that need it, and replay {letters}. A \
             database's table is locked meanwhile; add --yes to do it"
        )));
    }
    for widening in plans {
        widening.carry_out(config, args.key.read()?).await?;
    }
    output::line(format_args!("Widened {columns}, and queued {letters} for delivery."))
}

/// If none can be widened, the first says why.
fn lanes<'a>(
    consumer: &'a ConsumerConfig,
    chosen: Option<&str>,
) -> Result<Vec<&'a LaneConfig>, Failure> {
    let may_widen =
        |lane: &&LaneConfig| lane.mode != Mode::Passthrough && !plan::is_for_spark(consumer, lane);
    let lanes: Vec<_> = consumer.lanes.iter().filter(may_widen).collect();
    if chosen.is_some() || lanes.is_empty() { Ok(vec![consumer.lane(chosen)?]) } else { Ok(lanes) }
}
