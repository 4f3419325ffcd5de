"""A CSV file to Parquet. Both contenders are told the columns, and keep nested values as text."""

from bench import orders
from bench.columns import FOREBAY_COLUMNS
from bench.harness import FOREBAY, Bench, Comparison, Contender, Goal
from bench.to_parquet import OUTPUT, checked, consumer


def compare(bench: Bench) -> Comparison:
    count = bench.scaled(1_000_000)
    source = orders.csv_file(count)
    columns = [
        {"name": name, "type": "string" if "<" in kind else kind}
        for name, kind in FOREBAY_COLUMNS.items()
    ]
    consumers = consumer(f"file:{source}", format="csv", schema={"columns": columns})
    contenders: dict[str, Contender] = {
        FOREBAY: lambda trial: trial.forebay_until_idle(count, consumers=consumers),
        "DuckDB": lambda trial: trial.peer("duckdb_csv", source, OUTPUT),
    }
    return Comparison(
        f"{count:,} orders, CSV to Parquet",
        count,
        checked(count, contenders),
        [Goal("cpu", "DuckDB", 1)],
    )
