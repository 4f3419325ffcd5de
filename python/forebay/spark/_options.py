"""The options of `format("forebay")`."""

import difflib
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import urlsplit

_REQUIRED = ["url", "token", "consumer", "lane"]
_KNOWN = [
    *_REQUIRED,
    "maxMessages",
    "rowsPerTask",
    "retrySeconds",
    "caFile",
    "replaceCheckpoint",
    "retiredNodes",
]


class Options:
    """Checked on the driver, so that executors need none of its files."""

    def __init__(self, options: Mapping[str, str]) -> None:
        given = _by_known_name(options)
        self.urls = [_check_url(url) for url in _split(given["url"])]
        self.tokens = _tokens(given["token"], len(self.urls))
        self.consumer = given["consumer"]
        self.lane = given["lane"].removeprefix("spark:")
        self.max_messages = _number(given, "maxMessages", 1)
        self.rows_per_task = _number(given, "rowsPerTask", 1) or 250_000
        retry_seconds = _number(given, "retrySeconds", 0)
        self.retry_seconds = 60 if retry_seconds is None else retry_seconds
        self.authority = Path(given["caFile"]).read_text() if "caFile" in given else None
        self.replaces = given.get("replaceCheckpoint")
        self.retired = set(_split(given["retiredNodes"])) if "retiredNodes" in given else set()


def _by_known_name(options: Mapping[str, str]) -> dict[str, str]:
    """Spark passes names in any case."""
    spellings = {name.lower(): name for name in _KNOWN}
    given = {}
    for name, value in options.items():
        if name.lower() not in spellings:
            near = difflib.get_close_matches(name.lower(), spellings, 1)
            remedy = f"did you mean `{spellings[near[0]]}`?" if near else f"known: {_KNOWN}"
            raise ValueError(f"Forebay's source has no option `{name}`; {remedy}")
        given[spellings[name.lower()]] = value
    for name in _REQUIRED:
        if not given.get(name):
            raise ValueError(f"Forebay's source needs the option `{name}`")
    return given


def _split(text: str) -> list[str]:
    return [part.strip() for part in text.split(",")]


def _check_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or set(url) & set("@?#"):
        # Not quoted, since it may hold a secret.
        raise ValueError("the option `url` must list nodes like http://a:7411,http://b:7411")
    return url.rstrip("/")


def _tokens(text: str, count: int) -> list[str]:
    tokens = _split(text) if count > 1 else [text.strip()]
    if not all(token and token.isascii() and token.isprintable() for token in tokens):
        raise ValueError("the option `token` must be ASCII text on one line")
    if len(tokens) not in (1, count):
        raise ValueError("the option `token` must have one token, or one for each `url`")
    return tokens * (count // len(tokens))


def _number(given: Mapping[str, str], name: str, least: int) -> int | None:
    if name not in given:
        return None
    text = given[name]
    if not (text.isascii() and text.isdigit() and least <= int(text) < 2**63):
        raise ValueError(f"the option `{name}` must be a whole number from {least}, not {text!r}")
    return int(text)
