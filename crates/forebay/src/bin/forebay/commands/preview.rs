//! `forebay preview`: the rows that messages would give, by the decoder that `run` uses.

use forebay_core::connector::Role;
use forebay_core::{Batch, Header, Outcome, Record};
use forebay_node::config::{Config, ConsumerConfig, LaneConfig};
use forebay_node::tables::{self, LaneTable};
use forebay_node::{Failure, plan};
use forebay_rows::keyed::Op;
use forebay_rows::{JsonWriter, MISSPELT_COLUMNS, RowWriter, Rows, StoredSchema, type_name};
use forebay_stores::Survey;
use forebay_stores::routed::{Parts, Routing};

use super::sample::{self, SampleArgs};
use crate::output::{self, Table, counted};

const SHOWN_ROWS: usize = 20;
/// A table that is wider than this gets a line for each column, and fewer rows.
const WIDEST_TABLE: usize = 140;
const SHOWN_WIDE_ROWS: usize = 3;
const WIDEST_CELL: usize = 36;

#[derive(clap::Args)]
pub struct Args {
    consumer: String,
    #[command(flatten)]
    sample: SampleArgs,
    /// The target whose rows to show [default: the first that takes rows, and each that shapes them]
    #[arg(long, value_name = "NAME")]
    target: Option<String>,
    /// The key that the sample's messages have
    #[arg(long, requires = "sample")]
    key: Option<String>,
    /// A header that they have; give it once for each
    #[arg(long, value_name = "NAME=VALUE", requires = "sample", value_parser = name_and_value)]
    header: Vec<(String, String)>,
    /// The Kafka topic that they come from
    #[arg(long, requires = "sample")]
    topic: Option<String>,
    /// Print every row, as a line of JSON
    #[arg(long)]
    json: bool,
}

fn name_and_value(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(name, value)| (name.into(), value.into())).ok_or("write NAME=VALUE")
}

pub async fn run(args: Args, config: &Config) -> Result<(), Failure> {
    let consumer = config.consumer(&args.consumer)?;
    let first = consumer.lane(args.target.as_deref())?;
    let mut records = args.sample.records(config, &consumer).await?;
    for (offset, Record { message, .. }) in (0_i64..).zip(&mut records) {
        message.key = args.key.clone().map(Into::into).or(message.key.take());
        message
            .headers
            .extend(args.header.iter().map(|(name, value)| Header::new(name, value.as_str())));
        if let Some(topic) = &args.topic {
            message.id = Some(format!("{topic}:0:{offset}"));
            message.properties.extend([Header::new("partition", 0), Header::new("offset", offset)]);
        }
    }
    let is_shown = |lane: &&LaneConfig| {
        let shapes =
            lane.shapes_rows() || plan::template(config, lane).is_ok_and(|it| it.is_some());
        lane.name == first.name || (shapes && args.target.is_none() && !args.json)
    };
    let (lanes, mut verdict) = (Vec::from_iter(consumer.lanes.iter().filter(is_shown)), Ok(()));
    for lane in &lanes {
        let batch =
            sample::batch_of(records.clone()).with_preprocessor(consumer.preprocessor(lane));
        let preview = Preview {
            config,
            consumer: &consumer,
            lane,
            is_json: args.json,
            has_heading: lanes.len() > 1,
        };
        let outcome = preview.lane(&batch, records.len() as u64).await?;
        verdict = verdict.and(judge(&batch, &outcome));
    }
    verdict
}

struct Preview<'a> {
    config: &'a Config,
    consumer: &'a ConsumerConfig,
    lane: &'a LaneConfig,
    is_json: bool,
    has_heading: bool,
}

