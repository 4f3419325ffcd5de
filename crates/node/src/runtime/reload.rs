//! Brings the node in line with a config: on SIGHUP, and after each edit through the API.
//!
//! The whole config is validated first, so an invalid one changes nothing. A consumer is restarted
//! only if something that it is made from has changed.

use std::{sync::Arc, sync::atomic::Ordering};

use forebay_core::blocking;
use forebay_jobs::Setup;
use futures::future::join_all;
use indexmap::{IndexMap, IndexSet};
use schemars::JsonSchema;
use serde::Serialize;
use tokio::signal::unix::Signal;

use super::{Node, Slot};
use crate::config::{Config, TRIGGER};
use crate::plan::{ConsumerPlan, jobs};
use crate::{Failure, plan};

/// While it is held, no other request is carried out.
pub struct Turn<'a> {
    pub(super) node: &'a Node,
    _held: tokio::sync::MutexGuard<'a, ()>,
}

/// A valid config, ready to be applied.
pub struct Reload {
    names: Vec<String>,
    /// A consumer has one if its references can be looked up here.
    plans: Vec<ConsumerPlan>,
    edited: Option<String>,
    jobs: Arc<Setup>,
    changes_server: bool,
    changes_memory_limit: bool,
}

#[derive(Default, Serialize, JsonSchema)]
pub struct Changes {
    started: Vec<String>,
    restarted: Vec<String>,
    stopped: Vec<String>,
    /// Keys that have no effect, and consumers that could not start.
    pub warnings: Vec<String>,
    #[serde(skip)]
    has_failed: bool,
}

impl Node {
    pub async fn take_turn(&self) -> Result<Turn<'_>, Failure> {
        let held = self.turn.lock().await;
        if self.is_closed.load(Ordering::Relaxed) {
            return Err(Failure::runtime("Forebay is stopping; try again"));
        }
        Ok(Turn { node: self, _held: held })
    }

    pub fn is_running(&self, name: &str) -> bool {
        self.slots.lock().get(name).is_some_and(|slot| slot.running.is_some())
    }

    /// Reloads at each signal.
    pub async fn reload_on(self: Arc<Self>, mut hangups: Signal) {
        while hangups.recv().await.is_some() {
            let Ok(turn) = self.take_turn().await else { return };
            // `reload` raises a notice if it fails.
            if let Ok(Changes { started, restarted, stopped, .. }) = turn.reload().await {
                tracing::info!(
                    "reloaded the config: started {started:?}, restarted {restarted:?}, stopped {stopped:?}"
                );
            }
        }
    }

    /// The consumers that a reload would change, since the config is not what they were made from.
    pub fn outdated(&self, config: &Config) -> Vec<String> {
        let running: IndexMap<String, Option<u64>> = {
            let slots = self.slots.lock();
            let fingerprint = |slot: &Slot| slot.plan.as_ref().map(|plan| plan.fingerprint);
            slots.iter().map(|(name, slot)| (name.clone(), fingerprint(slot))).collect()
        };
        let differs =
            |name: &&String| match (running.get(*name), config.consumer_names.contains(name)) {
                (Some(Some(ours)), true) => {
                    !config.consumer(name).is_ok_and(|it| config.fingerprint(&it) == *ours)
                }
                (Some(None), true) => config.is_enabled(name) && self.would_run(name),
                _ => true,
            };
        let names = IndexSet::<&String>::from_iter(running.keys().chain(&config.consumer_names));
        names.into_iter().filter(differs).cloned().collect()
    }

    /// Whether an enabled consumer should run in this process.
    fn would_run(&self, name: &str) -> bool {
        let is_chosen = self.only.is_empty()
            || self.only.iter().any(|it| it == name)
            || self.slots.lock().get(name).is_some_and(|slot| slot.is_wanted);
        is_chosen && !self.folder.is_stopped(name)
    }
}

impl Changes {
    /// What a reload did, for whoever asked. It is a failure if a consumer could not start.
    pub(super) fn report(self) -> Result<String, Failure> {
        let lists =
            [("Started", self.started), ("Restarted", self.restarted), ("Stopped", self.stopped)];
        let mut lines = vec!["Reloaded the config.".to_owned()];
        for (verb, names) in lists.iter().filter(|(_, names)| !names.is_empty()) {
            lines.push(format!("{verb}: {}", names.join(", ")));
        }
        if lines.len() == 1 {
            lines.push("No consumer has changed.".into());
        }
        lines.extend(self.warnings.iter().map(|warning| format!("warning: {warning}")));
        let text = lines.join("\n");
        if self.has_failed { Err(Failure::runtime(text)) } else { Ok(text) }
    }
}

