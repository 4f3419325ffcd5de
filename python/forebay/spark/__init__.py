"""Forebay's `spark:` lanes as a source for Structured Streaming. Needs PySpark 4.2 and pyarrow."""

import sys

import pyspark

if tuple(int(part) for part in pyspark.__version__.split(".")[:2]) < (4, 2):
    raise ImportError(
        f"forebay.spark needs PySpark 4.2 or later, and this is {pyspark.__version__}: older "
        "versions do not tell a source where a query stands, so rows could be read twice"
    )

from pyspark import cloudpickle

from forebay.spark._node import SourceError
from forebay.spark._source import ForebayDataSource, read

__all__ = ["ForebayDataSource", "SourceError", "read"]

# The code then travels with each query, and executors need not have this package.
cloudpickle.register_pickle_by_value(sys.modules[__name__])  # type: ignore[no-untyped-call]
