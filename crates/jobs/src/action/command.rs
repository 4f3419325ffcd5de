//! `command`: a program in a process group that cannot outlive its task, or Forebay.

use std::io;
use std::path::Path;
use std::time::Duration;

use forebay_core::process::Program;
use forebay_core::settings::{Secret, SettingError};
use forebay_core::units::Span;
use indexmap::IndexMap;
use serde::Deserialize;
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::process;
use tokio::time::sleep;

use super::{TaskOutput, TaskResult, timed_out};
use crate::task_log::Output;
use crate::variable::Variables;

const INHERITED: [&str; 4] = ["PATH", "HOME", "LANG", "TZ"];

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Command {
    /// Not a template: `${…}` here is a shell's own.
    run: Vec<String>,
    #[serde(default)]
    env: IndexMap<String, Secret>,
    timeout: Option<Span>,
}

impl Command {
    pub(super) fn validate(&self) -> Result<(), SettingError> {
        if self.run.is_empty() {
            let error = SettingError::new("this names no program");
            return Err(error.help("write run = [\"program\", \"argument\"]").at("run"));
        }
        match self.env.keys().find(|name| name.is_empty() || name.contains(['=', '\0'])) {
            Some(name) => {
                Err(SettingError::new("a variable cannot have such a name").at(name).at("env"))
            }
            None => Ok(()),
        }
    }

    pub(super) async fn run(
        &self,
        dir: &Path,
        variables: &Variables,
        output: &Output,
    ) -> TaskResult {
        let program = &self.run[0];
        let cannot = |error| format!("cannot run {program} in {}: {error}", dir.display());
        let command = self.command(dir, variables).map_err(cannot)?;
        let (running, pipe) = Program::start(command).await.map_err(cannot)?;
        let limit = self.timeout.unwrap_or(Span(Duration::MAX));
        let ended = running.finish(read_into(output, pipe), sleep(limit.0)).await;
        let output = output.text();
        let why = match ended {
            Some(Ok(status)) if status.success() => return Ok(TaskOutput::new(output)),
            Some(Ok(status)) => format!("{program} ended with {status}"),
            Some(Err(error)) => error.to_string(),
            None => timed_out(limit),
        };
        Err(if output.is_empty() { why } else { format!("{output}\n{why}") })
    }

    fn command(&self, dir: &Path, variables: &Variables) -> io::Result<process::Command> {
        let (dir, program) = (std::path::absolute(dir.join("."))?, &self.run[0]);
        let program = if program.contains('/') { dir.join(program) } else { program.into() };
        let inherited = INHERITED.iter().filter_map(|name| Some((name, std::env::var_os(name)?)));
        let mut command = process::Command::new(program);
        command
            .args(&self.run[1..])
            .current_dir(dir)
            .env_clear()
            .envs(inherited)
            .envs(self.env.iter().map(|(name, value)| (name, value.expose())))
            .envs(variables.iter().map(|(name, it)| (format!("FOREBAY_VAR_{name}"), &it.text)));
        Ok(command)
    }
}

async fn read_into(output: &Output, mut pipe: pipe::Receiver) {
    let mut piece = vec![0; 16 << 10];
    while let Ok(length @ 1..) = pipe.read(&mut piece).await {
        output.add(&piece[..length]);
    }
}
