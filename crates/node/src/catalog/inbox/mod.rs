//! `inbox:NAME`, a source that is posted to.
//!
//! A request gets 202 only from the engine's acknowledgement, and 503 if its message is dropped.
//! Bodies count against a [`MemoryBudget`] until they are on disk.

mod budget;
mod envelope;
mod signature;

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use axum::body::{Body, HttpBody};
use axum::extract::Request;
use axum::http::{HeaderName, StatusCode};
use bytes::Bytes;
use forebay_core::access::Access;
use forebay_core::connector::{Endpoint, NameKind, Prefix, Role};
use forebay_core::pushed::{self, NotStored};
use forebay_core::settings::{Secret, SettingError};
use forebay_core::units::ByteSize;
use forebay_core::{
    Delivery, Fault, Incoming, Made, Message, OnAck, Probe, Receiver, Room, Source, SourceContext,
};
use forebay_stores::{Service, ServiceConnector};
use http_body_util::BodyExt;
use parking_lot::Mutex;
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::timeout;

use self::budget::{FREE_BYTES, MemoryBudget, Share};
use self::signature::{Signature, SignatureSettings};
use crate::token::{Token, check_token};

pub(super) const INBOX: ServiceConnector = ServiceConnector {
    kind: "inbox",
    title: "Inbox",
    prefix: Prefix::BuiltIn(&["inbox"]),
    role: Role::None,
    source: Some(Endpoint::new::<Options>("Name").named_by(NameKind::Route)),
    target: None,
    connect: |_| Ok(Arc::new(Inboxes)),
};

const LONGEST_UPLOAD: Duration = Duration::from_secs(120);
const LONGEST_DISCARD: Duration = Duration::from_secs(2);

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Options {
    /// What a sender has to present.
    #[schemars(transform = Access::Secret)]
    token: Option<Secret>,
    /// In the place of `token`, for a sender that signs what it posts.
    signature: Option<SignatureSettings>,
}

/// How a sender shows that it may post.
enum Proof {
    Token(Token),
    Signature(Box<Signature>),
}

pub struct Inbox {
    pub name: String,
    proof: Proof,
    open: Mutex<Option<Arc<OpenInbox>>>,
}

/// What requests need to hand their messages to the [`Receiver`] that is open.
struct OpenInbox {
    posts: pushed::Sender<Incoming>,
    budget: MemoryBudget,
}

#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error("send the inbox's token as a bearer token or as ?token=")]
    Unauthorized,
    #[error("the header {0} does not hold the body's HMAC-SHA256 under the inbox's secret")]
    WrongSignature(HeaderName),
    #[error("{0}; send it again later")]
    NotStored(#[from] NotStored),
    #[error("too much is being posted at once; send it again later")]
    Busy,
    #[error("the body is over the consumer's `max_message_size` of {}", ByteSize(*.0 as u64))]
    TooLarge(usize),
    #[error("the body did not arrive whole")]
    Incomplete,
}

struct Inboxes;

impl Service for Inboxes {
    fn source(&self, from: &forebay_stores::Request) -> Made<dyn Source> {
        let name = from.name.to_owned();
        let Options { token, signature } = from.options.parse()?;
        let proof = match (token, signature) {
            (Some(token), None) => {
                check_token(&token).map_err(|error| error.at("token"))?;
                Proof::Token(Token::new(&token))
            }
            (None, Some(settings)) => {
                Proof::Signature(Signature::new(settings).map_err(|it| it.at("signature"))?.into())
            }
            (Some(_), Some(_)) => {
                let both = SettingError::new("both `token` and `signature` are given");
                return Err(both.help("remove one of them").at("signature"));
            }
            (None, None) => {
                return Err(SettingError::new("an inbox needs a `token` or a `signature`").help(format!(
                    "write from = {{ address = \"inbox:{name}\", token = {{ env = \"INBOX_TOKEN\" }} }}"
                )));
            }
        };
        Ok(Arc::new(Inbox { name, proof, open: Mutex::default() }))
    }
}

