"""A message that cannot fit `memory_limit` is a dead letter, and large ones that can all arrive."""

import gzip
import json

import pytest

from testbed.feed import consume, deliver, feed, reasons

MIB = 1 << 20


def limit(forebay, size):
    config = forebay.dir / "forebay.toml"
    rest = [it for it in config.read_text().splitlines() if not it.startswith("memory_limit")]
    config.write_text("\n".join([f'memory_limit = "{size}"', *rest]))


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ({"id": 1, "text": "x" * (9 * MIB)}, {}),
        ({"id": 1, "list": [1] * (3 * MIB // 2)}, {}),
        (f"<r><id>1</id>{'<e/>' * 500_000}</r>", {"format": "xml"}),
    ],
    ids=["body", "rows", "document"],
)
def test_what_cannot_fit_is_a_dead_letter_until_the_limit_is_raised(forebay, message, options):
    consume(forebay, "changelog:lake", **options)
    limit(forebay, "64MiB")
    after = "<r><id>2</id></r>" if options else {"id": 2}
    lane = deliver(forebay, [message, after])
    assert (lane["delivered"], lane["dead_letters"]) == (1, 1)
    assert "does not fit the `memory_limit` of 64MiB" in reasons(forebay)[0]

    limit(forebay, "1GiB")
    forebay.cli("dead-letters", "replay", "c")
    assert deliver(forebay)["delivered"] == 2
    assert forebay.rows("lake", "id::INT AS id") == [{"id": 1}, {"id": 2}]


def test_lanes_take_turns_with_large_messages_and_their_dead_letters(forebay):
    targets = [f"changelog:lake{number}" for number in range(3)]
    consume(forebay, *targets, dead_letters_to="changelog:dead")
    limit(forebay, "64MiB")
    feed(forebay, [{"id": n, "text": "x" * (7 * MIB)} for n in range(2)] + ["{" * (7 * MIB)])
    lanes = forebay.run_until_idle()["consumers"]["c"]["targets"]
    assert [(lane["delivered"], lane["forwarded"]) for lane in lanes] == [(2, 1)] * 3
    assert forebay.rows("lake2", "length(text) AS n") == [{"n": 7 * MIB}] * 2


def test_a_compressed_body_counts_as_what_it_becomes(forebay, rabbitmq):
    queue = rabbitmq.create()
    bodies = [json.dumps({"text": "x" * (size * MIB)}).encode() for size in (7, 9)]
    rabbitmq.publish(queue, map(gzip.compress, bodies))
    connections = {"rabbitmq": rabbitmq.connection()}
    consume(
        forebay, "changelog:a", "changelog:b", connections=connections, **{"from": queue.source}
    )
    limit(forebay, "64MiB")
    lanes = forebay.run_until_idle()["consumers"]["c"]["targets"]
    assert [(lane["delivered"], lane["dead_letters"]) for lane in lanes] == [(1, 1)] * 2
    assert "`memory_limit`" in reasons(forebay)[0]
