"""CSV files as people and programs write them, through the binary."""

import csv
import gzip
import io
import json
from datetime import date
from decimal import Decimal

import pytest

from testbed.feed import reasons
from testbed.host import unique
from testbed.parquet import payload_rows

HEADER = ["id", "name", "total"]
ROWS = [["007", "Müller, Ann", "9.50"], ["8", 'two\r\nlines; "quoted"', ""], ["9", "", "1e3"]]
EXPECTED = [{name: cell or None for name, cell in zip(HEADER, row, strict=True)} for row in ROWS]
COLUMNS = [{"name": "id", "type": "int"}, {"name": "total", "type": "decimal(9,2)"}]


def table(rows=(HEADER, *ROWS), **dialect):
    out = io.StringIO()
    csv.writer(out, **dialect).writerows(rows)
    return out.getvalue()


def consumer(source="file:in", lake="lake", **keys):
    to = {"address": f"changelog:{lake}", "batch": {"ttl": "100ms"}}
    return {"from": source, "mode": "payload", "format": "csv", "to": [to], **keys}


def run(forebay, **keys):
    forebay.config(consumers={"c": consumer(**keys)})
    return forebay.run_until_idle(idle="200ms")["consumers"]["c"]


def append(forebay, text):
    with (forebay.dir / "in/a.csv").open("a", newline="") as file:
        file.write(text)


def test_files_as_they_are_saved_give_the_same_rows(forebay):
    semicolons = table(delimiter=";")
    files = {
        "clean": table(),
        "no_last_line_end": table().rstrip(),
        "marked": semicolons.encode("utf-8-sig"),
        "unicode_text": table(delimiter="\t").encode("utf-16"),
        "western": semicolons.encode("cp1252"),
        "titled": f"Orders, March;;\r\n;;\r\n{semicolons};;\r\n\r\n",
        "sep": f"sep=|\n{table(delimiter='|')}",
        "padded": table([[" id", "name ", "total"], *ROWS]),
        "joined": table([HEADER, ROWS[0]]) + table([HEADER, *ROWS[1:]]),
        "zipped": gzip.compress(table().encode()),
    }
    for name, content in files.items():
        forebay.write(
            f"{name}/orders.csv", content if isinstance(content, bytes) else content.encode()
        )
    consumers = {name: consumer(f"file:{name}", f"lake/{name}") for name in files}
    consumers["western"]["encoding"] = "windows-1252"
    forebay.config(consumers=consumers)
    forebay.run_until_idle(idle="200ms")
    for name in files:
        assert payload_rows(forebay.dir / "lake" / name) == EXPECTED, name


def test_a_bad_row_is_one_dead_letter_with_its_line_and_a_replay_mends_a_type(forebay):
    lines = [
        "id,note,total",
        '1,"a',
        'b",1',
        "2,short",
        "3,x,y,3",
        '4,"open,4',
        "5,x,5",
        '6,"x"y,6',
        "7,x,7.125",
        '8,"z",8',
    ]
    forebay.write("in/a.csv", "\n".join(lines) + "\n")
    run(forebay, schema={"columns": COLUMNS})
    assert [row["id"] for row in forebay.rows("lake")] == [1, 5, 8]
    starts = [
        "4: the row has 2",
        "5: the row has 4",
        "6: a quote opens",
        "8: text follows",
        "9: column `total`",
    ]
    for reason, start in zip(reasons(forebay), starts, strict=True):
        assert reason.startswith(f"a.csv line {start}")

    columns = [COLUMNS[0], {"name": "exact", "type": "double", "path": "total"}]
    forebay.config(consumers={"c": consumer(schema={"columns": columns})})
    forebay.cli("dead-letters", "replay", "c")
    forebay.run_until_idle(idle="200ms")
    assert [(row["id"], row["exact"]) for row in forebay.rows("lake") if row["exact"]] == [
        (7, 7.125)
    ]


def test_a_file_in_doubt_is_one_dead_letter_that_the_named_key_mends(forebay):
    forebay.write("in/a.csv", "1,Ann\n2,Bob\n")
    run(forebay)
    (reason,) = reasons(forebay)
    assert "csv.header" in reason
    forebay.config(consumers={"c": consumer(csv={"header": False})})
    forebay.cli("dead-letters", "replay", "c")
    forebay.run_until_idle(idle="200ms")
    append(forebay, "3,Cy\n4\n")
    forebay.run_until_idle(idle="200ms")
    assert [row["column_2"] for row in forebay.rows("lake")] == ["Ann", "Bob", "Cy"]
    assert reasons(forebay)[0].startswith("a.csv line 4: the row has 1 cell")


