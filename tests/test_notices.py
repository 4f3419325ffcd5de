"""Mistakes in a config: refused where they would leak, shown in status, and mended by a rewind."""

import pytest

COLUMNS = {"columns": [{"name": "n", "type": "int"}]}


def configure(forebay, **keys):
    forebay.config(consumers={"c": {"from": "file:in", "to": ["changelog:lake"]} | keys})


def kinds(status):
    consumer = status["consumers"]["c"]
    return [notice["kind"] for notice in consumer["notices"] + consumer["targets"][0]["notices"]]


@pytest.mark.parametrize("keys", [{"schema": COLUMNS}, {"rows": "$.items[*]"}])
def test_choosing_columns_without_a_mode_is_an_error_and_delivers_no_body(forebay, keys):
    configure(forebay, **keys)
    forebay.write("in/a.jsonl", '{"n":1,"card":"4111"}\n')
    for command in [["check"], ["run", "--until-idle", "100ms"]]:
        assert 'add mode = "payload"' in forebay.cli(*command, expect=2).stderr
    assert not (forebay.dir / "lake").exists()

    configure(forebay, mode="passthrough", **keys)
    assert kinds(forebay.run_until_idle(idle="100ms")) == ["config"]


def test_a_wrong_first_config_is_a_notice_and_a_rewind_mends_it_on_default_settings(forebay):
    misspelt = {"columns": [{"name": "n", "type": "int", "path": "$.nn"}]}
    configure(forebay, mode="payload", schema=misspelt, dedup={"header": "absent"})
    forebay.write("in/a.jsonl", '{"n":1}\n{"n":2}\n')
    expected = ["dedup", "ignored_fields", "misspelt_columns", "null_columns"]
    assert kinds(forebay.run_until_idle(idle="100ms")) == expected
    forebay.run_until_idle(idle="100ms")
    assert kinds(forebay.status()) == expected
    assert "every column of the schema is null" in forebay.cli("status").stdout

    to = [{"name": "changelog:lake", "address": "changelog:mended"}]
    configure(forebay, mode="payload", schema=COLUMNS, to=to)
    forebay.cli("lane", "rewind", "c", "changelog:lake", "--yes")
    assert kinds(forebay.run_until_idle(idle="100ms")) == kinds(forebay.status()) == []
    assert forebay.rows("mended", "n") == [{"n": 1}, {"n": 2}]


def test_dead_letters_are_a_notice_until_they_are_dropped(forebay):
    configure(forebay, mode="payload")
    forebay.write("in/a.jsonl", "{broken\n")
    assert kinds(forebay.run_until_idle(idle="100ms")) == ["dead_letters"]
    forebay.cli("dead-letters", "drop", "c", "--all")
    assert kinds(forebay.status()) == []
