"""A topic to Parquet with Structured Streaming: spark_parquet BROKERS TOPIC FOLDER."""

import sys

from bench.peers import spark_query

if __name__ == "__main__":
    brokers, topic, folder = sys.argv[1:]
    orders = spark_query.kafka_orders(spark_query.session(), brokers, topic)
    spark_query.run(orders.writeStream.format("parquet").option("path", folder))
