"""An address with a `{column}` gives a table for each value, each exactly once."""

import json
import re
import shutil

import pytest

from testbed import Message, query_changelog, read_changelog, unique, wait_until
from testbed.feed import consume, deliver, feed, reasons


@pytest.fixture
def schema(postgres):
    name = unique()
    postgres.query(f"CREATE SCHEMA {name}")
    yield name
    postgres.query(f"DROP SCHEMA {name} CASCADE")


def tables(postgres, schema):
    rows = postgres.query("SELECT tablename FROM pg_tables WHERE schemaname = %s", [schema])
    return sorted({row["tablename"] for row in rows} - {"_forebay_marks", "_forebay_versions"})


def folders(forebay):
    return sorted(path.name for path in (forebay.dir / "lake").iterdir())


def test_each_route_has_a_schema_of_its_own_which_widens_alone(forebay):
    consume(forebay, "changelog:lake/{type}", "file:out/{type}.jsonl")
    deliver(forebay, [{"type": "sale", "v": 1}, {"type": "note", "v": "hi", "by": "Ann"}])
    lane = deliver(forebay, [{"type": "sale", "v": 2.5}])
    assert (lane["delivered"], lane["rows"]) == (3, 3)
    sales = forebay.rows("lake/sale")
    assert [row["v"] for row in sales] == [1, 2.5] and "by" not in sales[0]
    note = '{"type":"note","v":"hi","by":"Ann","_rescued":null}\n'
    assert (forebay.dir / "out/note.jsonl").read_text() == note


def test_a_value_stays_text_and_one_without_a_route_is_a_dead_letter(forebay, postgres, schema):
    to = ["changelog:lake/{type}", f"db:{schema}.{{type}}"]
    consume(forebay, *to, connections={"db": postgres.connection()})
    odd = ["../up", "_forebay_marks", 'a"; DROP TABLE b; --', "public.x", "A", "a"]
    deliver(forebay, [{"type": it} for it in [*odd, None, "", ["a"]]] + [{}])
    assert folders(forebay) == sorted(
        ["%2E.%2Fup", "%5Fforebay_marks", "a%22%3B%20DROP%20TABLE%20b%3B%20--", *odd[3:]]
    )
    assert tables(postgres, schema) == sorted({*odd} - {"_forebay_marks"})
    assert [forebay.lane("c", index)["dead_letters"] for index in (0, 1)] == [4, 5]
    assert "no route, since `type` is null" in reasons(forebay)[0]


def test_a_value_that_names_an_index_or_the_like_stops_no_other_route(forebay, postgres, schema):
    postgres.query(f"CREATE SEQUENCE {schema}.numbers; CREATE TYPE {schema}.mood AS ENUM ('ok')")
    target = {"address": f"db:{schema}.{{type}}", "key": ["id"]}
    consume(forebay, target, connections={"db": postgres.connection()})
    kinds = ["sale", "sale_pkey", "numbers", "mood", "text"]
    assert deliver(forebay, [{"id": 1, "type": it} for it in kinds])["dead_letters"] == 3
    assert tables(postgres, schema) == ["sale", "text"]


def test_a_table_with_no_schema_keeps_the_dots_of_its_name(forebay, postgres):
    name = f"{unique()}.orders"
    consume(forebay, "db:{t}", connections={"db": postgres.connection()})
    deliver(forebay, [{"t": name}])
    assert postgres.query(f'SELECT t FROM public."{name}"') == [{"t": name}]


@pytest.mark.parametrize("address", ["file:{type}", "changelog:../{type}", "changelog:lake/{a}{b}"])
def test_an_address_whose_routes_could_do_harm_is_a_config_error(forebay, address):
    consume(forebay, address)
    assert re.search("could (name|meet)", forebay.cli("check", expect=2).stderr)


def test_a_route_shows_no_masked_value(forebay):
    consume(forebay, "changelog:lake/{card}", mask={"card": "last(2)"}, select=["n"])
    deliver(forebay, [{"card": "4111", "n": 1}])
    assert folders(forebay) == ["%2A%2A11"]


def test_past_max_routes_a_new_value_is_a_dead_letter_also_after_a_restart(forebay):
    consume(forebay, {"address": "changelog:lake/{k}", "max_routes": 2})
    deliver(forebay, [{"k": "a"}, {"k": "b"}, {"k": "c"}])
    assert deliver(forebay, [{"k": "d"}, {"k": "a"}])["dead_letters"] == 2
    assert folders(forebay) == ["a", "b"] and "`max_routes` of 2" in reasons(forebay)[0]
    consume(forebay, "changelog:lake/{k}")
    forebay.cli("dead-letters", "replay", "c")
    assert deliver(forebay)["dead_letters"] == 0
    assert folders(forebay) == ["a", "b", "c", "d"]


