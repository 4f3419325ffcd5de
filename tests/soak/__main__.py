"""Runs every kind of lane at once under faults, on servers of its own. Exit 1 if one fails."""

import argparse
import shutil
import sys
import tempfile
import time
from pathlib import Path

from soak.faults import Tormentor
from soak.flows import Flow, Jobs, Verdict, flows
from soak.rig import TOKEN, Rig
from soak.sources import Feeder
from testbed import wait_until
from testbed.forebay import find_binary
from testbed.host import LOOPBACK
from testbed.services.pool import unwind_on_sigterm

STARTED = time.monotonic()
JOBS_PER_S = 1


def say(text: str) -> None:
    print(f"{time.monotonic() - STARTED:4.0f} s  {text}", file=sys.stderr, flush=True)


def torment(tormentor: Tormentor, feeder: Feeder, kills: int, outages: int) -> None:
    faults = list((tormentor.brief_faults() | tormentor.restarts()).items()) * outages
    steps = [*faults, *[None] * kills]
    tormentor.random.shuffle(steps)
    for step in steps:
        feeder.check()
        if step:
            say(f"{step[0]}, after {tormentor.done['kill -9']} kills")
            tormentor.outlive(*step)
        else:
            tormentor.kill()


def soak(rig: Rig, options: argparse.Namespace) -> tuple[Tormentor, list[Verdict]]:
    consumers, jobs = flows(rig), Jobs(rig)
    everything: list[Flow | Jobs] = [*consumers, jobs]
    rig.forebay.config(
        server={"listen": f"{LOOPBACK}:{rig.port}", "token": TOKEN},
        connections=rig.connections(),
        consumers={flow.name: flow.consumer() for flow in consumers},
        **jobs.tables(),
    )
    rig.forebay.cli("check")
    feeder = Feeder([*((f.source, options.rate) for f in consumers), (jobs.source, JOBS_PER_S)])
    tormentor = Tormentor(rig, options.seed, jobs.count_results)
    feeder.start()
    try:
        torment(tormentor, feeder, options.kills, options.outages)
    finally:
        feeder.stop()
    feeder.check()

    say("draining")
    tormentor.status()
    for flow in consumers:
        flow.finish()
    try:
        wait_until(lambda: all(each.is_drained(tormentor.status()) for each in everything))
    except TimeoutError:
        say("the backlog did not drain; what is missing counts as lost")
    tormentor.running.stop()
    status = rig.forebay.status()
    for flow in consumers:
        rig.forebay.cli("spool", "verify", flow.name)
    say("reading the targets back")
    return tormentor, [verdict for each in everything for verdict in each.judge(status)]


def report(tormentor: Tormentor, verdicts: list[Verdict]) -> None:
    print(f"{'Lane':32}{'Promise':15}{'Messages':>9}{'Lost':>6}{'Duplicates':>12}")
    for each in verdicts:
        promise = "exactly once" if each.exactly_once else "at least once"
        counts = f"{each.expected:9}{each.lost:6}{each.duplicates:12}"
        print(
            f"{each.name:32}{promise:15}{counts}", *[] if each.passed else ["FAILED"], *each.faults
        )
    print("Faults:", ", ".join(f"{n} × {name}" for name, n in tormentor.done.most_common()))


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/soak", description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--kills", type=int, default=200, help="times to kill -9 (%(default)s)")
    parser.add_argument(
        "--outages",
        type=int,
        default=1,
        help="times that a running process must outlive each other fault (%(default)s)",
    )
    parser.add_argument(
        "--rate", type=int, default=100, help="messages a second to each source (%(default)s)"
    )
    options = parser.parse_args()
    if min(options.kills, options.outages, options.rate - 1) < 0:
        parser.error("counts cannot be negative, and the rate is at least 1")
    if not find_binary().is_file():
        parser.error(f"{find_binary()} is missing: run `cargo build`, or set FOREBAY_BIN")
    unwind_on_sigterm()
    folder = Path(tempfile.mkdtemp(prefix="forebay-soak-"))
    say(f"starting the servers; a soak that fails leaves its data and logs in {folder}")
    with Rig() as rig:
        rig.start(folder)
        tormentor, verdicts = soak(rig, options)
        report(tormentor, verdicts)
    if not all(verdict.passed for verdict in verdicts):
        sys.exit(1)
    shutil.rmtree(folder)
    say("passed")


if __name__ == "__main__":
    main()
