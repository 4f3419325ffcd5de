//! One class for both kinds of publisher. A full one always overflows: Python does the waiting.

use std::sync::Arc;
use std::time::Duration;

use forebay::{Direct, Message, Persistent, PublisherBuilder, blocking};
use pyo3::prelude::*;
use serde_json::{Map, Value};

use crate::convert::{self, Pairs};
use crate::events::{Event, Outbox};
use crate::interruptible;

/// Long enough to mean "for ever", and short enough to add to a clock.
const LONGEST_WAIT_S: f64 = 1e9;

pub struct Plan {
    pub name: String,
    pub options: Map<String, Value>,
    pub persistent: bool,
    pub capacity: Option<usize>,
    pub wants_receipts: bool,
    pub wants_readiness: bool,
}

enum Either {
    Persistent(blocking::Publisher<Persistent>),
    Direct(blocking::Publisher<Direct>),
}

macro_rules! either {
    ($either:expr, $publisher:ident => $call:expr) => {
        match &*$either {
            Either::Persistent($publisher) => $call,
            Either::Direct($publisher) => $call,
        }
    };
}

#[pyclass(frozen)]
pub struct Publisher {
    inner: Arc<Either>,
    outbox: Outbox,
}

impl Plan {
    pub fn start(
        self,
        connection: &forebay::Connection,
        outbox: Outbox,
    ) -> Result<Publisher, forebay::Error> {
        let (receipts, wants_receipts) = (outbox.clone(), self.wants_receipts);
        let inner = if self.persistent {
            let builder = connection.persistent_publisher(&self.name).on_receipt(move |receipt| {
                let context = receipt.context.and_then(|it| it.downcast().ok()).map(|it| *it);
                // `publish_and_wait` gets its answer through its context.
                if wants_receipts || context.is_some() {
                    receipts.send(Event::Receipt(receipt.result.err(), context));
                }
            });
            Either::Persistent(self.build(builder, &outbox)?)
        } else {
            let failed = move |error| receipts.send(Event::Receipt(Some(error), None));
            Either::Direct(
                self.build(connection.direct_publisher(&self.name).on_failure(failed), &outbox)?,
            )
        };
        Ok(Publisher { inner: Arc::new(inner), outbox })
    }

    fn build<Kind>(
        &self,
        mut builder: PublisherBuilder<Kind>,
        outbox: &Outbox,
    ) -> Result<blocking::Publisher<Kind>, forebay::Error> {
        for (key, value) in &self.options {
            builder = builder.option(key, value.clone());
        }
        if self.wants_readiness {
            let outbox = outbox.clone();
            builder = builder.on_ready(move || outbox.send(Event::Ready));
        }
        match self.capacity {
            Some(capacity) => builder.on_back_pressure_reject(capacity).build_blocking(),
            None => builder.build_blocking(),
        }
    }
}

#[pymethods]
impl Publisher {
    fn offer(
        &self,
        body: &Bound<'_, PyAny>,
        key: &Bound<'_, PyAny>,
        headers: Pairs<'_>,
        properties: Pairs<'_>,
        context: Option<Py<PyAny>>,
    ) -> PyResult<()> {
        let mut message = Message::default();
        message.body = convert::bytes("the body", body)?.map(Into::into);
        message.key = convert::bytes("the key", key)?.map(Into::into);
        message.headers = convert::headers(headers)?;
        message.properties = convert::headers(properties)?;
        let offered = match (&*self.inner, context) {
            (Either::Persistent(publisher), Some(context)) => {
                publisher.publish_with_context(message, context)
            }
            _ => either!(self.inner, publisher => publisher.try_publish(message)),
        };
        offered.map_err(|error| convert::publish_error(body.py(), error))
    }

    fn is_ready(&self) -> bool {
        either!(self.inner, publisher => publisher.is_ready())
    }

    fn wait_until_ready(&self, py: Python<'_>, seconds: f64) -> bool {
        py.detach(|| either!(self.inner, publisher => publisher.wait_until_ready(span(seconds))))
    }

    fn notify_when_ready(&self, py: Python<'_>) {
        py.detach(|| either!(self.inner, publisher => publisher.notify_when_ready()));
    }

    fn counts<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        convert::counts(py, either!(self.inner, publisher => publisher.counts()))
    }

    fn last_error(&self, py: Python<'_>) -> Option<PyErr> {
        let error = either!(self.inner, publisher => publisher.last_error());
        error.map(|error| convert::error(py, &error))
    }

    fn terminate<'py>(&self, py: Python<'py>, grace_s: f64) -> PyResult<Bound<'py, PyAny>> {
        let (inner, outbox) = (self.inner.clone(), self.outbox.clone());
        let counts = interruptible(py, move || {
            let counts = either!(inner, publisher => publisher.terminate(span(grace_s)));
            outbox.send(Event::End);
            counts
        })?;
        convert::counts(py, counts)
    }
}

fn span(seconds: f64) -> Duration {
    Duration::try_from_secs_f64(seconds.min(LONGEST_WAIT_S)).unwrap_or_default()
}
