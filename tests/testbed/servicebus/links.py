"""The service's end of each kind of link."""

import time
import uuid
from typing import TYPE_CHECKING, Any

import proton
from proton import Delivery

from testbed.servicebus import management, sections, tokens
from testbed.servicebus.entities import Entity
from testbed.servicebus.refusal import STATUS, Refusal, idle, not_found

if TYPE_CHECKING:
    from testbed.servicebus.connection import Connection

CREDIT = 1000
SESSION_FILTER = proton.symbol("com.microsoft:session-filter")
#: The Unix epoch in .NET's ticks of 100 ns.
EPOCH_TICKS = 621_355_968_000_000_000


class Link:
    #: The right that the link needs to its entity.
    right: str | None = None

    def __init__(self, connection: "Connection", link: Any, path: str) -> None:
        self.connection, self.link, self.path = connection, link, path
        self.namespace = connection.namespace
        self.entity: Entity | None = None
        self.attached = False
        self.used_at = time.time()

    def attach(self) -> None:
        self.link.source.copy(self.link.remote_source)
        self.link.target.copy(self.link.remote_target)
        self.open()
        self.attached = True

    def open(self) -> None:
        self.link.snd_settle_mode = self.link.remote_snd_settle_mode
        self.link.rcv_settle_mode = self.link.remote_rcv_settle_mode
        self.link.open()
        if self.link.is_receiver:
            self.link.flow(CREDIT)

    def find_entity(self) -> Entity:
        self.namespace.begin("attach")
        self.connection.authorize(self.path, self.right)
        self.entity = self.namespace.find(self.path)
        return self.entity

    def work(self) -> None:
        """Called whenever anything may have changed. A refusal detaches the link."""
        if self.entity:
            self.connection.authorize(self.path, self.right)
            if self.namespace.entities.get(self.path) is not self.entity:
                raise not_found(self.path)
        # A receiver with credit has a call under way.
        if isinstance(self, Outgoing) and (self.link.credit > 0 or not self.attached):
            self.used_at = time.time()
        if time.time() > self.used_at + self.namespace.idle_s:
            self.namespace.calls["idle"] += 1
            raise idle()

    def on_message(self, encoded: bytes, message_format: int) -> None:
        raise NotImplementedError

    def on_outcome(self, delivery: Any) -> None:
        delivery.settle()

    def end(self, refusal: Refusal | None = None) -> None:
        if self.entity:
            self.entity.let_go(self)
        if refusal:
            self.link.condition = refusal.condition
        if not self.attached:
            # A refusal is an attach with no source and no target, and then a detach.
            self.link.source.type = self.link.target.type = proton.Terminus.UNSPECIFIED
            self.link.open()
        self.link.close()


class Incoming(Link):
    """From a sender to a queue or a topic."""

    right = "Send"

    def attach(self) -> None:
        entity = self.find_entity()
        if entity.kind == "subscription":
            raise Refusal("amqp:not-allowed", "A message cannot be sent to a subscription.")
        self.link.max_message_size = entity.max_message_bytes
        super().attach()

    def on_message(self, encoded: bytes, message_format: int) -> None:
        assert self.entity
        self.namespace.begin("send")
        limit = self.entity.max_message_bytes
        limit = min(limit, 1 << 20) if message_format else limit
        if len(encoded) > limit:
            why = f"The message of {len(encoded)} bytes exceeds the limit of {limit} bytes."
            raise Refusal("amqp:link:message-size-exceeded", why)
        batch = sections.parse(encoded, message_format)
        self.namespace.spend(len(batch))
        self.entity.add(batch)


