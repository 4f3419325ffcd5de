"""What a comparison is made of, and how one run of one contender is measured.

A contender prepares its input, measures one process, and checks its output against the input.
Only the process is timed, and a wrong output ends the comparison without a figure.
"""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from testbed import toml, wait_until
from testbed.forebay import check_counts
from testbed.services.pool import Pool

FOREBAY = "forebay"
TIMEOUT_S = 900.0
POLL_S = 0.02
# Counted in full. Subtracting it would flatter Forebay, whose lanes work on through the wait.
IDLE = "50ms"
MOST_STARTS = 30


class BenchError(Exception):
    """A contender failed or gave a wrong output."""


def check_equal(found: object, expected: object, what: str) -> None:
    if found != expected:
        raise BenchError(f"{what}: expected {expected}, found {found}")


@dataclass(frozen=True)
class Measurement:
    wall_s: float
    #: None for a contender that runs inside a server.
    cpu_s: float | None = None
    peak_mib: float | None = None
    #: What else a comparison measures, by the heading of its column.
    figures: Mapping[str, float] = field(default_factory=dict)

    def then(self, later: "Measurement") -> "Measurement":
        return Measurement(
            self.wall_s + later.wall_s,
            (self.cpu_s or 0) + (later.cpu_s or 0),
            max(self.peak_mib or 0, later.peak_mib or 0),
        )


@dataclass(frozen=True)
class Trial:
    """One run of one contender, in an empty folder."""

    dir: Path
    binary: Path
    env: Mapping[str, str] = field(default_factory=dict)

    @property
    def stdout(self) -> str:
        """What the last measured command printed."""
        return (self.dir / "stdout").read_text()

    def measure(
        self, command: Sequence[str | Path], until: Callable[[], bool] | None = None
    ) -> Measurement:
        """Time a command to its exit, or to the moment `until` holds and it is sent SIGTERM."""
        cost, log = self.dir / "cost", self.dir / "stderr"
        launcher = [sys.executable, "-IS", str(Path(__file__).with_name("launcher.py")), str(cost)]
        env = {name: value for name, value in os.environ.items() if not name.startswith("FOREBAY_")}
        with (self.dir / "stdout").open("wb") as out, log.open("wb") as err:
            process = subprocess.Popen(
                [*launcher, *command],
                cwd=self.dir,
                env={**env, **self.env},
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                process_group=0,
            )
        done_at = None
        try:
            if until:
                wait_until(lambda: process.poll() is not None or until(), "", TIMEOUT_S, POLL_S)
                done_at = time.monotonic()
                process.terminate()
            code = process.wait(TIMEOUT_S)
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
        if code != 0:
            raise BenchError(f"{command} exited with {code}:\n{log.read_text()[-3000:]}")
        started, ended, cpu_s, peak_kib = map(float, cost.read_text().split())
        return Measurement((done_at or ended) - started, cpu_s, peak_kib / 1024)

    def measure_self_timed(self, command: Sequence[str | Path]) -> Measurement:
        """Measure a program that prints the time and CPU of its work with `peers.stopwatch`."""
        peak_mib = self.measure(command).peak_mib
        wall_s, cpu_s = map(float, self.stdout.splitlines()[-1].split())
        return Measurement(wall_s, cpu_s, peak_mib)

    def process(self) -> psutil.Process:
        """The command that is being measured."""
        launchers = (
            it for it in psutil.Process().children() if str(self.dir / "cost") in it.cmdline()
        )
        return next(launchers).children()[0]

    def peer(
        self, module: str, *args: object, until: Callable[[], bool] | None = None
    ) -> Measurement:
        """Measure a program of `bench.peers`."""
        return self.measure([sys.executable, "-m", f"bench.peers.{module}", *map(str, args)], until)

    def forebay(self, until: Callable[[], bool], **config: object) -> Measurement:
        """Measure `forebay run` until its target, seen from outside, holds everything."""
        (self.dir / "forebay.toml").write_text(toml.document(config))
        return self.measure([self.binary, "run"], until)

    def forebay_until_idle(self, messages: int, idle: str = IDLE, **config: object) -> Measurement:
        """Measure `forebay run --until-idle`, for a target that holds back its last batch."""
        (self.dir / "forebay.toml").write_text(toml.document(config))
        total = Measurement(0)
        for _ in range(MOST_STARTS):
            total = total.then(self.measure([self.binary, "run", "--until-idle", idle, "--json"]))
            (consumer,) = check_counts(json.loads(self.stdout))["consumers"].values()
            lane = min(consumer["targets"], key=lambda it: it["delivered"])
            if lane["delivered"] >= messages:
                return total
            check_equal(lane["dead_letters"], 0, "forebay's dead letters")
            # So short a wait can take a broker's pause for the end. Forebay pays for the restart.
            print(f"    restarted after {lane['delivered']:,} messages", file=sys.stderr)
        raise BenchError(f"forebay stopped short of {messages} messages: {lane}")


Contender = Callable[[Trial], Measurement]


@dataclass(frozen=True)
class Goal:
    """A bound on the median of `subject`, as a multiple of the median of `peer`.

    A rate must be at least `bound`, and all else at most. Without a peer the bound is absolute:
    items a second, seconds or MiB.
    """

    #: "rate", "cpu", "memory", or one of a measurement's `figures`.
    metric: str
    peer: str | None
    bound: float
    subject: str = FOREBAY
    #: Whether the bound is on what the subject adds to the peer, instead of on their ratio.
    adds: bool = False


@dataclass(frozen=True)
class Comparison:
    title: str
    #: How many messages or rows one trial moves, if that is the same for all contenders.
    items: int | None
    contenders: Mapping[str, Contender]
    goals: Sequence[Goal]
    #: Whether Forebay writes a spool, so that a slower disk could matter.
    spools: bool = True


@dataclass(frozen=True)
class Bench:
    binary: Path
    scale: float
    services: Pool

    def scaled(self, items: int) -> int:
        return max(1, round(items * self.scale))
