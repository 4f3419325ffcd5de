"""A Postgres table owns its schema: a user's types are obeyed, and Forebay's own widen."""

import json
from datetime import UTC, datetime
from decimal import Decimal

import pytest

from testbed import Message, unique, wait_until
from testbed.feed import consume, deliver, feed, notices, reasons


class Table:
    def __init__(self, postgres, schema):
        self.postgres, self.name = postgres, f"{schema}.t"

    def make(self, columns):
        self.postgres.query(f"CREATE TABLE {self.name} ({columns})")

    def aim(self, node, target=None, **options):
        to = {"address": f"db:{self.name}"} | (target or {})
        consume(node, to, connections={"db": self.postgres.connection()}, **options)

    def rows(self, columns):
        found = self.postgres.query(f"SELECT {columns} FROM {self.name} ORDER BY 1")
        return [tuple(row.values()) for row in found]

    def type_of(self, column):
        return self.rows(f"DISTINCT pg_typeof({column})::text")[0][0]


@pytest.fixture
def table(postgres):
    schema = unique()
    postgres.query(f"CREATE SCHEMA {schema}")
    yield Table(postgres, schema)
    postgres.query(f"DROP SCHEMA {schema} CASCADE")


def test_an_upsert_obeys_a_numeric_column_whose_first_values_were_whole(forebay, table):
    table.make("meter text PRIMARY KEY, kwh numeric(9,2)")
    table.aim(forebay, {"key": ["meter"]})
    deliver(forebay, [{"meter": "m1", "kwh": 0}, {"meter": "m2", "kwh": 31}])
    deliver(forebay, [{"meter": "m1", "kwh": 0.75}, {"meter": "m2", "kwh": 31.5}])
    assert deliver(forebay, [{"meter": "m1", "kwh": "much"}])["dead_letters"] == 1
    assert table.rows("meter, kwh") == [("m1", Decimal("0.75")), ("m2", Decimal("31.50"))]
    assert "column `kwh`" in reasons(forebay)[0]


def test_an_upsert_writes_a_null_and_an_empty_list_the_first_time(forebay, postgres, table):
    table.make("id int PRIMARY KEY, tags text[], note text")
    postgres.query(f"INSERT INTO {table.name} VALUES (1, '{{vip}}', 'call first')")
    table.aim(forebay, {"key": ["id"]})
    deliver(forebay, [{"id": 1, "tags": [], "note": None}])
    assert table.rows("id, tags, note") == [(1, [], None)]


@pytest.mark.parametrize("is_made", [True, False])
def test_objects_reach_jsonb_as_they_were_sent(forebay, table, is_made):
    if is_made:
        table.make("id int, prefs jsonb")
    table.aim(forebay)
    prefs = [{"theme": "dark", "beta": None, "tags": []}, {"lang": "fr", "Theme": "light"}, {}]
    deliver(forebay, [{"id": n, "prefs": it} for n, it in enumerate(prefs)])
    assert table.rows("id, prefs") == list(enumerate(prefs))


@pytest.mark.parametrize(
    "options",
    [{}, {"schema": {"columns": [{"name": it, "type": "int"} for it in ("userId", "amount")]}}],
)
def test_keys_that_differ_by_case_fill_one_column(forebay, table, options):
    table.make("userid int, amount int")
    table.aim(forebay, **options)
    deliver(forebay, [{"userId": 1, "amount": 5}])
    deliver(forebay, [{"UserId": 2, "Amount": 7}])
    assert table.rows("*") == [(1, 5), (2, 7)]


@pytest.mark.parametrize("key", [[], ["id"]])
def test_an_absent_field_gets_its_default_and_a_null_does_not(forebay, table, key):
    table.make("id int PRIMARY KEY, cur text DEFAULT 'EUR', qty int NOT NULL DEFAULT 1")
    table.aim(forebay, {"key": key})
    deliver(forebay, [{"id": 1}])
    later = [{"id": 2, "cur": "USD", "qty": 3}, {"id": 3, "cur": "GBP"}, {"id": 4, "qty": 2}]
    deliver(forebay, [*later, {"id": 5, "cur": None}])
    expected = [(1, "EUR", 1), (2, "USD", 3), (3, "GBP", 1), (4, "EUR", 2), (5, None, 1)]
    assert table.rows("id, cur, qty") == expected


def test_a_generated_column_is_left_to_postgres(forebay, table):
    table.make("id int, name text, len int GENERATED ALWAYS AS (length(name)) STORED")
    table.aim(forebay)
    deliver(forebay, [{"id": 5, "name": "bolt", "len": 99}])
    assert table.rows("*") == [(5, "bolt", 4)]


def test_times_as_postgres_and_dotnet_write_them_reach_timestamptz(forebay, table):
    table.make("id int, at timestamptz")
    table.aim(forebay)
    times = ["2025-03-01 10:00:00+01", "2025-03-01T10:00:00.1234567Z"]
    deliver(forebay, [{"at": it} for it in times])
    assert table.rows("at") == [
        (datetime(2025, 3, 1, 9, tzinfo=UTC),),
        (datetime(2025, 3, 1, 10, 0, 0, 123456, tzinfo=UTC),),
    ]


