"""Loads a Delta table, and times one MERGE into it: spark_merge PARQUET JSON SCHEMA FOLDER."""

import os
import sys

from pyspark.sql import DataFrame

from bench.peers import spark_query
from bench.peers.spark_delta import DELTA
from bench.peers.stopwatch import timed

VECTORS = {"spark.databricks.delta.properties.defaults.enableDeletionVectors": "true"}


def merge(changes: DataFrame, folder: str) -> None:
    changes.createOrReplaceTempView("changes")
    changes.sparkSession.sql(f"""
        MERGE INTO delta.`{folder}` AS old
        USING (
            SELECT * EXCEPT (place)
            FROM (
                SELECT *, row_number() OVER (PARTITION BY id ORDER BY seq DESC) AS place
                FROM changes
            )
            WHERE place = 1
        ) AS new ON old.id = new.id
        WHEN MATCHED AND new.op = 'D' THEN DELETE
        WHEN MATCHED THEN UPDATE SET *
        WHEN NOT MATCHED AND new.op <> 'D' THEN INSERT *
    """)


if __name__ == "__main__":
    parquet, json_lines, schema, folder = sys.argv[1:]
    spark = spark_query.session(DELTA | VECTORS)
    rows, changes = spark.read.parquet(parquet), spark.read.json(json_lines, schema)
    rows.write.format("delta").save(folder)
    # A long-lived cluster has merged before.
    warm_up = os.path.abspath("warm-up")
    rows.limit(100_000).write.format("delta").save(warm_up)
    merge(changes.limit(100_000), warm_up)
    with timed(os.getppid()):
        merge(changes, folder)
