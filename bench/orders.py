"""The workload: seeded shop orders of about 470 bytes, nested, with nulls and non-ASCII text.

The same orders come as JSON Lines, XML, Avro and CSV. Each form is generated once and cached.
"""

import csv
import random
import time
import zlib
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import fastavro
import orjson

from testbed.host import cached

Order = dict[str, Any]

PLACES = [
    ("CA", "Montréal"),
    ("ES", "Málaga"),
    ("GB", "York"),
    ("KE", "Nakuru"),
    ("KR", "부산"),
    ("PL", "Łódź"),
    ("SE", "Lund"),
    ("US", "Denver"),
]
NOTE_WORDS = "please knock loudly back porch no rush keep dry after five ask for Sam".split()  # noqa: SIM905
STATUSES = ["open", "paid", "packed"]
FIRST_ORDER_MS = 1_780_000_000_000
ORDERS_PER_XML_FILE = 1_000
ORDERS_PER_AVRO_FILE = 10_000
SETTLED_AFTER_S = 6.5
# Editing this file makes new inputs.
_GENERATION = f"{zlib.crc32(Path(__file__).read_bytes()):08x}"


def _record(name: str, /, **fields: object) -> dict[str, Any]:
    listed = [{"name": field, "type": kind} for field, kind in fields.items()]
    return {"type": "record", "name": name, "fields": listed}


AVRO_SCHEMA = _record(
    "Order",
    id="long",
    reference="string",
    ordered_at="string",
    status="string",
    express="boolean",
    country="string",
    customer=_record("Customer", id="long", email="string", city="string"),
    total="double",
    note=["null", "string"],
    lines={
        "type": "array",
        "items": _record("Line", sku="string", quantity="long", price="double"),
    },
)


def generate(count: int) -> Iterator[Order]:
    rng = random.Random(2026)

    def below(limit: int) -> int:
        return int(rng.random() * limit)

    for order_id in range(count):
        country, city = PLACES[below(len(PLACES))]
        seconds, millis = divmod(FIRST_ORDER_MS + 10 * order_id + below(2_000), 1000)
        yield {
            "id": order_id,
            "reference": rng.randbytes(16).hex(),
            "ordered_at": time.strftime(f"%Y-%m-%dT%H:%M:%S.{millis:03}Z", time.gmtime(seconds)),
            "status": STATUSES[below(len(STATUSES))],
            "express": below(5) == 0,
            "country": country,
            "customer": {"id": below(10**6), "email": f"u{below(10**6)}@example.org", "city": city},
            "total": (100 + below(500_000)) / 100,
            "note": None if below(10) < 3 else " ".join(rng.choices(NOTE_WORDS, k=12)),
            "lines": [
                {
                    "sku": f"ART-{below(20_000):05}",
                    "quantity": 1 + below(9),
                    "price": (100 + below(20_000)) / 100,
                }
                for _ in range(1 + below(6))
            ],
        }


def _input(form: str, count: int, write: Callable[[Path], None]) -> Path:
    def fill(folder: Path) -> None:
        folder.mkdir()
        write(folder)

    return cached(f"orders-{_GENERATION}-{count}-{form}", "*", fill)


def _settled(folder: Path) -> Path:
    """Forebay takes a new document to be still in the writing, and would be timed waiting."""
    changed_at = max(path.stat().st_ctime for path in folder.iterdir())
    time.sleep(max(0, changed_at + SETTLED_AFTER_S - time.time()))
    return folder


def _chunks(count: int, size: int) -> Iterator[tuple[int, list[Order]]]:
    orders = generate(count)
    return enumerate(iter(lambda: list(islice(orders, size)), []))


def json_lines(count: int) -> Path:
    def write(folder: Path) -> None:
        with (folder / "orders.jsonl").open("wb") as file:
            file.writelines(orjson.dumps(order) + b"\n" for order in generate(count))

    return _input("json", count, write) / "orders.jsonl"


def bodies(count: int) -> list[bytes]:
    """The orders as JSON messages."""
    return json_lines(count).read_bytes().splitlines()


def csv_file(count: int) -> Path:
    """It has a header. Nested values are JSON text, and a null is an empty field."""

    def cell(value: object) -> object:
        return orjson.dumps(value).decode() if isinstance(value, dict | list) else value

    def write(folder: Path) -> None:
        with (folder / "orders.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerow(next(generate(1)))
            csv.writer(file).writerows(map(cell, order.values()) for order in generate(count))

    return _input("csv", count, write) / "orders.csv"


def _element(name: str, value: object) -> str:
    """The generated text holds nothing that needs escaping."""
    if value is None:
        return ""
    if isinstance(value, list):
        return "".join(_element(name.removesuffix("s"), item) for item in value)
    if isinstance(value, dict):
        value = "".join(_element(*child) for child in value.items())
    return f"<{name}>{str(value).lower() if isinstance(value, bool) else value}</{name}>"


def xml_folder(count: int) -> Path:
    """Documents of the form `<export><order>…<line>…</line>…</order>…</export>`."""

    def write(folder: Path) -> None:
        for number, chunk in _chunks(count, ORDERS_PER_XML_FILE):
            (folder / f"{number:06}.xml").write_bytes(_element("export", {"order": chunk}).encode())

    return _settled(_input("xml", count, write))


def avro_folder(count: int) -> Path:
    def write(folder: Path) -> None:
        for number, chunk in _chunks(count, ORDERS_PER_AVRO_FILE):
            with (folder / f"{number:06}.avro").open("wb") as file:
                fastavro.writer(file, AVRO_SCHEMA, chunk)

    return _settled(_input("avro", count, write))
