"""`engine = "…"`: the same consumer, with its windows on Spark."""

import json
import random
from contextlib import suppress

import psutil
import pytest

from conftest import skipped_if_not_installed
from forebay.spark import SourceError, _engine
from testbed import free_port, query_changelog, spark, wait_until
from testbed.host import LOOPBACK

SLOW_S = 900
SECRET = "hunter2-secret"
COLUMNS = [
    {"name": "at.ms", "type": "timestamp", "pattern": "epoch_ms", "path": "$.at"},
    {"name": "line", "type": "string"},
    {"name": "window", "type": "int"},
    {"name": "total", "type": "decimal(9,2)"},
]
AGGREGATE = {
    "rows": "count(*)",
    "some": "count(window)",
    "revenue": "sum(total)",
    "mean price": "avg(total)",
    "mean": "avg(window)",
    "least": "min(window)",
    "last": "max(`at.ms`)",
}
SLIDING = {"size": "1m", "slide": "20s", "by": ["line"], "aggregate": AGGREGATE}


def configure(forebay, connection=None, port=None, **keys):
    consumer = {
        "from": "file:in",
        "mode": "payload",
        "schema": {"columns": COLUMNS},
        "watermark": {"column": "at.ms", "delay": "30s"},
        "window": SLIDING,
        "to": ["changelog:my lake"],
        "engine": "cluster",
        **keys,
    }
    conf = {**spark.CONF, "spark.hadoop.fs.s3a.secret.key": SECRET}
    cluster = {"type": "spark", "master": "local[1]", "submit": str(spark.SUBMIT), "conf": conf}
    (forebay.dir / "in").mkdir(exist_ok=True)
    forebay.env.update(spark.ENV, PYTHONPATH="")
    forebay.config(
        server={"listen": f"{LOOPBACK}:{port or free_port()}"},
        connections={"cluster": cluster | (connection or {})},
        consumers={"c": {key: value for key, value in consumer.items() if value is not None}},
    )


def orders(part):
    """Ten minutes of rows, none of them later than the delay."""
    rng = random.Random(part)
    times = sorted(rng.randrange(600_000) + 600_000 * (part + 1) for _ in range(100))
    rows = (
        {
            "at": time - rng.randrange(29_000),
            "line": rng.choice(["a", "b", None]),
            "window": rng.choice([None, rng.randrange(-50, 50)]),
            "total": f"{rng.randrange(100_000) / 100:.2f}",
        }
        for time in times
    )
    return "".join(json.dumps(row) + "\n" for row in rows)


def windows(forebay):
    query = "SELECT * EXCLUDE (_spool, _seq, _row) FROM log ORDER BY ALL"
    return query_changelog(forebay.dir / "my lake", query)


def types(forebay):
    described = query_changelog(forebay.dir / "my lake", "DESCRIBE log")
    return [(column["column_name"], column["column_type"]) for column in described]


def embedded(forebay, parts, **keys):
    configure(forebay, engine=None, **keys)
    for part in range(parts):
        forebay.write(f"in/{part}.jsonl", orders(part))
    (lane,) = forebay.run_until_idle(idle="300ms")["consumers"]["c"]["targets"]
    assert (lane["delivered"], lane["late_rows"]) == (100 * parts, 0)
    return forebay


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


@pytest.fixture
def java():
    with skipped_if_not_installed():
        spark.require_java()


