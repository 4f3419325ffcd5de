//! Carries receipts and readiness from the publisher's task to the thread that calls listeners.

use std::sync::mpsc::{self, Receiver, SyncSender, TrySendError};

use forebay::PublishError;
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::convert;

/// With this many waiting for a slow listener, the publisher stops sending.
const MOST_WAITING: usize = 10_000;

pub enum Event {
    Ready,
    Receipt(Option<PublishError>, Option<Py<PyAny>>),
    /// The publisher has terminated.
    End,
}

#[derive(Clone)]
pub struct Outbox(SyncSender<Event>);

#[pyclass(frozen)]
pub struct Events(Mutex<Option<Receiver<Event>>>);

pub fn channel() -> (Outbox, Events) {
    let (sender, receiver) = mpsc::sync_channel(MOST_WAITING);
    (Outbox(sender), Events(Mutex::new(Some(receiver))))
}

impl Outbox {
    /// The caller must not hold the GIL.
    pub fn send(&self, event: Event) {
        if let Err(TrySendError::Full(event)) = self.0.try_send(event) {
            // Other publishers share this thread, and must not wait with it.
            let _ = tokio::task::block_in_place(|| self.0.send(event));
        }
    }
}

type Told = (&'static str, Option<PyErr>, Option<Py<PyAny>>);

#[pymethods]
impl Events {
    /// Waits for one event or more. `None` once there will be no other.
    fn take(&self, py: Python<'_>) -> Option<Vec<Told>> {
        let events = py.detach(|| {
            let mut open = self.0.lock();
            let receiver = open.as_ref()?;
            let mut events = vec![receiver.recv().ok()?];
            events.extend(receiver.try_iter().take(MOST_WAITING));
            if events.iter().any(|event| matches!(event, Event::End)) {
                *open = None;
            }
            Some(events)
        })?;
        let told = events.into_iter().filter_map(|event| match event {
            Event::Ready => Some(("ready", None, None)),
            Event::Receipt(error, context) => {
                Some(("receipt", error.map(|error| convert::publish_error(py, error)), context))
            }
            Event::End => None,
        });
        Some(told.collect())
    }
}
