"""The Postgres target against a real server."""

import json
from decimal import Decimal

import pytest

from testbed import unique, wait_until
from testbed.feed import consume, deliver, feed, reasons


@pytest.fixture
def schema(postgres):
    name = unique("s").replace("-", "_")
    postgres.query(f"CREATE SCHEMA {name}")
    yield name
    postgres.query(f"DROP SCHEMA {name} CASCADE")


@pytest.fixture
def table(forebay, postgres, schema):
    """Points the consumer at a table, which is made first if its columns are given."""

    def make(columns="", name="t", key=(), url=postgres.url, **options):
        if columns:
            postgres.query(f"CREATE TABLE {schema}.t ({columns})")
        target = {"address": f"db:{schema}.{name}", "key": list(key)}
        consume(forebay, target, connections={"db": {"type": "postgres", "url": url}}, **options)
        return f"{schema}.t"

    return make


def columns_of(postgres, schema):
    rows = postgres.query(
        "SELECT column_name, udt_name FROM information_schema.columns WHERE table_schema = %s"
        " AND table_name <> '_forebay_marks' ORDER BY ordinal_position",
        [schema],
    )
    return {row["column_name"]: row["udt_name"] for row in rows}


def declared(**types):
    return {"columns": [{"name": name, "type": kind} for name, kind in types.items()]}


def test_the_table_is_created_and_grows_with_the_schema(forebay, postgres, schema, table):
    name = table()
    deliver(forebay, [{"id": 1, "ok": True, "lines": [{"sku": "a"}]}])
    deliver(forebay, [{"id": 2, "price": 1.5}, {"id": "n/a"}])
    kinds = {"id": "int8", "ok": "bool", "lines": "jsonb", "_rescued": "json", "price": "float8"}
    assert columns_of(postgres, schema) == kinds
    assert postgres.query(f"SELECT id, lines, price, _rescued FROM {name} ORDER BY id") == [
        {"id": 1, "lines": [{"sku": "a"}], "price": None, "_rescued": None},
        {"id": 2, "lines": None, "price": 1.5, "_rescued": None},
        {"id": None, "lines": None, "price": None, "_rescued": {"$.id": "n/a"}},
    ]


def test_large_integers_and_decimals_keep_every_digit(forebay, postgres, table):
    name = table(schema=declared(id="bigint", u="decimal(20,0)", amt="decimal(19,2)"))
    exact = '{"id":9007199254740993,"u":18446744073709551615,"amt":12345678901234567.89}'
    deliver(forebay, [exact, '{"id":1.5}'])
    assert postgres.query(f"SELECT * FROM {name}") == [json.loads(exact, parse_float=Decimal)]
    (reason,) = reasons(forebay)
    assert "id" in reason


def test_numbers_of_any_shape_arrive_as_postgres_itself_reads_them(forebay, postgres, table):
    texts = ["0", "-0.00", "1e-30", "1E+30", "9999.9999", "10000", "0.0001", "-.5", "7" * 90]
    name = table("n numeric, t text")
    deliver(forebay, [{"n": text, "t": text} for text in texts])
    same = postgres.query(f"SELECT t FROM {name} WHERE n::text = t::numeric::text")
    assert [row["t"] for row in same] == texts


# A column's type, a value that fits, its text there, and one that would be changed or is refused.
FITS = [
    ("smallint", 7, "7", 70000),
    ("integer", 2.0, "2", 2.9),
    ("numeric(9,2)", 1.23, "1.23", 1.234),
    ("real", 0.1, "0.1", 0.123456789),
    ("double precision", 2**53, "9.007199254740992e+15", 2**53 + 1),
    ("money", 1.25, "$1.25", 1.255),
    ("varchar(3)", "äöü", "äöü", "abc "),
    ("timestamptz(0)", "2025-03-30T02:30:00+02:00", "2025-03-30 00:30:00+00",
     "2025-03-30T02:30:00.5Z"),
    ("timestamp", "1969-12-31 23:59:59.5", "1969-12-31 23:59:59.5", "now"),
    ("date", "0001-01-01", "0001-01-01", "2025-03-30T02:30:00Z"),
    ("time(1)", "23:59:59.5", "23:59:59.5", "23:59:59.55"),
    ("uuid", "0" * 32, "00000000-0000-0000-0000-000000000000", "nope"),
    ("numeric(3,1)[]", [1.5, None], "{1.5,NULL}", [1.55]),
    ("{schema}.mood", "glad", "glad", "sad"),
    ("{schema}.cents", 1.25, "1.25", 1.255),
]  # fmt: skip


