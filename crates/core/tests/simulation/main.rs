//! The production engine against a simulated disk, broker, targets and clock.
//!
//! `FOREBAY_SIM_SEEDS=100000` runs more seeds, and `FOREBAY_SIM_FIRST_SEED=N` starts at one that
//! failed. A seed always gives the same run.

#![allow(clippy::unwrap_used)]

mod broker;
mod commands;
mod disk;
mod formats;
mod group;
mod intake;
mod lanes;
mod letters;
mod nodes;
mod random_faults;
mod recovery;
mod restored_targets;
mod rig;
mod target;
mod windowed;
mod windows;
mod world;
