"""The benchmarks must keep running, and must refuse a wrong output. Nothing here is timed."""

import subprocess
import sys
from pathlib import Path

import pytest

from bench import orders
from bench.harness import BenchError, Comparison, Goal, Measurement, Trial
from bench.peers.arrow_orders import write_orders
from bench.report import report
from bench.to_parquet import OUTPUT, checked


@pytest.mark.parametrize(
    "spoil",
    [
        lambda rows: rows.pop(),
        lambda rows: rows.append(rows[0]),
        lambda rows: rows[3]["lines"][0].update(price=0.01),
    ],
    ids=["lost", "duplicated", "changed"],
)
def test_a_wrong_output_gives_no_figure(tmp_path, spoil):
    rows = list(orders.generate(10))

    def write(trial):
        write_orders(trial.dir / OUTPUT, [rows])
        return Measurement(1)

    def run(name):
        (tmp_path / name).mkdir()
        return checked(10, {name: write})[name](Trial(tmp_path / name, Path()))

    assert run("right") == Measurement(1)
    spoil(rows)
    with pytest.raises(BenchError):
        run("wrong")


def test_goals_are_judged_on_medians_and_in_the_right_direction():
    ours = [Measurement(1, 3, 10), Measurement(9, 3, 10), Measurement(2, 3, 10)]
    goals = [Goal("rate", "peer", 2), Goal("cpu", "peer", 1), Goal("memory", None, 10)]
    results = {"forebay": ours, "peer": [Measurement(5, 2, 99)]}
    assert report(Comparison("t", 100, {}, goals), results).splitlines()[-3:] == [
        "| Rate of forebay ÷ peer | 2.50 | ≥ 2 | met |",
        "| CPU of forebay ÷ peer | 1.50 | ≤ 1 | **missed** |",
        "| Memory of forebay | 10.0 MiB | ≤ 10 | met |",
    ]


def test_peak_memory_is_the_commands_own_and_not_the_harnesses(tmp_path):
    trial = Trial(tmp_path, Path())
    assert trial.measure(["true"]).peak_mib < 15
    assert trial.measure([sys.executable, "-c", "b'x' * (100 << 20)"]).peak_mib > 100


@pytest.mark.parametrize(
    ("name", "service"),
    [
        ("json-parquet", None),
        ("json-shaped", None),
        ("xml-parquet", None),
        ("csv-parquet", None),
        ("avro-parquet", None),
        ("protobuf-parquet", "kafka"),
        ("rabbitmq-parquet", "rabbitmq"),
        ("rabbitmq-rabbitmq", "rabbitmq"),
        ("amqp-drain", "rabbitmq"),
        ("postgres-load", "postgres"),
        ("postgres-upsert", "postgres"),
        ("publisher-rabbitmq", "rabbitmq"),
        ("publisher-kafka", "kafka"),
    ],
)
def test_every_contender_gives_the_right_output(request, monkeypatch, forebay, name, service):
    if service:
        for key, value in request.getfixturevalue(service).settings.items():
            monkeypatch.setenv(f"FOREBAY_TEST_{service.upper()}_{key}", value)
    monkeypatch.setenv("FOREBAY_BIN", str(forebay.binary))
    command = [sys.executable, "-m", "bench", name, "--scale=0.004", "--rounds=1", "--slow-fsync"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    slower_disk = "" if name.startswith("publisher") else ", fsync + 5 ms"
    assert f"| Rate of forebay{slower_disk} ÷ " in done.stdout
