//! What a command asks of the data folder. The `run` that holds the folder does the work, or else
//! the command itself does, under the same lock.

use std::{sync::Arc, time::Duration};

use forebay_core::{Fault, Notice, Timestamp, blocking, engine::ErrorStatus};
use forebay_jobs::{JobsStatus, Run, Runner, Setup};
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use super::{
    JobCall, Node, Operation, Outcome, Status, jobs::ended, rename::Rename, status_at_rest,
};
use crate::config::Config;
use crate::data::control::{Channel, Listener};
use crate::data::{Access, DataFolder};
use crate::report::run::RunProgress;
use crate::{Failure, plan};

const LONGEST_STATUS_WAIT: Duration = Duration::from_secs(30);

#[derive(Serialize, Deserialize)]
pub enum Request {
    Start(String),
    Stop(String),
    /// Only for a live `run`. A `Stop` ends it.
    Drain(String),
    Reread(String, Option<Timestamp>),
    Operate(String, Operation),
    Rename {
        old: String,
        new: String,
    },
    Reload,
    RotateKey,
    RepairLedger,
}

#[derive(Serialize, Deserialize)]
enum Call {
    Status,
    Change(Request),
    Job(JobCall),
    Progress(String),
}

impl Request {
    pub async fn carry_out(self, config: &Config) -> Result<Outcome, Failure> {
        let folder = &config.folder;
        let spooled = folder.spooled_consumers()?;
        match &self {
            // One that has left the config may still have a spool, and may even be running.
            Self::Stop(name) | Self::Operate(name, _) if spooled.contains(name) => {}
            Self::Operate(name, _) => {
                config.require_consumer(name)?;
                let why = format!("`{name}` has not run yet, and has no spool");
                return Err(Failure::runtime(why));
            }
            Self::Start(name) | Self::Stop(name) | Self::Drain(name) | Self::Reread(name, _) => {
                config.require_consumer(name)?
            }
            Self::Reload if !is_live(folder).await? => {
                return Err(not_live());
            }
            Self::Rename { .. } | Self::Reload | Self::RotateKey | Self::RepairLedger => {}
        }
        match folder.access().await? {
            Access::Held(_lock) => self.carry_out_alone(config).await,
            Access::Live(mut channel) => {
                channel.ask(&Call::Change(self)).await.map_err(|error| {
                    Failure::runtime(format!(
                        "the running Forebay gave no answer ({error}); see `forebay status`"
                    ))
                })?
            }
        }
    }

    async fn carry_out_alone(self, config: &Config) -> Result<Outcome, Failure> {
        let Self::Reread(name, since) = &self else {
            return blocking(|| self.change_files(config));
        };
        config.folder.reread(&plan::consumer(config, name)?, *since).await.map(Outcome::Done)
    }

    fn change_files(self, config: &Config) -> Result<Outcome, Failure> {
        let folder = &config.folder;
        Ok(Outcome::Done(match self {
            Self::Start(name) => {
                require_enabled(config, &name)?;
                folder.set_stopped(&name, false)?;
                format!("`{name}` will start with the next `forebay run`.")
            }
            Self::Stop(name) => {
                folder.set_stopped(&name, true)?;
                stopped(&name)
            }
            Self::Operate(name, operation) => {
                let plan = operation.needs_lanes().then(|| plan::consumer(config, &name));
                return operation.apply(folder, &name, plan.transpose()?.as_ref());
            }
            Self::Rename { old, new } => Rename::plan(config, folder, &old, &new)?.apply(folder)?,
            Self::Reload | Self::Drain(_) | Self::Reread(..) => return Err(not_live()),
            Self::RotateKey => folder.rotate_key()?,
            Self::RepairLedger => folder.repair_ledger()?,
        }))
    }
}

impl JobCall {
    /// Waits for the run to end. Only `Run` returns it.
    pub async fn carry_out(self, config: &Config) -> Result<Option<Run>, Failure> {
        let folder = &config.folder;
        let _lock = match folder.access().await? {
            Access::Live(mut channel) => {
                return channel.ask(&Call::Job(self)).await.map_err(|_| ended())?;
            }
            Access::Held(lock) => lock,
        };
        let setup = match self {
            Self::Run(_) => Setup { is_for_command: true, ..plan::jobs::setup(config, false)? },
            Self::Cancel(_) => plan::jobs::setup_without_jobs(),
        };
        folder.keys_or_create()?;
        let runner = Runner::start(folder.open_ledger()?, Arc::new(setup));
        let outcome = self.ask(&runner).await;
        runner.stop().await;
        outcome
    }
}

fn not_live() -> Failure {
    Failure::runtime("no `forebay run` is live on this data folder; the next one reads the config")
}

fn stopped(name: &str) -> String {
    format!("`{name}` is stopped until `forebay start {name}`.")
}

