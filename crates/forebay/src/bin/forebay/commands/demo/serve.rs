//! `forebay demo --serve`: orders and job requests keep coming, and the manager shows them.

use std::convert::Infallible;
use std::fs::{self, File};
use std::io::{self, Write};
use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use forebay_core::{Timestamp, blocking};
use forebay_node::{Failure, config::Config};

use super::orders::{Flaw, Orders};
use super::{new_folder, unwritable};
use crate::{commands::run, commands::signals::StopSignal, output};

const TOKEN_VARIABLE: &str = "FOREBAY_TOKEN";
const FIRST_ORDERS: u64 = 2000;
const FLAW_EVERY_ORDERS: u64 = 600;
const REQUEST_EVERY_SECONDS: u64 = 60;
const FILE_EVERY_SECONDS: u64 = 600;
/// Nobody lives in the second, so its run fails.
const CITIES: [&str; 3] = ["Leeds", "Atlantis", "Pune"];

pub async fn run(listen: SocketAddr) -> Result<(), Failure> {
    let stop = StopSignal::listen()?;
    let folder = new_folder().map_err(unwritable)?;
    prepare(&folder, listen).map_err(unwritable)?;
    let config = Config::load(&folder.join("forebay.toml"))?;
    output::note(format_args!(
        "The demo runs in {} until Ctrl-C. `forebay -c {} token` prints the manager's token.",
        folder.display(),
        config.document.path.display(),
    ));
    let feeding = async {
        let Err(error) = feed(&folder).await;
        tracing::error!("no more orders will come: {}", unwritable(error));
        std::future::pending().await
    };
    tokio::select! {
        ran = run::listen(&config, &[], (run::Until::Stopped, true), &stop) => ran?.1,
        never = feeding => never,
    }
}

fn prepare(folder: &Path, listen: SocketAddr) -> io::Result<()> {
    let mut server = format!("[server]\nlisten = \"{listen}\"\n");
    if std::env::var_os(TOKEN_VARIABLE).is_some() {
        server += &format!("token = {{ env = \"{TOKEN_VARIABLE}\" }}\n");
    }
    fs::write(folder.join("forebay.toml"), format!("{server}\n{}", include_str!("served.toml")))?;
    for name in ["files/incoming", "files/requests", "jobs"] {
        fs::create_dir_all(folder.join(name))?;
    }
    fs::write(folder.join("jobs/city-report.toml"), include_str!("job.toml"))
}

async fn feed(folder: &Path) -> io::Result<Infallible> {
    let (mut orders, mut second) = (Orders::new(), 0);
    loop {
        blocking(|| feed_second(folder, &mut orders, second))?;
        second += 1;
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

fn feed_second(folder: &Path, orders: &mut Orders, second: u64) -> io::Result<()> {
    let wave = 25.0 + 15.0 * (second as f64 / 9.0).sin() + fastrand::f64() * 6.0;
    let mut lines = String::new();
    for _ in 0..if second == 0 { FIRST_ORDERS } else { wave as u64 } {
        let flaw = match (orders.count + 1) % (3 * FLAW_EVERY_ORDERS) {
            0 => Some(Flaw::CutOff),
            at => at.is_multiple_of(FLAW_EVERY_ORDERS).then_some(Flaw::TextTotal),
        };
        lines += &orders.next(Timestamp::now(), true, flaw);
        lines.push('\n');
    }
    let name = |number: u64| folder.join(format!("files/incoming/orders-{number:06}.jsonl"));
    let number = second / FILE_EVERY_SECONDS;
    append(&name(number), &lines)?;
    if second.is_multiple_of(FILE_EVERY_SECONDS) && number >= 2 {
        let _ = fs::remove_file(name(number - 2));
    }
    let requests = folder.join("files/requests/requests.jsonl");
    match (second, second % REQUEST_EVERY_SECONDS) {
        (0, _) => append(&requests, &CITIES.map(request).concat()),
        (_, 0) => append(&requests, &request(CITIES[fastrand::usize(..CITIES.len())])),
        _ => Ok(()),
    }
}

fn request(city: &str) -> String {
    let request = serde_json::json!({
        "group": "Shop",
        "project": "Reports",
        "version": "default",
        "environment": "prod",
        "job": "City Report",
        "variables": {"city": city},
    });
    format!("{request}\n")
}

fn append(path: &Path, lines: &str) -> io::Result<()> {
    File::options().create(true).append(true).open(path)?.write_all(lines.as_bytes())
}
