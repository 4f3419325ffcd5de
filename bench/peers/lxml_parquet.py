"""XML documents to Parquet with lxml and pyarrow: lxml_parquet FOLDER FOLDER.

Children are read in one pass, which is several times faster than a `find` for each column.
"""

import gc
import sys
from pathlib import Path
from typing import Any

from lxml import etree

from bench.peers.arrow_orders import write_orders


def read_order(element: Any) -> dict[str, Any]:
    order: dict[str, Any] = {"lines": []}
    for child in element:
        tag = child.tag
        if tag == "line":
            line = {field.tag: field.text for field in child}
            order["lines"].append((line["sku"], int(line["quantity"]), float(line["price"])))
        elif tag == "customer":
            customer = {field.tag: field.text for field in child}
            order[tag] = (int(customer["id"]), customer["email"], customer["city"])
        else:
            order[tag] = child.text
    order["id"] = int(order["id"])
    order["express"] = order["express"] == "true"
    order["total"] = float(order["total"])
    return order


if __name__ == "__main__":
    gc.disable()
    documents = (etree.parse(path).getroot() for path in sorted(Path(sys.argv[1]).iterdir()))
    write_orders(sys.argv[2], (list(map(read_order, document)) for document in documents))