pub fn require_enabled(config: &Config, name: &str) -> Result<(), Failure> {
    if config.is_enabled(name) {
        return Ok(());
    }
    Err(Failure::usage(format!("`{name}` has `enabled = false`; change that in the config first")))
}

/// From the live `run` if there is one, else from the disk. It takes no lock and writes nothing.
pub async fn status(config: &Config) -> Result<Status, Failure> {
    let (folder, mut status) = (&config.folder, Status::default());
    if let Some(mut channel) = Channel::connect(&folder.dir).await? {
        match timeout(LONGEST_STATUS_WAIT, channel.ask(&Call::Status)).await {
            Ok(Ok(live)) => status = live,
            Ok(Err(error)) if error.kind() == std::io::ErrorKind::InvalidData => {
                return Err(Failure::runtime(error));
            }
            // It has just ended, and the disk has the answer.
            Ok(Err(_)) => {}
            Err(_) => return Err(Failure::runtime("the running Forebay does not answer")),
        }
    }
    for name in config.consumer_names.iter().chain(&folder.spooled_consumers()?) {
        if !status.consumers.contains_key(name) {
            let stored = status_at_rest(folder, name, config.consumer(name).ok().as_ref());
            let stranded = DataFolder::stranded(name, &stored);
            let is_new = |it: &Notice| status.notices.iter().all(|told| told.message != it.message);
            let stranded =
                stranded.filter(|it| !config.consumer_names.contains(name) && is_new(it));
            status.notices.extend(stranded);
            status.consumers.insert(name.clone(), stored);
        }
    }
    if status.jobs.is_none() {
        status.jobs = folder.stored_jobs_status(config).unwrap_or_else(|failure| {
            let mut jobs = JobsStatus::default();
            jobs.error = Some(ErrorStatus::of(&Fault::halt(failure.to_string()), Timestamp::now()));
            Some(jobs)
        });
    }
    Ok(status)
}

/// What the live `run`, if there is one, knows of a run that has not ended.
pub async fn progress_of(folder: &DataFolder, run_id: &str) -> Result<RunProgress, Failure> {
    let Some(mut channel) = Channel::connect(&folder.dir).await? else {
        return Ok(RunProgress::default());
    };
    Ok(channel.ask(&Call::Progress(run_id.to_owned())).await.unwrap_or_default())
}

pub async fn is_live(folder: &DataFolder) -> Result<bool, Failure> {
    Ok(Channel::connect(&folder.dir).await?.is_some())
}

/// Fails if the key is missing or fits nothing that is stored, unless a live `run` has its own.
pub async fn require_fitting_key(config: &Config) -> Result<(), Failure> {
    if is_live(&config.folder).await? {
        return Ok(());
    }
    config.folder.fitting_keys().map(drop)
}

impl Node {
    /// Answers commands until it is dropped.
    pub async fn serve(self: Arc<Self>, listener: Listener) {
        loop {
            let (mut channel, node) = (listener.accept().await, self.clone());
            // A request is carried to its end even if the command that made it is interrupted.
            tokio::spawn(async move {
                let _ = match channel.receive().await {
                    Ok(Call::Status) => channel.send(&node.status()).await,
                    Ok(Call::Change(request)) => channel.send(&node.change(request).await).await,
                    Ok(Call::Job(call)) => channel.send(&node.answer(call).await).await,
                    Ok(Call::Progress(id)) => channel.send(&node.progress_of(&id)).await,
                    Err(_) => channel.send(&"not understood").await,
                };
            });
        }
    }

    pub async fn change(&self, request: Request) -> Result<Outcome, Failure> {
        let turn = self.take_turn().await?;
        let outcome = match request {
            Request::Start(name) => {
                self.restart(&name).await?;
                Outcome::Done(format!("`{name}` is running."))
            }
            Request::Stop(name) => {
                self.stop_for_good(&name).await?;
                Outcome::Done(stopped(&name))
            }
            Request::Drain(name) => {
                self.begin_drain(&name).await?;
                Outcome::Done(format!("`{name}` takes no more, and delivers what it holds."))
            }
            Request::Reread(name, since) => Outcome::Done(self.reread(&name, since).await?),
            Request::Operate(name, operation) => self.operate(&name, &operation).await?,
            Request::Rename { old, new } => Outcome::Done(turn.rename(&old, &new).await?),
            Request::Reload => Outcome::Done(turn.reload().await?.report()?),
            Request::RepairLedger => Outcome::Done(blocking(|| self.folder.repair_ledger())?),
            Request::RotateKey => Outcome::Done(blocking(|| self.folder.rotate_key())?),
        };
        if let Outcome::Done(what) = &outcome {
            tracing::info!("on request: {what}");
        }
        Ok(outcome)
    }
}
