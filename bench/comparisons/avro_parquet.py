"""A folder of Avro containers to Parquet."""

from bench import orders
from bench.harness import FOREBAY, Bench, Comparison, Contender, Goal
from bench.to_parquet import OUTPUT, checked, consumer

PEER = "fastavro and pyarrow"


def compare(bench: Bench) -> Comparison:
    count = bench.scaled(500_000)
    source = orders.avro_folder(count)
    files = len(list(source.iterdir()))
    consumers = consumer(f"file:{source}", format="avro")
    contenders: dict[str, Contender] = {
        FOREBAY: lambda trial: trial.forebay_until_idle(files, consumers=consumers),
        PEER: lambda trial: trial.peer("fastavro_parquet", source, OUTPUT),
    }
    goals = [Goal("rate", PEER, 3), Goal("cpu", PEER, 0.33)]
    return Comparison(
        f"{count:,} orders, Avro to Parquet", count, checked(count, contenders), goals
    )
