//! The message that tells of a run's end. Its keys are those that Matillion's listener sends.

use std::io::Write;

use flate2::write::GzEncoder;
use forebay_core::{Header, Limits, Message, Value};
use serde_json::json;

use crate::run::tail;
use crate::{Ending, Run, RunState, Task, TaskKind};

const OWN_ATTRIBUTES: [&str; 4] = ["run_id", "job", "request_message_id", "content-encoding"];
const RESULT_TYPE: &str = "PUBSUB_ORCHESTRATION";
const LONGEST_MESSAGE_BYTES: usize = 64 << 10;

/// The fullest result within `max_bytes`: messages are shortened first, then tasks left out.
pub(crate) fn message(
    run: &Run,
    ending: &Ending,
    compress: bool,
    limits: &Limits,
    max_bytes: usize,
) -> Message {
    let mut message = envelope(run, compress, limits);
    let (mut message_bytes, mut task_count) = (LONGEST_MESSAGE_BYTES, ending.tasks.len());
    loop {
        let body = body(run, ending, message_bytes, task_count).to_string().into_bytes();
        message.body = Some(if compress { gzip(&body) } else { body }.into());
        let mut sent = message.clone();
        if limits.adapt(&mut sent).is_ok() && limits.size_bytes(&sent) <= max_bytes {
            return message;
        }
        match (message_bytes, task_count) {
            (129.., _) => message_bytes /= 2,
            (_, 1..) => task_count /= 2,
            _ => {
                message.headers.retain(|header| OWN_ATTRIBUTES.contains(&header.name.as_str()));
                return message;
            }
        }
    }
}

/// Whether a message is one of these, gzipped or not.
pub(crate) fn is_result(message: &Message) -> bool {
    let body = message.body.as_deref().unwrap_or_default();
    let is_gzipped = body.starts_with(&[0x1F, 0x8B]) && message.header("run_id").is_some();
    let is_ours = |json: serde_json::Value| json["type"] == RESULT_TYPE && json["tasks"].is_array();
    is_gzipped || serde_json::from_slice(body).is_ok_and(is_ours)
}

fn body(run: &Run, ending: &Ending, message_bytes: usize, task_count: usize) -> serde_json::Value {
    let request = &run.request;
    let task = |task: &Task| {
        json!({
            "type": match task.kind {
                TaskKind::Validate => "VALIDATE_ORCHESTRATION",
                TaskKind::Execute => "EXECUTE_ORCHESTRATION",
            },
            "jobName": task.job,
            "componentName": task.component,
            "orchestrationJobName": request.job,
            "orchestrationComponentName": task.outer_component,
            "state": RunState::of_outcome(task.succeeded).into_str(),
            "rowCount": task.row_count,
            "startTime": task.started_ms,
            "endTime": task.ended_ms,
            "message": tail(&task.message, message_bytes),
        })
    };
    json!({
        "type": RESULT_TYPE,
        "groupName": request.project.group,
        "projectName": request.project.project,
        "versionName": request.version,
        "environmentName": request.environment,
        "state": RunState::of_outcome(ending.error.is_none()).into_str(),
        "enqueuedTime": run.enqueued_ms,
        "startTime": run.started_ms.unwrap_or(ending.ended_ms),
        "endTime": ending.ended_ms,
        "message": ending.error.as_ref().map(|error| tail(error, message_bytes)),
        "originator ID": "q_Topic",
        "tasks": ending.tasks[ending.tasks.len() - task_count..].iter().map(task).collect::<Vec<_>>(),
        "rowCount": ending.row_count,
    })
}

/// Our attributes, then those of the request that the broker takes as they are.
fn envelope(run: &Run, compress: bool, limits: &Limits) -> Message {
    let values = [
        run.id.as_str(),
        &run.request.job,
        run.request_message_id.as_deref().unwrap_or_default(),
        if compress { "gzip" } else { "" },
    ];
    let own = OWN_ATTRIBUTES.into_iter().zip(values).filter(|(_, value)| !value.is_empty());
    let mut message = own.fold(Message::default(), |it, (name, value)| it.with_header(name, value));
    for (name, kind, text) in &run.attributes {
        let Some(value) = Value::from_text(kind, text) else { continue };
        // One header is left free for the note that says how a body was encoded.
        let is_taken = message.headers.len() + 1 < limits.max_headers
            && (limits.takes_header_name)(name)
            && (limits.takes_header_value)(&value)
            && value.size_bytes() <= limits.max_header_value_bytes;
        let is_ours = OWN_ATTRIBUTES.iter().any(|own| own.eq_ignore_ascii_case(name));
        if is_taken && !is_ours && message.header(name).is_none() {
            message.headers.push(Header::new(name, value));
        }
    }
    let correlation = run.correlation_id.as_deref().map(|id| Header::new("correlation_id", id));
    message.properties.extend(correlation.filter(limits.takes_property));
    message
}

fn gzip(body: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), flate2::Compression::default());
    encoder.write_all(body).and_then(|()| encoder.finish()).expect("a vector takes every write")
}

#[cfg(test)]
mod tests {
    use forebay_core::Timestamp;

    use super::*;
    use crate::testing;

    #[tokio::test]
    async fn a_result_is_shortened_at_a_character_until_its_topic_takes_it() {
        let job = r#"{ name = "A", type = "command", run = ["sh", "-c", "yes é€ | head -n 2000; false"] }"#;
        let ending = testing::run(&[job]).await;
        let request =
            Message::default().with_header("trace", "1").with_header("long", "x".repeat(2000));
        let run = Run::requested("r".into(), testing::request(), &request, Timestamp::now());
        for (max_bytes, task_count) in [(100_000, 3), (3000, 3), (600, 0)] {
            let limits = Limits { max_header_value_bytes: 1024, ..Limits::new("Small", max_bytes) };
            let message = message(&run, &ending, false, &limits, usize::MAX);
            assert!(limits.size_bytes(&message) <= max_bytes);
            let names: Vec<_> = message.headers.iter().map(|header| header.name.as_str()).collect();
            assert_eq!(names, ["run_id", "job", "trace"]);
            let body: serde_json::Value = serde_json::from_slice(&message.body.unwrap()).unwrap();
            assert_eq!(body["tasks"].as_array().unwrap().len(), task_count);
            assert!(
                body["message"].as_str().unwrap().ends_with("é€\nsh ended with exit status: 1")
            );
        }
    }
}
