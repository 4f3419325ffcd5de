//! How the watermark follows partitions, and rows that leap ahead.

use std::time::Duration;

use forebay_core::{Backlog, Batch, Mark, Message, PartitionId, Record, Timestamp};

use super::{COUNT, EVENT, Lane, at, keys};
use crate::testing::spec;

const HOUR: i64 = 3_600_000;

fn behind(streams: &[&str]) -> Option<Backlog> {
    Some(streams.iter().map(|it| PartitionId::of(it)).collect())
}

/// A stream whose name ends in `.` had the source's last message there.
fn batch(rows: &[(&str, i64)], backlog: Option<Backlog>) -> Batch {
    let record = |(seq, &(stream, ms)): (u64, &(&str, i64))| Record {
        partition: PartitionId::of(stream.trim_end_matches('.')),
        ends_backlog: stream.ends_with('.'),
        ..Record::new(seq, Timestamp::now(), Message::new(at(ms).to_string()), None)
    };
    let records = (0..).zip(rows).map(record).collect();
    Batch::of_records(Mark::default(), records).with_source(backlog, Duration::ZERO)
}

/// The watermark after each batch. Before each, the lane restarts and abandons one attempt.
fn watermarks(lane: &mut Lane, watermark: &str, batches: &[Batch]) -> Vec<i64> {
    let step = |batch: &Batch| {
        lane.spec = spec(&keys(watermark, COUNT));
        let abandoned =
            lane.prepare_batch(batch.clone()).unwrap().0.outcome.stages[super::STAGE].clone();
        lane.deliver_batch(batch.clone());
        assert_eq!(abandoned.changes, lane.windows.changes);
        lane.facts.watermark.map_or(0, |it| it.as_micros() / 1000)
    };
    batches.iter().map(step).collect()
}

fn lane() -> Lane {
    Lane::new(&keys(EVENT, COUNT))
}

#[test]
fn the_watermark_follows_the_slowest_partition_that_is_behind_and_then_the_newest_row() {
    let (mut lane, batches) = (
        lane(),
        [
            batch(&[("a", 1000), ("a", 90_000)], behind(&["b", "c"])),
            batch(&[("b", 2000), ("b", 50_000)], behind(&["b", "c"])),
            batch(&[("c", 3000), ("c", 20_000)], behind(&["b", "c"])),
            batch(&[("c", 30_000)], Some(Backlog::Unknown)),
            batch(&[], behind(&["b"])),
            batch(&[], behind(&[])),
        ],
    );
    assert_eq!(watermarks(&mut lane, EVENT, &batches[..5]), [0, 0, 20_000, 20_000, 50_000]);
    assert!(lane.facts.waits_for_backlog);
    assert_eq!(watermarks(&mut lane, EVENT, &batches[5..]), [90_000]);
    assert!(!lane.facts.waits_for_backlog && lane.late.is_empty());
}

#[test]
fn a_moment_without_a_backlog_inside_a_batch_counts() {
    let batch = batch(&[("a", 1000), ("b.", 40_000), ("a", 70_000)], behind(&["c"]));
    assert_eq!(watermarks(&mut lane(), EVENT, &[batch]), [40_000]);
}

#[test]
fn replayed_dead_letters_move_only_a_watermark_that_is_not_waiting() {
    let batches = [
        batch(&[("a", 10_000)], None),
        batch(&[("a", 50_000)], behind(&["b"])),
        batch(&[("a", 60_000)], None),
        batch(&[("b", 11_000)], behind(&[])),
    ];
    assert_eq!(watermarks(&mut lane(), EVENT, &batches), [10_000, 10_000, 10_000, 60_000]);
}

#[test]
fn a_reset_or_a_rewind_forgets_how_far_the_partitions_had_come() {
    for is_reset in [true, false] {
        let mut lane = lane();
        watermarks(&mut lane, EVENT, &[batch(&[("a", 90_000), ("b", 50_000)], behind(&["b"]))]);
        match is_reset {
            true => lane.facts.watermark = None,
            false => lane.facts.must_set_aside = true,
        }
        let again = batch(&[("a", 51_000)], behind(&[]));
        assert_eq!(watermarks(&mut lane, EVENT, &[again]), [51_000]);
    }
}

#[test]
fn without_wait_for_backlog_the_newest_row_decides() {
    let batch = batch(&[("a", 9000)], Some(Backlog::Unknown));
    assert_eq!(watermarks(&mut lane(), "column = 't', wait_for_backlog = false", &[batch]), [9000]);
}