@pytest.mark.parametrize("staged", [False, True])
def test_a_value_that_a_column_would_round_is_one_dead_letter(
    forebay, postgres, schema, table, staged
):
    postgres.query(f"CREATE TYPE {schema}.mood AS ENUM ('glad')")
    postgres.query(f"CREATE DOMAIN {schema}.cents AS numeric(9,2)")
    cases = {f"c{n}": case for n, case in enumerate(FITS) if staged or case[0] != "money"}
    columns = ", ".join(f"{name} {case[0].format(schema=schema)}" for name, case in cases.items())
    name = table(f"{columns}, added serial")
    good = {column: case[1] for column, case in cases.items()}
    lane = deliver(forebay, [*(good | {column: case[3]} for column, case in cases.items()), good])
    texts = postgres.query(f"SELECT {', '.join(f'{c}::text' for c in cases)} FROM {name}")
    assert texts == [{column: case[2] for column, case in cases.items()}]
    assert (lane["rows"], lane["rescued"]) == (1, 0)
    for column, reason in zip(cases, reasons(forebay), strict=True):
        assert f"`{column}`" in reason
    assert "_rescued" not in columns_of(postgres, schema)


def test_other_types_are_cast_from_text_and_what_does_not_fit_is_a_dead_letter(
    forebay, postgres, table
):
    name = table("orderid bigint, host inet")
    deliver(forebay, [{"orderId": 1, "host": "10.0.0.1"}, {"orderId": 2, "host": "nowhere"}])
    deliver(forebay, [{"orderId": "n/a"}])
    rows = postgres.query(f"SELECT orderid, host(host) FROM {name}")
    assert rows == [{"orderid": 1, "host": "10.0.0.1"}]
    host, order = reasons(forebay)
    assert "inet" in host and "column `orderid`" in order


@pytest.mark.parametrize("kind", ["text", "jsonb"])
def test_one_nul_character_does_not_make_the_batch_fail(forebay, postgres, table, kind):
    name = table(f"id bigint, note {kind}")
    lane = deliver(forebay, [{"id": n, "note": "x\0y" if n == 500 else "ok"} for n in range(1000)])
    assert postgres.query(f"SELECT count(*) FROM {name}") == [{"count": 999}]
    assert (lane["delivered"], lane["dead_letters"], lane["pending"]) == (999, 1, 0)
    assert "`note`" in reasons(forebay)[0]


def test_a_broken_constraint_costs_one_whole_message_even_when_deferred(forebay, postgres, table):
    name = table(
        "id bigint CONSTRAINT once UNIQUE DEFERRABLE INITIALLY DEFERRED,"
        "qty int NOT NULL CONSTRAINT positive CHECK (qty > 0)"
    )
    messages = [{"id": n, "qty": 1} for n in range(100)]
    messages[20] = [{"id": 20, "qty": 1}, {"id": 1000, "qty": 0}]
    messages[50] = {"id": 3, "qty": 1}
    messages[99] = {"id": 99}
    assert deliver(forebay, messages)["rows"] == 97
    found = [row["id"] for row in postgres.query(f"SELECT id FROM {name} ORDER BY id")]
    assert found == [n for n in range(100) if n not in (20, 50, 99)]
    for culprit, reason in zip(["positive", "once", "qty"], reasons(forebay), strict=True):
        assert f'"{culprit}"' in reason


def test_an_upsert_into_an_all_key_table_does_nothing_on_conflict(forebay, postgres, table):
    name = table('"user" int, role int, PRIMARY KEY ("user", role)', key=["user", "role"])
    deliver(forebay, [{"user": 1, "role": 2}] * 2)
    assert deliver(forebay, [{"user": 1, "role": 2}])["delivered"] == 3
    assert postgres.query(f"SELECT * FROM {name}") == [{"user": 1, "role": 2}]


def test_of_two_rows_with_one_key_the_later_wins(forebay, postgres, table):
    name = table(key=["id"])
    deliver(forebay, [{"id": n % 3, "v": n, "pad": "x" * 300} for n in range(9000)])
    deliver(forebay, [{"id": 0, "v": -1}, {"v": 5}])
    assert [row["v"] for row in postgres.query(f"SELECT v FROM {name} ORDER BY id")] == [
        -1,
        8998,
        8999,
    ]
    assert "column `id`: it is a part of the key" in reasons(forebay)[0]


def test_a_key_without_a_unique_index_pauses_the_lane(forebay, postgres, table):
    name = table("id bigint", key=["id"])
    feed(forebay, [{"id": 1}])
    forebay.start().wait_for_log("add a unique index")
    postgres.query(f"CREATE UNIQUE INDEX ON {name} (id)")
    forebay.wait_for("c", delivered=1, dead_letters=0)