def test_a_delete_in_a_change_stream_is_a_dead_letter_and_does_not_vanish(forebay, table):
    def change(op, before, after):
        return {"payload": {"before": before, "after": after, "source": {"lsn": 1}, "op": op}}

    table.aim(forebay, {"key": ["id"]}, rows="$.payload.after")
    lane = deliver(forebay, [change("c", None, {"id": 2}), change("d", {"id": 2}, None)])
    assert (lane["delivered"], lane["dead_letters"]) == (1, 1)
    assert 'unwrap = "debezium"' in reasons(forebay)[0]


def test_binary_keys_have_one_form_and_are_no_dead_letters(forebay, kafka, postgres, table):
    topic, keys = kafka.create(), [b"text", b"\0\0\0\0\x03\x0a", b"\0\0\0\0\x03\xd8\x04"]
    to = [f"db:{table.name}", "changelog:lake"]
    consumer = {"from": topic.source, "mode": "payload", "metadata": ["key"], "to": to}
    connections = {kafka.type: kafka.connection(), "db": postgres.connection()}
    forebay.config(connections=connections, consumers={"c": consumer | {"batch": {"ttl": "50ms"}}})
    forebay.start()
    for number, key in enumerate(keys, 1):
        kafka.publish(topic, [Message(json.dumps({"id": number}).encode(), key=key)])
        for lane in (0, 1):
            forebay.wait_for("c", lane, delivered=number, dead_letters=0)
    assert [row[1] for row in table.rows("id, _key")] == keys
    assert [row["_key"] for row in forebay.rows("lake", "_key")] == keys


@pytest.mark.parametrize(
    ("sent", "kind", "stored"),
    [
        ([1, 2.5], "double precision", [1, 2.5]),
        ([2**53 + 1, 0.5], "numeric", [2**53 + 1, Decimal("0.5")]),
        (["n/a", 13.5], "double precision", [None, 13.5]),
        ([7, "n/a", "A7"], "text", ["7", "n/a", "A7"]),
        ([1, 2**53 + 1, 2.5, "A7"], "text", ["1", str(2**53 + 1), "2.5", "A7"]),
        ([True, "maybe"], "text", ["true", "maybe"]),
        ([2084, {"n": 1}, "x"], "jsonb", [2084, {"n": 1}, "x"]),
    ],
)
def test_a_column_that_forebay_made_widens_for_any_node(new_forebay, table, sent, kind, stored):
    for number, value in enumerate(sent):
        node = new_forebay()
        table.aim(node, {"key": ["id"]})
        assert deliver(node, [{"id": number, "v": value}])["dead_letters"] == 0
    assert (table.type_of("v"), table.rows("id, v")) == (kind, list(enumerate(stored)))
    rescued = [{"$.v": "n/a"} if it is None else None for it in stored]
    assert table.rows("id, _rescued") == list(enumerate(rescued))


def test_digits_that_a_wider_column_rounds_are_rescued(forebay, table):
    table.aim(forebay)
    deliver(forebay, [{"v": 1.5e-20}, {"v": 0.5}])
    deliver(forebay, [{"v": 2**53 + 1}])
    assert table.rows("v, _rescued") == [(0, {"$.v": 1.5e-20}), (0.5, None), (2**53 + 1, None)]


def test_a_column_that_a_user_has_altered_is_obeyed(forebay, postgres, table):
    table.aim(forebay)
    deliver(forebay, [{"v": 1}])
    postgres.query(f"ALTER TABLE {table.name} ALTER v TYPE numeric(9,2)")
    assert deliver(forebay, [{"v": 2.5}, {"v": "x"}])["dead_letters"] == 1
    assert table.rows("v") == [(Decimal("1.00"),), (Decimal("2.50"),)]


def test_one_stray_message_never_turns_an_established_column_into_text(new_forebay, table):
    first, second = new_forebay(), new_forebay()
    for node in (first, second):
        table.aim(node)
    deliver(first, [{"v": n} for n in range(10_000)])
    assert deliver(second, [{"v": "oops"}, {"v": 0.5}])["dead_letters"] == 1
    assert table.type_of("v") == "double precision"
    assert "`v` from bigint to double" in notices(second)["widened"]
    second.cli("schema", "widen", "c", "--yes")
    assert deliver(second)["dead_letters"] == 0
    assert (table.type_of("v"), table.rows("count(v)")) == ("text", [(10_002,)])


