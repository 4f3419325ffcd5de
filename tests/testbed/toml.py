"""Writing a config from plain Python values."""

import json
from collections.abc import Mapping
from pathlib import Path


def inline(value: object) -> str:
    """`value` as a TOML value on one line."""
    if isinstance(value, Mapping):
        return "{ " + ", ".join(_pairs(value)) + " }"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(inline, value)) + "]"
    return json.dumps(str(value) if isinstance(value, Path) else value, ensure_ascii=False)


def document(table: Mapping[str, object], path: tuple[str, ...] = ()) -> str:
    """`table` as a file, laid out as users write one: sections two deep, inline below that."""
    sections = {
        key: value for key, value in table.items() if isinstance(value, Mapping) and len(path) < 2
    }
    lines = _pairs({key: value for key, value in table.items() if key not in sections})
    if path and (lines or not sections):
        lines.insert(0, f"\n[{'.'.join(map(_key, path))}]")
    text = "".join(f"{line}\n" for line in lines)
    return text + "".join(document(value, (*path, key)) for key, value in sections.items())


def _pairs(table: Mapping[str, object]) -> list[str]:
    return [f"{_key(key)} = {inline(value)}" for key, value in table.items() if value is not None]


def _key(key: str) -> str:
    bare = key.isascii() and key.replace("_", "a").replace("-", "a").isalnum()
    return key if bare else inline(key)
