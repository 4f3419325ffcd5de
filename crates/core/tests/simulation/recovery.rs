//! Starting again on a folder that was torn, damaged, restored, or written by someone else.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::Duration;

use forebay_core::engine::{self, ConsumerState, Keyring, MasterKey, Report, SpoolError};
use forebay_core::{BatchPolicy, Guarantee};
use forebay_spool::Disk;

use crate::broker::Identifies;
use crate::rig::{DIR, Rig, numbers, seconds};

fn frame_offsets(segment: &[u8]) -> Vec<usize> {
    (0..segment.len()).filter(|at| segment[*at..].starts_with(b"FBFR")).collect()
}

fn verify(rig: &Rig) -> Result<Report, SpoolError> {
    engine::verify(&rig.platform, Path::new(DIR), &rig.keys)
}

fn repair(rig: &Rig) -> Result<Report, SpoolError> {
    engine::repair(&rig.platform, Path::new(DIR), &rig.keys)
}

fn lost_seqs(report: Report) -> Vec<(u64, u64)> {
    report.findings.into_iter().filter_map(|it| it.lost_seqs).map(|it| (it.start, it.end)).collect()
}

fn flip_frame(rig: &Rig, segment: &Path, frame: usize, offset: usize) {
    rig.disk.image.lock().edit(segment, |bytes| {
        let at = frame_offsets(bytes)[frame] + offset;
        bytes[at] ^= 1;
    });
}

/// Why the consumer does not start. Finding that out must change no file.
fn refusal(rig: &Rig) -> SpoolError {
    let before = rig.disk.image.lock().files();
    let error = rig.open().err().expect("it opened");
    assert!(before == rig.disk.image.lock().files(), "a file changed");
    error
}

#[test]
fn a_last_frame_cut_at_any_byte_is_set_aside_and_every_acknowledged_message_arrives() {
    let (rig, lake) = Rig::with_lake();
    rig.spool_one_by_one(&lake, 101);
    let segment = rig.segments().remove(0);
    let image = rig.disk.image.lock().clone();
    let whole = image.files().remove(&segment).unwrap();
    let start = frame_offsets(&whole)[100];
    let end = whole.iter().rposition(|byte| *byte != 0).unwrap();
    for (cut, zero_filled) in (start..end).flat_map(|cut| [(cut, false), (cut, true)]) {
        *rig.disk.image.lock() = image.clone();
        rig.disk.image.lock().edit(&segment, |bytes| {
            bytes.truncate(cut);
            bytes.resize(if zero_filled { whole.len() } else { cut }, 0);
        });
        rig.broker.lock().acked.remove(&100);
        lake.lock().batches.clear();
        let torn = whole[start..cut].iter().rposition(|byte| *byte != 0).map_or(0, |last| last + 1);
        let report = verify(&rig).unwrap();
        assert_eq!((report.torn_bytes, report.findings), (torn as u64, vec![]));
        rig.drain();
        assert_eq!(lake.lock().numbers(), numbers(0..101), "cut at {cut}");
    }
}

#[test]
fn no_two_starts_write_under_one_key() {
    let (rig, lake) = Rig::with_lake();
    (0..5).for_each(|_| rig.spool_one_by_one(&lake, 2));
    let files = rig.disk.image.lock().files();
    let salts: BTreeSet<_> = rig.segments().iter().map(|path| &files[path][24..56]).collect();
    assert_eq!((rig.segments().len(), salts.len()), (5, 5));
}

#[test]
fn a_damaged_record_halts_and_repair_gives_up_that_record_alone() {
    for (offset, is_sealed) in [(5, false), (70, false), (5, true), (70, true)] {
        let (rig, lake) = Rig::with_lake();
        rig.spool_one_by_one(&lake, 100);
        rig.spool_one_by_one(&lake, usize::from(is_sealed));
        let total = rig.broker.lock().published;
        flip_frame(&rig, &rig.segments()[0], 39, offset);
        let why = if is_sealed {
            let status = rig.run_and_kill(seconds(5));
            assert_eq!(status.state, ConsumerState::Halted);
            status.error.unwrap().message
        } else {
            refusal(&rig).to_string()
        };
        assert!(why.contains(".seg is damaged at byte") && why.contains("spool repair"), "{why}");
        assert_eq!(lost_seqs(verify(&rig).unwrap()), [(39, 40)]);
        assert_eq!(lost_seqs(repair(&rig).unwrap()), [(39, 40)]);
        let status = rig.drain();
        assert_eq!(lake.lock().numbers(), [numbers(0..39), numbers(40..total)].concat());
        assert_eq!(status.targets[0].lost, 1);
        assert!(status.spool.actions[0].what.contains("messages 39 to 39"));
    }
}

