//! `forebay-msmq-relay QUEUE INBOX_URL`

use std::convert::Infallible;
use std::process::ExitCode;

use forebay_msmq_relay::HttpInbox;

const USAGE: &str = r"Moves messages from an MSMQ queue to a Forebay inbox, until it is ended.

Usage: forebay-msmq-relay QUEUE INBOX_URL

  QUEUE                A format name, such as DIRECT=OS:.\private$\orders
  INBOX_URL            Such as https://forebay.example.com:7411/inbox/orders
  FOREBAY_INBOX_TOKEN  This environment variable holds the inbox's token";

fn main() -> ExitCode {
    let arguments: Vec<_> = std::env::args_os().skip(1).map(|it| it.into_string()).collect();
    let Err(error) = match &arguments[..] {
        [Ok(queue), Ok(url)] => inbox(url).and_then(|inbox| relay(queue, &inbox)),
        [Ok(flag)] if flag == "--help" || flag == "-h" => {
            println!("{USAGE}");
            return ExitCode::SUCCESS;
        }
        _ => Err(USAGE.to_owned()),
    };
    eprintln!("{error}");
    ExitCode::from(2)
}

fn inbox(url: &str) -> Result<HttpInbox, String> {
    let token = std::env::var("FOREBAY_INBOX_TOKEN");
    HttpInbox::new(url, &token.map_err(|_| "set FOREBAY_INBOX_TOKEN to the inbox's token")?)
}

#[cfg(windows)]
fn relay(queue: &str, inbox: &HttpInbox) -> Result<Infallible, String> {
    eprintln!("relaying from {queue}");
    forebay_msmq_relay::run(|| forebay_msmq_relay::native::NativeQueue::open(queue), inbox)
}

#[cfg(not(windows))]
fn relay(_queue: &str, _inbox: &HttpInbox) -> Result<Infallible, String> {
    Err("the relay reads MSMQ through Windows' own library, so it runs only there".to_owned())
}