@pytest.mark.timeout(2400)
def test_windows_equal_the_embedded_ones_through_kills_and_leave_no_driver(java, new_forebay):
    expected, forebay = embedded(new_forebay(), 3), new_forebay()
    configure(forebay)
    running = forebay.start()

    def deliver(part):
        forebay.write(f"in/{part}.jsonl", orders(part))

        def is_delivered():
            running.assert_alive()
            assert "query failed" not in running.log
            return forebay.lane("c")["delivered"] == 100 * (part + 1)

        wait_until(is_delivered, f"Spark to take part {part}", SLOW_S, interval=1)

    deliver(0)
    (driver,) = spark.jvms_below(running.pid, "SparkSubmit")
    assert SECRET not in " ".join(driver.cmdline())
    driver.kill()
    assert "driver ended" in wait_until(lambda: forebay.lane("c")["error"])["message"]
    # As if it had died between writing its last windows and saying so.
    commits = next(forebay.dir.glob("my lake/_forebay/spark-*/checkpoint/commits"))
    last = max(int(path.name) for path in commits.glob("[0-9]*"))
    for name in [f"{last}", f".{last}.crc"]:
        (commits / name).unlink(missing_ok=True)
    deliver(1)
    assert forebay.lane("c")["error"] is None

    family = psutil.Process(running.pid).children(recursive=True)
    assert len(family) >= 3
    running.kill()
    wait_until(lambda: all(map(is_gone, family)), "the driver to end with Forebay")

    forebay.write("in/2.jsonl", orders(2))
    forebay.cli("run", "--until-idle", "300ms", timeout=SLOW_S)
    assert len(windows(expected)) > 200
    assert windows(forebay) == windows(expected)
    assert types(forebay) == types(expected)
    assert len(forebay.cli("changelog", "cat", "my lake").stdout.splitlines()) == len(
        windows(expected)
    )

    configure(forebay, window={**SLIDING, "size": "2m"})
    running = forebay.start()
    error = wait_until(lambda: forebay.lane("c")["error"], "the edit to be refused", SLOW_S)
    assert "is of another `window`" in error["message"]
    running.stop()


@pytest.mark.timeout(2400)
def test_sessions_of_shaped_rows_without_a_key_equal_the_embedded_ones(java, new_forebay):
    window = {"gap": "10s", "aggregate": AGGREGATE}
    keys = {"window": window, "where": "total > 100", "select": ["*", "total * 2 as total"]}
    expected, forebay = embedded(new_forebay(), 1, **keys), new_forebay()
    configure(forebay, **keys)
    forebay.write("in/0.jsonl", orders(0))
    forebay.cli("run", "--until-idle", "300ms", timeout=SLOW_S)
    assert len(windows(expected)) > 5
    assert windows(forebay) == windows(expected)
    listed = forebay.cli("changelog", "cat", "my lake").stdout
    assert len(listed.splitlines()) == len(windows(expected))


@pytest.mark.timeout(2400)
def test_overlapping_files_and_a_row_from_the_future_lose_no_row_on_spark(java, new_forebay):
    lines = "".join(map(orders, range(2))).splitlines(keepends=True)
    expected, forebay = embedded(new_forebay(), 2), new_forebay()
    configure(forebay, **{"from": {"address": "file:in", "max_messages": 60}})
    forebay.write("in/a.jsonl", json.dumps({"at": 4_102_444_800_000}) + "\n" + "".join(lines[::2]))
    forebay.write("in/b.jsonl", "".join(lines[1::2]))
    forebay.cli("run", "--until-idle", "300ms", timeout=SLOW_S)
    assert windows(forebay) == windows(expected)
    lane = forebay.lane("c")
    assert lane["late_rows"] == 1
    assert "spark_differs" in [notice["kind"] for notice in lane["notices"]]


def test_check_says_that_spark_does_not_keep_late_rows(forebay):
    configure(forebay)
    assert "Spark does not keep late rows" in forebay.cli("check").stderr
    configure(forebay, engine=None)
    assert "late rows" not in forebay.cli("check").stderr


def test_a_fork_says_that_sparks_open_windows_are_left_behind(forebay):
    configure(forebay, engine=None)
    forebay.run_until_idle(idle="200ms")
    assert "never be delivered" not in forebay.cli("spool", "fork", "c").stderr
    configure(forebay)
    assert "never be delivered" in forebay.cli("spool", "fork", "c").stderr