class Outgoing(Link):
    """From a queue or a subscription to a receiver."""

    right = "Listen"
    session_id: str | None = None

    def attach(self) -> None:
        entity = self.find_entity()
        if entity.kind == "topic":
            raise Refusal("amqp:not-allowed", "A topic cannot be received from.")
        data = self.link.remote_source.filter
        data.rewind()
        filters = (data.get_object() if data.next() else None) or {}
        if entity.sessions != (SESSION_FILTER in filters):
            why = "requires sessions" if entity.sessions else "does not have sessions enabled"
            raise Refusal("amqp:not-allowed", f"This receiver cannot be made: the entity {why}.")
        if not entity.sessions:
            return super().attach()
        wanted = filters[SESSION_FILTER]
        self.wanted = wanted.value if isinstance(wanted, proton.Described) else wanted
        wait_ms = (self.link.remote_properties or {}).get("com.microsoft:timeout", 60_000)
        self.give_up_at = time.time() + wait_ms / 1000

    def _accept_session(self, entity: Entity) -> None:
        """The attach is answered only once there is a session to give."""
        self.session_id = entity.lock_session(self, self.wanted)
        if self.session_id:
            ticks = EPOCH_TICKS + int(entity.session_locks[self.session_id].until * 1e7)
            self.link.properties = {proton.symbol("com.microsoft:locked-until-utc"): ticks}
            self.link.source.copy(self.link.remote_source)
            self.link.target.copy(self.link.remote_target)
            self.link.source.filter.clear()
            self.link.source.filter.put_dict({SESSION_FILTER: self.session_id})
            self.open()
            self.attached = True
        elif time.time() > self.give_up_at:
            raise Refusal("com.microsoft:timeout", "No session became available in time.")

    def work(self) -> None:
        super().work()
        assert self.entity
        if not self.attached:
            self._accept_session(self.entity)
        if not self.attached or self.link.credit <= 0:
            return
        for stored in self.entity.take(self, self.link.credit, self.session_id):
            assert stored.lock
            # The tag is the lock token, in the byte order of a .NET Guid.
            delivery = self.link.delivery(stored.lock.token.bytes_le)
            delivery.token = stored.lock.token
            self.link.stream(stored.encode())
            self.link.advance()
            if self.link.snd_settle_mode == proton.Link.SND_SETTLED:
                self.entity.settle(stored.lock.token, "completed")
                delivery.settle()
        if self.link.drain_mode:
            self.link.drained()

    def on_outcome(self, delivery: Any) -> None:
        assert self.entity
        status = {
            Delivery.ACCEPTED: "completed",
            Delivery.REJECTED: "suspended",
            Delivery.RELEASED: "released",
            Delivery.MODIFIED: "abandoned",
        }.get(delivery.remote_state)
        if status is None:
            return
        try:
            self.namespace.begin("settle")
            self.entity.settle(delivery.token, status)
            delivery.update(Delivery.ACCEPTED)
        except Refusal as refusal:
            delivery.local.condition = refusal.condition
            delivery.update(Delivery.REJECTED)
        delivery.settle()


class Node(Link):
    """Either half of the pair of links to `$cbs`, or to an entity's `$management`."""

    def attach(self) -> None:
        self.node = self.path
        if self.node != "$cbs":
            self.path = self.node.removesuffix("/$management")
            self.find_entity()
        super().attach()

    def on_message(self, encoded: bytes, message_format: int) -> None:
        request = proton.Message()
        request.decode(encoded)
        # The two nodes spell the same three names differently.
        cbs = self.node == "$cbs"
        names = ["statusCode", "statusDescription", "errorCondition"]
        names = ["status-code", "status-description", "error-condition"] if cbs else names
        try:
            status, body = self._answer(request.properties or {}, request.body)
            values = [proton.int32(status), "OK"]
        except Refusal as refusal:
            status, body = STATUS.get(refusal.name, 500), None
            values = [proton.int32(status), refusal.description, proton.symbol(refusal.name)]
        reply = proton.Message(body, properties=dict(zip(names, values, strict=False)))
        reply.correlation_id = request.id
        link = self._reply_link(request.reply_to)
        associated = (request.properties or {}).get("associated-link-name")
        for each in self.connection.links.values():
            if each.link == link or each.link.name == associated:
                each.used_at = time.time()
        delivery = link.delivery(uuid.uuid4().bytes)
        link.stream(reply.encode())
        link.advance()
        delivery.settle()

    def _reply_link(self, reply_to: str | None) -> Any:
        for each in self.connection.links.values():
            is_other_half = (
                isinstance(each, Node) and each.node == self.node and each.link.is_sender
            )
            if is_other_half and reply_to in (None, each.link.remote_target.address):
                return each.link
        raise Refusal("amqp:not-found", f"No link has the reply address '{reply_to}'.")

    def _answer(self, properties: dict[str, Any], body: Any) -> tuple[int, object]:
        operation = str(properties.get("operation")).removeprefix("com.microsoft:")
        self.namespace.begin(operation)
        if self.entity:
            self.connection.authorize(self.path, "Listen")
            return management.answer(self.entity, operation, body if isinstance(body, dict) else {})
        # Microsoft's Python client calls its signatures "jwt", so the type cannot be insisted on.
        if operation != "put-token" or not properties.get("type") or not properties.get("name"):
            raise Refusal("com.microsoft:argument-error", "put-token needs a type and a name.")
        audience, entra = properties["name"], self.namespace.entra
        if entra:
            self.connection.grant(tokens.verify_entra(entra(body), properties["type"], audience))
        else:
            self.connection.grant(tokens.verify(body, audience, self.namespace.policies))
        return 202, None
