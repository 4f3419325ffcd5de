"""Untidy input, on default settings, gives the right values in a change log."""

import io
import json

import fastavro
import pytest

from testbed import query_changelog
from testbed.feed import consume, deliver, notices, reasons


def land_files(forebay, *files, **options):
    """Deliver each file as a batch of its own."""
    consumer = {"from": "file:in", "mode": "payload", "to": ["changelog:lake"]} | options
    forebay.config(consumers={"c": consumer})
    for number, content in enumerate(files):
        forebay.write(f"in/{number}.{options['format']}", content)
        lane = forebay.run_until_idle(idle="200ms")["consumers"]["c"]["targets"][0]
    assert (lane["dead_letters"], lane["rescued"]) == (0, 0)


def record(name, **fields):
    listed = [{"name": field, "type": kind} for field, kind in fields.items()]
    return {"type": "record", "name": name, "fields": listed}


def avro(schema, *values):
    out = io.BytesIO()
    fastavro.writer(out, schema, values)
    return out.getvalue()


def test_fractions_after_whole_numbers_are_in_the_sum(forebay):
    consume(forebay, "changelog:lake")
    deliver(forebay, [{"kwh": 0}, {"kwh": 31}])
    lane = deliver(forebay, [{"kwh": 0.75}, {"kwh": 31.5}])
    assert query_changelog(forebay.dir / "lake", "SELECT sum(kwh) s FROM log") == [{"s": 63.25}]
    assert lane["rescued"] == 0
    assert "`kwh` from bigint to double" in notices(forebay)["widened"]


def test_a_leading_placeholder_settles_no_type_and_mixed_kinds_are_json(forebay):
    consume(forebay, "changelog:lake")
    big = {"$numberLong": "5000000000"}
    readings = [{"reading": "n/a", "views": 2084}, {"reading": 13.5, "views": big}]
    deliver(forebay, [*readings, {"reading": 14}, {"reading": 15.25}])
    rows = forebay.rows("lake")
    assert [row["reading"] for row in rows] == [None, 13.5, 14, 15.25]
    assert [row["_rescued"] for row in rows] == ['{"$.reading":"n/a"}', None, None, None]
    assert [json.loads(row["views"]) for row in rows[:2]] == [2084, big]


def test_an_object_keyed_by_ids_is_a_map_and_leaves_room_for_columns(forebay):
    consume(forebay, "changelog:lake")
    carts = [{"cart": n, "qty": {f"sku-{3 * n + k}": k + 1 for k in range(3)}} for n in range(1500)]
    last = {"cart": 9001, "qty": {"sku-9999": 2}, "coupon": "SPRING"}
    deliver(forebay, carts)
    assert deliver(forebay, [last])["rescued"] == 0
    assert forebay.rows("lake", "cart, qty") == [*carts, {"cart": 9001, "qty": last["qty"]}]
    assert forebay.rows("lake", "cart, qty, coupon")[-1] == last


def test_an_avro_union_of_records_keeps_its_branch(forebay):
    branches = [record(name, amount="long") for name in ("Deposited", "Withdrawn")]
    events = [{"event": (branch["name"], {"amount": 50})} for branch in branches]
    land_files(forebay, avro(record("E", event=branches), *events), format="avro")
    assert forebay.rows("lake", "event._type, event.amount") == [
        {"_type": "Deposited", "amount": 50},
        {"_type": "Withdrawn", "amount": 50},
    ]


def test_avro_promotions_keep_both_values(forebay):
    rows = [{"n": 1, "lat": 48.5}, {"n": 3_000_000_000, "lat": 48.858370123}]
    first = avro(record("R", n="int", lat="float"), rows[0])
    land_files(forebay, first, avro(record("R", n="long", lat="double"), rows[1]), format="avro")
    assert forebay.rows("lake", "n, lat") == rows


def test_mixed_xml_content_reads_in_order(forebay):
    note = "<note><body>Do <b>not</b> ship before <i>Friday</i>.</body></note>"
    land_files(forebay, note, format="xml")
    assert forebay.rows("lake", 'body."#text" AS text, body.b') == [
        {"text": "Do not ship before Friday.", "b": "not"}
    ]


def test_an_empty_or_single_xml_element_does_not_settle_its_shape(forebay):
    first = "<order><ship/><tag>a</tag><price>5</price></order>"
    ship = "<ship><city>Lyon</city></ship>"
    second = f"<order>{ship}<tag>b</tag><tag>c</tag><price unit='EUR'>7</price></order>"
    land_files(forebay, first, second, format="xml")
    assert forebay.rows("lake", 'ship.city, tag, price."#text" AS price') == [
        {"city": None, "tag": ["a"], "price": "5"},
        {"city": "Lyon", "tag": ["b", "c"], "price": "7"},
    ]


def test_xml_rows_repeat_the_values_around_them(forebay):
    lines = "<line><sku>A</sku></line><line><sku>B</sku></line>"
    invoice = f"<invoice kind='sale'><id>7</id>{lines}<currency>EUR</currency></invoice>"
    land_files(forebay, invoice, format="xml", rows="/invoice/line")
    assert [list(row.values()) for row in forebay.rows("lake", 'sku, id, currency, "@kind"')] == [
        ["A", "7", "EUR", "sale"],
        ["B", "7", "EUR", "sale"],
    ]