def test_a_message_that_one_route_refuses_leaves_no_row_in_another(forebay, postgres, schema):
    postgres.query(f"CREATE TABLE {schema}.z (k text, n int CHECK (n > 0))")
    consume(forebay, f"db:{schema}.{{k}}", connections={"db": postgres.connection()})
    lane = deliver(forebay, [[{"k": "a", "n": n}, {"k": "z", "n": n}] for n in (1, 0, 2)])
    assert (lane["rows"], lane["dead_letters"]) == (4, 1)
    for table in "az":
        assert postgres.query(f"SELECT n FROM {schema}.{table} ORDER BY n") == [{"n": 1}, {"n": 2}]


def test_many_tables_take_few_connections(forebay, postgres, schema):
    postgres.query(f"CREATE ROLE {schema} LOGIN PASSWORD 'dummy' CONNECTION LIMIT 20")
    postgres.query(f"GRANT ALL ON SCHEMA {schema} TO {schema}")
    url = re.sub("//.*@", f"//{schema}:dummy@", postgres.url)
    consume(forebay, f"db:{schema}.t{{k}}", connections={"db": {"type": "postgres", "url": url}})
    for _ in range(2):
        lane = deliver(forebay, [{"k": n % 40} for n in range(120)])
    assert lane["rows"] == 240
    counts = " UNION ALL ".join(f"SELECT count(*) FROM {schema}.t{n}" for n in range(40))
    assert postgres.query(counts) == [{"count": 6}] * 40


def test_schema_widen_finds_the_route_that_needs_it(forebay):
    consume(forebay, {"address": "changelog:lake/{k}", "max_rewrite": "1KiB"})
    deliver(forebay, [{"k": "a", "v": 1}, {"k": "b", "v": 1}])
    assert deliver(forebay, [{"k": "b", "v": 1.5}])["dead_letters"] == 1
    widened = forebay.cli("schema", "widen", "c", "--yes").stdout
    assert widened.startswith("changelog:lake/b: `v` from bigint to double\nWidened 1 column")
    assert deliver(forebay)["dead_letters"] == 0
    assert [row["v"] for row in forebay.rows("lake/b")] == [1, 1.5]


def test_a_dropped_route_is_a_notice_and_a_restored_data_folder_pauses(forebay, tmp_path):
    consume(forebay, "changelog:lake/{k}")
    deliver(forebay, [{"k": "a"}, {"k": "b"}])
    shutil.copytree(forebay.data_dir, tmp_path / "backup")
    shutil.rmtree(forebay.dir / "lake/b")
    [notice] = deliver(forebay, [{"k": "a"}, {"k": "b"}])["notices"]
    assert '"lake/b" no longer holds' in notice["message"] and len(forebay.rows("lake/b")) == 1
    shutil.rmtree(forebay.data_dir)
    shutil.copytree(tmp_path / "backup", forebay.data_dir)
    assert "spool fork" in forebay.cli("run", "--until-idle", "200ms", expect=1).stderr
    assert len(forebay.rows("lake/a")) == 2


def test_kills_between_the_commits_of_routes_lose_and_double_nothing(
    forebay, postgres, schema, slow_disk
):
    postgres.query(f"CREATE TABLE {schema}.r0 (id int CHECK (id % 50 <> 0))")
    to = ["changelog:lake/r{k}", "file:out/{k}.jsonl", f"db:{schema}.r{{k}}"]
    consume(forebay, *to, connections={"db": postgres.connection()}, batch={"ttl": "10ms"})
    slow_disk.delay(0.004)

    def traffic(step):
        ids = range(100 * step, 100 * step + 100)
        feed(forebay, [[{"id": n, "k": n % 5}, {"id": n, "k": 5}] for n in ids])

    forebay.kill_repeatedly(traffic, times=12, window=0.5)
    slow_disk.delay(0)
    deliver(forebay)
    for k in range(6):
        expected = [n for n in range(1200) if k in (n % 5, 5)]
        assert [row["id"] for row in forebay.rows(f"lake/r{k}", "id")] == expected
        written = (forebay.dir / f"out/{k}.jsonl").read_text().splitlines()
        assert [json.loads(line)["id"] for line in written] == expected
        stored = postgres.query(f"SELECT id FROM {schema}.r{k} ORDER BY id")
        assert [row["id"] for row in stored] == [n for n in expected if n % 50]
    counts = [[forebay.lane("c", it)[name] for name in ("rows", "dead_letters")] for it in range(3)]
    assert counts == [[2400, 0], [2400, 0], [2352, 24]]