impl Turn<'_> {
    pub async fn reload(&self) -> Result<Changes, Failure> {
        let reload = blocking(|| {
            let config = Config::load(&self.node.config_path)?;
            // An edit goes on beside a bad job file, but this was asked for to read them.
            jobs::setup(&config, false)?;
            self.prepare(&config, None)
        });
        // A notice is logged when it is raised, so clearing it first logs each attempt.
        self.node.notices.clear("reload");
        let reload = reload.inspect_err(|failure| {
            let why = failure.in_one_line();
            let message = format!("the config was not reloaded, and nothing changed: {why}");
            self.node.notices.raise("reload", message);
        })?;
        Ok(self.apply(reload).await)
    }

    /// `edited` has to be valid even if it is not going to run.
    pub fn prepare(&self, config: &Config, edited: Option<&str>) -> Result<Reload, Failure> {
        let reload = self.validate(config, edited)?;
        self.node.folder.refuse_repeats(config, &reload.plans).map(|()| reload)
    }

    /// Checks the config alone, without what the data folder holds.
    pub(super) fn validate(
        &self,
        config: &Config,
        edited: Option<&str>,
    ) -> Result<Reload, Failure> {
        if config.folder != self.node.folder {
            return Err(Failure::usage("`data_dir` or `key_file` has changed; restart Forebay"));
        }
        let mut needed = config.consumer_names.clone();
        needed.retain(|it| {
            Some(it.as_str()) == edited || config.is_enabled(it) && self.node.would_run(it)
        });
        let running = self.node.runner().map(|it| it.setup());
        let make_jobs = |is_triggered| jobs::setup_beside(config, is_triggered, running.as_deref());
        let plans = plan::all_with(config, &needed, &|| make_jobs(true))?;
        config.server()?;
        crate::schemas::repository(config)?;
        let mut enabled = plans.iter().filter(|it| it.config.enabled);
        let jobs = match enabled.find_map(|it| it.jobs.clone()) {
            Some(setup) if self.node.would_run(TRIGGER) => setup,
            _ => Arc::new(make_jobs(false)?),
        };
        Ok(Reload {
            names: config.consumer_names.clone(),
            plans,
            edited: edited.map(String::from),
            jobs,
            changes_server: config.server_fingerprint() != self.node.server_fingerprint,
            changes_memory_limit: config.changes_memory_limit(),
        })
    }

    pub async fn apply(&self, reload: Reload) -> Changes {
        let (node, mut changes) = (self.node, Changes::default());
        let server = "[server] or its certificate has changed; its old tokens and settings hold \
                      until Forebay restarts";
        let memory = "`memory_limit` has changed; the old one holds until Forebay restarts";
        for (kind, has_changed, warning) in [
            ("server_changed", reload.changes_server, server),
            ("memory_limit_changed", reload.changes_memory_limit, memory),
        ] {
            let warning = has_changed.then(|| warning.to_owned());
            changes.warnings.extend(warning.clone());
            node.notices.set(kind, warning);
        }
        node.notices.clear("reload");
        let mut removed: Vec<String> = node.slots.lock().keys().cloned().collect();
        removed.retain(|name| !reload.names.contains(name));
        let (mut to_start, mut to_rest) = (Vec::new(), Vec::new());
        for name in reload.names {
            let plan = reload.plans.iter().find(|it| it.config.name == name).cloned();
            let runs = plan.as_ref().is_some_and(|it| it.config.enabled) && node.would_run(&name);
            let fingerprint = |plan: &Option<ConsumerPlan>| plan.as_ref().map(|it| it.fingerprint);
            let before =
                node.slots.lock().get(&name).map(|it| (it.is_wanted, fingerprint(&it.plan)));
            let is_same = before == Some((runs, fingerprint(&plan)));
            if !is_same || reload.edited.as_ref() == Some(&name) {
                changes.warnings.extend(plan.iter().flat_map(|it| it.warnings()));
            }
            match plan {
                _ if is_same => {}
                Some(plan) if runs => to_start.push(plan),
                plan => to_rest.push((name, plan)),
            }
        }
        let starting = to_start.iter().map(|it| it.config.name.clone());
        (changes.restarted, changes.started) = starting.partition(|name| node.is_running(name));
        let leaving = removed.iter().chain(to_rest.iter().map(|(name, _)| name));
        changes.stopped = leaving.filter(|name| node.is_running(name)).cloned().collect();
        // All stop before any starts, since an inbox or a port may pass from one to another.
        join_all(changes.stopped.iter().chain(&changes.restarted).map(|name| node.stop(name)))
            .await;
        node.slots.lock().retain(|name, _| !removed.contains(name));
        for (name, plan) in to_rest {
            node.with_slot(&name, |slot| slot.plan = plan);
            node.rest(&name, false);
        }
        changes.warnings.extend(jobs::warnings(&reload.jobs));
        if (node.runner().is_some() || reload.jobs.starts_runs_itself())
            && let Err(failure) = node.set_up_jobs(reload.jobs)
        {
            changes.warnings.push(failure.to_string());
            changes.has_failed = true;
        }
        for failure in node.start_all(to_start).await {
            tracing::error!("{failure}");
            changes.warnings.push(failure);
            changes.has_failed = true;
        }
        changes
    }
}
