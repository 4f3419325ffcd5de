"""`where`, `mask` and `select`, from a config to what each target holds."""

import hashlib
import hmac
import json
import re
import tomllib
from decimal import Decimal

import pytest

from testbed import Message, unique
from testbed.feed import consume, deliver, notices, reasons
from testbed.host import CHECKOUT

KEY = "a dummy key"


def signed(text):
    return hmac.new(KEY.encode(), text.encode(), hashlib.sha256).hexdigest()


def lines(forebay, name="out.jsonl"):
    return [json.loads(line) for line in (forebay.dir / name).read_text().splitlines()]


def test_each_target_has_its_own_filter_and_columns_under_the_consumers_mask(forebay, postgres):
    table = unique()
    big = {"address": f"db:{table}", "where": "total > 1000"}
    big["select"] = ["id", "email", "cast(total * 1.19 as decimal(12,2)) as gross"]
    forebay.env["MASK_KEY"] = KEY
    shaping = {"where": "type <> 'health'", "mask": {"email": "hash", "card": "last(4)"}}
    shaping |= {"mask_key": {"env": "MASK_KEY"}, "connections": {"db": postgres.connection()}}
    consume(forebay, "changelog:lake", big, **shaping)
    sale = {"type": "sale", "email": "ann@example.com", "card": "4111111111111111"}
    lane = deliver(forebay, [{"type": "health"}, sale | {"id": 1, "total": 20}])
    assert (lane["delivered"], lane["filtered"], lane["rows"]) == (2, 1, 1)
    deliver(forebay, [sale | {"id": 2, "total": 1000.5}])
    assert [list(row.values()) for row in forebay.rows("lake", "total, email, card")] == [
        [total, signed(sale["email"]), "************1111"] for total in (20, 1000.5)
    ]
    assert postgres.query(f"SELECT id, email, gross FROM {table}") == [
        {"id": 2, "email": signed(sale["email"]), "gross": Decimal("1190.60")}
    ]
    assert "2 messages filtered" in forebay.cli("status").stdout


def test_a_filter_that_is_added_later_goes_on_in_the_same_columns(forebay):
    order = {"id": 7, "lines": [{"id": 1, "n": 2}, {"id": 2, "n": 0}]}
    consume(forebay, "changelog:lake", rows="$.lines[*]")
    deliver(forebay, [order])
    consume(forebay, "changelog:lake", rows="$.lines[*]", where="n > 0 and id_2 = 7")
    assert deliver(forebay, [order])["filtered"] == 0
    consume(forebay, "changelog:lake", rows="$.lines[*]", where="n > 0", select=["id_2", "n"])
    deliver(forebay, [order])
    rows = forebay.rows("lake", "* EXCLUDE (_rescued, _spool, _seq, _row)")
    assert [list(row.values()) for row in rows] == [[1, 2, 7], [2, 0, 7], [1, 2, 7], [None, 2, 7]]


def test_a_passthrough_target_gets_whole_messages_or_none(forebay):
    consume(
        forebay, "file:out.jsonl", "changelog:lake", mode="passthrough", where="level = 'error'"
    )
    error = '{ "level": "error", "n": 1.50 }'
    lane = deliver(forebay, ['{"level":"info"}', error, "not json"])
    assert (lane["filtered"], lane["dead_letters"]) == (1, 1)
    assert (forebay.dir / "out.jsonl").read_text() == f"{error}\n"
    assert forebay.rows("lake", "body") == [{"body": error.encode()}]


@pytest.mark.parametrize("shaping", [{"mask": {"email": "drop"}}, {"select": ["id"]}])
def test_a_passthrough_target_beside_a_mask_or_select_is_a_config_error(forebay, shaping):
    consume(forebay, "changelog:lake", {"address": "file:raw", "mode": "passthrough"}, **shaping)
    assert "a passthrough target gets whole messages" in forebay.cli("check", expect=2).stderr


def test_message_mode_masks_and_selects_its_own_columns(forebay):
    shaping = {"mask": {"payload": "hash"}, "mask_key": KEY, "where": "n > 1"}
    select = ["payload", "length(payload) as size"]
    consume(forebay, "file:out.jsonl", mode="message", select=select, **shaping)
    deliver(forebay, ['{"n":1}', '{"n":2}'])
    assert lines(forebay) == [{"payload": signed('{"n":2}'), "size": 64}]


def test_a_window_counts_the_shaped_rows(forebay):
    select = ["cast(at as timestamp) as at", "upper(shop) as shop", "cents / 100 as amount"]
    window = {"size": "1h", "by": ["shop"], "aggregate": {"total": "sum(amount)"}}
    shaping = {"where": "cents > 0", "select": select, "watermark": {"column": "at"}}
    consume(forebay, "file:out.jsonl", window=window, **shaping)
    sales = [("10:10", "a", 150), ("10:20", "A", 25), ("10:30", "a", -900), ("11:10", "b", 1)]
    deliver(forebay, [{"at": f"2026-01-01T{a}:00Z", "shop": b, "cents": c} for a, b, c in sales])
    assert [(row["shop"], row["total"]) for row in lines(forebay)] == [("A", 1.75)]


