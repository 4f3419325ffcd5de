//! A windowed lane under random faults, skips and forks: each window once, and each message in
//! one place.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::time::Duration;

use forebay_core::engine::{self, ConsumerState, LaneCommand, LaneStatus, LockedSpool, SpoolError};
use forebay_core::{BatchPolicy, Guarantee};
use tokio::time::sleep;

use crate::broker::{CLEAR_TEXT, number_of};
use crate::random_faults::setting;
use crate::rig::{DIR, Rig, checked, execute_live, seconds};
use crate::target::Sink;
use crate::windowed::{STAGE, late_number};

pub const LANE: &str = "totals";

pub fn rig_with_windows(seed: u64) -> (Rig, Sink) {
    let mut rig = Rig::new(seed);
    let sink = rig.add_lane(LANE, Guarantee::ExactlyOnce);
    sink.lock().has_windows = true;
    (rig, sink)
}

fn late_numbers(rig: &Rig) -> Vec<usize> {
    let rows = rig.snapshot().set_aside_rows(LANE, 0..u64::MAX).unwrap();
    rows.map(|row| late_number(row.unwrap().record.message.body.as_deref().unwrap())).collect()
}

/// Every message is in one window, is one late row or dead letter, or is counted as given up.
fn check(rig: &Rig, sink: &Sink, lane: &LaneStatus, dropped_late: &[usize]) {
    let closed = sink.lock().closed_windows.clone();
    let open = sink.lock().open_windows.clone();
    assert!(closed.is_sorted_by(|one, next| one.0 < next.0), "a window repeats: {closed:?}");
    assert_eq!(
        (lane.rows, lane.stages.summaries[STAGE].open),
        (closed.len() as u64, open.len() as u64)
    );
    let late = [&late_numbers(rig), dropped_late].concat();
    assert_eq!(lane.stages.set_aside, late.len() as u64);
    let mut placed: Vec<usize> = closed.into_iter().chain(open).flat_map(|it| it.1).collect();
    placed.extend(late);
    assert_eq!(lane.delivered, placed.len() as u64);
    let letters = rig.snapshot().dead_letters(LANE, 0..u64::MAX).unwrap();
    placed.extend(letters.map(|letter| number_of(&letter.unwrap().record.message)));
    placed.sort_unstable();
    assert!(placed.is_sorted_by(|one, next| one < next), "a message counts twice: {placed:?}");
    assert_eq!(placed.len() as u64 + lane.discarded, rig.broker.lock().published as u64);
}

fn live_through_faults(rig: &Rig, sink: &Sink, takes_commands: bool) {
    let world = &rig.world;
    let (service, disk) = (world.pick(&[0.001, 0.05]), world.pick(&[0.0, 0.0, 0.03]));
    let steps = world.chance(0.85).then(|| world.below(world.pick(&[60, 200, 500])) as u32);
    let capacity_bytes = rig.disk.image.lock().used_bytes() + world.below(1500);
    rig.disk.image.lock().capacity_bytes = world.chance(0.1).then_some(capacity_bytes);
    sink.lock().is_down = world.chance(0.1);
    let mut chance = world.lock();
    (chance.service_fault_rate, chance.disk_fault_rate) = (service, disk);
    chance.steps_to_live = steps;
    drop(chance);
    rig.live(async {
        let consumer = match rig.start() {
            Ok(consumer) => consumer,
            Err(SpoolError::Io { .. }) => return,
            Err(error) => return assert!(world.lock().is_dead, "it does not start: {error}"),
        };
        for _ in 0..world.below(6) {
            rig.broker.publish(world.below(12));
            sleep(Duration::from_millis(world.pick(&[1, 20, 300, 1500]))).await;
            if takes_commands && world.chance(0.25) {
                let commands = [LaneCommand::ReplayDeadLetters(None), LaneCommand::Skip];
                execute_live(&consumer, LANE, commands[world.below(2)].clone()).await;
            }
            let status = checked(consumer.status());
            assert_ne!(status.state, ConsumerState::Halted, "{:?}", status.error);
        }
    });
    let mut chance = world.lock();
    (chance.service_fault_rate, chance.disk_fault_rate) = (0.0, 0.0);
    drop(chance);
    rig.disk.image.lock().capacity_bytes = None;
    if world.chance(0.5) {
        rig.disk.cut_power();
    }
}

