"""Forebay as the sending end of SRMP, with a stand-in for the receiving queue manager."""

import json
import ssl

import pytest

from testbed import wait_until
from testbed.certificates import make_certificates
from testbed.host import free_port
from testbed.srmp.manager import ORDER_QUEUE, LocalQueue, QueueManager, post
from testbed.srmp.writing import Request, in_stream, new_stream

LINES = [str(number).encode() for number in range(5)]


@pytest.fixture
def machine():
    manager = QueueManager()
    manager.queues |= {"private$/plain": LocalQueue(), "private$/tx": LocalQueue(True)}
    yield manager
    manager.stop()
    assert manager.broken_rules == []


def deliver(forebay, machine, queue, connection=None, **options):
    """Writes a config that takes `LINES` to a queue of the machine."""
    forebay.write("in/1.jsonl", b"\n".join(LINES) + b"\n")
    table = connection or {"url": machine.url, "listen": "127.0.0.1:0"}
    target = {"address": f"q:private$/{queue}", **options}
    forebay.config(
        connections={"q": {"type": "msmq", **table}},
        consumers={"c": {"from": "file:in", "to": [target]}},
    )


def bodies(machine, queue):
    return [message.body for message in machine.queues[f"private$/{queue}"].messages]


def wait_for_trouble(forebay, text):
    wait_until(lambda: text in (forebay.lane("c").get("error") or {}).get("message", ""), text)


def test_a_transactional_queue_is_recognised_and_gets_a_stream(forebay, machine):
    deliver(forebay, machine, "tx")
    forebay.cli("check", "--connect")
    done = forebay.cli("publish", "q:private$/tx", stdin=b"\n".join(LINES))
    assert done.stdout == "5 sent, 0 rejected, 0 unsent\n"
    assert bodies(machine, "tx") == LINES


def test_a_stream_is_delivered_only_by_its_receipt_and_repeats_keep_their_ids(forebay, machine):
    machine.loses_receipts = True
    deliver(forebay, machine, "tx", receipt_timeout="1s", delivery_receipts=False)
    forebay.start()
    wait_for_trouble(forebay, "sent no receipt for the queue private$/tx")
    forebay.wait_for("c", delivered=0, pending=5)
    machine.stop()
    machine.start()
    machine.loses_receipts = False
    forebay.wait_for("c", delivered=5)
    assert sum(request.body == b"0" for request in machine.requests) > 1
    assert bodies(machine, "tx") == LINES


def test_a_message_that_met_a_full_machine_arrives_after_a_crash(forebay, machine):
    machine.refusals[:] = [500] * 1000
    deliver(forebay, machine, "tx")
    running = forebay.start()
    wait_for_trouble(forebay, "answered 500")
    running.kill()
    machine.refusals.clear()
    forebay.start()
    forebay.wait_for("c", delivered=5)
    assert bodies(machine, "tx") == LINES


def test_a_new_stream_starts_once_the_last_is_confirmed(forebay, machine):
    deliver(forebay, machine, "tx")
    forebay.start()
    forebay.wait_for("c", delivered=5)
    forebay.write("in/2.jsonl", "later\n")
    forebay.wait_for("c", delivered=6)
    *_, earlier, later = machine.queues["private$/tx"].messages
    assert later["stream/current"] == "1"
    assert later["stream/streamId"] != earlier["stream/streamId"]


@pytest.mark.parametrize("queue", ["plain", "tx"])
def test_a_queue_that_discards_in_silence_pauses_the_lane(forebay, machine, queue):
    machine.queues[f"private$/{queue}"].discards = True
    deliver(forebay, machine, queue, receipt_timeout="1s")
    forebay.start()
    wait_until(lambda: (lane := forebay.lane("c")).get("error") or lane["delivered"])
    assert forebay.lane("c")["delivered"] == 0
    wait_for_trouble(forebay, "the queue has room")
    assert {request.body for request in machine.requests if request.body} == {LINES[0]}
    machine.queues[f"private$/{queue}"].discards = False
    forebay.wait_for("c", delivered=5)
    assert set(bodies(machine, queue)) == set(LINES)


def test_a_lane_whose_receipts_have_no_way_back_sends_nothing_until_that_is_chosen(
    forebay, machine
):
    machine.queues["private$/plain"].discards = True
    deliver(forebay, machine, "plain", {"url": machine.url})
    running = forebay.start()
    wait_for_trouble(forebay, "Give the connection `listen`")
    forebay.wait_for("c", delivered=0, pending=5)
    running.stop()
    machine.queues["private$/plain"].discards = False
    deliver(forebay, machine, "plain", {"url": machine.url}, delivery_receipts=False)
    (forebay.dir / "in/1.jsonl").unlink()
    forebay.run_until_idle()
    assert bodies(machine, "plain") == LINES


def test_a_persistent_publisher_needs_a_way_back_and_a_direct_one_does_not(forebay, machine):
    deliver(forebay, machine, "plain", {"url": machine.url})
    done = forebay.cli("publish", "q:private$/plain", stdin="durable", expect=1)
    assert "Give the connection `listen`" in done.stderr
    forebay.cli("publish", "q:private$/plain", "--direct", stdin="express")
    assert bodies(machine, "plain") == [b"express"]


def test_a_publisher_beside_a_node_counts_no_discarded_message_as_sent(forebay, machine):
    deliver(forebay, machine, "plain", {"url": machine.url, "listen": f"127.0.0.1:{free_port()}"})
    forebay.start()
    forebay.wait_for("c", delivered=5)
    assert forebay.cli("publish", "q:private$/plain", stdin="kept").stdout.startswith("1 sent")
    machine.queues["private$/plain"].discards = True
    done = forebay.cli("publish", "q:private$/plain", "--timeout", "1s", stdin="lost", expect=1)
    assert done.stdout == "0 sent, 0 rejected, 1 unsent\n"


