"""`forebay preview` and `forebay schema`."""

import json
import os
import pty
import subprocess
import tomllib

from testbed.feed import consume, deliver, feed

SHARED = """\
# Shared by both teams.
[schemas.order]
columns = [
  # The shop's own number.
  { name = "id", type = "bigint" },
  { name = "total", type = "decimal(9,2)" },   # with tax
]

[consumers.c]
from = "file:in.jsonl"
mode = "payload"
schema = "order"   # agreed in May
to = ["changelog:lake"]

[consumers.other]
from = "file:in.jsonl"
mode = "payload"
schema = "order"
to = ["file:out.jsonl"]
"""
OLD = [{"name": "id", "type": "bigint"}, {"name": "total", "type": "decimal(9,2)"}]


def config(forebay):
    return tomllib.loads((forebay.dir / "forebay.toml").read_text())


def shared_schema(forebay, *, new=("", "")):
    """Configure two users of one schema, and write a changed copy of it to `new.toml`."""
    forebay.config(SHARED)
    feed(forebay, [])
    forebay.write("new.toml", forebay.cli("schema", "show", "order").stdout.replace(*new))


def test_preview_shows_types_rows_and_errors_and_stores_nothing(forebay):
    consume(forebay, "changelog:lake", rows="$.lines[*]")
    good = '{"id":9007199254740993,"lines":[{"sku":"a\\u001b[2J"},{"sku":7}]}'
    forebay.write("sample.jsonl", good + '\n{"lines":')
    shown = forebay.cli("preview", "c", "--sample", "sample.jsonl", expect=1)
    assert [line.split() for line in shown.stdout.splitlines()] == [
        ["sku", "id", "_rescued"],
        ["string", "bigint", "json"],
        ['"a\\u001b[2J"', "9007199254740993", "null"],
        ['"7"', "9007199254740993", "null"],
    ]
    assert "message 2, byte 9: the body is not JSON" in shown.stderr
    assert not forebay.data_dir.exists()
    assert not (forebay.dir / "forebay.key").exists()


def test_preview_prints_what_run_delivers_under_the_stored_schema(forebay):
    consume(forebay, "file:out.jsonl")
    deliver(forebay, [{"n": 1}])
    piped = forebay.cli("preview", "c", "--sample", "-", "--json", stdin='{"n":1.5,"new":true}')
    deliver(forebay, [{"n": 1.5, "new": True}])
    assert piped.stdout == (forebay.dir / "out.jsonl").read_text().splitlines(keepends=True)[1]
    assert json.loads(piped.stdout)["n"] == 1.5


def test_preview_fails_on_a_misspelt_column_and_where_there_are_no_rows(forebay):
    sample = {"stdin": '{"total":1,"id":2,"lines":[]}', "expect": 1}
    consume(
        forebay, "changelog:lake", schema={"columns": [OLD[0], {"name": "totl", "type": "int"}]}
    )
    assert "did you mean `total`?" in forebay.cli("preview", "c", "--sample", "-", **sample).stderr
    consume(forebay, "changelog:lake", rows="$.line[*]")
    assert (
        "no `line` (it has `lines`)"
        in forebay.cli("preview", "c", "--sample", "-", **sample).stderr
    )
    consume(forebay, "changelog:lake", rows="$.lines[*]")
    assert "no row" in forebay.cli("preview", "c", "--sample", "-", **sample).stderr


def test_preview_goes_by_the_targets_schema_and_says_what_would_widen(new_forebay, tmp_path):
    first, second = new_forebay(), new_forebay()
    for node in (first, second):
        consume(node, f"changelog:{tmp_path}/lake")
    deliver(first, [{"zip": "A1", "n": 1}])
    stored = {it: it.read_bytes() for it in (tmp_path / "lake").rglob("*") if it.is_file()}
    shown = second.cli("preview", "c", "--sample", "-", "--json", stdin='{"zip":501,"n":1.5}')
    assert json.loads(shown.stdout) == {"zip": "501", "n": 1.5, "_rescued": None}
    assert "`n` from bigint to double" in shown.stderr
    assert {it: it.read_bytes() for it in (tmp_path / "lake").rglob("*") if it.is_file()} == stored


def test_a_variable_in_a_path_is_a_config_error(forebay):
    consume(forebay, "changelog:lake/${ENV}")
    assert "${" in forebay.cli("run", "--until-idle", "100ms", expect=2).stderr
    assert not (forebay.dir / "lake").exists()


def test_a_peek_that_counts_as_a_delivery_needs_consent_and_takes_nothing(forebay, rabbitmq):
    queue = rabbitmq.create()
    rabbitmq.publish(queue, [b'{"n":1}'])
    consumer = {"from": queue.source, "mode": "payload", "to": ["changelog:lake"]}
    forebay.config(connections={rabbitmq.type: rabbitmq.connection()}, consumers={"c": consumer})
    assert "--allow-redelivery" in forebay.cli("preview", "c", "--peek", expect=2).stderr
    peeked = forebay.cli("preview", "c", "--peek", "--allow-redelivery", "--json")
    assert json.loads(peeked.stdout)["n"] == 1
    assert "counts as a delivery" in peeked.stderr
    forebay.run_until_idle()
    assert forebay.rows("lake", "n") == [{"n": 1}]


