"""Writes the paid revenue of each city. A real project might run `dbt build` here."""

import csv
import os
from pathlib import Path

from deltalake import DeltaTable

orders = DeltaTable("../lake/orders").to_pyarrow_table(filters=[("state", "=", "paid")])
cities = orders.group_by("city").aggregate([("id", "count"), ("total", "sum")])
with Path("../report.csv").open("w", newline="") as file:
    report = csv.writer(file)
    report.writerow(["city", "orders", "revenue"])
    for row in cities.sort_by([("total_sum", "descending")]).to_pylist():
        report.writerow([row["city"], row["id_count"], row["total_sum"]])
landed = os.environ["FOREBAY_VAR_landed_rows"]  # noqa: SIM112
print(f"{len(cities)} cities, after {landed} new rows")