#[test]
fn damage_to_the_last_frame_after_a_clean_stop_is_not_taken_for_a_torn_write() {
    let (rig, lake) = Rig::with_lake();
    rig.spool_one_by_one(&lake, 3);
    lake.lock().is_down = true;
    rig.live(async {
        let consumer = rig.start().unwrap();
        consumer.stop().await
    });
    flip_frame(&rig, &rig.segments()[0], 2, 70);
    assert_eq!(lost_seqs(verify(&rig).unwrap()), [(2, 3)]);
}

#[test]
fn a_missing_segment_is_damage() {
    for missing in 0..3 {
        let (rig, lake) = Rig::with_lake();
        (0..4).for_each(|_| rig.spool_one_by_one(&lake, 2));
        rig.disk.remove(&rig.segments()[missing]).unwrap();
        let first = 2 * missing as u64;
        assert_eq!(lost_seqs(repair(&rig).unwrap()), [(first, first + 2)]);
        assert_eq!(rig.drain().targets[0].lost, 2);
        assert_eq!(lake.lock().numbers().len(), 6);
    }
}

#[test]
fn a_wrong_key_is_named_and_changes_no_file() {
    let (mut rig, lake) = Rig::with_lake();
    rig.spool_one_by_one(&lake, 3);
    rig.keys = Keyring::new(MasterKey::generate(&rig.platform.env));
    assert!(matches!(refusal(&rig), SpoolError::WrongKey { .. }));
    assert!(matches!(verify(&rig), Err(SpoolError::WrongKey { .. })));
    assert!(matches!(repair(&rig), Err(SpoolError::WrongKey { .. })));
}

#[test]
fn a_newer_version_of_any_file_is_named_and_changes_no_file() {
    let (rig, lake) = Rig::with_lake();
    rig.spool_one_by_one(&lake, 3);
    let image = rig.disk.image.lock().clone();
    let is_read = |path: &Path| !path.ends_with("reserve") && !path.ends_with("key.copy");
    for path in image.files().keys().filter(|path| is_read(path)) {
        *rig.disk.image.lock() = image.clone();
        rig.disk.image.lock().edit(path, |bytes| bytes[4..8].copy_from_slice(&[2, 0, !2, !0]));
        assert!(matches!(refusal(&rig), SpoolError::NewerVersion { found: 2, .. }), "{path:?}");
        assert!(matches!(repair(&rig), Err(SpoolError::NewerVersion { .. })), "{path:?}");
    }
}

#[test]
fn after_a_rotation_only_the_new_key_opens_the_backlog() {
    let (mut rig, lake) = Rig::with_lake();
    rig.spool_one_by_one(&lake, 3);
    let new = MasterKey::generate(&rig.platform.env);
    rig.rewrap(&rig.keys.rotated_to(new.clone())).unwrap();
    assert!(matches!(refusal(&rig), SpoolError::WrongKey { .. }));
    rig.keys = Keyring::new(new);
    rig.drain();
    assert_eq!(lake.lock().numbers(), numbers(0..3));
}

#[test]
fn a_position_beyond_the_spools_end_is_named_and_skips_no_new_message() {
    let (rig, lake) = Rig::with_lake();
    rig.broker.publish(10);
    rig.run_and_kill(seconds(1));
    let segment = rig.segments().remove(0);
    rig.disk.image.lock().edit(&segment, |bytes| bytes.truncate(60));
    let why = refusal(&rig).to_string();
    assert!(why.contains("ends at entry 0, but a saved position is at 10"), "{why}");
    repair(&rig).unwrap();
    rig.broker.publish(5);
    assert_eq!(rig.drain().targets[0].lost, 0);
    assert_eq!(lake.lock().numbers(), numbers(0..15));
}

