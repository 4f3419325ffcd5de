"""A count and an exact sum by minute and country, from a preloaded Kafka topic to Parquet.

Both read only the three columns that they need, and take the topic as one batch, so that neither
finds a row late because one partition ran ahead.
"""

import duckdb
import orjson

from bench import kafka, orders, spark
from bench.columns import WINDOWED_COLUMNS
from bench.harness import FOREBAY, Bench, Comparison, Goal, Measurement, Trial, check_equal
from bench.to_parquet import OUTPUT, consumer

SPARK = "Spark"
GOALS = [Goal("cpu", SPARK, 0.2)]
#: Their time closes every window of the orders. One in the future would be a late row, and one
#: alone would pass for a wrong date.
LAST = [orjson.dumps({"ordered_at": "2026-12-01T00:00:00Z"})] * 2
KEYS: dict[str, object] = {
    "schema": {"columns": [{"name": name, "type": it} for name, it in WINDOWED_COLUMNS.items()]},
    "batch": {"ttl": "1h"},
    "watermark": {"column": "ordered_at", "delay": "10s"},
    "window": {
        "size": "1m",
        "by": ["country"],
        "aggregate": {"orders": "count(*)", "revenue": "sum(total)"},
    },
}
EXPECTED = """
    SELECT epoch_ms(ordered_at) // 60000 * 60000, country, count(*), sum(total)
    FROM read_ndjson(
        ?, columns = {ordered_at: 'TIMESTAMP', country: 'VARCHAR', total: 'DECIMAL(18,2)'}
    )
    GROUP BY 1, 2
"""
FOUND = "SELECT epoch_ms(window_start), country, orders, revenue FROM read_parquet(?)"


def _rows(query: str, path: object) -> list[tuple[object, ...]]:
    with duckdb.connect() as database:
        return database.execute(f"{query} ORDER BY 1, 2", [str(path)]).fetchall()


def compare(bench: Bench) -> Comparison:
    count = bench.scaled(1_000_000)
    broker = kafka.connect(bench)
    topic = kafka.topic_of(broker, [*orders.bodies(count), *LAST])
    expected = _rows(EXPECTED, orders.json_lines(count))

    def checked(trial: Trial, name: str, measurement: Measurement) -> Measurement:
        check_equal(
            _rows(FOUND, trial.dir / OUTPUT / "**/*.parquet"), expected, f"{name}'s windows"
        )
        return measurement

    def forebay(trial: Trial) -> Measurement:
        connections = {broker.type: broker.connection()}
        consumers = consumer(kafka.from_the_start(topic), **KEYS)
        total = count + len(LAST)
        run = trial.forebay_until_idle(total, connections=connections, consumers=consumers)
        return checked(trial, FOREBAY, run)

    def structured_streaming(trial: Trial) -> Measurement:
        run = spark.measure(trial, "spark_windows", broker.url, topic.name, OUTPUT)
        return checked(trial, SPARK, run)

    contenders = {FOREBAY: forebay, SPARK: structured_streaming}
    return Comparison(f"{count:,} orders, Kafka to windows", count, contenders, GOALS)
