//! OAUTHBEARER: a client gets its first token before it connects, and each later one from a task.
//!
//! librdkafka would ask for tokens only while it is polled, which a waiting call is not.

use std::collections::BTreeMap;
use std::sync::mpsc;

use forebay_auth::{Token, Tokens};
use forebay_core::Fault;
use tokio::runtime::Handle;

use super::native::TokenSlot;
use super::thread_ended;

pub(super) struct SignIn {
    pub tokens: Tokens,
    pub extensions: BTreeMap<String, String>,
}

impl SignIn {
    /// Blocks until the client has a token, and renews it for as long as the client lives.
    pub fn start(&self, slot: TokenSlot) -> Result<(), Fault> {
        let (tokens, extensions) = (self.tokens.clone(), self.extensions.clone());
        let (has_token, first) = mpsc::channel();
        Handle::try_current().map_err(|_| thread_ended())?.spawn(async move {
            let give = |token: Token| {
                slot.set(token.expose(), token.expiry_since_epoch(), &extensions)
                    .map_err(|why| Fault::halt(format!("cannot use the token of `auth`: {why}")))
                    .map(|()| token)
            };
            let given = tokens.get().await.and_then(give);
            let _ = has_token.send(given.clone().map(drop));
            let Ok(mut held) = given else { return };
            let renew = async {
                loop {
                    // The client's owner reports an outage.
                    if let Ok(token) = tokens.after(&held).await {
                        held = token.clone();
                        give(token).map(drop).unwrap_or_else(|fault| tracing::warn!("{fault}"));
                    }
                }
            };
            tokio::select! { () = renew => {}, () = slot.closed() => {} }
        });
        first.recv().unwrap_or_else(|_| Err(thread_ended()))
    }
}
