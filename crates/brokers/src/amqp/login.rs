//! From a socket to a session that has begun: SASL, `open` and `begin`.

use std::io;

use bytes::BytesMut;
use fe2o3_amqp_types::performatives::{Begin, Open, Performative};
use fe2o3_amqp_types::sasl::{SaslCode, SaslInit, SaslMechanisms, SaslOutcome};
use forebay_core::network::{self, Socket};
use forebay_core::{Cause, Fault};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::faults::{ErrorContext, Refusal};
use super::frames::{self, AMQP, MAX_FRAME_BYTES, SASL};
use super::settings::Broker;
use super::state::WINDOW;

const SASL_HEADER: &[u8; 8] = b"AMQP\x03\x01\0\0";
const AMQP_HEADER: &[u8; 8] = b"AMQP\0\x01\0\0";

pub(super) struct Login<'a> {
    pub broker: &'a Broker,
    pub socket: Box<dyn Socket>,
    /// Read from the socket and not yet looked at.
    pub input: BytesMut,
}

impl Login<'_> {
    /// Gives the broker's `open` and `begin`.
    pub async fn run(&mut self) -> Result<(Open, Begin), Fault> {
        let broker = self.broker;
        if let Some(mechanism) = broker.mechanism {
            self.exchange_headers(SASL_HEADER).await?;
            self.authenticate(mechanism).await?;
        }
        self.exchange_headers(AMQP_HEADER).await?;
        let random_id = || format!("forebay-{:016x}", fastrand::u64(..));
        let open = Open {
            container_id: broker.container_id.clone().unwrap_or_else(random_id),
            hostname: Some(broker.hostname.clone()),
            max_frame_size: MAX_FRAME_BYTES.into(),
            channel_max: Default::default(),
            idle_time_out: broker.heartbeat.as_millis().try_into().ok(),
            outgoing_locales: None,
            incoming_locales: None,
            offered_capabilities: None,
            desired_capabilities: None,
            properties: None,
        };
        self.send(AMQP, &open).await?;
        let open = match self.next().await? {
            Performative::Open(open) => open,
            other => return Err(self.refused(other)),
        };
        // A broker that has refused us may hang up first, and its reason is still to be read.
        let _ = self.send(AMQP, &begin()).await;
        match self.next().await? {
            Performative::Begin(begin) => Ok((open, begin)),
            other => Err(self.refused(other)),
        }
    }

    async fn exchange_headers(&mut self, ours: &[u8; 8]) -> Result<(), Fault> {
        self.write(ours).await?;
        while self.input.len() < ours.len() {
            self.read().await?;
        }
        let (theirs, label) = (self.input.split_to(ours.len()), &self.broker.peer.label);
        let (trouble, cause) = match &theirs[..] {
            same if same == ours => return Ok(()),
            other if other == SASL_HEADER => {
                ("needs SASL; remove `sasl_mechanism`", Cause::Credentials)
            }
            other if other == AMQP_HEADER => {
                ("has no SASL; set `options.sasl_mechanism` to \"none\"", Cause::Credentials)
            }
            [0x15, 0x03, ..] => ("expects TLS on this port; use amqps://", Cause::Tls),
            _ => ("does not speak AMQP 1.0 on this port; check the port", Cause::Network),
        };
        Err(Fault::halt(format!("{label} {trouble}")).because(cause))
    }

    async fn authenticate(&mut self, mechanism: &str) -> Result<(), Fault> {
        let Broker { peer, user, password, hostname, .. } = self.broker;
        let refused =
            |why: &str| Fault::halt(format!("{} {why}", peer.label)).because(Cause::Credentials);
        let offered = self.next::<SaslMechanisms>().await?.sasl_server_mechanisms.0;
        let offered: Vec<String> = offered.into_iter().map(|name| name.0).collect();
        let is_offered = |mechanism| offered.iter().any(|name| name == mechanism);
        // A broker may ask for a certificate only to let the connection in.
        let is_anonymous = mechanism == "EXTERNAL" && !is_offered(mechanism);
        let is_anonymous =
            is_anonymous && !self.broker.is_mechanism_given && is_offered("ANONYMOUS");
        let mechanism = if is_anonymous { "ANONYMOUS" } else { mechanism };
        if !is_offered(mechanism) {
            return Err(refused(&format!(
                "offers the SASL mechanisms {}, not {mechanism}; check the user in `url`, or set \
                 `options.sasl_mechanism`",
                offered.join(", ")
            )));
        }
        let response = match mechanism {
            "PLAIN" => format!("\0{user}\0{}", password.expose()),
            _ => String::new(),
        };
        let init = SaslInit {
            mechanism: mechanism.into(),
            initial_response: Some(response.into_bytes().into()),
            hostname: Some(hostname.clone()),
        };
        self.send(SASL, &init).await?;
        match self.next::<SaslOutcome>().await?.code {
            SaslCode::Ok => Ok(()),
            SaslCode::Sys | SaslCode::SysTemp => {
                Err(Fault::retry(format!("{} cannot check logins now", peer.label)))
            }
            SaslCode::SysPerm => Err(refused("cannot check logins; see the broker's log")),
            SaslCode::Auth => {
                Err(refused("refused the login; check the user and password in `url`"))
            }
        }
    }

    fn refused(&self, answer: Performative) -> Fault {
        let error = match answer {
            Performative::Close(close) => close.error,
            Performative::End(end) => end.error,
            _ => None,
        };
        let error_context =
            ErrorContext { label: self.broker.peer.label.clone(), address: String::new() };
        error_context.fault(&error.map(Refusal::from).unwrap_or_default())
    }

    async fn send(&mut self, kind: u8, performative: &impl Serialize) -> Result<(), Fault> {
        let mut frame = Vec::new();
        frames::write(&mut frame, kind, performative, &[]);
        self.write(&frame).await
    }

    async fn write(&mut self, bytes: &[u8]) -> Result<(), Fault> {
        self.socket.write_all(bytes).await.map_err(|error| self.lost(&error))?;
        self.socket.flush().await.map_err(|error| self.lost(&error))
    }

    async fn next<T: DeserializeOwned>(&mut self) -> Result<T, Fault> {
        loop {
            if let Some((next, _)) = frames::take(&mut self.input).map_err(|it| self.lost(&it))? {
                return Ok(next);
            }
            self.read().await?;
        }
    }

    async fn read(&mut self) -> Result<(), Fault> {
        self.input.reserve(4096);
        match self.socket.read_buf(&mut self.input).await {
            Ok(0) => Err(self.lost(&io::Error::other("it hung up during the login"))),
            read => read.map(drop).map_err(|error| self.lost(&error)),
        }
    }

    fn lost(&self, error: &io::Error) -> Fault {
        network::fault(&self.broker.peer.label, error)
    }
}

pub(super) fn begin() -> Begin {
    Begin {
        remote_channel: None,
        next_outgoing_id: 0,
        incoming_window: WINDOW,
        outgoing_window: WINDOW,
        handle_max: Default::default(),
        offered_capabilities: None,
        desired_capabilities: None,
        properties: None,
    }
}
