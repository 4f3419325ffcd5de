from collections.abc import Sequence
from typing import Literal, TypeAlias

from forebay._errors import BrokerError, PublishError
from forebay._values import Counts, HeaderValue

_Pairs: TypeAlias = Sequence[tuple[str, HeaderValue]]
_Event: TypeAlias = tuple[Literal["ready", "receipt"], PublishError | None, object]

class Connection:
    def __init__(self, kind: str, settings_json: str) -> None: ...
    def publisher(
        self,
        name: str,
        options_json: str,
        persistent: bool,
        capacity: int | None,
        wants_receipts: bool,
        wants_readiness: bool,
    ) -> tuple[Publisher, Events]: ...

class Publisher:
    def offer(
        self,
        body: bytes | str | None,
        key: bytes | str | None,
        headers: _Pairs,
        properties: _Pairs,
        context: object,
    ) -> None: ...
    def is_ready(self) -> bool: ...
    def wait_until_ready(self, seconds: float) -> bool: ...
    def notify_when_ready(self) -> None: ...
    def counts(self) -> Counts: ...
    def last_error(self) -> BrokerError | None: ...
    def terminate(self, grace_s: float) -> Counts: ...

class Events:
    def take(self) -> list[_Event] | None: ...
