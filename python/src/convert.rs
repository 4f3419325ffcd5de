//! Python's values as a message's, and back. What has no exact counterpart is refused.

use forebay::{Counts, ErrorKind, Header, Message, PublishError, Timestamp, Value};
use pyo3::IntoPyObjectExt;
use pyo3::call::PyCallArgs;
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyByteArray, PyBytes, PyDict, PyFloat, PyInt, PyList, PyString};

/// Also what stops a list that holds itself.
const DEEPEST_NESTING: usize = 16;

pub type Pairs<'py> = Vec<(String, Bound<'py, PyAny>)>;

pub fn bytes(what: &str, given: &Bound<'_, PyAny>) -> PyResult<Option<Vec<u8>>> {
    if let Ok(bytes) = given.cast::<PyBytes>() {
        Ok(Some(bytes.as_bytes().to_vec()))
    } else if let Ok(text) = given.cast::<PyString>() {
        Ok(Some(text.to_str()?.into()))
    } else if let Ok(array) = given.cast::<PyByteArray>() {
        Ok(Some(array.to_vec()))
    } else if given.is_none() {
        Ok(None)
    } else {
        let kind = given.get_type().name()?;
        Err(PyTypeError::new_err(format!("{what} is of type {kind}; give bytes, str or None")))
    }
}

pub fn headers(pairs: Pairs<'_>) -> PyResult<Vec<Header>> {
    pairs
        .into_iter()
        .map(|(name, given)| Ok(Header::new(&name, value(&name, &given, 0)?)))
        .collect()
}

fn value(name: &str, given: &Bound<'_, PyAny>, depth: usize) -> PyResult<Value> {
    let unfit = |why: &str| PyValueError::new_err(format!("the value of `{name}` {why}"));
    Ok(if let Ok(text) = given.cast::<PyString>() {
        text.to_str()?.into()
    } else if let Ok(bytes) = given.cast::<PyBytes>() {
        bytes.as_bytes().to_vec().into()
    } else if given.is_none() {
        Value::Null
    } else if let Ok(flag) = given.cast::<PyBool>() {
        flag.is_true().into()
    } else if given.is_instance_of::<PyInt>() {
        let number = given.extract().map(Value::I64).or_else(|_| given.extract().map(Value::U64));
        number.map_err(|_| unfit("does not fit 64 bits; send it as text"))?
    } else if let Ok(number) = given.cast::<PyFloat>() {
        number.value().into()
    } else if depth == DEEPEST_NESTING {
        return Err(unfit("is nested too deeply; send it as JSON text"));
    } else if let Ok(list) = given.cast::<PyList>() {
        Value::List(list.iter().map(|it| value(name, &it, depth + 1)).collect::<PyResult<_>>()?)
    } else if let Ok(map) = given.cast::<PyDict>() {
        let entries = map.iter().map(|(key, it)| {
            let key: String = key.extract().map_err(|_| unfit("has a key that is not a str"))?;
            Ok(Header::new(key, value(name, &it, depth + 1)?))
        });
        Value::Map(entries.collect::<PyResult<_>>()?)
    } else if given.is_instance(&epoch(given.py())?.get_type())? {
        if given.call_method0("utcoffset")?.is_none() {
            return Err(unfit("is a datetime with no time zone; give it one"));
        }
        let micros = given.sub(epoch(given.py())?)?.floor_div(microseconds(given.py(), 1)?)?;
        Timestamp::from_micros(micros.extract()?).into()
    } else {
        return Err(PyTypeError::new_err(format!(
            "the value of `{name}` is of type {}; give None, bool, int, float, str, bytes, \
             datetime, list or dict",
            given.get_type().name()?
        )));
    })
}

fn epoch(py: Python<'_>) -> PyResult<Bound<'_, PyAny>> {
    let utc = py.import("datetime")?.getattr("timezone")?.getattr("utc")?;
    make(py, "datetime", "datetime", (1970, 1, 1, 0, 0, 0, 0, utc))
}

fn microseconds(py: Python<'_>, count: i64) -> PyResult<Bound<'_, PyAny>> {
    make(py, "datetime", "timedelta", (0, 0, count))
}

fn make<'py>(
    py: Python<'py>,
    module: &str,
    class: &str,
    arguments: impl PyCallArgs<'py>,
) -> PyResult<Bound<'py, PyAny>> {
    py.import(module)?.getattr(class)?.call1(arguments)
}

/// Undoes [`value`]: a message comes back as it was given, so it holds no other type.
fn given_value(py: Python<'_>, value: Value) -> PyResult<Bound<'_, PyAny>> {
    match value {
        Value::Text(text) => text.into_bound_py_any(py),
        Value::Bytes(bytes) => PyBytes::new(py, &bytes).into_bound_py_any(py),
        Value::Bool(flag) => flag.into_bound_py_any(py),
        Value::I64(number) => number.into_bound_py_any(py),
        Value::U64(number) => number.into_bound_py_any(py),
        Value::F64(number) => number.into_bound_py_any(py),
        Value::Timestamp(time) => epoch(py)?.add(microseconds(py, time.as_micros())?),
        Value::List(items) => {
            let items = items.into_iter().map(|item| given_value(py, item));
            items.collect::<PyResult<Vec<_>>>()?.into_bound_py_any(py)
        }
        Value::Map(entries) => make(py, "builtins", "dict", (given_pairs(py, entries)?,)),
        _ => Ok(py.None().into_bound(py)),
    }
}

fn given_pairs(py: Python<'_>, headers: Vec<Header>) -> PyResult<Pairs<'_>> {
    headers.into_iter().map(|header| Ok((header.name, given_value(py, header.value)?))).collect()
}

fn given_message(py: Python<'_>, message: Message) -> PyResult<Bound<'_, PyAny>> {
    let [body, key] = [message.body, message.key].map(|it| it.map(|it| PyBytes::new(py, &it)));
    let (headers, properties) =
        (given_pairs(py, message.headers)?, given_pairs(py, message.properties)?);
    make(py, "forebay._values", "Message", (body, key, headers, properties))
}

pub fn counts(py: Python<'_>, counts: Counts) -> PyResult<Bound<'_, PyAny>> {
    make(py, "forebay._values", "Counts", (counts.sent, counts.rejected, counts.unsent))
}

fn exception<'py>(py: Python<'py>, class: &str, arguments: impl PyCallArgs<'py>) -> PyErr {
    make(py, "forebay._errors", class, arguments).map_or_else(|error| error, PyErr::from_value)
}

pub fn error(py: Python<'_>, error: &forebay::Error) -> PyErr {
    match error.kind() {
        ErrorKind::Settings => exception(py, "SettingsError", (error.to_string(),)),
        kind => {
            exception(py, "BrokerError", (error.to_string(), format!("{kind:?}").to_lowercase()))
        }
    }
}

pub fn publish_error(py: Python<'_>, error: PublishError) -> PyErr {
    let class = match error {
        PublishError::Overflow(_) => "PublisherOverflowError",
        PublishError::Rejected { .. } => "MessageRejectedError",
        PublishError::Terminated(_) => "PublisherTerminatedError",
        PublishError::Unsent(_) => "MessageUnsentError",
        _ => "PublishError",
    };
    let text = error.to_string();
    match error.into_message().map(|message| given_message(py, message)).transpose() {
        Ok(message) => exception(py, class, (text, message)),
        Err(error) => error,
    }
}
