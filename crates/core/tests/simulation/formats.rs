//! A consumer's folder in format version 1, byte for byte. Every later version must open it.

use std::path::Path;

use forebay_core::engine::{self, Keyring};
use forebay_core::{BatchPolicy, Guarantee};
use tokio::time::sleep;

use crate::broker::{Identifies, message};
use crate::rig::{DIR, Rig, numbers, seconds};
use crate::target::Sink;

const GOLDEN: &str = include_str!("golden/folder-v1.txt");
const KEY: &str = "0101010101010101010101010101010101010101010101010101010101010101";

fn rig() -> (Rig, Sink) {
    let mut rig = Rig::new(1);
    rig.keys = Keyring::parse(KEY).unwrap();
    rig.spec.spool_max_bytes = 8192;
    let lake = rig.add_lane("lake", Guarantee::ExactlyOnce);
    rig.spec.lanes[0].batch = Some(BatchPolicy { messages: 3, bytes: 1 << 20, ttl: seconds(1) });
    (rig, lake)
}

/// A line a file: its path and its bytes. It has ids, positions, a dead letter and a prepared plan.
fn write_folder() -> String {
    let (rig, lake) = rig();
    lake.lock().rejects_every = Some(100);
    rig.broker.publish(3);
    rig.drain();
    rig.broker.lock().identifies = Identifies::ByPosition;
    rig.broker.publish(5);
    lake.lock().kills_after_commit = true;
    rig.live(async {
        let _consumer = rig.start().unwrap();
        sleep(seconds(10)).await;
    });
    let files = rig.disk.image.lock().files();
    let line = |(path, bytes): (std::path::PathBuf, Vec<u8>)| {
        format!("{} {}\n", path.display(), hex::encode(bytes))
    };
    files.into_iter().filter(|(path, _)| !path.ends_with("reserve")).map(line).collect()
}

#[test]
fn the_golden_folder_opens_whole() {
    let (rig, lake) = rig();
    for (path, bytes) in GOLDEN.lines().filter_map(|line| line.split_once(' ')) {
        rig.disk.image.lock().edit(Path::new(path), |file| *file = hex::decode(bytes).unwrap());
    }
    assert_eq!(engine::verify(&rig.platform, Path::new(DIR), &rig.keys).unwrap().findings, []);
    let letter = rig.snapshot().dead_letters("lake", 0..9).unwrap().next().unwrap().unwrap();
    assert_eq!(letter.record.message, message(0));
    rig.broker.publish(3);
    assert_eq!(rig.drain().duplicates, 3, "the ids were forgotten");
    rig.broker.lock().identifies = Identifies::ByPosition;
    rig.broker.publish(6);
    let status = rig.drain();
    assert_eq!((status.duplicates, status.targets[0].delivered), (8, 8));
    assert_eq!(lake.lock().numbers(), numbers(3..9));
    assert_eq!(lake.lock().states_given.values().min(), Some(&2));
}

/// Salts, nonces and times follow the order of events, which is free to change. What is written
/// under them is not, so files are compared by their kind, version and size.
#[test]
fn this_version_still_writes_the_golden_layout() {
    let layout = |folder: &str| -> Vec<(String, usize)> {
        let files = folder.lines().filter_map(|line| line.split_once(' '));
        let size = |path: &str, bytes: &str| if path.ends_with(".state") { 0 } else { bytes.len() };
        files.map(|(path, bytes)| (bytes[..16].to_owned(), size(path, bytes))).collect()
    };
    let written = write_folder();
    assert_eq!(layout(&written), layout(GOLDEN), "a new format needs a new version:\n{written}");
}
