"""Tables that Spark reads, has made, or writes at the same time."""

from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime
from decimal import Decimal
from itertools import count
from threading import Event

from testbed.feed import consume, deliver, feed, reasons, trouble

READERS = ["python", "duckdb", "spark"]
#: For each column its type, what is sent in two rows, and what must be read.
COLUMNS = {
    "id": ("bigint", [1, 2**62], [1, 2**62]),
    "flag": ("boolean", [False, True], [False, True]),
    "small": ("int", [-(2**31), 7], [-(2**31), 7]),
    "single": ("float", [-0.5, 1.25], [-0.5, 1.25]),
    "wide": ("double", [0.1, 1e300], [0.1, 1e300]),
    "price": ("decimal(9,2)", ["-19.99", "0.07"], [Decimal("-19.99"), Decimal("0.07")]),
    "huge": ("decimal(38,18)", ["-1e-18", "9" * 20], [Decimal("-1e-18"), Decimal("9" * 20)]),
    "text": ("string", ["a" * 99, "ü" * 99], ["a" * 99, "ü" * 99]),
    "data": ("binary", ["AP8=", "/wA="], [b"\0\xff", b"\xff\0"]),
    "born": ("date", ["1600-01-01", "2025-03-30"], [date(1600, 1, 1), date(2025, 3, 30)]),
    "seen": (
        "timestamp",
        ["1969-12-31T23:59:59.999999Z", "2025-03-30T02:00:00.000001+02:00"],
        [datetime(1969, 12, 31, 23, 59, 59, 999999, UTC), datetime(2025, 3, 30, 0, 0, 0, 1, UTC)],
    ),
    "clock": (
        "timestamp_ntz",
        ["2025-03-30T02:30:00", "2025-03-31T00:00:00.000500"],
        [datetime(2025, 3, 30, 2, 30), datetime(2025, 3, 31, 0, 0, 0, 500)],
    ),
    "doc": ("json", [{"a": [1]}, [True]], ['{"a":[1]}', "[true]"]),
    "items": ("array<struct<n:int>>", *[[[{"n": 1}, None], []]] * 2),
    "labels": ("map<string,bigint>", *[[{"a": 1, "b": None}, {}]] * 2),
    "who": (
        "struct<age:int,tags:array<string>>",
        *[[{"age": n, "tags": ["x"]} for n in (1, 2)]] * 2,
    ),
}
#: Each holds for the second row alone.
FILTERS = [
    "id > 1",
    "small = 7",
    "wide > 1",
    "price = 0.07",
    "text > 'b'",
    "born = '2025-03-30'",
    "seen >= '2025-03-30T00:00:00.000001+00:00'",
    "clock = '2025-03-31T00:00:00.000500'",
]


def create(table, columns, rest=""):
    table.sql(f"CREATE TABLE {{t}} ({columns}) USING {table.format} {rest}")


def test_every_type_reads_equal_and_statistics_spare_a_file(forebay, table):
    schema = {"columns": [{"name": name, "type": it[0]} for name, it in COLUMNS.items()]}
    consume(forebay, table.target, connections=table.connections, schema=schema)
    sent, expected = (
        [{k: it[side][n] for k, it in COLUMNS.items()} for n in (0, 1)] for side in (1, 2)
    )
    deliver(forebay, sent[:1])
    (first,) = table.folder.rglob("forebay-*.parquet")
    deliver(forebay, sent[1:])
    for reader in READERS:
        assert table.rows(reader) == expected, reader

    # A reader that opened the first file would now fail.
    content = first.read_bytes()
    first.write_bytes(b"\0" * len(content))
    for reader in READERS:
        # DuckDB skips no file of any Delta table by its greatest time.
        for where in FILTERS[: -2 if (reader, table.format) == ("duckdb", "delta") else None]:
            assert table.rows(reader, where) == expected[1:], (reader, where)
    first.write_bytes(content)

    deliver(forebay, [{"id": 3}])
    forebay.cli("table", "compact", table.address)
    assert len(table.live_files()) == 1
    # pyiceberg takes a null list of structs for an empty one.
    for reader in READERS[table.format == "iceberg" :]:
        assert table.rows(reader) == [expected[0], dict.fromkeys(COLUMNS) | {"id": 3}, expected[1]]


def test_readers_skip_partitions_and_spark_writes_the_same_ones(forebay, table):
    entries = ["land", "day(at)"] + ["bucket(8, id)", "truncate(2, land)"] * (
        table.format == "iceberg"
    )
    consume(forebay, table.target | {"partition_by": entries}, connections=table.connections)
    deliver(forebay, [{"id": 1, "land": "DEU", "at": "2025-03-30T10:00:00Z"}])
    (first,) = table.folder.rglob("forebay-*.parquet")
    deliver(forebay, [{"id": 2, "land": "SWE", "at": "2025-03-31T10:00:00Z"}])
    if table.format == "iceberg":
        table.sql("INSERT INTO {t} SELECT * FROM {t} WHERE id = 1")
        assert sorted(it["file_count"] for it in table.sql("FROM {t}.partitions SELECT *")) == [
            1,
            2,
        ]

    first.write_bytes(b"\0" * first.stat().st_size)
    by_day = "at_day = '2025-03-31'" if table.format == "delta" else "id = 2"
    for reader in READERS:
        for where in ["land = 'SWE'", by_day]:
            assert [row["id"] for row in table.rows(reader, where)] == [2], (reader, where)


