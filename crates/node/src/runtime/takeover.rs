//! The folders that no consumer in the config owns.
//!
//! A consumer's folder has its name. A new folder would read the source from its start, so a
//! consumer that was renamed in the config takes its old folder over.

use std::fs::{self, File};
use std::sync::Arc;

use forebay_core::engine::{ConsumerSpec, Profile};
use forebay_core::units::counted;
use forebay_core::{Notice, blocking};
use forebay_rows::{ConsumerStatus, LaneStatus};
use parking_lot::Mutex;

use super::Node;
use crate::Failure;
use crate::config::{Config, TRIGGER};
use crate::data::DataFolder;
use crate::plan::ConsumerPlan;

/// The first names that are in use. Consumers that start together read them once, if one is new.
pub(super) type FirstNames = Arc<Mutex<Option<Vec<String>>>>;

impl DataFolder {
    /// The folders that no consumer among `names` owns.
    fn unowned(&self, names: &[String]) -> Vec<String> {
        let mut spooled = self.spooled_consumers().unwrap_or_default();
        spooled.retain(|name| !names.contains(name));
        spooled
    }

    /// The profiles that can be read, of the folders that no consumer among `names` owns.
    pub(super) fn profiles(&self, names: &[String]) -> Result<Vec<(String, Profile)>, Failure> {
        let unowned = self.spooled_consumers()?.into_iter().filter(|name| !names.contains(name));
        Ok(unowned.filter_map(|name| self.profile(&name).map(|it| (name, it))).collect())
    }

    /// For each of these consumers, the unowned folders that it would repeat, and so take over if
    /// they started in this order. More than one is ambiguous.
    pub(super) fn takeovers(&self, consumers: &[ConsumerPlan]) -> Vec<Vec<String>> {
        let mut free = None;
        let take = |plan: &ConsumerPlan| {
            if self.has_files(&plan.config.name) {
                return Vec::new();
            }
            let read = || self.profiles(&plan.consumer_names).unwrap_or_default();
            let (free, spec) = (free.get_or_insert_with(read), plan.spec());
            let taken = free.extract_if(.., |(_, profile)| profile.is_continued_by(&spec));
            taken.map(|(name, _)| name).collect()
        };
        consumers.iter().map(take).collect()
    }

    /// The consumer that has left the config, and whose folder this new one would go on with.
    pub fn predecessor(&self, plan: &ConsumerPlan) -> Option<String> {
        let name = &plan.config.name;
        let own = self.has_files(name).then(|| name.clone());
        own.or_else(|| self.takeovers(std::slice::from_ref(plan)).remove(0).pop())
    }

    /// Removes the folder of a consumer that has left the config, unless it still holds anything.
    pub fn forget_consumer(&self, name: &str) -> Result<(), Failure> {
        let status = self.stored_status(name);
        if status.error.is_some() || Self::stranded(name, &status).is_some() {
            return Err(Failure::usage(format!(
                "an earlier consumer `{name}` has left messages that were never delivered; go on \
                 where it stopped, or give those up first"
            )));
        }
        // Moved first, so that a crash leaves no half of a spool under its name.
        let gone = self.dir.join("forgotten");
        let _ = fs::remove_dir_all(&gone);
        let removed =
            fs::rename(self.spool_dir(name), &gone).and_then(|()| fs::remove_dir_all(&gone));
        removed.map_err(|error| self.unusable(&error))
    }

    /// Says what the next `run` will do with the folders of consumers that have left the config.
    pub fn describe_unowned(&self, config: &Config, consumers: &[ConsumerPlan]) -> Vec<String> {
        let (mut lines, mut unowned) = (Vec::new(), self.unowned(&config.consumer_names));
        for (consumer, found) in consumers.iter().zip(self.takeovers(consumers)) {
            let name = &consumer.config.name;
            match &found[..] {
                [] => {}
                [old] => {
                    let pending = self.stored_status(old).spool.undelivered;
                    let pending = counted(pending, "undelivered message");
                    lines.push(format!("note: {}, with {pending}", taking_over(name, old)));
                    unowned.retain(|name| name != old);
                }
                _ => lines.push(format!("warning: {}", ambiguous(name, &found))),
            }
        }
        let stranded = unowned.iter().filter_map(|it| Self::stranded(it, &self.stored_status(it)));
        lines.extend(stranded.map(|notice| format!("warning: {}", notice.message)));
        lines
    }

