"""Connections, and the choice of a publisher's strategy and listeners."""

import json
import os
from collections.abc import Callable
from typing import TypeVar

from forebay._errors import PublishError, SettingsError
from forebay._publisher import DirectPublisher, PersistentPublisher, Plan, Receipt, seconds

_Builder = TypeVar("_Builder", bound="PublisherBuilder")
DEFAULT_GRACE_S = 30.0


def _as_json(settings: dict[str, object]) -> str:
    return json.dumps(settings, default=os.fspath, allow_nan=False)


class Connection:
    """A broker with its credentials. It takes the keys of a connection in `forebay.toml`.

    Making one checks the settings, and reaches no broker.
    """

    def __init__(self, *, type: str, **settings: object) -> None:
        from forebay import _native

        self._native = _native.Connection(type, _as_json(settings))

    def persistent_publisher(self, name: str, **options: object) -> "PersistentPublisherBuilder":
        """For a queue or topic. A message is sent once the broker has confirmed it."""
        return PersistentPublisherBuilder(Plan(self._native, name, _as_json(options)))

    def direct_publisher(self, name: str, **options: object) -> "DirectPublisherBuilder":
        """For a queue or topic. It asks for no confirmation, so an outage may lose messages."""
        return DirectPublisherBuilder(Plan(self._native, name, _as_json(options)))


class PublisherBuilder:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    def on_back_pressure_elastic(self: _Builder) -> _Builder:
        """Accept every message, and hold as many as the broker makes it. This is the default."""
        return self._choose("elastic", None)

    def on_back_pressure_reject(self: _Builder, capacity: int) -> _Builder:
        """Raise `PublisherOverflowError` from `publish` while `capacity` messages are unsent."""
        return self._choose("reject", capacity)

    def on_back_pressure_wait(self: _Builder, capacity: int) -> _Builder:
        """Make `publish` wait while `capacity` messages are unsent."""
        return self._choose("wait", capacity)

    def on_ready(self: _Builder, listener: Callable[[], object]) -> _Builder:
        """Call `listener` whenever a publisher that was at its capacity has room again."""
        self._plan.on_ready = listener
        return self

    def _choose(self: _Builder, strategy: str, capacity: int | None) -> _Builder:
        if self._plan.strategy:
            raise SettingsError(
                f"the back-pressure strategy is already `{self._plan.strategy}`; choose only one"
            )
        if strategy != "elastic" and (type(capacity) is not int or capacity < 1):
            raise SettingsError(f"the capacity is {capacity!r}; give a whole number of 1 or more")
        self._plan.strategy, self._plan.capacity = strategy, capacity
        return self


class PersistentPublisherBuilder(PublisherBuilder):
    """Builds a `PersistentPublisher`. It takes one back-pressure strategy."""

    def on_receipt(self, listener: Callable[[Receipt], object]) -> "PersistentPublisherBuilder":
        """Give `listener` one receipt for each accepted message, however it ends."""
        self._plan.on_receipt = listener
        return self

    def build(self, *, grace: float = DEFAULT_GRACE_S) -> PersistentPublisher:
        """Connect. The end of a `with` block goes on sending for `grace` seconds at most."""
        return PersistentPublisher(self._plan, seconds("grace", grace))


class DirectPublisherBuilder(PublisherBuilder):
    """Builds a `DirectPublisher`. It takes one back-pressure strategy."""

    def on_failure(self, listener: Callable[[PublishError], object]) -> "DirectPublisherBuilder":
        """Give `listener` each accepted message that is rejected, or is unsent at termination."""
        self._plan.on_receipt = lambda receipt: receipt.error and listener(receipt.error)
        return self

    def build(self, *, grace: float = DEFAULT_GRACE_S) -> DirectPublisher:
        """Connect. The end of a `with` block goes on sending for `grace` seconds at most."""
        return DirectPublisher(self._plan, seconds("grace", grace))
