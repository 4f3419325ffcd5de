"""A topic to a Delta table with Structured Streaming: spark_delta BROKERS TOPIC FOLDER."""

import sys

from bench.peers import spark_query

DELTA = {
    "spark.sql.extensions": "io.delta.sql.DeltaSparkSessionExtension",
    "spark.sql.catalog.spark_catalog": "org.apache.spark.sql.delta.catalog.DeltaCatalog",
    # The default of 50 is meant for a cluster.
    "spark.databricks.delta.snapshotPartitions": "1",
}

if __name__ == "__main__":
    brokers, topic, folder = sys.argv[1:]
    spark = spark_query.session(DELTA)
    # A long-lived cluster has loaded Delta too.
    spark.range(1).write.format("delta").save("warm-up")
    orders = spark_query.kafka_orders(spark, brokers, topic)
    spark_query.run(orders.writeStream.format("delta").option("path", folder))
