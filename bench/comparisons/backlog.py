"""A start with a backlog in the spool, and the draining of it to Parquet."""

import json
import shutil
import subprocess
import time
from contextlib import closing, suppress
from dataclasses import replace
from http import HTTPStatus
from http.client import HTTPConnection

from bench import copies
from bench.harness import Bench, Comparison, Contender, Goal, Measurement, Trial
from bench.to_parquet import OUTPUT, consumer, holds_rows
from testbed.host import LOOPBACK, free_port

SMALL, LARGE, START, FILES = "1 GB", "10 GB", "Start ms", "Descriptors"
GOALS = [
    Goal("memory", SMALL, 1.2, LARGE),
    Goal(FILES, SMALL, 1.2, LARGE),
    Goal(START, SMALL, 100, LARGE, adds=True),
]


def is_ready(listen: str) -> bool:
    with closing(HTTPConnection(listen)) as connection, suppress(OSError):
        connection.request("GET", "/readyz")
        return connection.getresponse().status == HTTPStatus.OK
    return False


def accepted(trial: Trial) -> int:
    status = subprocess.run([trial.binary, "status", "--json"], cwd=trial.dir, capture_output=True)
    lanes = json.loads(status.stdout)["consumers"]["orders"]["targets"] if status.stdout else []
    return sum(lane["accepted"] for lane in lanes)


def compare(bench: Bench) -> Comparison:
    count = bench.scaled(1_000_000)

    def contender(times: int) -> Contender:
        def run(trial: Trial) -> Measurement:
            listen, folder = f"{LOOPBACK}:{free_port()}", copies.make(trial, count, times)
            consumers = consumer(f"file:{folder}", spool={"max_size": "20GiB"})
            config = {"server": {"listen": listen}, "consumers": consumers}
            # A file in the change log's place keeps its lane from delivering.
            (trial.dir / OUTPUT).touch()
            trial.forebay(lambda: accepted(trial) >= count * times, **config)
            (trial.dir / OUTPUT).unlink()
            shutil.rmtree(folder)
            folder.mkdir()
            figures = {FILES: 0.0}
            is_drained = holds_rows(trial, count * times)

            def finished() -> bool:
                if START in figures:
                    figures[FILES] = max(figures[FILES], trial.process().num_fds())
                elif is_ready(listen):
                    figures[START] = (time.monotonic() - started) * 1000
                return START in figures and is_drained()

            started = time.monotonic()
            measurement = trial.forebay(finished, **config)
            copies.check_rows(trial, count, times)
            return replace(measurement, figures=figures)

        return run

    # A million orders are about 470 MB.
    contenders = {SMALL: contender(2), LARGE: contender(21)}
    return Comparison("A backlog, drained to Parquet", None, contenders, GOALS, spools=False)