def test_rows_from_the_values_of_an_object_have_their_keys(forebay):
    consume(forebay, "changelog:lake", rows="$.by_id.*")
    deliver(forebay, [{"by_id": {"u1": {"n": 1}, "u2": {"n": 2}}}])
    assert forebay.rows("lake", "by_id_key AS key, n") == [
        {"key": "u1", "n": 1},
        {"key": "u2", "n": 2},
    ]


NO_RECORDS = [
    {"Service": "Amazon S3", "Event": "s3:TestEvent"},
    {"Type": "Notification", "Message": '{"Records": [{"size": 20}]}'},
    {"Records": None},
]


@pytest.mark.parametrize(("options", "dead"), [({}, 3), ({"missing_rows": "skip"}, 0)])
def test_a_message_in_which_rows_finds_nothing_is_a_dead_letter(forebay, options, dead):
    consume(forebay, "changelog:lake", rows="$.Records[*]", **options)
    lane = deliver(forebay, [{"Records": [{"size": 10}]}, *NO_RECORDS, {"Records": []}])
    assert (lane["dead_letters"], lane["delivered"], lane["no_rows"]) == (dead, 5 - dead, 4 - dead)
    assert forebay.rows("lake", "size") == [{"size": 10}]
    assert all("Records" in it and "missing_rows" in it for it in reasons(forebay))


def test_rows_under_another_spelling_of_their_key_do_not_vanish(forebay):
    consume(forebay, "changelog:lake", rows="$.orders[*].lines[*]")
    good, other = {"lines": [{"q": 2}]}, {"Lines": [{"q": 3}]}
    deliver(forebay, [{"orders": [good, other]}, {"orders": [good, {"id": 3}]}])
    assert forebay.rows("lake", "q") == [{"q": 2}]
    assert "has no `lines` (it has `Lines`)" in reasons(forebay)[0]


def test_a_partition_keeps_its_folder_when_its_column_widens(forebay):
    consume(forebay, {"address": "changelog:lake", "partition_by": ["shop.id"]})
    deliver(forebay, [{"shop": {"id": 1}}])
    deliver(forebay, [{"shop": "guest"}, {"shop": {"id": 1}}, {"shop": {"id": 1.5}}])
    folders = sorted(file.parent.name for file in (forebay.dir / "lake").rglob("*.parquet"))
    assert folders == ["shop_id=1", "shop_id=1", "shop_id=1.5"]
    assert "column `shop`" in reasons(forebay)[0]


def test_a_column_keeps_its_field_for_every_node_and_both_namesakes_are_named(
    new_forebay, tmp_path
):
    first, second = new_forebay(), new_forebay()
    for node in (first, second):
        consume(node, f"changelog:{tmp_path}/lake", rows="$.lines[*]")
    deliver(first, [{"id": 70, "lines": [{"sku": "A"}]}])
    later = {"id": 71, "lines": [{"id": 1, "sku": "B"}]}
    shown = second.cli("preview", "c", "--sample", "-", stdin=json.dumps(later))
    deliver(second, [later])
    assert query_changelog(tmp_path / "lake", "SELECT id, id_2, sku FROM log ORDER BY sku") == [
        {"id": 70, "id_2": None, "sku": "A"},
        {"id": 71, "id_2": 1, "sku": "B"},
    ]
    both = "`id` is $.id around the row, and `id_2` is the row's own `id`"
    assert both in notices(second)["namesakes"] and both in shown.stderr


def test_keys_that_differ_by_case_share_a_column_unless_one_message_has_both(forebay):
    consume(forebay, "changelog:lake")
    for message in [{"userid": 1}, {"UserId": 2}, {"userid": 3, "USERID": 4}]:
        deliver(forebay, [message])
    assert [list(row.values()) for row in forebay.rows("lake", "userid, USERID_2")] == [
        [1, None],
        [2, None],
        [3, 4],
    ]


def test_status_names_ignored_fields_and_columns_that_never_have_a_value(forebay):
    columns = [{"name": "id", "type": "int"}, {"name": "totl", "type": "double"}]
    consume(forebay, "changelog:lake", schema={"columns": columns})
    deliver(forebay, [{"ID": 1, "total": 2.5}])
    found = notices(forebay)
    assert "$.total" in found["ignored_fields"] and "`totl`" in found["null_columns"]
    assert "for `totl`, did you mean `total`?" in found["misspelt_columns"]
    assert forebay.rows("lake", "id") == [{"id": 1}]


def test_one_message_with_thousands_of_keys_adds_nothing_to_later_output(forebay):
    consume(forebay, "changelog:lake", "file:out.jsonl")
    deliver(forebay, [{"id": 0}, {f"k{n}": n for n in range(3990)}])
    before = set((forebay.dir / "lake").glob("*.parquet"))
    deliver(forebay, [{"id": n} for n in range(1, 101)])
    [file] = set((forebay.dir / "lake").glob("*.parquet")) - before
    assert file.stat().st_size < 10_000
    assert (forebay.dir / "out.jsonl").read_text().splitlines()[-1] == '{"id":100,"_rescued":null}'
    assert forebay.rows("lake", "k3989")[1] == {"k3989": 3989}
