//! Requests and replies over a pair of links, as `$cbs` and `$management` take them.

use std::sync::Arc;

use fe2o3_amqp_types::definitions::SenderSettleMode;
use forebay_core::{Assurance, Fault, Header, Message, Outgoing, Value};

use crate::amqp::faults::Refusal;
use crate::amqp::message;
use crate::amqp::session::{self, REPLY_TIMEOUT, Wire};
use crate::amqp::settings::Flavour;
use crate::amqp::state::{LinkId, Purpose};

#[derive(Clone)]
pub(super) struct Requests {
    pub wire: Arc<Wire>,
    sender: LinkId,
    reply_to: String,
}

pub(super) struct Reply {
    pub status: u16,
    message: Message,
}

impl Requests {
    pub async fn open(wire: &Arc<Wire>, node: &str) -> Result<Self, Fault> {
        let reply_to = format!("forebay-{:016x}", fastrand::u64(..));
        let mut replies = session::receiver(node.into(), reply_to.as_str().into());
        replies.snd_settle_mode = SenderSettleMode::Mixed;
        let ((sender, _), (receiver, _)) = tokio::try_join!(
            wire.attach(Purpose::Send, session::sender(node.into(), true)),
            wire.attach(Purpose::Reply, replies),
        )?;
        wire.with(|state| state.invite_replies(receiver));
        Ok(Self { wire: wire.clone(), sender, reply_to })
    }

    /// Links to the entity's management node.
    pub async fn to_management(wire: &Arc<Wire>) -> Result<Self, Fault> {
        Self::open(wire, &format!("{}/$management", wire.place.address)).await
    }

    /// Several may be under way at once.
    pub async fn call(&self, request: Message) -> Result<Reply, Fault> {
        let id = format!("{:032x}", fastrand::u128(..));
        let mut message = request.with_property("reply_to", self.reply_to.as_str());
        message.id = Some(id.clone());
        let (mut payload, request) = (Vec::new(), Outgoing { message, origin: None });
        message::encode(&mut payload, &request, Flavour::Plain, Assurance::Direct);
        self.wire
            .within(REPLY_TIMEOUT, |state| state.try_send(self.sender, &payload, 0, true))
            .await?;
        let message = self.wire.within(REPLY_TIMEOUT, |state| state.replies.remove(&id)).await?;
        let status = header(&message, ["statusCode", "status-code"]).parse().unwrap_or(0);
        Ok(Reply { status, message })
    }

    /// A management operation. `link` is the receiver whose locks it is about.
    pub async fn manage(
        &self,
        operation: &str,
        link: Option<LinkId>,
        arguments: Vec<Header>,
    ) -> Result<Reply, Fault> {
        let mut request = message::with_value(&Value::Map(arguments))
            .with_header("operation", operation)
            .with_header("com.microsoft:server-timeout", REPLY_TIMEOUT.as_millis() as u32 - 1000);
        let name = self.wire.with(|state| Some(state.link(link?)?.name.clone()));
        request.headers.extend(name.map(|name| Header::new("associated-link-name", name)));
        self.call(request).await
    }
}

/// `$management` and `$cbs` spell the same names differently.
fn header(message: &Message, names: [&str; 2]) -> String {
    let value = names.into_iter().find_map(|name| message.header(name));
    value.map(|value| value.to_text().into_owned()).unwrap_or_default()
}

impl Reply {
    /// `None` if it succeeded.
    pub fn refusal(&self) -> Option<Refusal> {
        let given = header(&self.message, ["errorCondition", "error-condition"]);
        let condition = match self.status {
            200..=299 => return None,
            _ if !given.is_empty() => given,
            401 => "amqp:unauthorized-access".into(),
            404 => "amqp:not-found".into(),
            503 => "com.microsoft:server-busy".into(),
            status => format!("status {status}"),
        };
        let text = header(&self.message, ["statusDescription", "status-description"]);
        Some(Refusal { condition, text })
    }

    /// An entry of the map that is its body.
    pub fn field(&self, name: &str) -> Option<Value> {
        entry(message::value_of(&self.message)?, name)
    }
}

pub(super) fn entry(map: Value, name: &str) -> Option<Value> {
    let Value::Map(entries) = map else { return None };
    entries.into_iter().find(|entry| entry.name == name).map(|entry| entry.value)
}
