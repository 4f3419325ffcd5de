"""Queues, topics and subscriptions, with their locks. Nothing here knows of connections."""

import time
import uuid
from dataclasses import dataclass, field

import proton

from testbed.servicebus.refusal import Refusal, lock_lost, session_lock_lost
from testbed.servicebus.sections import Sent


def timestamp(seconds: float) -> proton.timestamp:
    return proton.timestamp(int(seconds * 1000))


@dataclass
class Stored:
    sent: Sent
    sequence_number: int
    enqueued_at: float
    #: Deliveries that failed: the lock ran out, or the message was abandoned.
    delivery_count: int = 0
    lock: "Lock | None" = None

    def encode(self) -> bytes:
        annotations = {
            "x-opt-sequence-number": self.sequence_number,
            "x-opt-enqueued-time": timestamp(self.enqueued_at),
        }
        if self.lock:
            annotations["x-opt-locked-until"] = timestamp(self.lock.until)
        return self.sent.encode(self.delivery_count, annotations)


@dataclass
class Lock:
    """On a message or a session. `holder` is the link that took it."""

    holder: object
    until: float
    token: uuid.UUID = field(default_factory=uuid.uuid4)


@dataclass(eq=False)
class Entity:
    """A queue, a subscription, or a topic, which only passes messages to its subscriptions."""

    kind: str = "queue"
    lock_s: float = 60
    sessions: bool = False
    max_delivery_count: int = 10
    max_message_bytes: int = 256 << 10
    duplicate_detection: bool = False
    subscriptions: list["Entity"] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.messages: dict[int, Stored] = {}
        self.dead_letters: list[Stored] = []
        self.session_locks: dict[str, Lock] = {}
        #: Totals, for tests: locks that ran out, and locks that were renewed.
        self.locks_expired = self.locks_renewed = 0
        self._locked: dict[uuid.UUID, Stored] = {}
        self._last_sequence_number = 0
        self._seen_ids: set[object] = set()

    def add(self, batch: list[Sent]) -> None:
        if self.sessions and not all(sent.session_id for sent in batch):
            raise Refusal("amqp:not-allowed", "The SessionId was not set on a message.")
        if self.sessions and len({sent.session_id for sent in batch}) > 1:
            raise Refusal("amqp:not-allowed", "A batch must have one SessionId.")
        for sent in batch:
            if self.duplicate_detection and sent.message_id is not None:
                if sent.message_id in self._seen_ids:
                    continue
                self._seen_ids.add(sent.message_id)
            self._last_sequence_number += 1
            number = self._last_sequence_number
            for entity in self.subscriptions if self.kind == "topic" else [self]:
                stored = Stored(sent, number, time.time())
                if entity.sessions and not sent.session_id:
                    entity.dead_letters.append(stored)
                else:
                    entity.messages[number] = stored

    def peek(self, first: int, count: int, session_id: str | None) -> list[Stored]:
        later = (each for number, each in self.messages.items() if number >= first)
        return [each for each in later if session_id in (None, each.sent.session_id)][:count]

    def take(self, holder: object, count: int, session_id: str | None) -> list[Stored]:
        """Lock the oldest free messages."""
        free = [each for each in self.peek(0, len(self.messages), session_id) if not each.lock]
        for stored in free[:count]:
            stored.lock = Lock(holder, time.time() + self.lock_s)
            self._locked[stored.lock.token] = stored
        return free[:count]

    def renew(self, tokens: list[uuid.UUID]) -> float:
        """All or none, as one lost lock fails the whole request."""
        if self.sessions:
            raise Refusal("amqp:not-allowed", "Renew the session's lock, not a message's.")
        locks = [self._find(token).lock for token in tokens]
        until = time.time() + self.lock_s
        for lock in filter(None, locks):
            lock.until = until
            self.locks_renewed += 1
        return until

    def settle(self, token: uuid.UUID, status: str) -> None:
        """`status` is `completed`, `suspended` (a dead letter), `abandoned` or `released`."""
        stored = self._find(token)
        del self._locked[token]
        stored.lock = None
        stored.delivery_count += status == "abandoned"
        dead = status == "suspended" or stored.delivery_count >= self.max_delivery_count
        if dead or status == "completed":
            del self.messages[stored.sequence_number]
        if dead:
            self.dead_letters.append(stored)

    def _find(self, token: uuid.UUID) -> Stored:
        if token not in self._locked:
            raise session_lock_lost() if self.sessions else lock_lost()
        return self._locked[token]

    def lock_session(self, holder: object, wanted: str | None) -> str | None:
        """Lock the named session, or else the first free one that has a message."""
        if wanted in self.session_locks:
            raise Refusal("com.microsoft:session-cannot-be-locked", f"'{wanted}' is locked.")
        waiting = (each.sent.session_id for each in self.messages.values())
        chosen = wanted or next((name for name in waiting if name not in self.session_locks), None)
        if chosen:
            self.session_locks[chosen] = Lock(holder, time.time() + self.lock_s)
        return chosen

    def renew_session(self, session_id: str) -> float:
        if session_id not in self.session_locks:
            raise session_lock_lost()
        self.locks_renewed += 1
        self.session_locks[session_id].until = time.time() + self.lock_s
        return self.session_locks[session_id].until

    def let_go(self, holder: object, status: str = "released") -> None:
        """Free all that a link holds."""
        self.session_locks = {k: v for k, v in self.session_locks.items() if v.holder is not holder}
        for token, stored in list(self._locked.items()):
            if stored.lock and stored.lock.holder is holder:
                self.settle(token, status)

    def expire(self, now: float) -> list[object]:
        """End the locks that have run out, and give the links that thereby lost a session."""
        losers = [lock.holder for lock in self.session_locks.values() if lock.until <= now]
        for holder in losers:
            self.locks_expired += 1
            self.let_go(holder, "abandoned")
        for token, stored in [] if self.sessions else list(self._locked.items()):
            if stored.lock and stored.lock.until <= now:
                self.locks_expired += 1
                self.settle(token, "abandoned")
        return losers
