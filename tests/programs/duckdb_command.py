"""Stands in for `duckdb -csv -c SQL`, with the extensions that the tests have installed."""

import csv
import sys

from table_tools import duck

*flags, sql = sys.argv[1:]
assert flags == ["-csv", "-c"], flags
result = duck().execute(sql)
csv.writer(sys.stdout).writerows([[column[0] for column in result.description], *result.fetchall()])