impl Preview<'_> {
    async fn lane(&self, batch: &Batch, messages: u64) -> Result<Outcome, Failure> {
        let Self { config, consumer, lane, .. } = *self;
        let spec = plan::row_spec(config, consumer, lane).map_err(|it| config.explain(it))?;
        let outcome = match plan::template(config, lane).map_err(|it| config.explain(it))? {
            None => self.table(&LaneTable::open(config, consumer, lane, None)?, batch).await?,
            Some(template) => {
                let stored = StoredSchema::read(&tables::lane_state(config, consumer, lane)?)?;
                let routing = Routing { template, spec: spec.clone(), max_routes: lane.max_routes };
                let Parts { by_name, mut outcome, .. } = routing.share_out(batch, &stored).await?;
                outcome.rejections.extend(batch.early_rejections());
                for (name, part) in by_name {
                    let table =
                        LaneTable::open(config, consumer, lane, Some((&name, &part.route)))?;
                    let own = self
                        .table(&table, &batch.part(&name, batch.mark(), part.records.into()))
                        .await?;
                    (outcome.rows, outcome.rescued) =
                        (outcome.rows + own.rows, outcome.rescued + own.rescued);
                    outcome.rejections.extend(own.rejections);
                }
                outcome.rejections.sort_by_key(|(seq, _)| *seq);
                outcome.rejections.dedup_by_key(|(seq, _)| *seq);
                outcome
            }
        };
        let mut summary =
            format!("{} from {}", counted(outcome.rows, "row"), counted(messages, "message"));
        if outcome.filtered > 0 {
            summary += &format!(", with {} filtered", outcome.filtered);
        }
        if outcome.rescued > 0 {
            summary += &format!(", with {} in `_rescued`", counted(outcome.rescued, "value"));
        }
        output::note(format_args!("{summary}."));
        if let Some(window) = spec.windowing().and_then(|windowing| windowing.window.as_ref()) {
            let columns = window.column_names().collect::<Vec<_>>().join(", ");
            output::note(format_args!(
                "They go into windows, whose rows have the columns {columns}."
            ));
        }
        Ok(outcome)
    }

    /// Prints the rows of a target, or of one of its routes.
    async fn table(&self, table: &LaneTable, batch: &Batch) -> Result<Outcome, Failure> {
        let Self { config, lane, .. } = *self;
        let (batch, heading) = (
            batch.clone().with_state(table.state.clone()),
            format!("To {}:", output::escape(&table.label(lane))),
        );
        match self.has_heading || table.route.is_some() {
            true if self.is_json => output::note(heading),
            true => output::line(heading)?,
            false => {}
        }
        let schema = table.target_schema(Survey::Unaided).await.unwrap_or_else(|fault| {
            output::note(format_args!(
                "warning: this goes by what the lane remembers of its target: {fault}"
            ));
            None
        });

        let mut shown = Shown::default();
        let on_rows = |rows| if self.is_json { print_json(&rows) } else { shown.add(&rows) };
        let outcome = sample::drain(&mut table.pipeline(&batch, schema), &batch, on_rows).await?;
        if !shown.columns.is_empty() {
            shown.print(outcome.rows)?;
            if let Ok(connector) = config.connector(&lane.address.prefix)
                && let Role::Database(column_names) = connector.role
            {
                shown.print_renamed(connector.title, column_names)?;
            }
        }
        Ok(outcome)
    }
}

/// Prints the notices that a run would raise, and fails if the config seems to miss the messages.
fn judge(batch: &Batch, outcome: &Outcome) -> Result<(), Failure> {
    let notices = batch.notices().list();
    for notice in notices.iter().filter(|it| !["rescued", "no_rows"].contains(&it.kind.as_str())) {
        output::note(format_args!("note: {}", output::escape(&notice.message)));
    }
    sample::report_rejections(outcome)?;
    if outcome.rows == 0 && outcome.filtered == 0 {
        return Err(Failure::runtime("the messages give no row; check `rows`, or take others"));
    }
    if notices.iter().any(|it| it.kind == MISSPELT_COLUMNS) {
        return Err(Failure::runtime("the schema seems to miss fields of the messages"));
    }
    Ok(())
}

