"""A JSON Lines file to Parquet. DuckDB has no spool, no cipher and no fsync."""

from bench import orders
from bench.harness import FOREBAY, Bench, Comparison, Contender, Goal
from bench.to_parquet import OUTPUT, checked, consumer


def compare(bench: Bench) -> Comparison:
    count = bench.scaled(1_000_000)
    source = orders.json_lines(count)
    consumers = consumer(f"file:{source}")
    contenders: dict[str, Contender] = {
        FOREBAY: lambda trial: trial.forebay_until_idle(count, consumers=consumers),
        "DuckDB": lambda trial: trial.peer("duckdb_json", source, OUTPUT),
    }
    goals = [Goal("cpu", "DuckDB", 0.65), Goal("rate", "DuckDB", 1.33), Goal("memory", None, 200)]
    return Comparison(
        f"{count:,} orders, JSON to Parquet", count, checked(count, contenders), goals
    )