#[test]
fn a_leap_moves_the_watermark_only_if_the_next_rows_keep_up() {
    let batches = [
        batch(&[("a", 1000), ("a", 900 * HOUR), ("a", 2000)], behind(&["a"])),
        batch(&[("a", 800 * HOUR)], behind(&["a"])),
        batch(&[("a", 3000), ("a", 48 * HOUR)], behind(&["a"])),
        batch(&[("a", 48 * HOUR + 1)], behind(&["a"])),
        batch(&[("a", 96 * HOUR)], behind(&[])),
        batch(&[("a", 96 * HOUR + 1)], behind(&[])),
    ];
    let mut believing = lane();
    let off = watermarks(&mut believing, "column = 't', max_future = 'off'", &batches[..1]);
    assert_eq!(off, [900 * HOUR]);
    let mut lane = lane();
    let expected = [2000, 2000, 3000, 48 * HOUR + 1, 48 * HOUR + 1, 96 * HOUR + 1];
    assert_eq!(watermarks(&mut lane, EVENT, &batches), expected);
    assert_eq!(lane.reasons(), [""; 0]);
}

#[test]
fn a_wrong_date_in_a_partitions_last_row_makes_no_later_row_late() {
    let wrong = 900 * HOUR;
    let in_one = vec![batch(&[("a", 1000), ("a", 20_000), ("a", wrong)], behind(&[]))];
    let in_its_own = vec![batch(&[("a", 20_000), ("b", wrong), ("c", 2 * wrong)], behind(&[]))];
    let while_waiting = vec![
        batch(&[("a", 1000), ("a", wrong)], behind(&["b"])),
        batch(&[("b", 20_000)], behind(&[])),
    ];
    for mut batches in [in_one, in_its_own, while_waiting] {
        batches.push(batch(&[("a", 30_000)], behind(&[])));
        let mut lane = lane();
        assert!(watermarks(&mut lane, EVENT, &batches).ends_with(&[20_000, 30_000]));
        assert_eq!(lane.reasons(), [""; 0]);
    }
}

#[test]
fn a_leap_in_a_last_row_is_believed_if_another_partition_or_its_arrival_bears_it_out() {
    let together = batch(&[("a", 1000), ("a", 9 * HOUR), ("b", 9 * HOUR + 1)], behind(&[]));
    assert_eq!(watermarks(&mut lane(), EVENT, &[together]), [9 * HOUR + 1]);
    let just_now = Timestamp::now().as_micros() / 1000 - 1000;
    let live = batch(&[("a", 1000), ("a", 2000), ("a", just_now)], behind(&[]));
    assert_eq!(watermarks(&mut lane(), EVENT, &[live]), [just_now]);
}

#[test]
fn rows_that_are_days_apart_are_all_believed() {
    let days: Vec<_> = (1..=100).map(|day| ("a", day * 24 * HOUR)).collect();
    assert_eq!(watermarks(&mut lane(), EVENT, &[batch(&days, behind(&[]))]), [2400 * HOUR]);
}

#[test]
fn idle_waits_for_a_source_that_is_connected_and_quiet() {
    let mut lane = Lane::new(&keys("column = 't', idle = '5m'", COUNT));
    lane.deliver(&[at(1000)]);
    lane.now_us += 600_000_000;
    let quiet_for = |seconds| batch(&[], None).with_source(None, Duration::from_secs(seconds));
    let outcome = lane.deliver_batch(quiet_for(20)).outcome;
    let later = Timestamp::from_micros(lane.now_us + 40_000_000);
    assert_eq!((outcome.rows, outcome.wake_at), (0, Some(later)));
    assert_eq!(lane.deliver_batch(quiet_for(60)).rows.len(), 1);
}

#[test]
fn a_waiting_watermark_keeps_its_golden_header_and_version_1_is_still_read() {
    let mut lane = lane();
    lane.deliver_batch(batch(&[("a", 5), ("b", 2), ("b", 9 * HOUR)], behind(&["b"])));
    let header = r#""event_time":{"furthest":32400000000,"newest":5000,"partitions":{"5357375904281011006":{"newest":2000,"unjudged":[32400000000]}}}"#;
    assert!(String::from_utf8_lossy(&lane.windows.changes).contains(header));

    let mut lane = self::lane();
    lane.deliver(&[at(1)]);
    lane.windows.changes = [&[1], &lane.windows.changes[1..]].concat().into();
    assert_eq!(lane.deliver(&[at(2), at(10_000)]).rows[0]["n"], 2);
}

#[test]
fn a_batch_that_overfills_the_state_asks_to_be_halved_and_leaves_no_trace() {
    let mut lane = Lane::new(&keys(EVENT, &format!("{COUNT}, max_state = '4KiB'")));
    lane.deliver(&[at(1)]);
    let many: Vec<_> = (0..20).map(|window| at(window * 10_000)).collect();
    assert!(lane.prepare(&many).err().unwrap().is_too_large);
    assert_eq!(lane.deliver(&many[..2]).rows[0]["n"], 2);
}