@pytest.mark.parametrize("obstacle", ["view", "max_rewrite"])
def test_a_table_that_cannot_be_rewritten_gives_a_dead_letter_with_the_remedy(
    forebay, postgres, table, obstacle
):
    table.aim(forebay, {"max_rewrite": "1KiB"} if obstacle == "max_rewrite" else {})
    deliver(forebay, [{"v": 1}])
    if obstacle == "view":
        postgres.query(f"CREATE VIEW {table.name}_view AS SELECT v FROM {table.name}")
    assert deliver(forebay, [{"v": 2.5}, {"v": 3}])["dead_letters"] == 1
    assert all(it in reasons(forebay)[0] for it in ["column `v`", obstacle, "forebay schema widen"])
    if obstacle == "view":
        assert "view" in forebay.cli("schema", "widen", "c", "--yes", expect=1).stderr
        postgres.query(f"DROP VIEW {table.name}_view")
    forebay.cli("schema", "widen", "c", "--yes")
    assert deliver(forebay)["dead_letters"] == 0
    assert table.rows("v") == [(1,), (2.5,), (3,)]


def test_a_widening_that_waits_for_a_long_reader_does_not_hold_up_other_readers(
    forebay, postgres, table
):
    table.aim(forebay)
    deliver(forebay, [{"v": 1}])
    with postgres.connect() as reader, postgres.connect() as other:
        reader.execute(f"BEGIN; SELECT FROM {table.name}")
        feed(forebay, [{"v": 2.5}])
        forebay.start()
        waiting = f"SELECT 1 FROM pg_locks WHERE NOT granted AND relation='{table.name}'::regclass"
        wait_until(
            lambda: postgres.query(waiting), "the widening to ask for its lock", interval=0.01
        )
        other.execute("SET statement_timeout = '30s'")
        assert other.execute(f"SELECT v FROM {table.name}").fetchall() == [{"v": 1}]
    forebay.wait_for("c", delivered=2, dead_letters=0)
    assert table.rows("v") == [(1,), (2.5,)]


def test_kills_around_widenings_lose_and_double_nothing(forebay, table):
    table.aim(forebay, batch={"messages": 20, "ttl": "10ms"})

    def traffic(step):
        whole = {f"c{it}": 1 for it in range(step, 8)}
        rows = [{"id": 100 * step + n} | whole for n in range(100)]
        rows[10][f"c{step}"] = 0.5
        feed(forebay, rows)

    forebay.kill_repeatedly(traffic, times=8, window=0.2)
    assert deliver(forebay)["dead_letters"] == 0
    assert table.rows("count(*), count(DISTINCT id) AS ids") == [(800, 800)]
    sums = ", ".join(f"sum(c{it}) AS c{it}" for it in range(8))
    assert table.rows(sums) == [tuple(100 * it + 99.5 for it in range(8))]


def test_a_declared_int_becomes_a_bigint_by_command(forebay, table):
    table.aim(forebay, schema={"columns": [{"name": "v", "type": "int"}]})
    assert deliver(forebay, [{"v": 1}, {"v": 3_000_000_000}])["dead_letters"] == 1
    table.aim(forebay, schema={"columns": [{"name": "v", "type": "bigint"}]})
    assert "forebay schema widen" in forebay.cli("check", "--connect", expect=1).stdout
    forebay.cli("schema", "widen", "c", "--yes")
    assert deliver(forebay)["dead_letters"] == 0
    assert (table.type_of("v"), table.rows("v")) == ("bigint", [(1,), (3_000_000_000,)])


def test_check_finds_a_declared_type_that_a_users_column_never_takes(forebay, table):
    table.make("v int")
    table.aim(forebay, schema={"columns": [{"name": "v", "type": "timestamp"}]})
    assert "`v`" in forebay.cli("check", "--connect", expect=1).stdout


def test_preview_goes_by_the_tables_types_and_changes_nothing(forebay, table):
    table.make("kwh numeric(9,2)")
    table.aim(forebay)
    forebay.write("sample.jsonl", '{"KWH":31,"new":1}\n{"kwh":"much"}\n')
    shown = forebay.cli("preview", "c", "--sample", "sample.jsonl", "--json", expect=1)
    assert shown.stdout.startswith('{"kwh":31.00,"new":1')
    assert "column `kwh`" in shown.stderr
    assert table.rows("count(*)") == [(0,)]


def test_xml_elements_that_come_to_repeat_are_lists_in_every_row(forebay, table):
    table.aim(forebay, format="xml")
    deliver(forebay, ["<r><id>1</id><tag>a</tag></r>"])
    deliver(forebay, ["<r><id>2</id><tag>b</tag><tag>c</tag></r>", "<r><id>3</id><tag>d</tag></r>"])
    assert table.rows("id, tag") == [("1", ["a"]), ("2", ["b", "c"]), ("3", ["d"])]


def test_xml_elements_inside_jsonb_have_one_shape_in_every_row(forebay, table):
    table.aim(forebay, format="xml")
    deliver(forebay, ["<r><a><amt>10</amt><line><q>1</q></line></a></r>", "<r><a><z/></a></r>"])
    lines = "<line><q>2</q></line><line><q unit='kg'>4</q></line>"
    deliver(forebay, [f"<r><a><amt cur='EUR'>20</amt>{lines}</a></r>"])
    assert table.rows("sum((a->'amt'->>'#text')::int)") == [(30,)]
    items = "jsonb_path_query(a, 'strict $.line[*].q.\"#text\"', silent => true) #>> '{}'"
    assert table.rows(items) == [("1",), ("2",), ("4",)]
