"""The rows, tree and schema that the API gives for a consumer that is not saved."""

import base64
import gzip

from testbed import Message

ORDER = '{"id": 9007199254740993, "a b": {"lines": [{"sku": "<b>", "net": 1.50}, {"sku": null}]}}'
INVOICE = '<I id="7"><Note>n</Note><L><Q unit="kg">1</Q></L><L><Q unit="g">2</Q></L></I>'


def preview(editor, expect=200, name=None, mode="payload", settings=None, **body):
    settings = {"mode": mode} | (settings or {})
    return editor.post("/preview", {"name": name, "settings": settings} | body, expect)


def nodes(tree):
    return [tree, *(node for child in tree["children"] for node in nodes(child))]


def records(reply):
    names = [column["name"] for column in reply["columns"]]
    return [dict(zip(names, row, strict=True)) for row in reply["rows"]]


def test_the_trees_paths_and_the_inferred_schema_work_as_settings(editor):
    editor.open()
    for sample, format, row_path, leaf, values in [
        (ORDER, "json", "$['a b'].lines[*]", "sku", ["<b>", None]),
        (INVOICE, "xml", "/I/L", "#text", ["1", "2"]),
    ]:
        tree = nodes(preview(editor, sample=sample, settings={"format": format})["tree"])
        assert [(it["row_path"], it["count"]) for it in tree if it["row_path"]] == [(row_path, 2)]
        [node] = [it for it in tree if it["name"] == leaf]
        assert node["value"] == values[0]
        settings = {"format": format, "rows": row_path}
        column = {"name": "v", "type": "string", "path": node["path"]}
        declared = settings | {"schema": {"columns": [column]}}
        reply = preview(editor, sample=sample, settings=declared)
        assert reply["rows"] == [[value] for value in values]

        inferring = records(preview(editor, sample=sample, settings=settings))
        pinned = preview(editor, sample=sample, settings=settings | {"schema": reply["inferred"]})
        assert [row | {"_rescued": None} for row in records(pinned)] == inferring
    assert "consumers" not in editor.saved


def test_too_many_values_are_refused_unread_and_those_in_a_sample_do_not_count(editor):
    editor.open()
    many = [0] * 600_000
    assert "send fewer" in preview(editor, 413, messages=many)["error"]
    assert preview(editor, mode="message", sample=f'"{many}')["row_count"] == 1


def test_digits_are_kept_and_faults_are_told(editor):
    editor.open()
    reply = preview(editor, sample=ORDER)
    assert records(reply)[0]["id"] == "9007199254740993"
    assert reply["tree"]["children"][0]["value"] == "9007199254740993"
    many = preview(editor, sample=str(list(range(250))))
    assert (len(many["rows"]), many["row_count"], many["tree"]["row_path"]) == (100, 250, "$[*]")
    mixed = preview(editor, messages=[{"text": '{"a": 1}'}, {"text": '{"a": '}])
    assert (mixed["row_count"], [it["message"] for it in mixed["rejections"]]) == (1, [2])
    assert preview(editor, sample="[" * 100_000)["rejections"]
    assert preview(editor, 400, sample=ORDER, settings={"rows": "$.."})["field"] == "rows"
    assert preview(editor, 400)["field"] == "sample"

    zipped = {"base64": base64.b64encode(gzip.compress(b'{"a": 1}')).decode()}
    reply = preview(editor, messages=[zipped], settings={"decompress": "gzip"})
    assert (records(reply)[0]["a"], reply["messages"][0]["base64"]) == ("1", zipped["base64"])
    whole = preview(editor, mode="message", sample="x")
    assert (records(whole)[0]["payload"], whole["tree"], whole["inferred"]) == ("x", None, None)


def test_a_peek_says_its_cost_first_and_prefers_the_spool(editor, forebay, rabbitmq):
    queue = rabbitmq.create()
    editor.open(connections={"rabbitmq": rabbitmq.connection()})
    settings = {"from": queue.source, "headers": ["trace"]}
    assert preview(editor, settings=settings, peek=True, allow_redelivery=True)["messages"] == []
    rabbitmq.publish(queue, [Message(b'{"id": 1}', headers={"trace": "t"})])
    assert "counts as a delivery" in preview(editor, 409, settings=settings, peek=True)["error"]
    peeked = preview(editor, settings=settings, peek=True, allow_redelivery=True)
    assert (peeked["origin"], records(peeked)[0]["_headers"]) == ("source", '{"trace":"t"}')
    assert preview(editor, settings=settings, messages=peeked["messages"])["rows"] == peeked["rows"]

    waiting = {"to": ["file:files/out.jsonl"], "batch": {"ttl": "1h"}}
    editor.add("/config/consumers", "c", settings | waiting)
    forebay.wait_for("c", pending=1)
    spooled = preview(editor, name="c", settings=settings, peek=True)
    assert (spooled["origin"], spooled["rows"]) == ("spool", peeked["rows"])
    preview(editor, 409, name="c", settings={"from": rabbitmq.create().source}, peek=True)


def test_a_peek_at_kafka_is_free(editor, kafka):
    topic = kafka.create()
    kafka.publish(topic, ['{"id": 1}'])
    editor.open(connections={"kafka": kafka.connection()})
    assert records(preview(editor, settings={"from": topic.source}, peek=True))[0]["id"] == "1"