def test_a_publishers_ids_are_counted_and_no_run_repeats_anothers(forebay, machine):
    deliver(forebay, machine, "plain")
    for _ in range(2):
        forebay.cli("publish", "q:private$/plain", stdin=b"\n".join(LINES))
    ids = [message["path/id"].split("@") for message in machine.queues["private$/plain"].messages]
    assert [number for number, _ in ids] == [f"uuid:{number}" for number in range(1, 6)] * 2
    assert (len({guid for _, guid in ids}), machine.known_ids) == (2, 0)


def test_a_server_that_asks_for_a_certificate_too_late_is_explained(request, forebay, tmp_path):
    files = make_certificates(tmp_path / "tls")
    serving = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=files.ca)
    serving.load_cert_chain(files.server_cert, files.server_key)
    serving.verify_mode, serving.post_handshake_auth = ssl.CERT_REQUIRED, True
    machine = QueueManager(serving)
    request.addfinalizer(machine.stop)
    machine.asks_for_certificates_late = True
    tls = {"ca_file": files.ca, "cert_file": files.client_cert, "key_file": files.client_key}
    connection = {"url": machine.url, "tls": {key: str(path) for key, path in tls.items()}}
    deliver(forebay, machine, "plain", connection)
    assert "clientcertnegotiation=enable" in forebay.cli("check", "--connect", expect=1).stdout


@pytest.mark.parametrize("queue", ["plain", "tx"])
def test_a_500_is_tried_again_and_a_message_that_alone_is_refused_is_a_dead_letter(
    forebay, machine, queue
):
    machine.refusals[:] = [500, 400, 400]
    deliver(forebay, machine, queue)
    forebay.start()
    forebay.wait_for("c", delivered=4, dead_letters=1)
    assert bodies(machine, queue) == LINES[1:]
    assert "answered 400" in forebay.cli("dead-letters", "list", "c", "--json").stdout


def test_only_a_persistent_publisher_sends_durable_messages(forebay, machine):
    deliver(forebay, machine, "plain")
    forebay.cli("publish", "q:private$/plain", "--direct", stdin="express")
    forebay.cli("publish", "q:private$/plain", stdin="durable")
    assert bodies(machine, "plain") == [b"express", b"durable"]
    machine.stop()
    machine.start()
    assert bodies(machine, "plain") == [b"durable"]


def test_a_check_names_a_wrong_kind_of_queue_and_receipts_with_no_way_back(forebay, machine):
    def failure():
        done = forebay.cli("check", "--connect", "--json", expect=1)
        return json.loads(done.stdout)["tests"][-1]["error"]

    deliver(forebay, machine, "plain", transactional=True)
    assert "`transactional` option matches" in failure()
    deliver(forebay, machine, "tx", {"url": machine.url})
    assert "receipts have no way back" in failure()
    assert bodies(machine, "plain") + bodies(machine, "tx") == []


def test_without_probes_only_the_messages_are_posted(forebay, machine):
    deliver(forebay, machine, "tx", probe=False, transactional=True)
    forebay.cli("check", "--connect")
    forebay.run_until_idle()
    assert [request.body for request in machine.requests] == LINES


def test_https_with_client_certificates_works_both_ways_and_refuses_strangers(
    request, forebay, tmp_path
):
    files = make_certificates(tmp_path / "tls")
    serving = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=files.ca)
    serving.load_cert_chain(files.server_cert, files.server_key)
    serving.verify_mode = ssl.CERT_REQUIRED
    machine = QueueManager(serving)
    request.addfinalizer(machine.stop)
    machine.client_tls, stranger = (ssl.create_default_context(cafile=files.ca) for _ in range(2))
    machine.client_tls.load_cert_chain(files.client_cert, files.client_key)
    machine.queues["private$/tx"] = LocalQueue(True)

    listen = f"127.0.0.1:{free_port()}"
    client = {"ca_file": files.ca, "cert_file": files.client_cert, "key_file": files.client_key}
    server = {"cert_file": files.server_cert, "key_file": files.server_key}
    table = {
        "type": "msmq",
        "url": machine.url,
        "tls": {key: str(path) for key, path in client.items()},
        "listen": listen,
        "listen_tls": {
            key: str(path) for key, path in (server | {"client_ca_file": files.ca}).items()
        },
        "receipt_hosts": [f"127.0.0.1:{machine.port}"],
    }
    consumers = {"c": {"from": "q:private$/in", "to": ["q:private$/tx"]}}
    forebay.config(connections={"q": table | {"tls": {}}}, consumers=consumers)
    tests = json.loads(forebay.cli("check", "--connect", "--json", expect=1).stdout)["tests"]
    assert [test["cause"] for test in tests] == ["tls", None, "tls"]

    forebay.config(connections={"q": table}, consumers=consumers)
    forebay.start().wait_for_log("listening to")
    url = f"https://{listen}/msmq/private$/in"
    assert post(url, Request(url, b"stranger").wire(), stranger) == 0
    first = in_stream(new_stream(), 1, 0, machine.url_of(ORDER_QUEUE))
    assert post(url, Request(url, b"known", header=first).wire(), machine.client_tls) == 200
    forebay.wait_for("c", accepted=1, delivered=1)
    wait_until(lambda: machine.queues[ORDER_QUEUE].messages, "Forebay's receipt")
    assert bodies(machine, "tx") == [b"known"]
