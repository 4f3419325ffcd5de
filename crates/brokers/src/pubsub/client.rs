//! gRPC calls about one topic, subscription or project, and what their errors mean.

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use forebay_auth::Tokens;
use forebay_core::{Cause, Fault, network};
use futures::Stream;
use http::uri::PathAndQuery;
use http::{HeaderMap, HeaderValue};
use hyper_util::rt::TokioIo;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use prost::Message;
use tonic::client::Grpc;
use tonic::metadata::MetadataMap;
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Request, Status, Streaming};
use tonic_prost::ProstCodec;

use super::proto;
use super::settings::Project;

/// Google's front ends hang up on a client that pings more often.
const PING_INTERVAL: Duration = Duration::from_secs(30);
const PING_TIMEOUT: Duration = Duration::from_secs(20);
/// What a stream may have on its way that has not been read, and so has no lease renewed.
const STREAM_WINDOW_BYTES: u32 = 4 << 20;
pub(super) const MAX_STREAMS: u32 = 5;
/// The emulator's responses are not held to the service's 10 MB.
const MAX_RESPONSE_BYTES: usize = 1 << 30;

#[derive(Clone)]
pub(super) struct Client {
    pub project: Arc<Project>,
    /// The full name of what the calls are about.
    pub resource: Arc<str>,
    routing: HeaderValue,
    grpc: Grpc<Channel>,
}

impl Client {
    /// `field` is what requests call the resource: `topic`, `subscription` or `project`.
    pub async fn connect(
        project: &Arc<Project>,
        field: &str,
        resource: &str,
    ) -> Result<Self, Fault> {
        let peer = project.peer.clone();
        // The server ends a connection every so often, and the channel then dials again.
        let connector = tower::service_fn(move |_| {
            let peer = peer.clone();
            async move { peer.connect().await.map(TokioIo::new) }
        });
        // The connector does TLS, which tonic would do again for an https:// address.
        let channel = Endpoint::from_static("http://pubsub")
            .origin(project.origin.clone())
            .http2_keep_alive_interval(PING_INTERVAL)
            .keep_alive_timeout(PING_TIMEOUT)
            .initial_stream_window_size(STREAM_WINDOW_BYTES)
            // Streams that are not being read must leave room for the answers to other calls.
            .initial_connection_window_size((MAX_STREAMS + 1) * STREAM_WINDOW_BYTES)
            .max_frame_size(1 << 20)
            .connect_with_connector(connector)
            .await
            .map_err(|error| transport_fault(project, &error))?;
        let routing = format!("{field}={}", utf8_percent_encode(resource, NON_ALPHANUMERIC));
        Ok(Self {
            project: project.clone(),
            resource: resource.into(),
            routing: routing.try_into().map_err(|_| Fault::halt("the name is not ASCII"))?,
            grpc: Grpc::new(channel).max_decoding_message_size(MAX_RESPONSE_BYTES),
        })
    }

    pub async fn call<R: Message + Default + 'static>(
        &self,
        method: &'static str,
        request: impl Message + 'static,
    ) -> Result<R, Status> {
        let limit = self.project.request_timeout;
        let call = async {
            let (mut grpc, request) = self.prepare(request).await?;
            grpc.unary(request, PathAndQuery::from_static(method), ProstCodec::default()).await
        };
        match tokio::time::timeout(limit, call).await {
            Ok(response) => response.map(tonic::Response::into_inner),
            Err(_) => Err(Status::deadline_exceeded(format!("no answer within {limit:?}"))),
        }
    }

    /// `None` if the account lacks the permission, which reading and publishing do not need.
    pub async fn if_allowed<R: Message + Default + 'static>(
        &self,
        method: &'static str,
        request: impl Message + 'static,
    ) -> Result<Option<R>, Fault> {
        match self.call(method, request).await {
            Err(status) if status.code() == Code::PermissionDenied => Ok(None),
            response => response.map(Some).map_err(|status| self.fault(&status)),
        }
    }

    pub async fn streaming_pull(
        &self,
        requests: impl Stream<Item = proto::StreamingPullRequest> + Send + 'static,
    ) -> Result<Streaming<proto::StreamingPullResponse>, Status> {
        let (mut grpc, request) = self.prepare(requests).await?;
        let method = PathAndQuery::from_static(proto::STREAMING_PULL);
        Ok(grpc.streaming(request, method, ProstCodec::default()).await?.into_inner())
    }

    /// Fails unless the account has `permission` on the resource, or the server cannot say.
    pub async fn require(&self, permission: &str) -> Result<(), Fault> {
        let request = proto::TestIamPermissionsRequest {
            resource: self.resource.to_string(),
            permissions: vec![permission.to_owned()],
        };
        match self.call(proto::TEST_IAM_PERMISSIONS, request).await {
            Ok(proto::TestIamPermissionsResponse { permissions }) if permissions.is_empty() => {
                Err(self.fault(&Status::permission_denied(format!("{permission} is missing"))))
            }
            Err(status) if status.code() != Code::Unimplemented => Err(self.fault(&status)),
            _ => Ok(()),
        }
    }

    async fn prepare<T>(&self, body: T) -> Result<(Grpc<Channel>, Request<T>), Status> {
        let mut headers = match &self.project.tokens {
            Some(tokens) => {
                tokens.get().await.map_err(|fault| Status::from_error(fault.into()))?.headers
            }
            None => HeaderMap::new(),
        };
        headers.insert("x-goog-request-params", self.routing.clone());
        if let Some(project) = &self.project.quota_project {
            headers.insert("x-goog-user-project", project.clone());
        }
        let mut grpc = self.grpc.clone();
        grpc.ready().await.map_err(|error| Status::from_error(error.into()))?;
        let metadata = MetadataMap::from_headers(headers);
        Ok((grpc, Request::from_parts(metadata, Default::default(), body)))
    }

    pub fn fault(&self, status: &Status) -> Fault {
        if let Some(error) = status.source() {
            return transport_fault(&self.project, error);
        }
        let (label, resource) = (&self.project.peer.label, &self.resource);
        let said = status.message().trim_end_matches('.');
        match status.code() {
            Code::Unauthenticated => {
                self.project.tokens.iter().for_each(Tokens::forget);
                Fault::halt(format!(
                    "{label} refused the credentials: {said}; check `credentials_file`"
                ))
                .because(Cause::Credentials)
            }
            Code::PermissionDenied => Fault::halt(format!(
                "{label} denied access to {resource}: {said}; check the account's roles"
            ))
            .because(Cause::Permissions),
            Code::NotFound => {
                Fault::halt(format!("{label} has no {resource}; create it, or correct the address"))
                    .because(Cause::Name)
            }
            Code::InvalidArgument | Code::FailedPrecondition | Code::Unimplemented => {
                Fault::halt(format!("{label} cannot serve {resource}: {said}; check its settings"))
            }
            Code::Unavailable | Code::DeadlineExceeded => {
                Fault::retry(format!("{label} is unavailable: {said}")).because(Cause::Network)
            }
            code => Fault::retry(format!("{label} failed on {resource}: {code:?}: {said}")),
        }
    }
}

fn transport_fault(project: &Project, error: &(dyn Error + 'static)) -> Fault {
    let ours = network::causes(error).find_map(|error| error.downcast_ref::<Fault>());
    ours.cloned().unwrap_or_else(|| network::fault(&project.peer.label, error))
}
