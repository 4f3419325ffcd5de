//! The relay over a fake queue, for tests: `folder_relay FOLDER INBOX_URL TOKEN`.
//!
//! Each file named by a number is a message with that lookup id: its first line is the label, and
//! the rest the body. All have the same message id. Removal fails while `FOLDER/locked` exists.

use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs, thread};

use forebay_msmq_relay::{HttpInbox, Message, Queue};

struct Folder(PathBuf);

impl Queue for Folder {
    fn peek(&mut self) -> Result<Option<Message>, String> {
        let entries = fs::read_dir(&self.0).map_err(|error| error.to_string())?;
        let ids = entries.filter_map(|it| it.ok()?.file_name().to_str()?.parse::<u64>().ok());
        let Some(lookup_id) = ids.min() else {
            thread::sleep(Duration::from_millis(20));
            return Ok(None);
        };
        let file = fs::read(self.0.join(lookup_id.to_string())).map_err(|it| it.to_string())?;
        let mut parts = file.splitn(2, |byte| *byte == b'\n');
        let label = String::from_utf8_lossy(parts.next().unwrap_or_default()).into_owned();
        let body = parts.next().unwrap_or_default().to_vec();
        Ok(Some(Message { lookup_id, label, body, ..Message::default() }))
    }

    fn remove(&mut self, lookup_id: u64) -> Result<(), String> {
        if self.0.join("locked").exists() {
            return Err("the queue is locked".to_owned());
        }
        fs::remove_file(self.0.join(lookup_id.to_string())).map_err(|error| error.to_string())
    }
}

fn main() -> Result<(), String> {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let [folder, url, token] = &arguments[..] else {
        return Err("usage: folder_relay FOLDER INBOX_URL TOKEN".to_owned());
    };
    forebay_msmq_relay::run(|| Ok(Folder(folder.into())), &HttpInbox::new(url, token)?)
}
