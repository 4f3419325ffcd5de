//! A process group that cannot outlive its handle, or Forebay.
//!
//! The group's leader is a shell that waits on a pipe from Forebay. The pipe closes when the handle
//! is dropped or Forebay dies, even by `kill -9`, and the shell then kills the group.

use std::io;
use std::process::Stdio;

use rustix::process::{Pid, Signal, kill_process_group};
use tokio::io::AsyncWriteExt;
use tokio::process::{Child, Command};

const WATCHER: &str =
    "trap '' HUP INT TERM; read id && { read end; kill -s KILL -- -$id; }; kill -s KILL 0";

pub struct Group {
    id: Pid,
    /// While it is not reaped, no other process can take the group's id.
    watcher: Child,
    /// The program may lead a group of its own, as `timeout` does.
    program: Option<Pid>,
}

impl Group {
    pub fn new() -> io::Result<Self> {
        let mut watcher = Command::new("/bin/sh");
        watcher.args(["-c", WATCHER]).env_clear().process_group(0);
        let watcher =
            watcher.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
        let id = pid_of(&watcher);
        Ok(Self { id: id.ok_or(io::ErrorKind::NotFound)?, watcher, program: None })
    }

    /// What to give [`Command::process_group`].
    pub fn id(&self) -> i32 {
        self.id.as_raw_pid()
    }

    /// Call it once, with the program that was started in the group.
    pub async fn follow(&mut self, program: &Child) -> io::Result<()> {
        self.program = pid_of(program);
        match (self.program, &mut self.watcher.stdin) {
            (Some(id), Some(pipe)) => {
                pipe.write_all(format!("{}\n", id.as_raw_pid()).as_bytes()).await
            }
            _ => Ok(()),
        }
    }

    /// Asks its processes to end.
    pub fn terminate(&self) {
        self.signal(Signal::TERM);
    }

    fn signal(&self, signal: Signal) {
        // It fails only if no process is left.
        for id in self.program.into_iter().chain([self.id]) {
            let _ = kill_process_group(id, signal);
        }
    }
}

fn pid_of(child: &Child) -> Option<Pid> {
    Pid::from_raw(child.id()?.try_into().ok()?)
}

impl Drop for Group {
    fn drop(&mut self) {
        self.signal(Signal::KILL);
    }
}
