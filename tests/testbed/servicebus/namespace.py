"""What all connections share: entities, policies and the faults that a test has asked for."""

import time
from collections import Counter
from collections.abc import Callable
from typing import Any

from testbed.servicebus.entities import Entity
from testbed.servicebus.refusal import Refusal, not_found, throttled
from testbed.servicebus.tokens import Policy

KEY_NAME, KEY = "RootManageSharedAccessKey", "c3RhbmQtaW4gdGVzdCBrZXk+Pz8/Pg=="


class Namespace:
    def __init__(self) -> None:
        self.entities: dict[str, Entity] = {}
        self.policies = {KEY_NAME: Policy(KEY)}
        #: With this, keys are turned off, and it gives the claims of a valid token of Entra ID.
        self.entra: Callable[[object], dict[str, Any] | None] | None = None
        #: The most that a token is honoured for, whatever it says; None for as long as it says.
        self.token_life_s: float | None = None
        #: How often each operation was asked for: `attach`, `send`, `put-token`, `renew-lock`…
        self.calls: Counter[str] = Counter()
        self.refusals: dict[str, list[Refusal]] = {}
        #: A link on which nothing happens for this long is detached, and counted as `idle`.
        self.idle_s: float = 600
        #: How many messages may be sent in each second. The Standard tier takes 1,000.
        self.sends_a_second: int | None = None
        self._sent_by_second: Counter[int] = Counter()

    def create(self, path: str, options: dict[str, Any]) -> Entity:
        path = path.lower()
        topic, is_subscription, _ = path.partition("/subscriptions/")
        entity = Entity("subscription", **options) if is_subscription else Entity(**options)
        if is_subscription:
            self.entities[topic].subscriptions.append(entity)
        self.entities[path] = entity
        return entity

    def find(self, path: str) -> Entity:
        if path not in self.entities:
            raise not_found(path)
        return self.entities[path]

    def begin(self, operation: str) -> None:
        """Count a call, and refuse it if a test has said so."""
        self.calls[operation] += 1
        if self.refusals.get(operation):
            raise self.refusals[operation].pop()

    def spend(self, messages: int) -> None:
        """Refuse a send that comes after this second's credits are used up."""
        second = int(time.time())
        if self.sends_a_second is not None and self._sent_by_second[second] >= self.sends_a_second:
            self.calls["throttled"] += 1
            raise throttled()
        self._sent_by_second[second] += messages
