"""The plain data that a publisher takes and gives."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import TypeAlias

#: A `datetime` must have a time zone, and an `int` must fit 64 bits.
Scalar: TypeAlias = bool | int | float | str | bytes | datetime | None
HeaderValue: TypeAlias = Scalar | list["HeaderValue"] | dict[str, "HeaderValue"]
#: Pairs allow a name to repeat.
Headers: TypeAlias = Mapping[str, HeaderValue] | Sequence[tuple[str, HeaderValue]]
Pairs: TypeAlias = list[tuple[str, HeaderValue]]


@dataclass(frozen=True)
class Message:
    """A message that a publisher hands back."""

    #: None is a tombstone, which differs from an empty body.
    body: bytes | None
    key: bytes | None
    headers: Pairs
    properties: Pairs


@dataclass(frozen=True)
class Counts:
    """What has become of the messages that a publisher accepted."""

    #: Confirmed by the broker (persistent), or handed to the connection (direct).
    sent: int
    #: Refused for good by the broker.
    rejected: int
    #: Neither of these yet. This is what the capacity limits.
    unsent: int
