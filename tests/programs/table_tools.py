"""Runs the code that `testbed.tables.Tools` sends, beside the libraries that read tables."""

import ast
import os
import pickle
import sys
import traceback
from functools import cache

import duckdb
import duckdb_extensions
import pyarrow as pa
from deltalake import DeltaTable, QueryBuilder
from pyiceberg.catalog.rest import RestCatalog
from pyspark.sql import SparkSession


@cache
def spark():
    settings = {
        "spark.master": "local[1]",
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.driver.memory": "900m",
        "spark.driver.extraClassPath": os.environ["TABLE_JARS"],
        "spark.driver.extraJavaOptions": "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC",
        "spark.ui.enabled": "false",
        "spark.sql.shuffle.partitions": "1",
        "spark.sql.session.timeZone": "UTC",
        "spark.sql.codegen.wholeStage": "false",
        "spark.databricks.delta.snapshotPartitions": "1",
        "spark.sql.catalog.spark_catalog": "org.apache.spark.sql.delta.catalog.DeltaCatalog",
        "spark.sql.extensions": "io.delta.sql.DeltaSparkSessionExtension,"
        "org.apache.iceberg.spark.extensions.IcebergSparkSessionExtensions",
    }
    return SparkSession.builder.config(map=settings).getOrCreate()


@cache
def duck():
    database = duckdb.connect(config={"extension_directory": "extensions"})
    database.execute("SET autoinstall_known_extensions = false")
    for name in ["httpfs", "avro", "iceberg", "delta"]:
        duckdb_extensions.import_extension(name, con=database)
        database.load_extension(name)
    return database


def listed(table):
    return pa.table(table).to_pylist(maps_as_pydicts="strict")


class Table:
    def __init__(self, format, path=None, url=None, name=None, options=None):
        self.is_delta, self.path, self.url, self.name = format == "delta", path, url, name
        self.options = options or {}

    @property
    def catalog(self):
        return RestCatalog("test", uri=self.url, **self.options)

    def load(self):
        if self.is_delta:
            return DeltaTable(self.path, storage_options=self.options)
        return self.catalog.load_table(self.name)

    def python_rows(self, where):
        if not self.is_delta:
            return listed(self.load().scan(where or "true").to_arrow())
        query = f"SELECT * FROM t WHERE {where or 'true'}"
        return listed(QueryBuilder().register("t", self.load()).execute(query).read_all())

    def duckdb_scan(self):
        if self.is_delta:
            return f"delta_scan('{self.path}')"
        return f"iceberg_scan('{self.load().metadata_location.removeprefix('file://')}')"

    def duckdb_rows(self, where):
        return listed(duck().sql(f"FROM {self.duckdb_scan()} WHERE {where or 'true'}").arrow())

    def spark_rows(self, where):
        return self.sql(f"SELECT * FROM {{t}} WHERE {where or 'true'}")

    def sql(self, statement):
        found = self.statement(statement)
        return listed(found.toArrow()) if found.columns else []

    def statement(self, text):
        name, catalog = f"delta.`{self.path}`", ""
        if not self.is_delta:
            catalog = f"c{self.url.rpartition(':')[2]}"
            key, name = f"spark.sql.catalog.{catalog}", f"{catalog}.{self.name}"
            spark().conf.set(key, "org.apache.iceberg.spark.SparkCatalog")
            for option, value in {"type": "rest", "uri": self.url, "cache-enabled": False}.items():
                spark().conf.set(f"{key}.{option}", value)
            spark().sql(f"CREATE NAMESPACE IF NOT EXISTS {name.rpartition('.')[0]}")
        return spark().sql(text.replace("{t}", name).replace("{catalog}", catalog))

    def files(self):
        if self.is_delta:
            return self.load().file_uris()
        return [task.file.file_path for task in self.load().scan().plan_files()]


def serve():
    # Spark's JVM prints to the standard output that it inherits.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    while sys.stdin.buffer.peek(1):
        code, names = pickle.load(sys.stdin.buffer)
        try:
            *statements, last = ast.parse(code).body
            names = globals() | names
            exec(compile(ast.Module(statements, []), "<test>", "exec"), names)
            reply = pickle.dumps((eval(ast.unparse(last), names), None))
        except Exception:
            reply = pickle.dumps((None, traceback.format_exc()[:4000]))
        replies.write(reply)
        replies.flush()


if __name__ == "__main__":
    serve()
