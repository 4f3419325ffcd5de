"""Every value of the orders through Spark: spark_read kafka BROKERS TOPIC | forebay URL TOKEN.

It prints their count and a sum of their hashes, which makes Spark read every column.
"""

import sys

from pyspark.sql import DataFrame

import forebay.spark
from bench.columns import FOREBAY_COLUMNS
from bench.peers import spark_query

DIGEST = ["count(*)", f"sum(cast(xxhash64({', '.join(FOREBAY_COLUMNS)}) as decimal(38, 0)))"]

if __name__ == "__main__":
    source, place, name = sys.argv[1:]
    spark = spark_query.session()
    if source == "kafka":
        orders = spark_query.kafka_orders(spark, place, name)
    else:
        orders = forebay.spark.read(spark, url=place, token=name, consumer="orders", lane="rows")

    def digest(rows: DataFrame, _: int) -> None:
        print("digest", *rows.selectExpr(*DIGEST).collect()[0], flush=True)

    spark_query.run(orders.writeStream.foreachBatch(digest))
