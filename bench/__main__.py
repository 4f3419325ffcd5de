"""Run Forebay beside its peers, and print medians, spreads and goals as Markdown."""

import argparse
import importlib
import os
import pkgutil
import platform
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import psutil

from bench import comparisons
from bench.harness import FOREBAY, Bench, BenchError, Comparison, Goal, Measurement, Trial
from bench.report import report
from testbed.host import CACHE, CHECKOUT, MissingToolError
from testbed.services.pool import Pool, unwind_on_sigterm
from testbed.slow_disk import SlowDisk

NAMES = [module.name.replace("_", "-") for module in pkgutil.iter_modules(comparisons.__path__)]
FSYNC_DELAY_MS = 5
SLOW_FOREBAY = f"{FOREBAY}, fsync + {FSYNC_DELAY_MS} ms"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    option = parser.add_argument
    option("names", nargs="*", metavar="NAME", help=f"default: all of {', '.join(NAMES)}")
    option("--scale", type=float, default=1.0, help="multiplies the size of every input")
    option("--rounds", type=int, default=5, help="runs of each contender (default 5)")
    option("--slow-fsync", action="store_true", help=f"add the contender '{SLOW_FOREBAY}'")
    option("--only", action="append", metavar="CONTENDER", help="leave out the others; repeatable")
    option("--prepare", action="store_true", help="only build, and generate the inputs")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(NAMES):
        parser.error(f"no comparison is named {min(unknown)}; choose from {', '.join(NAMES)}")
    if arguments.rounds < 1 or arguments.scale <= 0:
        parser.error("--rounds and --scale must be above zero")
    return arguments


def release_binary() -> Path:
    if given := os.environ.get("FOREBAY_BIN"):
        return Path(given).resolve()
    build = ["build", "--release", "--locked", "--bins", "--examples"]
    subprocess.run([os.environ.get("CARGO", "cargo"), *build], cwd=CHECKOUT, check=True)
    return CHECKOUT / os.environ.get("CARGO_TARGET_DIR", "target") / "release/forebay"


def machine() -> str:
    details = Path("/proc/cpuinfo").read_text().splitlines()
    models = [line.partition(":")[2].strip() for line in details if line.startswith("model name")]
    return (
        f"{len(os.sched_getaffinity(0))} cores of {models[0] if models else platform.machine()}, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB; "
        f"load {os.getloadavg()[0]:.1f} at the start"
    )


def with_slow_fsync(comparison: Comparison) -> Comparison:
    def slow(trial: Trial) -> Measurement:
        disk = SlowDisk(trial.dir)
        disk.delay(FSYNC_DELAY_MS / 1000)
        measurement = comparison.contenders[FOREBAY](replace(trial, env=disk.env))
        if not disk.syncs:
            raise BenchError("no fsync was delayed: the program made none through the C library")
        return measurement

    if FOREBAY not in comparison.contenders:
        return comparison
    return replace(
        comparison,
        contenders={**comparison.contenders, SLOW_FOREBAY: slow},
        goals=[*comparison.goals, Goal("rate", FOREBAY, 0.9, SLOW_FOREBAY)],
    )


def run_rounds(
    comparison: Comparison, binary: Path, rounds: int, only: list[str] | None
) -> dict[str, list[Measurement]]:
    names = [name for name in comparison.contenders if not only or name in only]
    results: dict[str, list[Measurement]] = {name: [] for name in names}
    for number in range(rounds):
        # Back and forth, so that a drift in the machine's speed favours nobody.
        for name in reversed(names) if number % 2 else names:
            # In the cache, since the temporary folder may be in memory, where an fsync is free.
            with tempfile.TemporaryDirectory(prefix="trial-", dir=CACHE) as folder:
                os.sync()
                measurement = comparison.contenders[name](Trial(Path(folder), binary))
            results[name].append(measurement)
            print(f"  round {number + 1}, {name}: {measurement.wall_s:.2f} s", file=sys.stderr)
    return results


def main() -> None:
    arguments = parse_arguments()
    unwind_on_sigterm()
    binary = release_binary()
    print(f"{machine()}. Median (least–most) of {arguments.rounds}.\n", flush=True)
    failed = []
    for name in arguments.names or NAMES:
        print(name, file=sys.stderr)
        module = importlib.import_module(f"{comparisons.__name__}.{name.replace('-', '_')}")
        try:
            # A pool for each comparison, so that no other comparison's server is running.
            with Pool() as services:
                comparison = module.compare(Bench(binary, arguments.scale, services))
                if arguments.prepare:
                    continue
                if arguments.slow_fsync and comparison.spools:
                    comparison = with_slow_fsync(comparison)
                results = run_rounds(comparison, binary, arguments.rounds, arguments.only)
            print(report(comparison, results), flush=True)
        except (BenchError, MissingToolError, TimeoutError) as error:
            print(f"error: {name}: {error}", file=sys.stderr)
            failed.append(name)
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
