"""A folder of XML documents to typed, nested Parquet."""

from bench import orders
from bench.columns import FOREBAY_COLUMNS
from bench.harness import FOREBAY, Bench, Comparison, Contender, Goal
from bench.to_parquet import OUTPUT, checked, consumer

PEER = "lxml and pyarrow"


def compare(bench: Bench) -> Comparison:
    count = bench.scaled(300_000)
    source = orders.xml_folder(count)
    files = len(list(source.iterdir()))
    columns = [
        {"name": name, "type": kind, "path": "line" if name == "lines" else None}
        for name, kind in FOREBAY_COLUMNS.items()
    ]
    schema = {"columns": columns}
    consumers = consumer(f"file:{source}", format="xml", rows="/export/order", schema=schema)
    contenders: dict[str, Contender] = {
        FOREBAY: lambda trial: trial.forebay_until_idle(files, consumers=consumers),
        PEER: lambda trial: trial.peer("lxml_parquet", source, OUTPUT),
    }
    goals = [Goal("rate", PEER, 3), Goal("cpu", PEER, 0.33)]
    return Comparison(f"{count:,} orders, XML to Parquet", count, checked(count, contenders), goals)
