"""A user's job, for spark-submit: spark_to_parquet.py URLS TOKEN FOLDER CONSUMER..."""

import sys

from pyspark.sql import SparkSession

from forebay.spark import ForebayDataSource

urls, token, folder, *consumers = sys.argv[1:]
spark = SparkSession.builder.getOrCreate()
spark.dataSource.register(ForebayDataSource)
streams = [
    spark.readStream.format("forebay")
    .options(url=urls, token=token, consumer=consumer, lane="rows", maxMessages="400")
    .load()
    for consumer in consumers
]
rows = streams[0].unionByName(streams[1], allowMissingColumns=True)
writer = rows.writeStream.format("parquet").option("checkpointLocation", f"{folder}/checkpoint")
writer.start(f"{folder}/out").awaitTermination()
