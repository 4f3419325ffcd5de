"""Inputs that are too large to generate: the same orders, many times over."""

import os
import shutil
from pathlib import Path

import duckdb

from bench import orders
from bench.harness import Trial, check_equal
from bench.to_parquet import OUTPUT


def make(trial: Trial, count: int, times: int) -> Path:
    folder = trial.dir / "in"
    folder.mkdir()
    for number in range(times):
        shutil.copyfile(orders.json_lines(count), folder / f"{number:03}.jsonl")
    os.sync()
    return folder


def check_rows(trial: Trial, count: int, times: int) -> None:
    query = "SELECT count(*), sum(id) FROM read_parquet(?)"
    with duckdb.connect() as database:
        found = database.execute(query, [str(trial.dir / OUTPUT / "**/*.parquet")]).fetchone()
    check_equal(found, (count * times, times * count * (count - 1) // 2), "the rows and their ids")