#[test]
fn a_folder_restored_under_a_newer_target_halts_its_lane_until_it_is_forked() {
    let (rig, lake) = Rig::with_lake();
    rig.broker.publish(5);
    rig.drain();
    let backup = rig.disk.image.lock().clone();
    rig.broker.publish(5);
    rig.drain();
    *rig.disk.image.lock() = backup;
    rig.broker.publish(5);
    let lane = rig.run_and_kill(seconds(30)).targets.remove(0);
    assert!(
        lane.error.is_some_and(|it| it.needs_action && it.message.contains("spool fork orders"))
    );
    assert_eq!((lane.pending, lake.lock().numbers()), (5, numbers(0..10)));
    rig.open().unwrap().fork().unwrap();
    rig.drain();
    assert_eq!(lake.lock().numbers(), numbers(0..15));
}

#[test]
fn segment_numbers_pass_the_limits_of_16_and_32_bits() {
    for first in [65_533u64, (1 << 32) - 2] {
        let (rig, lake) = Rig::with_lake();
        rig.spool_one_by_one(&lake, 1);
        let old = rig.segments().remove(0);
        rig.disk.rename(&old, &old.with_file_name(format!("{first:020}-{:020}.seg", 0))).unwrap();
        (0..5).for_each(|_| rig.spool_one_by_one(&lake, 1));
        assert!(rig.segments()[5].ends_with(format!("{:020}-{:020}.seg", first + 5, 5)));
        rig.drain();
        assert_eq!(lake.lock().numbers(), numbers(0..6));
    }
}

#[test]
fn a_start_reads_no_more_of_a_long_backlog_than_of_a_short_one() {
    let bytes_read_by_a_start = |segments: usize| {
        let (mut rig, lake) = Rig::with_lake();
        rig.broker.lock().identifies = Identifies::Never;
        (0..segments).for_each(|_| rig.spool_one_by_one(&lake, 5));
        rig.disk.image.lock().bytes_read = 0;
        lake.lock().is_down = true;
        rig.spec.lanes[0].batch =
            Some(BatchPolicy { messages: 5, bytes: 1 << 20, ttl: seconds(1) });
        let status = rig.run_and_kill(Duration::from_millis(10));
        assert_eq!(status.targets[0].accepted, 5 * segments as u64);
        rig.disk.image.lock().bytes_read
    };
    assert!(bytes_read_by_a_start(200) < bytes_read_by_a_start(2) + 100);
}

#[test]
fn a_second_process_is_refused() {
    let (rig, _) = Rig::with_lake();
    let _first = rig.open().unwrap();
    assert!(matches!(rig.open(), Err(SpoolError::Locked { .. })));
}

#[test]
fn repair_revives_no_lane_that_a_crash_left_half_made() {
    let mut half_made = 0;
    for (seed, steps) in (0..4).flat_map(|seed| (0..40).map(move |steps| (seed, steps))) {
        let mut rig = Rig::new(seed);
        let lake = rig.add_lane("lake", Guarantee::ExactlyOnce);
        // No batch is due, so no later write happens to sync the folder.
        rig.spec.lanes[0].batch =
            Some(BatchPolicy { messages: 1000, bytes: 1 << 20, ttl: seconds(60) });
        let lane_documents = || {
            let files = rig.disk.image.lock().files().into_keys();
            let names = files.map(|path| path.to_str().unwrap().to_owned());
            Vec::from_iter(names.filter(|it| it.contains("/lane-") && it.ends_with(".state")))
        };
        rig.world.lock().steps_to_live = Some(steps);
        rig.live(async { drop(rig.start()) });
        let first = lane_documents();
        rig.spool_one_by_one(&lake, 3);
        half_made += usize::from(!first.is_empty() && first != lane_documents());

        rig.disk.cut_power();
        rig.disk.image.lock().edit(&Path::new(DIR).join("spool.state"), |bytes| bytes[20] ^= 1);
        repair(&rig).unwrap();
        assert_eq!(rig.drain().targets.len(), 1, "seed {seed}, killed at step {steps}");
        assert_eq!(lake.lock().numbers(), numbers(0..3));
    }
    assert!(half_made > 0, "no kill came between making the lane and listing it");
}
