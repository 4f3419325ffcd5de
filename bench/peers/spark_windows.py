"""Orders by minute and country with Structured Streaming: spark_windows BROKERS TOPIC FOLDER."""

import sys

from pyspark.sql.functions import count, window
from pyspark.sql.functions import sum as total

from bench.columns import WINDOWED_COLUMNS
from bench.peers import spark_query

if __name__ == "__main__":
    brokers, topic, folder = sys.argv[1:]
    orders = spark_query.kafka_orders(spark_query.session(), brokers, topic, WINDOWED_COLUMNS)
    windows = (
        orders.withWatermark("ordered_at", "10 seconds")
        .groupBy(window("ordered_at", "1 minute"), "country")
        .agg(count("*").alias("orders"), total("total").alias("revenue"))
        .selectExpr("window.start AS window_start", "country", "orders", "revenue")
    )
    spark_query.run(windows.writeStream.format("parquet").option("path", folder))