def test_a_table_that_spark_made_is_obeyed_and_gains_columns(forebay, table):
    is_delta = table.format == "delta"
    mapped = "TBLPROPERTIES ('delta.columnMapping.mode' = 'name')" if is_delta else ""
    columns = "id BIGINT NOT NULL, Total DECIMAL(9,2) COMMENT 'net', who STRUCT<age: INT>, "
    columns += "n SMALLINT, code VARCHAR(2), land STRING, seen TIMESTAMP"
    create(table, columns, f"PARTITIONED BY (land) {mapped}")
    table.sql("INSERT INTO {t} (id, Total, land, seen) VALUES (0, 1, 'DE', TIMESTAMP '9000-01-01')")
    consume(forebay, table.target, connections=table.connections)
    good = {
        "id": 1,
        "total": 19.99,
        "who": {"age": 3, "city": "Ulm"},
        "n": 7,
        "land": "DE",
        "more": 5,
    }
    bad = [{"total": 1}, {"id": 9, "total": 0.001}]
    bad += [{"id": 9, "n": 40000}, {"id": 9, "code": "abc"}] * is_delta
    deliver(forebay, [*bad, good])
    table.sql("INSERT INTO {t} (id, more, seen) VALUES (2, 6, TIMESTAMP '9000-01-02')")
    deliver(forebay, [{"id": 3, "more": 0.5}])

    assert len(reasons(forebay)) == len(bad)
    assert "`id` has no value" in reasons(forebay)[0]
    rows = table.rows("spark")
    assert [(it["id"], it["Total"], it["more"], it["n"]) for it in rows] == [
        (0, 1, None, None),
        (1, Decimal("19.99"), 5, 7),
        (2, None, 6, None),
        (3, None, 0.5, None),
    ]
    assert (rows[1]["who"], rows[2]["seen"]) == (good["who"], datetime(9000, 1, 2, tzinfo=UTC))
    assert "net" in [it["comment"] for it in table.sql("DESCRIBE {t}")]


def test_a_feature_that_we_cannot_honour_is_refused_by_name(forebay, table):
    create(table, "id BIGINT")
    if table.format == "delta":
        table.sql("ALTER TABLE {t} ADD CONSTRAINT positive CHECK (id > 0)")
    else:
        table.sql("ALTER TABLE {t} SET TBLPROPERTIES ('format-version' = '3')")
    files = set(table.folder.rglob("*"))
    consume(forebay, table.target, connections=table.connections)
    feed(forebay, [{"id": 1}])
    forebay.start()
    lane = trouble(forebay, "`positive`" if table.format == "delta" else "`format-version` 3")
    assert (lane["dead_letters"], set(table.folder.rglob("*"))) == (0, files)


def test_rows_that_spark_marked_as_deleted_stay_deleted(forebay, table):
    consume(
        forebay, table.target, connections=table.connections, batch={"messages": 2, "ttl": "1s"}
    )
    deliver(forebay, [{"id": n, "Order No": "a"} for n in range(4)])
    is_delta = table.format == "delta"
    setting = "'write.delete.mode' = 'merge-on-read'"
    if is_delta:
        setting = "'delta.enableDeletionVectors' = 'true', 'delta.columnMapping.mode' = 'name'"
    table.sql(f"ALTER TABLE {{t}} SET TBLPROPERTIES ({setting})")
    table.sql("DELETE FROM {t} WHERE id = 1")
    deliver(forebay, [{"id": n} for n in range(4, 8)])
    forebay.cli("table", "compact", table.address)
    assert forebay.json("table", "show", table.address)["files"] < 4
    assert [row["id"] for row in table.rows("spark")] == [0, *range(2, 8)]


def test_spark_appends_and_compacts_meanwhile(forebay, table):
    consume(forebay, table.target, connections=table.connections, batch={"ttl": "20ms"})
    deliver(forebay, [{"id": 0, "Order No": "a"}])
    running, stop, appended, wins = forebay.start(), Event(), [], 0

    def traffic():
        for number in count(1):
            feed(forebay, [{"id": number}])
            # Ever slower, so that Spark comes to win however slow it is.
            if stop.wait(0.1 * 3 ** len(appended)):
                return number

    compact = "OPTIMIZE {t}"
    if table.format == "iceberg":
        compact = (
            "CALL {catalog}.system.rewrite_data_files('{t}', options => map('rewrite-all', 'true'))"
        )
    # Spark may lose its race with our own compaction, and says so.
    attempt = """
        try:
            t.statement(compact).collect()
            has_won = True
        except Exception as error:
            assert any(it in str(error) for it in ["CONCURRENT", "Cannot commit"]), error
            has_won = False
        has_won
    """
    with ThreadPoolExecutor(1) as pool:
        feeding = pool.submit(traffic)
        try:
            while len(appended) < 2 or not wins:
                appended.insert(0, -1 - len(appended))
                table.sql(f"INSERT INTO {{t}} (id) VALUES ({appended[0]})")
                wins += table.run(attempt, compact=compact)
        finally:
            stop.set()
    forebay.wait_for("c", delivered=feeding.result() + 1)
    running.stop()
    for reader in READERS:
        assert [row["id"] for row in table.rows(reader)] == [
            *appended,
            *range(feeding.result() + 1),
        ]
