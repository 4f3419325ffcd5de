"""Protobuf written by Google's library, through the binary, and read back from Parquet."""

import json
from datetime import UTC, date, datetime
from decimal import Decimal

import pytest
from google.protobuf import json_format

from testbed.feed import notices, reasons
from testbed.parquet import payload_rows
from testbed.protos import descriptor_set, message_class

NUMBERS = {
    "int32": (-(2**31), 2**31 - 1),
    "sint32": (-(2**31), 2**31 - 1),
    "sfixed32": (-(2**31), 2**31 - 1),
    "uint32": (1, 2**32 - 1),
    "fixed32": (1, 2**32 - 1),
    "int64": (-(2**63), 2**63 - 1),
    "sint64": (-(2**63), 2**63 - 1),
    "sfixed64": (-(2**63), 2**63 - 1),
    "uint64": (1, 2**64 - 1),
    "fixed64": (1, 2**64 - 1),
    "float": (-0.5, float("inf")),
    "double": (-1e300, 0.1),
}
COMMON = """syntax = "proto3";
package shop.common;
enum State { STATE_UNSPECIFIED = 0; PAID = 1; REFUNDED = -1; }
message Line { string sku = 1; optional double price = 2; }
"""
ORDER = """syntax = "proto3";
package shop.v1;
import "shop/common/types.proto";
import "google/protobuf/duration.proto";
import "google/protobuf/struct.proto";
import "google/protobuf/timestamp.proto";
import "google/protobuf/wrappers.proto";
import "google/type/date.proto";
message Order {
  string note = 1; bytes raw = 2; bool express = 3; optional int32 rank = 4;
  shop.common.State state = 5; repeated shop.common.Line lines = 6; map<int64, string> names = 7;
  oneof payment { string card = 8; int64 points = 9; }
  google.protobuf.Timestamp at = 10; google.protobuf.Duration took = 11;
  google.protobuf.Int32Value gift = 12; google.protobuf.Struct more = 13;
  google.type.Date due = 14; Order parent = 15;
  NUMBERS
}
""".replace(
    "NUMBERS",
    " ".join(
        f"{kind} one_{kind} = {100 + at}; repeated {kind} many_{kind} = {200 + at};"
        for at, kind in enumerate(NUMBERS)
    ),
)
DATE = """syntax = "proto3"; package google.type;
    message Date { int32 year = 1; int32 month = 2; int32 day = 3; }"""
MORE = {"a": [1.5, None, "x", True], "b": {"c": {}}}
SENT = {
    "note": "é😀",
    "raw": "AP8=",
    "express": True,
    "rank": 0,
    "state": "REFUNDED",
    "lines": [{"sku": "a", "price": 0}, {}],
    "names": {"-5": "x", "0": ""},
    "points": 0,
    "at": "1969-12-31T23:59:59.250Z",
    "took": "-1.000000001s",
    "gift": 0,
    "more": MORE,
    "due": {"year": 2024, "month": 2, "day": 29},
    "parent": {"note": "first"},
}
EMPTY = {
    **dict.fromkeys([*SENT, "card"]),
    **{
        "note": "",
        "raw": b"",
        "express": False,
        "state": "STATE_UNSPECIFIED",
        "lines": [],
        "names": {},
    },
    **{f"one_{kind}": 0 for kind in NUMBERS},
    **{f"many_{kind}": [] for kind in NUMBERS},
}


def land(forebay, bodies, protobuf, **keys):
    for number, body in enumerate(bodies):
        forebay.write(f"in/{number:03}", body)
    consumer = {"from": "file:in", "mode": "payload", "format": "protobuf", "protobuf": protobuf}
    forebay.config(consumers={"c": consumer | {"to": ["changelog:lake"]} | keys})
    return forebay.run_until_idle(idle="200ms")["consumers"]["c"]["targets"][0]


def class_of(forebay, text, name, file="s.proto"):
    forebay.write(file, text)
    return message_class(descriptor_set(forebay.dir, file), name)


@pytest.mark.parametrize("schema_file", ["order.proto", "order.binpb"])
def test_every_type_has_its_value_and_an_absent_field_its_default(forebay, schema_file):
    forebay.write("protos/shop/common/types.proto", COMMON)
    forebay.write("protos/shop/v1/order.proto", ORDER)
    forebay.write("protos/google/type/date.proto", DATE)
    order = message_class(
        descriptor_set(forebay.dir / "protos", "shop/v1/order.proto"), "shop.v1.Order"
    )
    numbers = {f"one_{kind}": ends[1] for kind, ends in NUMBERS.items()}
    numbers |= {f"many_{kind}": list(ends) for kind, ends in NUMBERS.items()}
    full = json_format.ParseDict(SENT, order(**numbers))
    bodies = [
        order().SerializeToString(),
        full.SerializeToString(),
        json_format.MessageToJson(full),
    ]
    land(
        forebay,
        bodies,
        {"schema_file": f"protos/shop/v1/{schema_file}", "message": "shop.v1.Order"},
    )

    empty, binary, from_json = payload_rows(forebay.dir / "lake")
    assert empty == EMPTY
    for row in (binary, from_json):
        assert json.loads(row.pop("parent"))["note"] == "first"
        assert row | {"more": json.loads(row["more"])} == {
            **{key: value for key, value in (SENT | numbers).items() if key != "parent"},
            "raw": b"\0\xff",
            "lines": [{"sku": "a", "price": 0}, {"sku": "", "price": None}],
            "card": None,
            "at": datetime(1969, 12, 31, 23, 59, 59, 250000, UTC),
            "took": Decimal("-1.000000001"),
            "due": date(2024, 2, 29),
        }


def test_proto2_has_its_defaults_groups_and_required_fields(forebay):
    text = """syntax = "proto2"; message M { required int32 id = 1;
        optional string unit = 2 [default = "kg"];
        optional int32 size = 3; repeated group Part = 4 { optional int32 n = 1; } }"""
    message = class_of(forebay, text, "M")
    bodies = [
        message(id=1, part=[{"n": 5}]).SerializeToString(),
        message(size=1).SerializePartialToString(),
    ]
    land(forebay, bodies, {"schema_file": "s.proto"})
    assert payload_rows(forebay.dir / "lake") == [
        {"id": 1, "unit": "kg", "size": None, "part": [{"n": 5}]}
    ]
    assert "in `id`, a required field is missing" in reasons(forebay)[0]


@pytest.mark.parametrize("is_declared", [False, True])
def test_what_a_newer_sender_adds_is_never_dropped_unseen(forebay, is_declared):
    old = 'syntax = "proto3"; enum E { A = 0; } message M { int32 id = 1; E e = 2; }'
    forebay.write("old.proto", old)
    newer = class_of(
        forebay, old.replace("A = 0;", "A = 0; B = 4;").replace("= 2;", "= 2; int32 tip = 3;"), "M"
    )
    columns = [{"name": "id", "type": "int"}, {"name": "e", "type": "string"}]
    keys = {"schema": {"columns": columns}} if is_declared else {}
    lane = land(
        forebay,
        [newer(id=1, e=4, tip=250).SerializeToString()],
        {"schema_file": "old.proto"},
        **keys,
    )
    (row,) = forebay.rows("lake")
    assert (row["id"], row["e"]) == (1, "4")
    assert "#3" in notices(forebay)["ignored_fields" if is_declared else "rescued"]
    assert (lane["rescued"], row.get("_rescued")) == (
        (0, None) if is_declared else (1, """{"$['#3']":250}""")
    )
