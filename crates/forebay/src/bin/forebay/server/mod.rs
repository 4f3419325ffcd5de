//! The HTTP server: probes, status and inboxes. Nothing here logs a request, since its URL may
//! hold a token.

mod envelope;
mod inbox;
mod token;

use std::sync::Arc;

use axum::extract::{Path, Request, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::serve::ListenerExt;
use axum::{Json, Router};
use tokio::net::TcpListener;

pub use self::inbox::Inbox;
use self::token::Token;
use crate::config::ServerConfig;
use crate::failure::Failure;
use crate::node::Node;

pub struct Server {
    listener: TcpListener,
    token: Option<Token>,
}

struct Shared {
    node: Arc<Node>,
    token: Option<Token>,
}

impl Server {
    pub async fn bind(config: ServerConfig) -> Result<Self, Failure> {
        let listener = TcpListener::bind(config.listen).await.map_err(|error| {
            Failure::runtime(format!(
                "cannot listen on {}: {error}; free that port or change `server.listen`",
                config.listen
            ))
        })?;
        tracing::info!("listening on http://{}", listener.local_addr().unwrap_or(config.listen));
        Ok(Self { listener, token: config.token.as_ref().map(Token::new) })
    }

    /// Serves until `stop` resolves and the requests under way have their replies.
    pub async fn serve(self, node: Arc<Node>, stop: impl Future<Output = ()> + Send + 'static) {
        let routes = Router::new()
            .route("/healthz", get(async || "ok\n"))
            .route("/readyz", get(readiness))
            .route("/api/v1/status", get(status))
            .route("/inbox/{name}", post(receive))
            .fallback(async || refuse(StatusCode::NOT_FOUND, "there is nothing at this path"))
            .with_state(Arc::new(Shared { node, token: self.token }));
        let listener = self.listener.tap_io(|stream| drop(stream.set_nodelay(true)));
        if let Err(error) = axum::serve(listener, routes).with_graceful_shutdown(stop).await {
            tracing::error!("the server stopped: {error}");
        }
    }
}

async fn readiness(State(shared): State<Arc<Shared>>) -> Response {
    if shared.node.is_ready() {
        "ready\n".into_response()
    } else {
        refuse(StatusCode::SERVICE_UNAVAILABLE, "Forebay is starting or stopping")
    }
}

async fn status(State(shared): State<Arc<Shared>>, headers: HeaderMap) -> Response {
    match &shared.token {
        Some(token) if token.is_bearer_of(&headers) => Json(shared.node.status()).into_response(),
        Some(_) => refuse(StatusCode::UNAUTHORIZED, "send `Authorization: Bearer TOKEN`"),
        None => refuse(StatusCode::UNAUTHORIZED, "set `server.token` to use the API"),
    }
}

async fn receive(
    State(shared): State<Arc<Shared>>,
    Path(name): Path<String>,
    request: Request,
) -> Response {
    match shared.node.inbox(&name) {
        Some(inbox) => inbox.answer(request).await,
        None => refuse(StatusCode::NOT_FOUND, "no consumer listens to this inbox"),
    }
}

fn refuse(code: StatusCode, reason: &str) -> Response {
    let advice = match code {
        StatusCode::UNAUTHORIZED => Some([(header::WWW_AUTHENTICATE, "Bearer")]),
        StatusCode::SERVICE_UNAVAILABLE => Some([(header::RETRY_AFTER, "1")]),
        _ => None,
    };
    (code, advice, Json(serde_json::json!({"error": reason}))).into_response()
}