    /// The notice for an unowned folder that still holds anything.
    pub(super) fn stranded(name: &str, status: &ConsumerStatus) -> Option<Notice> {
        let most = |count: fn(&LaneStatus) -> u64| status.targets.iter().map(count).max();
        let held = [
            (most(|lane| lane.pending), "undelivered message"),
            (most(|lane| lane.dead_letters), "dead letter"),
            (most(|lane| lane.stages.open_windows), "open window"),
            (most(|lane| lane.stages.late_rows_kept), "late row"),
        ];
        let held = held.into_iter().filter_map(|(count, noun)| {
            count.filter(|count| *count > 0).map(|count| counted(count, noun))
        });
        let held = held.reduce(|all, more| format!("{all}, {more}"))?;
        let remedy = match name {
            TRIGGER => "Put [trigger] back".to_owned(),
            _ => format!(
                "If it was renamed, and `forebay check` names no consumer that takes it over, run \
                 `forebay rename {name} NEW`. Else put it back"
            ),
        };
        let message = format!(
            "`{name}` is not in the config, and its spool holds {held}. {remedy}, or give them up \
             with `forebay lane skip`, `forebay dead-letters drop` and `forebay late-rows drop`"
        );
        Some(Notice::new("stranded", message))
    }

    /// `None` also if the spool cannot be read; the commands that open it say why.
    pub(super) fn profile(&self, consumer: &str) -> Option<Profile> {
        let keys = self.keys().ok()?;
        Profile::read(&crate::data::platform(), &self.spool_dir(consumer), &keys).ok()?
    }

    pub(super) fn move_consumer(&self, old: &str, new: &str) -> Result<(), Failure> {
        self.open_spool(old)?.rename(old, new)?;
        let (from, to) = (self.spool_dir(old), self.spool_dir(new));
        let moved = || {
            if to.exists() {
                fs::remove_dir_all(&to)?;
            }
            fs::rename(&from, &to)?;
            to.parent().map_or(Ok(()), |consumers| File::open(consumers)?.sync_all())
        };
        moved().map_err(|error| self.unusable(&error))
    }

    /// A renamed consumer keeps its first name at the broker, so a new one may not take that too:
    /// the two would share one Kafka group, and each get half of the messages.
    pub(super) fn with_free_first_name(
        &self,
        mut spec: ConsumerSpec,
        taken: &FirstNames,
    ) -> ConsumerSpec {
        if self.has_files(&spec.name) {
            return spec;
        }
        let mut taken = taken.lock();
        let taken = taken.get_or_insert_with(|| {
            let profiles = self.profiles(&[]).unwrap_or_default();
            profiles.iter().filter_map(|(_, it)| it.first_name().map(Into::into)).collect()
        });
        for number in 2.. {
            if !taken.contains(&spec.first_name) {
                break;
            }
            spec.first_name = format!("{}-{number}", spec.name);
        }
        taken.push(spec.first_name.clone());
        spec
    }
}

impl Node {
    /// Gives a consumer that was renamed in the config alone the folder that it had.
    pub(super) async fn follow_rename(&self, plan: &ConsumerPlan) -> Result<(), Failure> {
        let new = &plan.config.name;
        let found = blocking(|| self.folder.takeovers(std::slice::from_ref(plan)).concat());
        let [old] = &found[..] else {
            return found.first().map_or(Ok(()), |_| Err(Failure::runtime(ambiguous(new, &found))));
        };
        self.stop(old).await;
        self.slots.lock().shift_remove(old);
        blocking(|| {
            self.folder.set_stopped(new, self.folder.is_stopped(old))?;
            self.folder.move_consumer(old, new)?;
            self.folder.set_stopped(old, false)
        })?;
        tracing::info!("{}", taking_over(new, old));
        Ok(())
    }

    /// Looks again at the folders that no consumer owns.
    pub(super) fn note_stranded(&self) {
        let names: Vec<String> = self.slots.lock().keys().cloned().collect();
        let stranded = |name: String| {
            let notice = DataFolder::stranded(&name, &self.folder.stored_status(&name))?;
            Some((name, notice.message))
        };
        let found =
            blocking(|| self.folder.unowned(&names).into_iter().filter_map(stranded).collect());
        self.notices.set_all("stranded", found);
    }
}

fn taking_over(new: &str, old: &str) -> String {
    format!(
        "`{new}` takes over the spool and lanes of `{old}`, which has left the config and had the \
         same source and target"
    )
}

fn ambiguous(new: &str, found: &[String]) -> String {
    format!(
        "`{}` have left the config, and had the source and a target of `{new}`. Say which it was \
         with `forebay rename OLD {new}`, or remove their folders from the data folder",
        found.join("` and `")
    )
}