def test_preview_and_infer_read_the_spool_beside_a_live_run(forebay):
    consume(forebay, "changelog:lake", batch={"ttl": "1h"})
    feed(forebay, [{"n": 1}])
    forebay.start()
    forebay.wait_for("c", pending=1)
    forebay.write("in.jsonl", "")
    assert forebay.json("preview", "c", "--peek") == {"n": 1, "_rescued": None}
    assert forebay.json("schema", "infer", "c") == {"columns": [{"name": "n", "type": "bigint"}]}


def test_preview_shows_the_names_that_postgres_will_use(forebay):
    connections = {"db": {"type": "postgres", "url": "postgres://user@127.0.0.1/db"}}
    consume(forebay, "db:orders", connections=connections)
    shown = forebay.cli("preview", "c", "--sample", "-", stdin='{"xmin":1}')
    assert 'In Postgres, "xmin" is the column "xmin_".' in shown.stdout


def test_an_inferred_schema_can_be_pasted_and_needs_no_config(forebay):
    forebay.write("my order.json", '{"id":7,"lines":[{"id":1,"tags":["x"],"a.b":0.5}]}')
    sample, rows = ["--sample", "my order.json"], "$.lines[*]"
    pasted = forebay.cli("schema", "infer", *sample, "--rows", rows).stdout
    consumer = {"from": "file:in", "mode": "payload", "to": ["file:out.jsonl"]}
    forebay.config(pasted, consumers={"c": consumer | {"rows": rows, "schema": "my order"}})
    assert forebay.json("preview", "c", *sample) == {"id": 1, "tags": ["x"], "a.b": 0.5, "id_2": 7}


def test_list_and_show_cover_named_and_inferred_schemas(forebay):
    forebay.config(SHARED.replace('schema = "order"\n', ""))
    deliver(forebay, [{"id": 1}])
    listed = forebay.json("schema", "list")
    assert [(it["name"], it["kind"], it["used_by"]) for it in listed] == [
        ("order", "repository", ["c"]),
        ("other", "inferred", ["other"]),
    ]
    assert forebay.json("schema", "show", "c")["columns"] == OLD
    shown = tomllib.loads(forebay.cli("schema", "show", "other").stdout)
    assert shown == {"schemas": {"other": {"columns": OLD[:1]}}}
    assert "did you mean `order`" in forebay.cli("schema", "show", "ordr", expect=2).stderr


def test_detach_copies_the_columns_and_keeps_comments_line_ends_and_mode(forebay):
    path = forebay.write("forebay.toml", SHARED.replace("\n", "\r\n"))
    path.chmod(0o640)
    forebay.cli("schema", "detach", "c")
    columns = SHARED[SHARED.index("columns") : SHARED.index("\n\n")]
    expected = SHARED.replace('"order"   #', f"{{ {columns} }}   #")
    assert path.read_bytes() == expected.replace("\n", "\r\n").encode()
    assert path.stat().st_mode & 0o777 == 0o640
    forebay.cli("schema", "detach", "c", expect=2)


def test_consumers_left_out_of_an_update_keep_the_old_columns(forebay):
    shared_schema(forebay, new=("\n]", '\n  { name = "note", type = "string" },\n]'))
    assert "--propagate" in forebay.cli("schema", "update", "order", "new.toml", expect=2).stderr
    forebay.cli("schema", "update", "order", "new.toml", "--propagate", "other")
    edited = config(forebay)
    assert edited["consumers"]["c"]["schema"] == {"columns": OLD}
    assert edited["consumers"]["other"]["schema"] == "order"
    assert edited["schemas"]["order"]["columns"] == [*OLD, {"name": "note", "type": "string"}]
    kept = SHARED[: SHARED.index("\n]\n")]
    assert (forebay.dir / "forebay.toml").read_text().startswith(kept)


def test_on_a_terminal_update_asks_for_each_consumer(forebay):
    shared_schema(forebay, new=("bigint", "string"))
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"what\ny\nn\n")
    command = [forebay.binary, "schema", "update", "order", "new.toml"]
    subprocess.run(
        command, cwd=forebay.dir, env=forebay.env, stdin=terminal, check=True, timeout=60
    )
    os.close(keyboard)
    os.close(terminal)
    assert [it["schema"] for it in config(forebay)["consumers"].values()] == [
        "order",
        {"columns": OLD},
    ]


def test_a_change_that_the_change_log_cannot_take_is_refused_at_update_and_at_run(forebay):
    shared_schema(forebay, new=("decimal(9,2)", "double"))
    deliver(forebay, [{"id": 1, "total": 2.5}])
    reason = "`total` has been written as decimal(9,2), and cannot become double"
    assert (
        reason
        in forebay.cli("schema", "update", "order", "new.toml", "--propagate", expect=2).stderr
    )
    assert (forebay.dir / "forebay.toml").read_text() == SHARED

    forebay.config(SHARED.replace("decimal(9,2)", "double"))
    feed(forebay, [{"id": 2, "total": 3}])
    running = forebay.start()
    running.wait_for_log(reason)
    forebay.wait_for("other", delivered=2)
    forebay.wait_for("c", pending=1, dead_letters=0)
    running.stop()

    forebay.config(SHARED)
    assert deliver(forebay)["delivered"] == 2


def test_a_wrong_update_shows_its_line_and_changes_nothing(forebay):
    shared_schema(forebay, new=("bigint", "bigin"))
    refused = forebay.cli("schema", "update", "order", "new.toml", "--propagate", expect=2).stderr
    assert "new.toml:3" in refused
    assert "did you mean `bigint`" in refused
    assert (forebay.dir / "forebay.toml").read_text() == SHARED
