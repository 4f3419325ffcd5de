"""Where the manager's tests begin."""

import json

from testbed.feed import SOURCE, feed
from testbed.host import LOOPBACK, free_port

#: A message whose `n` is no number is a dead letter.
STRICT = {"mode": "payload", "schema": {"columns": [{"name": "n", "type": "int"}]}}


def down_url():
    return f"http://{LOOPBACK}:{free_port()}/"


def add_lines(manager, name, messages):
    lines = (each if isinstance(each, str) else json.dumps(each) for each in messages)
    manager.forebay.write(name, "".join(f"{line}\n" for line in lines))


def start_consumer(manager, messages=(), others=None, tables=None, **keys):
    """Run the consumer `c`, which `feed` gives more messages."""
    feed(manager.forebay, messages)
    consumer = {"from": SOURCE, "mode": "payload", "batch": {"ttl": 0}}
    consumer |= {"to": ["changelog:files/lake"]} | keys
    return manager.start(consumers=(others or {}) | {"c": consumer}, **(tables or {}))


def begin_consumer(manager, messages=(), is_started=False, **tables):
    """Open the editor on a new consumer named `in.jsonl`, from that file to a change log."""
    if not is_started:
        add_lines(manager, "files/in.jsonl", messages)
        manager.start(**tables)
    manager.follow("New consumer")
    manager.field("Source connection").select_option("file")
    manager.field("Source file or folder").fill("files/in.jsonl")
    manager.field("Target connection").select_option("changelog")
    manager.field("Target folder").fill("files/lake")
    manager.tab("Advanced")
    manager.field("Batch TTL").fill("100ms")
    manager.tab("Basics")