/// What an operator may do between two lives. It returns the late rows that were dropped.
fn operate(rig: &Rig, spool: &mut LockedSpool) -> Vec<usize> {
    match rig.world.below(8) {
        0 => _ = spool.fork().unwrap(),
        1 => _ = spool.execute(LANE, LaneCommand::Skip).unwrap(),
        2 => _ = spool.execute(LANE, LaneCommand::ReplayDeadLetters(None)).unwrap(),
        3 => {
            let dropped = late_numbers(rig);
            assert_eq!(
                spool.execute(LANE, LaneCommand::DropSetAside { last_id: u64::MAX }).unwrap(),
                dropped.len() as u64
            );
            return dropped;
        }
        _ => {}
    }
    Vec::new()
}

fn play(seed: u64, takes_commands: bool) {
    let (mut rig, sink) = rig_with_windows(seed);
    let world = rig.world.clone();
    let (messages, ttl) = (world.pick(&[2, 7, 1000]), world.pick(&[0, 30, 700]));
    rig.spec.lanes[0].batch =
        Some(BatchPolicy { messages, bytes: 1 << 20, ttl: Duration::from_millis(ttl) });
    rig.spec.spool_max_bytes = world.pick(&[2048, 16384]);
    let mut content = sink.lock();
    content.late_every = world.chance(0.7).then_some(3);
    content.rejects_every = world.chance(0.4).then_some(7);
    content.max_messages = world.chance(0.3).then_some(3);
    drop(content);
    let mut dropped_late = Vec::new();
    for _ in 0..3 + world.below(8) {
        live_through_faults(&rig, &sink, takes_commands);
        let mut spool = rig.open().unwrap();
        spool.assign_lanes(&rig.spec.lanes).unwrap();
        dropped_late.extend(operate(&rig, &mut spool));
    }
    (sink.lock().is_down, rig.spec.spool_max_bytes) = (false, 1 << 18);
    rig.broker.publish(1);
    check(&rig, &sink, &rig.drain().targets[0], &dropped_late);
    rig.disk.cut_power();
    assert_eq!(engine::verify(&rig.platform, Path::new(DIR), &rig.keys).unwrap().findings, []);
    for (path, bytes) in rig.disk.image.lock().files() {
        assert!(!String::from_utf8_lossy(&bytes).contains(CLEAR_TEXT), "clear text in {path:?}");
    }
}

#[test]
fn a_failure_to_free_a_plans_letters_does_not_bring_that_plan_back() {
    play(13_751, false);
}

#[test]
fn no_seed_repeats_a_window_or_misplaces_a_row() {
    let first = setting("FOREBAY_SIM_FIRST_SEED", 0);
    for seed in first..first + setting("FOREBAY_SIM_SEEDS", 3000) / 3 {
        let played = catch_unwind(AssertUnwindSafe(|| play(seed, seed % 2 == 1)));
        assert!(played.is_ok(), "run again with FOREBAY_SIM_FIRST_SEED={seed}");
    }
}

#[test]
fn a_skip_or_a_fork_after_a_crash_in_mid_commit_repeats_no_window() {
    let changes: [fn(&mut LockedSpool); 2] = [
        |spool| _ = spool.execute(LANE, LaneCommand::Skip).unwrap(),
        |spool| _ = spool.fork().unwrap(),
    ];
    for change in changes {
        let (rig, sink) = rig_with_windows(1);
        rig.broker.publish(3);
        rig.drain();
        let life = rig.live(async {
            let _consumer = rig.start().unwrap();
            // A windowed lane starts with an empty batch, which must not be the one that dies.
            sleep(seconds(1)).await;
            sink.lock().kills_after_commit = true;
            rig.broker.publish(4);
            sleep(seconds(10)).await;
        });
        assert!(life.is_none());
        assert_eq!(sink.lock().closed_windows.len(), 1, "the crash must follow a closed window");
        change(&mut rig.open().unwrap());
        rig.broker.publish(4);
        let lane = rig.drain().targets.remove(0);
        assert_eq!(
            sink.lock().closed_windows,
            [(0, vec![0, 1, 2, 3, 4]), (1, vec![5, 6, 7, 8, 9])]
        );
        assert_eq!((lane.delivered, lane.discarded), (11, 0));
    }
}
