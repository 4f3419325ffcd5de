//! `forebay demo`: made-up orders through the same code as `forebay run`. Every figure that it
//! prints is read back from the spool or the table.

mod orders;
mod serve;

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, BufWriter};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use forebay_node::{Failure, config::Config, plan};
use forebay_rows::LaneStatus;
use forebay_stores::LakeTable;
use indicatif::HumanBytes;
use serde_json::Value;

use super::{run, signals::StopSignal, status};
use crate::output::{self, Table, counted, grouped};

const ORDERS: u64 = 20_000;
const SHOWN_ROWS: usize = 5;
const INPUT: &str = "incoming/orders.jsonl";
const LAKE: &str = "lake/orders";
const CONFIG: &str = r#"[consumers.orders]
from = "file:incoming"      # or a queue, a topic or a subscription
mode = "payload"
to = ["delta:lake/orders"]"#;

/// What the table holds.
struct Lake {
    size_bytes: u64,
    rows: u64,
    columns: Vec<(String, String)>,
    last_rows: Vec<Value>,
}

#[derive(clap::Args)]
pub struct Args {
    /// Keep the orders coming, and serve the manager
    #[arg(long)]
    pub serve: bool,
    /// Where the manager listens
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:7411", requires = "serve")]
    listen: SocketAddr,
}

pub async fn run(args: Args) -> Result<(), Failure> {
    if args.serve { serve::run(args.listen).await } else { run_once().await }
}

async fn run_once() -> Result<(), Failure> {
    let stop = StopSignal::listen()?;
    let (folder, example, input_bytes) = prepare().map_err(unwritable)?;
    let home = folder.display();
    step(format!("1. {home}/{INPUT} has {} made-up orders like this:", grouped(ORDERS)), example)?;
    step(format!("2. {home}/forebay.toml is the whole config:"), CONFIG)?;

    let (config, began) = (Config::load(&folder.join("forebay.toml"))?, Instant::now());
    let (status, ended) =
        run::listen(&config, &[], (run::Until::Idle(Duration::from_millis(50)), true), &stop)
            .await?;
    ended?;
    let took = began.elapsed();
    let Some((_, _, lane)) = status::lanes(&status).next().filter(|_| !stop.has_come()) else {
        return Ok(());
    };

    let table = config.address(&lane.address).and_then(|it| plan::lake_table(&config, &it));
    let lake = Lake::read(&*table.map_err(|it| config.explain(it))?).await?;
    let heading = format!(
        "3. In {:.1} s they were encrypted to disk and became a Delta table of {}, with these columns:",
        took.as_secs_f64(),
        counted(lake.rows, "row")
    );
    step(heading, lake.describe_columns())?;
    step("4. The last rows, read back from the table:", lake.show_rows())?;
    step("5. The orders had three flaws, and nothing was lost:", flaws(&config, lane)?)?;
    output::line(format_args!(
        "The table is in {home}/{LAKE} ({}, from {} of JSON). Next:\n\n   \
         cd {home}\n   \
         duckdb -c \"SELECT customer.city, sum(total) FROM delta_scan('{LAKE}') GROUP BY 1\"\n   \
         forebay table show delta:{LAKE}\n   \
         forebay dead-letters list orders\n   \
         forebay run      # then append a line to {INPUT}, and watch",
        HumanBytes(lake.size_bytes),
        HumanBytes(input_bytes),
    ))
}

fn unwritable(error: io::Error) -> Failure {
    Failure::runtime(format!("cannot write the demo's files here: {error}; try another folder"))
}

fn new_folder() -> io::Result<PathBuf> {
    let (mut folder, mut number) = (PathBuf::from("forebay-demo"), 1);
    while let Err(error) = fs::create_dir(&folder) {
        if error.kind() != io::ErrorKind::AlreadyExists {
            return Err(error);
        }
        number += 1;
        folder = format!("forebay-demo-{number}").into();
    }
    fs::write(folder.join(".gitignore"), "*\n")?;
    Ok(folder)
}

/// Makes a new folder, and returns it with the first order and the size of them all.
fn prepare() -> io::Result<(PathBuf, String, u64)> {
    let folder = new_folder()?;
    fs::write(folder.join("forebay.toml"), format!("{CONFIG}\n"))?;
    fs::create_dir(folder.join("incoming"))?;
    let input = folder.join(INPUT);
    orders::write(ORDERS, &mut BufWriter::new(File::create(&input)?))?;
    let first = BufReader::new(File::open(&input)?).lines().next().transpose()?.unwrap_or_default();
    Ok((folder, first.replace(",\"total", ",\n \"total"), fs::metadata(&input)?.len()))
}

fn step(heading: impl AsRef<str>, body: impl ToString) -> Result<(), Failure> {
    let body: String = body.to_string().lines().map(|line| format!("   {line}\n")).collect();
    output::line(format_args!("{}\n\n{body}", heading.as_ref()))
}

fn flaws(config: &Config, lane: &LaneStatus) -> Result<String, Failure> {
    let mut flaws = format!(
        "- `express` turned up half way through, and became a column.\n\
         - {} was text where a number belongs, and is kept as written in `_rescued`.\n\
         - {} holds an order that was cut off, whole and ready to replay:",
        counted(lane.rescued, "total"),
        counted(lane.dead_letters, "dead letter"),
    );
    if let Some(snapshot) = config.folder.snapshot("orders")? {
        for letter in snapshot.dead_letters(&lane.name, 0..u64::MAX)? {
            flaws += &format!("\n  {}", letter?.rejection);
        }
    }
    Ok(flaws)
}

impl Lake {
    async fn read(table: &dyn LakeTable) -> Result<Self, Failure> {
        let (described, mut last) = (table.describe().await?, None);
        table.read(&mut |rows| last = Some(rows)).await?;
        let mut lines = Vec::new();
        for rows in last.iter() {
            let count = rows.num_rows().min(SHOWN_ROWS);
            forebay_rows::write_json_lines(
                &rows.slice(rows.num_rows() - count, count),
                &mut lines,
            )?;
        }
        let rows = serde_json::Deserializer::from_slice(&lines).into_iter();
        Ok(Self {
            size_bytes: described.status.size_bytes,
            rows: described.rows,
            columns: described.columns,
            last_rows: rows.collect::<Result<_, _>>().map_err(Failure::runtime)?,
        })
    }

    fn describe_columns(&self) -> Table {
        let mut table = Table::new(["COLUMN", "INFERRED TYPE"]);
        let inferred = self.columns.iter().filter(|(name, _)| !name.starts_with('_'));
        inferred.for_each(|(name, kind)| table.row([name, kind]));
        table
    }

    fn show_rows(&self) -> Table {
        let paths = ["id", "customer.name", "customer.city", "total", "express", "_rescued"];
        let mut table = Table::new(paths);
        for row in &self.last_rows {
            table.row(paths.map(
                |path| match path.split('.').fold(row, |value, key| &value[key]) {
                    Value::Null => String::new(),
                    Value::String(text) => text.clone(),
                    other => other.to_string(),
                },
            ));
        }
        table
    }
}
