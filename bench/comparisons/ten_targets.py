"""The work of `json-parquet` for ten change logs: each with every order, or with a tenth."""

from bench import orders
from bench.harness import Bench, Comparison, Contender, Goal, Measurement, Trial
from bench.to_parquet import OUTPUT, check_files, consumer

ONE, COPIES, SPLIT = "one target", "ten with every row", "ten that `where` splits"
ROUTES = "one with ten routes"


def compare(bench: Bench) -> Comparison:
    count = bench.scaled(500_000)
    source = f"file:{orders.json_lines(count)}"

    def contender(whole_sets: list[str], **options: object) -> Contender:
        def run(trial: Trial) -> Measurement:
            measurement = trial.forebay_until_idle(count, consumers=consumer(source, **options))
            for name in whole_sets:
                check_files(count, [str(trial.dir / OUTPUT / name / "*.parquet")], "forebay")
            return measurement

        return run

    logs = [f"changelog:{OUTPUT}/{number}" for number in range(10)]
    parts = [{"address": log, "where": f"id % 10 = {number}"} for number, log in enumerate(logs)]
    routed = {"address": f"changelog:{OUTPUT}/{{part}}", "select": ["*", "id % 10 as part"]}
    contenders = {
        ONE: contender(["0"], to=logs[:1]),
        COPIES: contender([str(number) for number in range(10)], to=logs),
        SPLIT: contender(["*"], to=parts),
        ROUTES: contender(["*"], to=[routed]),
    }
    goals = [Goal("cpu", ONE, 5, COPIES), Goal("cpu", ONE, 2, SPLIT), Goal("cpu", ONE, 2, ROUTES)]
    return Comparison(f"{count:,} orders to ten targets", count, contenders, goals, spools=False)
