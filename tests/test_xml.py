"""XML through the binary, read back from Parquet by DuckDB and compared with lxml's reading."""

import json
import re
from decimal import Decimal

from lxml import etree


def consumer(source, lake, **options):
    to = [f"changelog:lake/{lake}"]
    return {"from": f"file:{source}", "mode": "payload", "format": "xml", "to": to, **options}


def samples(shared_data):
    facts = json.loads((shared_data / "facts.json").read_text())["files"]
    found = {
        re.sub(r"\W", "_", name): {**fact, "path": shared_data / name}
        for name, fact in facts.items()
        if fact["format"] == "xml"
    }
    assert len(found) == len(list(shared_data.glob("xml/**/*.xml"))) > 0
    return found


def columns_for(fact):
    paths = {
        "amount": ("decimal(20,5)", fact["amount_field"]),
        "currency": ("string", f"{fact['amount_field']}/@{currency_attribute(fact)}"),
        "direction": ("string", "CdtDbtInd"),
        "declared": ("decimal(20,5)", fact.get("declared_total_path")),
    }
    return [{"name": name, "type": kind, "path": at} for name, (kind, at) in paths.items() if at]


def currency_attribute(fact):
    return "currencyID" if "ubl" in fact["root_namespace"] else "Ccy"


def test_public_documents_give_their_known_counts_and_sums(forebay, shared_data):
    facts, consumers = samples(shared_data), {}
    for name, fact in facts.items():
        schema = {"schema": {"columns": columns_for(fact)}} if fact["amount_field"] else {}
        consumers[name] = consumer(fact["path"], name, rows=fact["row_path"], **schema)
    forebay.config(consumers=consumers)
    forebay.run_until_idle()

    for name, fact in facts.items():
        rows = forebay.rows(f"lake/{name}")
        assert len(rows) == fact["row_count"], name
        if not fact["amount_field"]:
            continue
        priced = [row for row in rows if row["amount"] is not None]
        assert len(priced) == fact["amounts_found"], name
        assert sum(row["amount"] for row in priced) == Decimal(fact["amount_sum"]), name
        assert sorted({row["currency"] for row in priced}) == fact["currencies"], name
        if total := fact.get("declared_total"):
            assert {row["declared"] for row in rows} == {Decimal(total)}, name
        if balance := fact.get("signed_sum_credit_minus_debit"):
            signs = {"CRDT": 1, "DBIT": -1}
            assert sum(row["amount"] * signs[row["direction"]] for row in rows) == Decimal(balance)


def leaves_of_element(element):
    """Each attribute and text that is not blank, with the local name that it stands under."""
    for each in element.iter(etree.Element):
        for name, value in each.attrib.items():
            yield f"@{etree.QName(name).localname}", value
        yield etree.QName(each).localname, "".join(each.xpath("text()"))


def leaves_of_value(name, value):
    if isinstance(value, dict):
        for key, inner in value.items():
            # A rescued value's key is a path, which ends with its name.
            last = re.findall(r"[@#]?[A-Za-z_][\w-]*", key)[-1]
            yield from leaves_of_value(name if last == "#text" else last, inner)
    elif isinstance(value, list):
        for inner in value:
            yield from leaves_of_value(name, inner)
    elif isinstance(value, str) and value.startswith(("{", "[{")):
        yield from leaves_of_value(name, json.loads(value))
    elif value is not None:
        yield name, value


def test_public_documents_lose_no_value_without_a_schema(forebay, shared_data):
    facts = samples(shared_data)
    forebay.config(consumers={name: consumer(fact["path"], name) for name, fact in facts.items()})
    forebay.run_until_idle()

    for name, fact in facts.items():
        (row,) = forebay.rows(f"lake/{name}", "* EXCLUDE (_spool, _seq, _row)")
        expected = leaves_of_element(etree.parse(fact["path"]).getroot())
        found = leaves_of_value("", row)
        assert sorted(it for it in found if it[1].strip()) == sorted(
            it for it in expected if it[1].strip()
        ), name


def test_bad_documents_cost_only_themselves_and_no_entity_is_fetched(forebay):
    secret = forebay.write("secret.txt", "hunter2")
    documents = [
        '<?xml version="1.0" encoding="ISO-8859-1"?><r><name>é</name></r>'.encode("latin-1"),
        f'<!DOCTYPE r [<!ENTITY e SYSTEM "{secret.as_uri()}">]><r><name>&e;</name></r>'.encode(),
        "<r><name>é</name></r>".encode("latin-1"),
        b"<r><name>cut",
        "<r><name>00501</name></r>".encode("utf-16"),
    ]
    for number, document in enumerate(documents):
        forebay.write(f"in/{number}.xml", document)
    forebay.config(consumers={"c": consumer("in", "c")})
    forebay.run_until_idle()

    assert forebay.rows("lake/c", "name") == [{"name": "é"}, {"name": "00501"}]
    assert forebay.lane("c")["dead_letters"] == 3