def test_topics_by_name_and_by_a_pattern_that_finds_a_later_one(forebay, kafka):
    prefix = unique()
    first, second, other = (kafka.create(f"{prefix}{end}") for end in (".a", ".b", "-other"))
    for number, topic in enumerate([first, second, other]):
        kafka.publish(topic, [json.dumps({"n": number})])
    sources = {
        "named": {"topics": [first.name, other.name]},
        "matching": {"topic_pattern": rf"{prefix}\..*"},
    }
    rows = {"mode": "payload", "metadata": ["topic", "partition", "offset"]}
    consumers = {
        name: {"from": {"address": "kafka:label"} | source, "to": [f"changelog:{name}"]}
        | rows
        | {"batch": {"ttl": "50ms"}}
        for name, source in sources.items()
    }
    consumers = {f"{prefix}{name}": consumer for name, consumer in consumers.items()}
    forebay.config(connections={"kafka": kafka.connection()}, consumers=consumers)
    forebay.cli("check", "--connect")
    forebay.start()
    forebay.wait_for(f"{prefix}matching", delivered=2)
    later = kafka.create(f"{prefix}.c")
    kafka.publish(later, ['{"n":3}'])
    kafka.publish(first, ['{"n":4}'])
    forebay.wait_for(f"{prefix}matching", delivered=4)
    forebay.wait_for(f"{prefix}named", delivered=3)

    def found(log):
        sql = "SELECT n, _topic FROM log WHERE _partition >= 0 AND _offset >= 0 ORDER BY n"
        return [tuple(row.values()) for row in query_changelog(forebay.dir / log, sql)]

    assert found("named") == [(0, first.name), (2, other.name), (4, first.name)]
    assert found("matching") == [
        (0, first.name),
        (1, second.name),
        (3, later.name),
        (4, first.name),
    ]


ADDRESS = re.compile(r"[\w.+-]+@[\w-]+\.[\w.-]+")


def addresses(value):
    """What a message has under the keys `email`."""
    if isinstance(value, dict):
        own = {value["email"]} if ADDRESS.fullmatch(str(value.get("email"))) else set()
        return own.union(*map(addresses, value.values()))
    return set().union(*map(addresses, value)) if isinstance(value, list) else set()


def test_webhooks_from_three_topics_land_by_kind_and_masked_under_twenty_kills(
    forebay, kafka, postgres, schema, shared_data
):
    prefix = unique()
    topics = [kafka.create(f"{prefix}.{number}") for number in range(3)]
    events = [
        (file.stem, json.loads(line))
        for file in sorted((shared_data / "webhooks").glob("*.jsonl"))
        for line in file.read_text().splitlines()
    ]
    consumer = {
        "from": {"address": "kafka:hooks", "topic_pattern": rf"{prefix}\..*"},
        "mode": "payload",
        "where": "action is distinct from 'deleted'",
        "mask": {"**.email": "hash"},
        "mask_key": "a dummy key",
        "select": ["*", "_headers['x-github-event'] as kind", "cast(_key as int) as event"],
        "batch": {"ttl": "50ms"},
        "to": ["changelog:lake/{kind}", f"db:{schema}.{{kind}}"],
    }
    quick = {"options": {"session.timeout.ms": "1000"}}
    connections = {"kafka": kafka.connection() | quick, "db": postgres.connection()}
    forebay.config(connections=connections, consumers={prefix: consumer})

    def traffic(step):
        for number, (kind, event) in list(enumerate(events))[step::20]:
            body, headers = json.dumps(event).encode(), {"x-github-event": kind}
            kafka.publish(topics[number % 3], [Message(body, key=str(number), headers=headers)])

    forebay.kill_repeatedly(traffic, times=20, window=1)
    running = forebay.start()
    for lane in (0, 1):
        forebay.wait_for(prefix, lane, delivered=len(events), dead_letters=0)
    wait_until(lambda: forebay.lane(prefix)["filtered"], "a filtered message")
    running.stop()

    kinds, stored = sorted({kind for kind, _ in events}), [running.log]
    assert folders(forebay) == tables(postgres, schema) == kinds
    for kind in kinds:
        kept = [
            n for n, it in enumerate(events) if it[0] == kind and it[1].get("action") != "deleted"
        ]
        logged = read_changelog(forebay.dir / "lake" / kind)
        rows = postgres.query(f"SELECT * FROM {schema}.{kind} ORDER BY event")
        assert sorted(row["event"] for row in logged) == [row["event"] for row in rows] == kept
        stored.append(repr([logged, rows]))
    clear = set().union(*(addresses(event) for _, event in events))
    assert len(clear) > 1 and not [it for it in clear if it in "".join(stored)]