def test_a_failing_expression_is_one_dead_letter_that_a_corrected_one_replays(forebay):
    consume(forebay, "changelog:lake", select=["10 / n as share"])
    assert deliver(forebay, [{"n": 4}, {"n": 0}, {"n": 5}])["dead_letters"] == 1
    assert "`10 / n as share`: division by zero" in reasons(forebay)[0]
    consume(forebay, "changelog:lake", select=["10 / nullif(n, 0) as share"])
    forebay.cli("dead-letters", "replay", "c")
    deliver(forebay)
    assert [row["share"] for row in forebay.rows("lake")] == [2.5, None, 2]


def test_check_shows_the_place_of_a_wrong_expression_and_never_the_key(forebay):
    target = {"address": "changelog:lake", "select": ["id", "totl * 2 as x"]}
    columns = [{"name": name, "type": "int"} for name in ("id", "total")]
    consume(forebay, target, schema={"columns": columns}, mask={"id": "hash"}, mask_key=KEY)
    error = forebay.cli("check", expect=2).stderr
    assert "select" in error and "did you mean `total`?" in error and KEY not in error


@pytest.mark.parametrize("select", [["*"], ["email"]])
def test_names_that_no_message_has_are_a_notice(forebay, select):
    consume(
        forebay,
        "changelog:lake",
        where='type is distinct from "health"',
        mask={"emial": "drop"},
        select=select,
    )
    deliver(forebay, [{"type": "sale", "email": "a@example.com"}])
    assert "no row has had `health`, the masked `emial`" in notices(forebay)["absent_fields"]


def test_a_replayed_log_is_masked_in_its_rescued_values_too(forebay, new_forebay):
    consume(forebay, "changelog:lake")
    deliver(forebay, ['{"email":"first@example.com","email":"last@example.com","n":1}'])
    node = new_forebay()
    shaping = {"mode": "payload", "mask": {"email": "hash"}, "mask_key": KEY}
    copy = {"from": f"changelog:{forebay.dir}/lake", "to": ["file:out.jsonl"]} | shaping
    node.config(consumers={"c": copy})
    node.run_until_idle(idle="200ms")
    rescued = {"$.email": signed("first@example.com")}
    assert lines(node) == [{"email": signed("last@example.com"), "n": 1, "_rescued": rescued}]


def test_a_brokers_properties_are_columns_and_unforwarded_headers_can_filter(forebay, rabbitmq):
    queue = rabbitmq.create()
    rabbitmq.publish(queue, [Message(b'{"n":1}', headers={"tenant": it}) for it in ("eu", "us")])
    shaping = {"where": "_headers['tenant'] = 'eu'", "properties": ["routing_key"]}
    consumer = {"from": queue.source, "mode": "payload", "to": ["changelog:lake"]} | shaping
    forebay.config(connections={rabbitmq.type: rabbitmq.connection()}, consumers={"c": consumer})
    forebay.run_until_idle()
    [row] = forebay.rows("lake", "* EXCLUDE (_rescued, _spool, _seq, _row)")
    assert row == {"n": 1, "_properties": {"routing_key": queue.name}}


def test_preview_shows_each_target_and_route_for_a_key_headers_and_topic(forebay):
    eu = {"address": "file:eu.jsonl", "where": "_headers['tenant'] = 'eu'", "select": ["_key"]}
    consume(forebay, "changelog:lake/{_topic}/{type}", eu)
    forebay.write("sample.jsonl", '{"type":"sale","n":1}\n{"type":"a/b"}\n')
    message = ["--key", "k1", "--header", "tenant=eu", "--topic", "shop"]
    shown = forebay.cli("preview", "c", "--sample", "sample.jsonl", *message).stdout
    assert re.findall("To (.*):", shown) == [
        "changelog:lake/shop/a%2Fb",
        "changelog:lake/shop/sale",
        "file:eu.jsonl",
    ]
    assert shown.count('"k1"') == 2 and not (forebay.dir / "lake").exists()


def examples():
    page = (CHECKOUT / "docs/shaping.md").read_text()
    return re.findall(r"```toml\n([^`]*)```\n\n```console\n\$ (.*)\n([^`]*)```", page)


@pytest.mark.parametrize(("config", "command", "output"), examples(), ids=lambda it: it[:22])
def test_each_example_in_the_docs_prints_what_the_page_shows(forebay, config, command, output):
    (name,) = tomllib.loads(config)["consumers"]
    forebay.config(f'{config}\n[connections.kafka]\ntype = "kafka"\nbrokers = "127.0.0.1:1"\n')
    forebay.env["MASK_KEY"] = "example"
    sample, arguments = re.fullmatch(
        rf"echo '(.*)' \| forebay (preview {name} .*)", command
    ).groups()
    shown = forebay.cli(*arguments.split(), stdin=sample)
    assert (shown.stdout + shown.stderr).split() == output.split()
