//! A run's tasks so far, which can be read while it runs.

use std::sync::Arc;

use forebay_core::redact::{CUT, masked};
use parking_lot::Mutex;

use crate::action::{MAX_MESSAGE_BYTES, TaskOutput};
use crate::run::{now_ms, tail};
use crate::{Ending, Task};

/// Past these bounds, output is cut to its end and tasks are left out.
const MAX_TASKS: usize = 2000;
const MAX_OUTPUT_BYTES: usize = 1 << 20;
const SHORT_MESSAGE_BYTES: usize = 1 << 10;

/// The end of what a command has printed.
#[derive(Clone, Default)]
pub(crate) struct Output(Arc<Mutex<Vec<u8>>>);

impl Output {
    /// It keeps more than a task's message holds, so that `text` sees the excess and marks the cut.
    pub fn add(&self, piece: &[u8]) {
        let mut kept = self.0.lock();
        kept.extend_from_slice(piece);
        if kept.len() > 4 * MAX_MESSAGE_BYTES {
            let excess = kept.len() - 2 * MAX_MESSAGE_BYTES;
            kept.drain(..excess);
        }
    }

    pub fn text(&self) -> String {
        tail(String::from_utf8_lossy(&self.0.lock()).trim_end(), MAX_MESSAGE_BYTES)
    }
}

#[derive(Clone, Default)]
pub(crate) struct TaskLog(Arc<Mutex<Tasks>>);

#[derive(Default)]
struct Tasks {
    all: Vec<Task>,
    /// Those that run: the index, the output, and the secrets to hide in it.
    open: Vec<(usize, Output, Vec<String>)>,
    row_count: u64,
    output_bytes: usize,
}

impl TaskLog {
    /// Gives the task's index, or `None` if the log is full.
    pub fn begin(&self, task: Task, output: &Output, secrets: &[String]) -> Option<usize> {
        let tasks = &mut *self.0.lock();
        let index = Some(tasks.all.len()).filter(|count| *count < MAX_TASKS)?;
        tasks.all.push(task);
        tasks.open.push((index, output.clone(), secrets.to_vec()));
        Some(index)
    }

    /// The message is masked already.
    pub fn end(&self, index: Option<usize>, succeeded: bool, done: &TaskOutput) {
        let tasks = &mut *self.0.lock();
        tasks.row_count += done.row_count.unwrap_or(0);
        let Some(index) = index else { return };
        tasks.open.retain(|it| it.0 != index);
        let room = MAX_OUTPUT_BYTES.saturating_sub(tasks.output_bytes);
        let task = &mut tasks.all[index];
        task.message = tail(&done.message, room.max(SHORT_MESSAGE_BYTES));
        (task.row_count, task.counts_rows) =
            (done.row_count.unwrap_or(0), done.row_count.is_some());
        (task.succeeded, task.is_running, task.ended_ms) = (succeeded, false, now_ms());
        tasks.output_bytes += task.message.len();
    }

    /// Each one that runs has its output so far.
    pub fn tasks(&self) -> Vec<Task> {
        let tasks = self.0.lock();
        let mut all = tasks.all.clone();
        for (index, output, secrets) in &tasks.open {
            // It may end in the middle of a secret.
            let message = masked(&(output.text() + CUT), secrets);
            all[*index].message = message.strip_suffix(CUT).unwrap_or(&message).to_owned();
            all[*index].ended_ms = now_ms();
        }
        all
    }

    pub fn ending(&self, outcome: Result<(), String>) -> Ending {
        let mut tasks = self.tasks();
        for task in tasks.iter_mut().filter(|task| task.is_running) {
            let end = if task.message.is_empty() { "interrupted" } else { "\ninterrupted" };
            (task.message, task.is_running) = (task.message.clone() + end, false);
        }
        let row_count = self.0.lock().row_count;
        Ending { error: outcome.err(), ended_ms: now_ms(), row_count, tasks }
    }
}
