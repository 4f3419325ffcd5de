use forebay_core::{Message, Passthrough};

use super::*;

const LINES: &str = "one\ntwo\nthree\n";

fn batch() -> Batch {
    let messages = LINES.lines().map(Message::new).collect();
    Batch::in_memory(Mark { batch: 1, next_seq: 3, ..Mark::default() }, messages)
}

async fn writer(path: &Path) -> Box<dyn Writer> {
    let target =
        FileTarget { path: path.to_owned(), form: Arc::new(Passthrough), stalled: Arc::default() };
    target.open(LaneContext::default()).await.unwrap()
}

/// Prepares a batch after `before`, dies with `written` appended, and recovers as a lane does.
async fn after_a_crash(before: &str, written: &str) -> String {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("out.jsonl");
    std::fs::write(&path, before).unwrap();
    let intent = writer(&path).await.prepare(&batch()).await.unwrap().intent;
    std::fs::write(&path, format!("{before}{written}")).unwrap();

    let mut writer = writer(&path).await;
    let pending = Pending { mark: batch().mark(), intent };
    if writer.recover(Some(&pending)).await.unwrap() != Some(pending.mark) {
        writer.prepare(&batch()).await.unwrap();
        writer.commit().await.unwrap();
    }
    std::fs::read_to_string(&path).unwrap()
}

#[tokio::test]
async fn a_batch_cut_at_any_byte_ends_up_in_the_file_once() {
    for cut in 0..=LINES.len() {
        assert_eq!(after_a_crash("old\n", &LINES[..cut]).await, format!("old\n{LINES}"));
    }
}

#[tokio::test]
async fn bytes_that_are_not_ours_are_neither_cut_nor_joined_to_a_line() {
    assert_eq!(after_a_crash("", "theirs").await, format!("theirs\n{LINES}"));
    assert_eq!(after_a_crash("theirs", "\non").await, format!("theirs\n{LINES}"));
}

#[tokio::test]
async fn a_batch_too_large_for_memory_arrives_whole_and_is_recognised() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("out.jsonl");
    let bodies = ["a", "b", "c"].map(|letter| letter.repeat(IN_MEMORY_BYTES * 2 / 3));
    let batch = Batch::in_memory(batch().mark(), bodies.clone().map(Message::new).into());
    let mut first = writer(&path).await;
    let intent = first.prepare(&batch).await.unwrap().intent;
    first.commit().await.unwrap();
    assert!(std::fs::read_to_string(&path).unwrap() == bodies.join("\n") + "\n");
    let pending = Pending { mark: batch.mark(), intent };
    assert_eq!(writer(&path).await.recover(Some(&pending)).await.unwrap(), Some(pending.mark));
}

#[test]
fn an_intent_keeps_its_golden_bytes_and_refuses_a_newer_version() {
    let golden = r#"{"version":1,"offset":4,"size_bytes":14,"crc32":7}"#;
    let intent = Intent::decode(golden.as_bytes()).unwrap().unwrap();
    assert_eq!(serde_json::to_string(&intent).unwrap(), golden);
    assert!(Intent::decode(golden.replacen('1', "2", 1).as_bytes()).is_err());
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_lock_that_fails_is_a_fault() {
    use rustix::fs::{Mode, OFlags};

    let file = tempfile::NamedTempFile::new().unwrap();
    // The kernel refuses to lock a file that is opened so, as a file system without locks does.
    let unlockable = rustix::fs::open(file.path(), OFlags::PATH, Mode::empty()).unwrap();
    let fault = lock(&unlockable.into(), file.path()).await.unwrap_err();
    assert!(fault.message.starts_with(&format!("cannot lock {}", file.path().display())));
}
