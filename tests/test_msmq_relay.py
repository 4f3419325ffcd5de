"""The relay's logic, with a folder as its queue and a real inbox."""

import json
import subprocess
from urllib.parse import unquote

import pytest

from testbed import wait_until
from testbed.inbox import INBOX_TOKEN, Inbox


class Relay:
    def __init__(self, forebay, folder, request):
        self.program = forebay.binary.parent / "examples/folder_relay"
        assert self.program.is_file(), "run `cargo build --examples`"
        self.inbox = Inbox(forebay, dedup={"header": "msmq-relay-id"}, max_message_size="1KiB")
        self.queue, self._log, self._request = folder / "queue", folder / "relay.log", request
        self.queue.mkdir()

    def start(self, token=INBOX_TOKEN):
        url = f"http://127.0.0.1:{self.inbox.port}/inbox/hooks"
        with self._log.open("wb") as log:
            process = subprocess.Popen([self.program, self.queue, url, token], stderr=log)
        self._request.addfinalizer(lambda: (process.kill(), process.wait()))
        return process

    def put(self, lookup_id, body, label=""):
        (self.queue / "partial").write_bytes(f"{label}\n".encode() + body)
        (self.queue / "partial").rename(self.queue / str(lookup_id))

    def waiting(self):
        return sorted(path.name for path in self.queue.iterdir())

    def wait_for_log(self, text):
        wait_until(lambda: text in self._log.read_text(), f"{text!r} in the relay's log")
        return self._log.read_text()


@pytest.fixture
def relay(forebay, tmp_path, request):
    return Relay(forebay, tmp_path, request)


def test_messages_wait_for_the_inbox_and_a_repeat_after_a_crash_is_stored_once(forebay, relay):
    label, bodies = " token=ü 100%\r", [b"first", bytes(range(256)), b""]
    for lookup_id, body in enumerate(bodies):
        relay.put(lookup_id, body, label)
    (relay.queue / "locked").touch()
    process = relay.start()
    relay.wait_for_log("cannot reach the inbox")
    relay.inbox.start()
    relay.wait_for_log("the queue is locked")
    process.kill()
    process.wait()
    assert relay.waiting() == ["0", "1", "2", "locked"]

    (relay.queue / "locked").unlink()
    relay.start()
    wait_until(lambda: not relay.waiting(), "an empty queue")
    forebay.wait_for("c", accepted=3, delivered=3)
    assert forebay.status()["consumers"]["c"]["duplicates"] >= 1
    rows = forebay.rows("lake")
    assert [row["body"] for row in rows] == bodies
    assert label in unquote(json.dumps(rows[0]["headers"], default=str))


def test_a_message_stays_until_the_inbox_has_synced_it(relay, slow_disk):
    relay.inbox.start()
    relay.put(1, b"warm")
    relay.start()
    wait_until(lambda: not relay.waiting(), "an empty queue")
    relay.inbox.forebay.wait_for("c", delivered=1)
    slow_disk.stall()
    relay.put(2, b"held")
    slow_disk.wait_until_held()
    assert relay.waiting() == ["2"]
    slow_disk.resume()
    wait_until(lambda: not relay.waiting(), "an empty queue")


def test_a_refused_message_stays_and_the_log_gives_the_remedy_but_not_the_token(relay):
    relay.inbox.start()
    relay.put(1, b"x" * 2000)
    process = relay.start("wrong-token-789")
    assert "wrong-token-789" not in relay.wait_for_log("check FOREBAY_INBOX_TOKEN")
    process.kill()
    relay.start()
    relay.wait_for_log("lookup id 1: raise the consumer's `max_message_size`")
    assert relay.waiting() == ["1"]