fn print_json(rows: &Rows) -> Result<(), Failure> {
    let (writer, mut lines) = (RowWriter::new(rows)?, Vec::new());
    for row in 0..rows.batch.num_rows() {
        let start = lines.len();
        writer.write_row(row, &mut lines);
        // An upsert is its row, as in a target with no key.
        if let Some(op) = rows.changes.as_ref().map(|it| it.ops[row]).filter(|it| *it != Op::Upsert)
        {
            let comma = if lines[start..] == *b"{}" { "" } else { "," };
            lines
                .splice(start + 1..start + 1, format!(r#""_op":"{}"{comma}"#, op_name(op)).bytes());
        }
        lines.push(b'\n');
    }
    output::line(String::from_utf8_lossy(&lines).trim_end())
}

fn op_name(op: Op) -> &'static str {
    match op {
        Op::Upsert => "upsert",
        Op::Delete => "delete",
        Op::Truncate => "truncate",
        Op::Move => "new key",
    }
}

/// The first rows as text.
#[derive(Default)]
struct Shown {
    columns: Vec<ShownColumn>,
    /// What each asks of a keyed target.
    changes: Option<ShownColumn>,
}

struct ShownColumn {
    name: String,
    kind: String,
    cells: Vec<String>,
}

impl Shown {
    fn add(&mut self, rows: &Rows) -> Result<(), Failure> {
        let fields = rows.batch.schema_ref().fields();
        if let Some(changes) = &rows.changes {
            let new =
                || ShownColumn { name: "(change)".into(), kind: String::new(), cells: Vec::new() };
            let cells = &mut self.changes.get_or_insert_with(new).cells;
            cells.extend(
                changes.ops.iter().take(SHOWN_ROWS - cells.len()).map(|it| op_name(*it).to_owned()),
            );
        }
        for (index, (field, array)) in fields.iter().zip(rows.batch.columns()).enumerate() {
            if index == self.columns.len() {
                let (name, kind) = (field.name().clone(), type_name(field));
                self.columns.push(ShownColumn { name, kind, cells: Vec::new() });
            }
            let (cells, writer) =
                (&mut self.columns[index].cells, JsonWriter::of_column(field, array)?);
            for row in 0..array.len().min(SHOWN_ROWS - cells.len()) {
                let unchanged = rows.changes.as_ref().and_then(|it| it.unchanged.get(&index));
                if unchanged.is_some_and(|it| it.value(row)) {
                    cells.push("(unchanged)".to_owned());
                    continue;
                }
                let mut json = Vec::new();
                writer.write_row(row, &mut json);
                let text = String::from_utf8_lossy(&json);
                // A number that is cut short would look like another number.
                let is_number = text.starts_with(|it: char| it.is_ascii_digit() || it == '-');
                let width = if is_number { 2 * WIDEST_CELL } else { WIDEST_CELL };
                cells.push(output::shorten(&text, width).into_owned());
            }
        }
        Ok(())
    }

    fn print(&self, all_rows: u64) -> Result<(), Failure> {
        let mut rows = self.columns[0].cells.len();
        let columns = || self.changes.iter().chain(&self.columns);
        let mut table = Table::new(columns().map(|column| &column.name));
        table.row(columns().map(|column| &column.kind));
        (0..rows).for_each(|row| table.row(columns().map(|column| &column.cells[row])));
        if table.to_string().lines().any(|line| line.chars().count() > WIDEST_TABLE) {
            rows = rows.min(SHOWN_WIDE_ROWS);
            let numbers = (1..=rows).map(|number| format!("ROW {number}"));
            table = Table::new(["COLUMN", "TYPE"].map(String::from).into_iter().chain(numbers));
            for ShownColumn { name, kind, cells } in columns() {
                let kind = output::shorten(kind, WIDEST_CELL).into_owned();
                table.row([name, &kind].into_iter().chain(&cells[..rows]));
            }
        }
        output::line(table)?;
        if (rows as u64) < all_rows {
            output::note(format_args!("These are the first {rows}; --json prints all."));
        }
        Ok(())
    }

    fn print_renamed(
        &self,
        database: &str,
        column_names: fn(&[&str]) -> Vec<String>,
    ) -> Result<(), Failure> {
        let names: Vec<&str> = self.columns.iter().map(|column| column.name.as_str()).collect();
        let pairs = names.iter().copied().zip(column_names(&names));
        pairs.filter(|(name, column)| name != column).try_for_each(|(name, column)| {
            output::line(format_args!("In {database}, {name:?} is the column {column:?}."))
        })
    }
}