def test_check_names_all_that_spark_cannot_do(forebay):
    configure(
        forebay,
        watermark={"column": "at.ms", "idle": "1m"},
        to=[{"address": "changelog:a", "partition_by": ["line"], "pgp": {}}, "file:out.jsonl"],
    )
    said = forebay.cli("check", expect=2).stderr
    for words in ["watermark.idle", "partition_by", "`pgp`", "`file:out.jsonl`"]:
        assert words in said.partition("-->")[0]


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"engine": "clustr"}, "did you mean `cluster`"),
        ({"mode": "passthrough", "window": None, "watermark": None}, "has no output"),
        ({"watermark": {"column": "line"}}, "not a timestamp"),
        ({"to": ["cluster:x"], "engine": None}, "cannot be a target"),
        ({"connection": {"master": "--help"}}, "not a Spark master"),
        ({"connection": {"conf": {"spark.master": "yarn"}}}, "sets this itself"),
        ({"connection": {"conf": {"spark": {"cores": "1"}}}}, "quote both sides"),
    ],
)
def test_a_bad_engine_fails_check(forebay, keys, words):
    configure(forebay, **keys)
    assert words in forebay.cli("check", expect=2).stderr


def test_a_driver_that_cannot_start_is_reported_without_its_secrets(forebay):
    configure(forebay, {"submit": "missing"})
    assert "install PySpark" in forebay.cli("check", "--connect", expect=1).stdout

    script = f'#!/bin/sh\necho "Error: {SECRET} is refused, key=${{BROKER_KEY:-unseen}}"\nexit 3\n'
    forebay.write("submit", script).chmod(0o700)
    configure(forebay, {"submit": "submit"})
    forebay.env["BROKER_KEY"] = "seen"
    running = forebay.start()
    error = wait_until(lambda: forebay.lane("c")["error"])
    assert error["message"].endswith("exit status: 3: Error: *** is refused, key=unseen")
    running.stop()
    assert SECRET not in running.log


def test_a_checkpoint_that_is_behind_the_change_log_is_refused(tmp_path):
    offsets = tmp_path / "checkpoint/offsets"
    _engine._require_checkpoint(tmp_path, 0)
    with pytest.raises(SourceError, match="missing or older"):
        _engine._require_checkpoint(tmp_path, 1)
    offsets.mkdir(parents=True)
    for name in ["9", "10", ".11.crc"]:
        (offsets / name).touch()
    _engine._require_checkpoint(tmp_path, 11)
    with pytest.raises(SourceError, match="missing or older"):
        _engine._require_checkpoint(tmp_path, 12)


@pytest.mark.timeout(2400)
def test_windows_over_two_nodes_on_a_cluster_equal_one_nodes(spark_cluster, new_forebay):
    """The second node is far behind the first, and none of its rows may be late for that."""
    # Twice, since one row so far ahead would pass for a wrong date.
    last = (json.dumps({"at": 86_400_000, "line": "z", "total": "0"}) + "\n") * 2
    expected = new_forebay()
    configure(expected, engine=None)
    expected.write("in/all.jsonl", orders(0) + orders(1) + last)
    expected.run_until_idle(idle="300ms")

    nodes, ports = [new_forebay(), new_forebay()], [free_port(), free_port()]
    connection = {
        "master": spark_cluster.settings["MASTER"],
        "conf": spark.CONF | spark_cluster.conf,
        "nodes": [f"http://{LOOPBACK}:{port}" for port in ports],
        "token": SECRET,
    }
    shares = ["".join((orders(0) + orders(1)).splitlines(keepends=True)[n::2]) for n in range(2)]
    for node, port in zip(nodes, ports, strict=True):
        configure(node, connection, port, to=[f"changelog:{nodes[0].dir}/my lake"])
    _, follower = (node.start() for node in nodes)
    for node, share in zip(nodes, shares, strict=True):
        node.write("in/share.jsonl", share + last)
        wait_until(lambda: node.lane("c")["delivered"] == 102, "Spark to read it", SLOW_S, 1)  # noqa: B023
    assert len(spark_cluster.executors()) == 2
    assert not spark.jvms_below(follower.pid, "SparkSubmit")
    assert len(windows(expected)) > 100
    assert windows(nodes[0]) == windows(expected)

    configure(nodes[1], connection)
    assert "not among the connection's `nodes`" in nodes[1].cli("check", expect=2).stderr
