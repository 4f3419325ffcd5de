//! The publisher for the Python package. `forebay/_native.pyi` has the signatures.
//!
//! No thread of the publisher takes the GIL, so none can stall on it or outlive the interpreter
//! inside it. What listeners are owed waits in [`events::Events`] for a Python thread.

mod convert;
mod events;
mod publisher;

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use serde_json::{Map, Value};

use crate::events::Events;
use crate::publisher::{Plan, Publisher};

const SIGNAL_CHECK_EVERY: Duration = Duration::from_millis(50);

#[pyclass(frozen)]
struct Connection(forebay::Connection);

#[pymethods]
impl Connection {
    #[new]
    fn new(py: Python<'_>, kind: &str, settings_json: &str) -> PyResult<Self> {
        let settings = table(settings_json)?.into_iter();
        let builder = forebay::Connection::builder(kind);
        let builder = settings.fold(builder, |builder, (key, value)| builder.set(&key, value));
        builder.build().map(Self).map_err(|error| convert::error(py, &error))
    }

    fn publisher(
        this: &Bound<'_, Self>,
        name: String,
        options_json: &str,
        persistent: bool,
        capacity: Option<usize>,
        wants_receipts: bool,
        wants_readiness: bool,
    ) -> PyResult<(Publisher, Events)> {
        let (connection, options) = (this.get().0.clone(), table(options_json)?);
        let (outbox, events) = events::channel();
        let plan = Plan { name, options, persistent, capacity, wants_receipts, wants_readiness };
        let started = interruptible(this.py(), move || plan.start(&connection, outbox))?;
        Ok((started.map_err(|error| convert::error(this.py(), &error))?, events))
    }
}

fn table(json: &str) -> PyResult<Map<String, Value>> {
    serde_json::from_str(json).map_err(|error| PyValueError::new_err(error.to_string()))
}

/// Waits for `work` without the GIL. After Ctrl-C the work goes on, and its result is dropped.
fn interruptible<T: Send + 'static>(
    py: Python<'_>,
    work: impl FnOnce() -> T + Send + 'static,
) -> PyResult<T> {
    let (sender, mut receiver) = mpsc::channel();
    std::thread::Builder::new().spawn(move || drop(sender.send(work())))?;
    loop {
        let receiver = &mut receiver;
        match py.detach(move || receiver.recv_timeout(SIGNAL_CHECK_EVERY)) {
            Ok(output) => return Ok(output),
            Err(RecvTimeoutError::Timeout) => py.check_signals()?,
            Err(RecvTimeoutError::Disconnected) => {
                return Err(PyRuntimeError::new_err("the publisher failed; report this bug"));
            }
        }
    }
}

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::{Connection, Events, Publisher};
}
