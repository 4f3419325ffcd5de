"""Files to Parquet at one size and at ten times that."""

from bench import copies
from bench.harness import Bench, Comparison, Contender, Goal, Measurement, Trial
from bench.to_parquet import consumer

SMALL, LARGE, PACE = "1×", "10×", "Wall s for each 1×"


def compare(bench: Bench) -> Comparison:
    count = bench.scaled(1_000_000)

    def contender(times: int) -> Contender:
        def run(trial: Trial) -> Measurement:
            consumers = consumer(f"file:{copies.make(trial, count, times)}")
            run = trial.forebay_until_idle(count * times, consumers=consumers)
            copies.check_rows(trial, count, times)
            return Measurement(run.wall_s, run.cpu_s, run.peak_mib, {PACE: run.wall_s / times})

        return run

    contenders = {SMALL: contender(1), LARGE: contender(10)}
    goals = [Goal(PACE, SMALL, 1.2, LARGE)]
    title = f"{count:,} orders and ten times as many, JSON to Parquet"
    return Comparison(title, None, contenders, goals, spools=False)
