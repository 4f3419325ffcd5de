//! The `http://` and `https://` targets: a POST for each batch, at least once.
//!
//! A repeat has the same body and the same `Idempotency-Key`. When the server refuses a request
//! for its content, the messages are halved until the one at fault is alone.

mod endpoint;
mod headers;

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use forebay_auth::{Audience, AuthSettings, Signer};
use forebay_core::access::{Access, Entries};
use forebay_core::connector::{self, NameKind, Prefix, Role};
use forebay_core::settings::Secret;
use forebay_core::tls::TlsSettings;
use forebay_core::units::Span;
use forebay_core::{
    Batch, BatchPolicy, Fault, Guarantee, LaneContext, Made, Mark, Message, Notices, Outcome,
    Outgoing, Rejection, Target, TargetTraits, Writer,
};
use forebay_rows::{Mode, RowSpec};
use parking_lot::Mutex;
use reqwest::Client;
use reqwest::header::{CONTENT_TYPE, HeaderMap, HeaderValue};
use schemars::JsonSchema;
use serde::Deserialize;

use self::endpoint::{Answer, Endpoint};
use crate::lines::line_of;
use crate::waiting::{DEFAULT_PATIENCE, StallDetector};
use crate::{Request, Service, ServiceConnector};

pub const HTTP: ServiceConnector = ServiceConnector {
    kind: "http",
    title: "HTTP",
    prefix: Prefix::BuiltIn(&["http", "https"]),
    role: Role::None,
    source: None,
    target: Some(connector::Endpoint::new::<HttpOptions>("URL").named_by(NameKind::Url)),
    connect: |_| Ok(Arc::new(Http)),
};

