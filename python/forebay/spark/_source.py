"""What users call."""

from collections.abc import Sequence

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.datasource import DataSource, DataSourceStreamReader
from pyspark.sql.types import StructField, StructType

from forebay.spark._node import Json, Node, SourceError
from forebay.spark._options import Options
from forebay.spark._stream import StreamReader


class ForebayDataSource(DataSource):
    """`format("forebay")`, once given to `spark.dataSource.register`."""

    # A user who gives a schema chooses among the columns.
    _has_every_column = False

    @classmethod
    def name(cls) -> str:
        return "forebay"

    def schema(self) -> StructType:
        self._has_every_column = True
        return _schema_of(_describe(Options(self.options)))

    def streamReader(self, schema: StructType) -> DataSourceStreamReader:
        return StreamReader(Options(self.options), schema, not self._has_every_column)


def read(
    spark: SparkSession,
    *,
    url: str | Sequence[str],
    token: str,
    consumer: str,
    lane: str,
    **options: str | int,
) -> DataFrame:
    """A lane's rows as a stream, with its consumer's watermark if it has one."""
    urls = url if isinstance(url, str) else ",".join(url)
    given = {"url": urls, "token": token, "consumer": consumer, "lane": lane}
    given |= {name: str(value) for name, value in options.items()}
    descriptions = _describe(Options(given))
    _schema_of(descriptions)  # Fails here, without the JVM's wrapping.
    watermark, *others = (description["watermark"] for description in descriptions.values())
    if any(other != watermark for other in others):
        raise SourceError(f"the nodes {urls} have different watermarks; give them the same config")
    spark.dataSource.register(ForebayDataSource)
    rows = spark.readStream.format(ForebayDataSource.name()).options(**given).load()
    if watermark is None:
        return rows
    return rows.withWatermark(quoted(watermark["column"]), f"{watermark['delay_ms']} milliseconds")


def quoted(column: str) -> str:
    """A name that Spark takes as it is, dots and all."""
    return "`" + column.replace("`", "``") + "`"


def _describe(options: Options) -> dict[Node, Json]:
    nodes = [Node(options, index) for index in range(len(options.urls))]
    return {node: node.describe() for node in nodes}


def _schema_of(descriptions: dict[Node, Json]) -> StructType:
    """Every column that any node has."""
    found: dict[str, tuple[StructField, Node]] = {}
    for node, description in descriptions.items():
        for field in StructType.fromJson(description["schema"] or {"fields": []}):
            known, owner = found.setdefault(field.name.lower(), (field, node))
            if known != field:
                raise SourceError(
                    f"{owner} has the column {known.simpleString()} and {node} has "
                    f"{field.simpleString()}; give every node the same `schema`"
                )
    if not found:
        raise SourceError(
            f"{next(iter(descriptions))} has no columns yet, since they are inferred from its "
            "first messages; wait for those, or declare the consumer's `schema`"
        )
    return StructType([field for field, _ in found.values()])