impl Inbox {
    /// Returns once the message is on disk.
    pub async fn accept(&self, request: Request) -> Result<(), Refusal> {
        let (mut head, mut body) = request.into_parts();
        let wrong = |signature: &Signature| Refusal::WrongSignature(signature.header.clone());
        let (token, signed) = match &self.proof {
            Proof::Token(it) if it.is_bearer_of(&head.headers) || it.is_in_query_of(&head.uri) => {
                (Some(it), None)
            }
            Proof::Token(_) => return Err(Refusal::Unauthorized),
            Proof::Signature(it) => {
                let claimed = it.claimed(&head.headers).ok_or_else(|| wrong(it))?;
                // With the body, it would let any reader of the message post it again.
                head.headers.remove(&it.header);
                head.headers.remove("x-hub-signature");
                (None, Some((it, claimed)))
            }
        };
        let open = self.open.lock().clone().filter(|open| open.posts.is_open());
        let stored = async {
            let open = open.ok_or(NotStored::Stopped)?;
            let (bytes, share) = open.read(&mut body).await?;
            if let Some((signature, claimed)) = &signed
                && !signature.is_right(claimed, &bytes).await
            {
                return Err(wrong(signature));
            }
            let incoming = envelope::incoming(&head.headers, bytes, token);
            Ok(open.posts.store(incoming, share).await?)
        };
        let Err(refusal) = stored.await else { return Ok(()) };
        // Many clients read no reply before they have sent everything.
        if !head.headers.contains_key("expect") {
            let discard = async { while let Some(Ok(_)) = body.frame().await {} };
            let _ = timeout(LONGEST_DISCARD, discard).await;
        }
        Err(refusal)
    }
}

impl OpenInbox {
    async fn read(&self, body: &mut Body) -> Result<(Bytes, OwnedSemaphorePermit), Refusal> {
        let limit_bytes = self.posts.context.max_message_bytes;
        let declared_bytes = usize::try_from(body.size_hint().lower()).unwrap_or(usize::MAX);
        if declared_bytes > limit_bytes {
            return Err(Refusal::TooLarge(limit_bytes));
        }
        if self.posts.context.spool_is_full() {
            return Err(NotStored::Full.into());
        }
        let most_bytes = if declared_bytes == 0 { limit_bytes } else { declared_bytes };
        let (mut bytes, mut share) = (Vec::new(), Share::default());
        bytes.reserve_exact(declared_bytes.min(FREE_BYTES));
        let upload = async {
            while let Some(frame) = body.frame().await {
                let chunk = frame.map_err(|_| Refusal::Incomplete)?.into_data().unwrap_or_default();
                let size_bytes = bytes.len() + chunk.len();
                if size_bytes > limit_bytes {
                    return Err(Refusal::TooLarge(limit_bytes));
                }
                self.budget.grow(&mut share, size_bytes, most_bytes).await.ok_or(Refusal::Busy)?;
                if matches!(share, Share::Whole(_)) {
                    bytes.reserve_exact(declared_bytes.saturating_sub(bytes.len()));
                }
                bytes.extend_from_slice(&chunk);
            }
            Ok(())
        };
        timeout(LONGEST_UPLOAD, upload).await.unwrap_or(Err(Refusal::Incomplete))?;
        bytes.shrink_to_fit();
        let share = self.budget.finish(share, bytes.len()).await.ok_or(Refusal::Busy)?;
        Ok((bytes.into(), share))
    }
}

impl Refusal {
    pub fn status(&self) -> StatusCode {
        match self {
            Self::Unauthorized | Self::WrongSignature(_) => StatusCode::UNAUTHORIZED,
            Self::NotStored(_) | Self::Busy => StatusCode::SERVICE_UNAVAILABLE,
            Self::TooLarge(_) => StatusCode::PAYLOAD_TOO_LARGE,
            Self::Incomplete => StatusCode::BAD_REQUEST,
        }
    }
}

#[async_trait]
impl Source for Inbox {
    fn identifies_messages(&self) -> bool {
        false
    }

    async fn open(&self, context: SourceContext) -> Result<Box<dyn Receiver>, Fault> {
        let budget = MemoryBudget::new(context.max_in_flight_bytes, context.max_message_bytes);
        let (posts, receiver) = pushed::channel(context);
        *self.open.lock() = Some(Arc::new(OpenInbox { posts, budget }));
        Ok(Box::new(Posts(receiver)))
    }

    async fn test(&self) -> Result<(), Fault> {
        Ok(())
    }

    async fn peek(&self, _count: usize) -> Result<Vec<Message>, Fault> {
        Err(Fault::halt("nothing waits in an inbox; use `--sample FILE`"))
    }
}

struct Posts(pushed::Queue<Incoming>);

#[async_trait]
impl Receiver for Posts {
    async fn receive(&mut self, room: Room) -> Result<Delivery, Fault> {
        let (messages, answer) = self.0.take(room, Some).await?;
        Ok(Delivery::new(messages, OnAck(answer)))
    }

    async fn probe(&mut self) -> Result<Probe, Fault> {
        Ok(Probe::Idle)
    }
}