/// A header such as `Host` chooses the server behind a proxy.
const HEADERS: Entries = Entries(&[(Access::SecretHost, "*")]);

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct HttpOptions {
    /// JSON Lines, one JSON array, or a request for each. Default: `lines`.
    #[serde(default)]
    #[schemars(transform = Access::Plain)]
    body: BodyForm,
    /// Headers to send with each request.
    #[serde(default)]
    #[schemars(transform = &HEADERS)]
    request_headers: BTreeMap<String, Secret>,
    /// Signs in with a token.
    auth: Option<AuthSettings>,
    /// How long a request may take.
    #[schemars(transform = Access::Plain)]
    timeout: Option<Span>,
    /// The certificates for an `https://` address.
    #[serde(default)]
    tls: TlsSettings,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum BodyForm {
    /// JSON Lines.
    #[default]
    Lines,
    /// One JSON array.
    Array,
    /// A request for each message or row.
    Single,
}

struct Http;

impl Service for Http {
    fn target(&self, to: &Request, spec: RowSpec) -> Made<dyn Target> {
        let HttpOptions { body, request_headers, auth, timeout, tls } = to.options.parse()?;
        let url = format!("{}:{}", to.prefix, to.name);
        let signer = Signer::new(auth.as_ref(), Audience::Http, to.options)?;
        let endpoint =
            Endpoint::new(&url, &request_headers, signer, timeout, tls.resolved(to.options))?;
        Ok(Arc::new(HttpTarget { endpoint: endpoint.into(), body, spec, answers: Arc::default() }))
    }
}

#[derive(Clone)]
struct HttpTarget {
    endpoint: Arc<Endpoint>,
    body: BodyForm,
    spec: RowSpec,
    answers: Arc<Mutex<Answers>>,
}

/// What the server has said about the current batch, by idempotency key. It outlives a writer, so
/// that a rate limit cannot send a batch of several requests back to its start for ever.
#[derive(Default)]
struct Answers {
    mark: Mark,
    by_key: HashMap<String, Answer>,
}

#[async_trait]
impl Target for HttpTarget {
    fn traits(&self) -> TargetTraits {
        let default_batch = BatchPolicy { messages: 1000, bytes: 1 << 20, ttl: Duration::ZERO };
        TargetTraits { guarantee: Guarantee::RepeatsWholeBatches, default_batch }
    }

    async fn open(&self, lane: LaneContext) -> Result<Box<dyn Writer>, Fault> {
        let client = self.endpoint.client()?;
        let stall_detector =
            StallDetector::new(&self.endpoint.label, DEFAULT_PATIENCE).reporting_to(&lane.notices);
        let (target, notices) = (self.clone(), lane.notices);
        Ok(Box::new(HttpWriter { target, client, stall_detector, notices, has_warned: false }))
    }

    async fn test(&self) -> Result<(), Fault> {
        self.endpoint.test().await
    }
}

struct HttpWriter {
    target: HttpTarget,
    client: Client,
    stall_detector: StallDetector,
    notices: Notices,
    has_warned: bool,
}

/// A batch's lines or array elements, each with its separator, and where each message's are.
#[derive(Default)]
struct BatchBody {
    bytes: Vec<u8>,
    messages: Vec<(u64, Range<usize>)>,
}

fn seq_of(outgoing: &Outgoing) -> u64 {
    outgoing.origin.map_or(0, |origin| origin.seq)
}

#[async_trait]
impl Writer for HttpWriter {
    async fn prepare(&mut self, batch: &Batch) -> Result<Outcome, Fault> {
        let mark = batch.mark();
        if self.target.answers.lock().mark != mark {
            *self.target.answers.lock() = Answers { mark, by_key: HashMap::new() };
        }
        let mut stream = self.target.spec.message_form().read(batch);
        let (mut items, mut rejections) = (BatchBody::default(), Vec::new());
        while let Some(chunk) = stream.next().await? {
            for outgoing in &chunk {
                let answer = match self.target.body {
                    BodyForm::Single => self.post_single(mark, outgoing).await?,
                    BodyForm::Lines | BodyForm::Array => self.add(&mut items, outgoing),
                };
                rejections.extend(answer.err().map(|rejection| (seq_of(outgoing), rejection)));
            }
        }
        rejections.extend(self.post_items(mark, &items).await?);
        let mut outcome = stream.finish();
        outcome.rejections.extend(rejections);
        Ok(outcome)
    }
}

impl HttpWriter {
    fn add(&mut self, items: &mut BatchBody, outgoing: &Outgoing) -> Result<(), Rejection> {
        let (message, start) = (&outgoing.message, items.bytes.len());
        let is_passthrough = self.target.spec.mode() == Mode::Passthrough;
        let (item, separator) = match (&message.body, self.target.body) {
            (Some(body), BodyForm::Array) if is_passthrough => (json_of(body)?, b','),
            (_, BodyForm::Array) => (line_of(message)?, b','),
            _ => (line_of(message)?, b'\n'),
        };
        if is_passthrough {
            self.warn_of_what_stays_behind(message);
        }
        items.bytes.extend_from_slice(item);
        items.bytes.push(separator);
        match items.messages.last_mut() {
            Some((seq, bytes)) if *seq == seq_of(outgoing) => bytes.end = items.bytes.len(),
            _ => items.messages.push((seq_of(outgoing), start..items.bytes.len())),
        }
        Ok(())
    }

    fn warn_of_what_stays_behind(&mut self, message: &Message) {
        let what = match (message.headers.first(), &message.key) {
            _ if self.has_warned => return,
            (Some(header), _) => format!("headers such as {:?}", header.name),
            (None, Some(_)) => "keys".to_owned(),
            (None, None) => return,
        };
        self.has_warned = true;
        let message = format!(
            "{} gets bodies only, and no {what}; to send those too, set `body = \"single\"` or \
             `mode = \"message\"` on the target",
            self.target.endpoint.label
        );
        self.notices.raise("bodies_only", message);
    }

    async fn post_items(
        &self,
        mark: Mark,
        items: &BatchBody,
    ) -> Result<Vec<(u64, Rejection)>, Fault> {
        let (mut rejections, whole) = (Vec::new(), 0..items.messages.len());
        let mut untried = vec![whole.clone()];
        while let Some(part) = untried.pop().filter(|part| !part.is_empty()) {
            let ((first_seq, first), (last_seq, last)) =
                (&items.messages[part.start], &items.messages[part.end - 1]);
            let bytes = &items.bytes[first.start..last.end];
            let (body, content_type) = match self.target.body {
                BodyForm::Array => {
                    ([b"[", &bytes[..bytes.len() - 1], b"]"].concat(), "application/json")
                }
                _ => (bytes.to_vec(), "application/x-ndjson"),
            };
            let key = if part == whole {
                mark.to_string()
            } else {
                format!("{mark}.{first_seq}-{last_seq}")
            };
            let headers =
                HeaderMap::from_iter([(CONTENT_TYPE, HeaderValue::from_static(content_type))]);
            match self.post_once(key, headers, body.into()).await? {
                Ok(()) => {}
                Err(rejection) if part.len() == 1 => rejections.push((*first_seq, rejection)),
                Err(_) => {
                    let middle = part.start.midpoint(part.end);
                    untried.extend([middle..part.end, part.start..middle]);
                }
            }
        }
        Ok(rejections)
    }

    async fn post_single(&self, mark: Mark, outgoing: &Outgoing) -> Result<Answer, Fault> {
        let is_row = self.target.spec.mode() != Mode::Passthrough;
        let headers =
            match headers::of_message(&outgoing.message, is_row, &self.target.endpoint.headers) {
                Ok(headers) => headers,
                Err(rejection) => return Ok(Answer::Err(rejection)),
            };
        // The key includes the mark, so the server takes a replayed dead letter as new.
        let key = format!("{mark}.{}.{}", seq_of(outgoing), outgoing.origin.map_or(0, |it| it.row));
        let body = outgoing.message.body.clone().unwrap_or_default();
        self.post_once(key, headers, body).await
    }

    async fn post_once(
        &self,
        key: String,
        headers: HeaderMap,
        body: bytes::Bytes,
    ) -> Result<Answer, Fault> {
        if let Some(answer) = self.target.answers.lock().by_key.get(&key) {
            return Ok(answer.clone());
        }
        let request = self.target.endpoint.post(&self.client, &key, headers, body);
        // Any other request could have an effect, so only `timeout` ends this wait.
        let answer = self.stall_detector.wait(request, || async {}).await??;
        self.target.answers.lock().by_key.insert(key, answer.clone());
        Ok(answer)
    }
}

/// A body that is not one JSON value would change the array around it.
fn json_of(body: &[u8]) -> Result<&[u8], Rejection> {
    serde_json::from_slice::<&serde_json::value::RawValue>(body).map(|_| body).map_err(|error| {
        Rejection::new(format!(
            "the body is not JSON ({error}), so it cannot be part of an array; set \
             `body = \"single\"` or `mode = \"message\"` on this target"
        ))
    })
}
