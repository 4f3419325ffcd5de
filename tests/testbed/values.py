"""Whether a row has the values of the message that it was made from."""

import json
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

OURS = {"_rescued", "_spool", "_seq", "_row"}


def exact_json(text: str | bytes) -> Any:
    return json.loads(text, parse_float=Decimal)


def differences(row: dict[str, Any], message: object) -> list[str]:
    """The places at which a row, as a reader gives it, has another value than the message."""
    columns = {name: value for name, value in row.items() if name not in OURS}
    return list(_differences(columns, message, "$"))


def _differences(found: Any, sent: Any, path: str) -> Iterator[str]:
    # A column of mixed kinds is text or JSON, which every reader gives as a string.
    if isinstance(found, str) and found != sent:
        try:
            found = exact_json(found)
        except ValueError:
            found = repr(found)
    if isinstance(sent, dict) and isinstance(found, dict):
        for key in sent.keys() | found.keys():
            yield from _differences(found.get(key), sent.get(key), f"{path}.{key}")
    elif isinstance(sent, list) and isinstance(found, list) and len(sent) == len(found):
        for index, (item, sent_item) in enumerate(zip(found, sent, strict=True)):
            yield from _differences(item, sent_item, f"{path}[{index}]")
    elif _exact(found) != _exact(sent):
        yield f"{path}: {found!r} for {sent!r}"


def _exact(value: object) -> tuple[bool, object]:
    """A float is its shortest digits, and true is not 1."""
    return isinstance(value, bool), Decimal(repr(value)) if isinstance(value, float) else value