def test_long_colliding_and_hostile_names_find_their_columns_again(
    forebay, postgres, schema, table
):
    stem = "n" * 63
    names = [f"{stem}_a", f"{stem}_b", "Id", "id", "xmin", 'x"); DROP TABLE t; --', "a'\\\0"]
    table(name="t" * 70)
    for _ in range(2):
        deliver(forebay, [{name: number for number, name in enumerate(names)}])
    (found,) = postgres.query(
        "SELECT tablename FROM pg_tables WHERE schemaname = %s AND tablename ~ '^t'", [schema]
    )
    rows = postgres.query(f"SELECT * FROM {schema}.{found['tablename']}")
    assert [list(row.values()) for row in rows] == [[*range(len(names)), None]] * 2
    sample = forebay.write("sample.json", json.dumps(dict.fromkeys(names, 1)))
    preview = forebay.cli("preview", "c", "--sample", sample)
    for column in [*list(rows[0])[:2], "xmin_"]:
        assert column in preview.stdout + preview.stderr


def test_message_mode_fills_an_existing_jsonb_payload(forebay, postgres, table):
    name = table("payload jsonb", mode="message")
    deliver(forebay, [{"a": 1}, "not JSON"])
    assert postgres.query(f"SELECT payload, headers FROM {name}") == [
        {"payload": {"a": 1}, "headers": {}}
    ]
    assert "`payload`" in reasons(forebay)[0]


def test_two_nodes_create_and_fill_one_table_at_once(new_forebay, postgres, schema):
    nodes = [new_forebay(), new_forebay()]
    for node in nodes:
        consume(node, f"db:{schema}.t", connections={"db": postgres.connection()})
        feed(node, [{"id": n} for n in range(100)])
    for node in nodes:
        node.start()
    for node in nodes:
        node.wait_for("c", delivered=100)
    assert postgres.query(f"SELECT count(*) FROM {schema}.t") == [{"count": 200}]


def test_tls_verifies_the_server_when_asked(forebay, postgres, table):
    name = table("id int, secure boolean DEFAULT false")
    postgres.query(
        f"CREATE FUNCTION {name}_ssl() RETURNS boolean LANGUAGE sql"
        " AS 'SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()'"
    )
    postgres.query(f"ALTER TABLE {name} ALTER secure SET DEFAULT {name}_ssl()")
    table(url=f"{postgres.url}?sslmode=verify-full")
    refused = forebay.cli("check", "--connect", expect=1)
    assert "UnknownIssuer" in refused.stdout + refused.stderr
    table(url=f"{postgres.url}?sslmode=verify-full&sslrootcert={postgres.settings['CA_FILE']}")
    forebay.cli("check", "--connect")
    deliver(forebay, [{"id": 1}])
    assert postgres.query(f"SELECT secure FROM {name}") == [{"secure": True}]


def test_a_wrong_password_or_a_read_only_server_pauses_and_shows_no_secret(
    forebay, postgres, table
):
    feed(forebay, [{"id": 1}])
    for url, remedy in [
        (postgres.url.replace("-password@", "-hunter2@"), "check the user and password"),
        (f"{postgres.url}?options=-cdefault_transaction_read_only%3Don", "takes writes"),
    ]:
        table(url=url)
        running = forebay.start()
        running.wait_for_log(remedy)
        wait_until(lambda: forebay.lane("c")["pending"] == 1)
        assert "postgres-test-" not in running.log + json.dumps(forebay.status())
        running.stop()
    table()
    assert deliver(forebay)["delivered"] == 1


def test_the_lanes_to_one_database_share_a_bounded_pool(forebay, postgres):
    name = unique("t")
    db = {
        "type": "postgres",
        "url": f"{postgres.url}?application_name={name}",
        "max_connections": 3,
    }
    forebay.write("in/a.jsonl", "".join(f'{{"id":{n},"kind":"k{n % 8}"}}\n' for n in range(40)))
    targets = [f"db:{name}_{n}" for n in range(30)] + [f"db:{name}_r{n}_{{kind}}" for n in range(3)]
    consumers = {
        f"c{n}": {"from": "file:in", "mode": "payload", "to": [to]} for n, to in enumerate(targets)
    }
    forebay.config(connections={"db": db}, consumers=consumers)
    running, most = forebay.start("run", "--until-idle", "1s"), 0
    with postgres.connect() as watcher:
        while running.alive:
            found = watcher.execute(
                "SELECT FROM pg_stat_activity WHERE application_name = %s", [name]
            )
            most = max(most, found.rowcount)
    # A connection that was closed may still be listed beside the one that replaces it.
    assert (running.wait(), 3 <= most <= 5) == (0, True), most
    assert {it["targets"][0]["rows"] for it in forebay.status()["consumers"].values()} == {40}
    assert len(postgres.query(f"TABLE {name}_r2_k7")) == 5