def test_a_german_export_lands_in_declared_columns_and_in_a_users_table(forebay, postgres):
    name = unique("t")
    postgres.query(f"create table {name} (nr int, bezahlt boolean, mehr jsonb)")
    text = 'Nr;Datum;Betrag EUR;Bezahlt;Mehr\n1;01.03.2025;1.234,50;1;"{""a"": 1}"\n2;;-0,5;0;\n'
    forebay.write("in/a.csv", text)
    columns = [
        {"name": "datum", "type": "date", "pattern": "%d.%m.%Y"},
        {"name": "betrag_eur", "type": "decimal(9,2)", "decimal_comma": True},
    ]
    to = [
        {"address": "changelog:lake", "schema": {"columns": columns}},
        {"address": f"db:{name}", "select": ["nr", "bezahlt", "mehr"], "where": "nr < 10"},
    ]
    forebay.config(connections={"db": postgres.connection()}, consumers={"c": consumer(to=to)})
    forebay.run_until_idle(idle="200ms")
    assert payload_rows(forebay.dir / "lake") == [
        {"datum": date(2025, 3, 1), "betrag_eur": Decimal("1234.50")},
        {"datum": None, "betrag_eur": Decimal("-0.50")},
    ]
    assert [
        tuple(it.values())
        for it in postgres.query(f"select nr, bezahlt, mehr from {name} order by nr")
    ] == [
        (1, True, {"a": 1}),
        (2, False, None),
    ]


@pytest.mark.parametrize("cut", ["2,b,12", '2,"b\n'])
def test_a_row_that_its_writer_has_not_finished_waits_across_runs(forebay, cut):
    forebay.write("in/a.csv", "id,note,total\n1,a,5\n")
    run(forebay)
    append(forebay, cut)
    assert [it["kind"] for it in run(forebay)["notices"]] == ["pending_row"]
    append(forebay, "34\n" if cut.endswith("2") else '",1234\n')
    assert not run(forebay).get("notices")
    assert [row["total"] for row in forebay.rows("lake")] == ["5", "1234"]


def test_a_large_growing_file_is_taken_once_across_kills(forebay):
    forebay.write("in/a.csv", "Orders\n\nid;note\n")
    forebay.config(consumers={"c": consumer(max_message_size="4KiB", metadata=["message_id"])})
    count = 0

    def traffic(_):
        nonlocal count
        text = table(([n, f'a\n"{n}"'] for n in range(count, count + 2000)), delimiter=";")
        append(forebay, text[:-9])
        append(forebay, text[-9:])
        count += 2000

    forebay.kill_repeatedly(traffic, times=10)
    forebay.run_until_idle()
    assert forebay.rows("lake", "id, note, _message_id") == [
        {"id": str(n), "note": f'a\n"{n}"', "_message_id": f"a.csv line {4 + 2 * n}"}
        for n in range(count)
    ]


def test_messages_are_whole_tables_or_bare_rows(forebay, rabbitmq):
    tables, bare = rabbitmq.create(), rabbitmq.create()
    rabbitmq.publish(tables, [table().encode(), b"1\t2.5", table(delimiter=";").encode()])
    rabbitmq.publish(bare, [b"1\t2.5", b"2\t"])
    headless = consumer(
        bare.source, "bare", format="tsv", csv={"header": False}, schema={"columns": COLUMNS}
    )
    forebay.config(
        connections={"rabbitmq": rabbitmq.connection()},
        consumers={"c": consumer(tables.source), "b": headless},
    )
    forebay.run_until_idle()
    assert payload_rows(forebay.dir / "lake") == EXPECTED * 2
    assert payload_rows(forebay.dir / "bare") == [{"id": 1, "total": 2.5}, {"id": 2, "total": None}]
    assert "csv.header" in reasons(forebay)[0]


def test_a_sample_is_known_by_its_name(forebay):
    forebay.write("orders.csv", table(delimiter=";"))
    found = json.loads(forebay.cli("schema", "infer", "--sample", "orders.csv", "--json").stdout)
    assert found["columns"] == [{"name": name, "type": "string"} for name in HEADER]
