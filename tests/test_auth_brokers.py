"""Brokers that validate signed tokens, through expiries and an outage of the issuer."""

import json
from contextlib import closing
from itertools import count

import pytest

from testbed import logins, wait_until
from testbed.brokers.kafka import Kafka
from testbed.brokers.rabbitmq import RabbitMq
from testbed.feed import consume, feed, trouble
from testbed.services.oauth import OAuthKafka, OAuthRabbitMq

RABBITMQ_SCOPE = "rabbitmq.read:*/* rabbitmq.write:*/* rabbitmq.configure:*/*"


def check_connect(forebay, connection):
    forebay.config(connections={"c": connection})
    done = forebay.cli("check", "--connect", expect=None)
    return done.returncode, done.stdout + done.stderr


def ride_out_expiries_and_an_outage(forebay, issuer, broker, connection):
    """`copy` reads and writes the broker, and `c` writes it. Gives the log before the outage."""
    source, copies, fed = broker.create(), broker.create(), broker.create()
    issuer.life_s, numbers = 6, count()
    forebay.env["FOREBAY_LOG"] = "debug"
    quick = {"batch": {"ttl": 0}}
    consumers = {
        "copy": {"from": source.source, "to": [copies.target], **quick},
        "c": {"from": "file:in.jsonl", "to": [fed.target], **quick},
    }
    forebay.write("in.jsonl", "")
    forebay.config(connections={broker.type: connection}, consumers=consumers)
    running = forebay.start()

    def send():
        bodies = [json.dumps({"id": next(numbers)}) for _ in range(5)]
        broker.publish(source, bodies)
        feed(forebay, bodies)
        running.assert_alive()
        return True

    def source_error():
        return json.dumps(forebay.status()["consumers"]["copy"]["source"])

    send()
    forebay.wait_for("copy", delivered=5)
    forebay.wait_for("c", delivered=5)
    for _ in range(3):
        held = issuer.issued[-1]
        wait_until(lambda: send() and not issuer.claims(held), "a token to expire")  # noqa: B023
    calm = running.log

    issuer.outage = 503
    cause = f"the issuer at {issuer.url} answered 503"
    wait_until(lambda: send() and cause in source_error(), "the source to pause")
    wait_until(lambda: send() and cause in json.dumps(forebay.lane("c")), "the lane to pause")
    status, issuer.outage = json.dumps(forebay.status()), None

    send()
    total = next(numbers)
    forebay.wait_for("c", delivered=total, dead_letters=0)
    wait_until(lambda: forebay.lane("copy")["delivered"] >= total, "the copies")
    assert forebay.lane("copy")["dead_letters"] == 0
    ids = [[json.loads(it.body)["id"] for it in broker.drain(q, total)] for q in [copies, fed]]
    assert [sorted(set(each)) for each in ids] == [list(range(total))] * 2
    running.stop()
    issuer.assert_not_in(running.log, status)
    assert " WARN " not in calm and " ERROR " not in calm, calm
    return total, ids


def tell_the_issuers_refusal_from_the_brokers(forebay, issuer, connection, service):
    assert check_connect(forebay, connection)[0] == 0
    for wrong, words in [
        ({"client_secret": "hunter2-wrong"}, f"the issuer at {issuer.url} refused to give a token"),
        ({"audience": "another"}, "refused the token"),
    ]:
        code, said = check_connect(forebay, connection | {"auth": connection["auth"] | wrong})
        assert (code != 0, words in said) == (True, True), said
        assert (f"{service} at" in said) == ("audience" in wrong), said
        issuer.assert_not_in(said)


@pytest.mark.timeout(400)
def test_kafka_validates_tokens_and_each_message_arrives_once(forebay, issuer, start_service):
    settings = start_service(OAuthKafka, issuer).settings
    auth = issuer.oauth(audience="kafka", extensions={"logicalCluster": "lkc-1"})
    connection = {"type": "kafka", "brokers": settings["SASL_PLAINTEXT_BROKERS"], "auth": auth}
    tell_the_issuers_refusal_from_the_brokers(forebay, issuer, connection, "Kafka")

    namespace = settings["SASL_SSL_BROKERS"].replace("127.0.0.1", "localhost")
    hubs = {"namespace": namespace, "auth": issuer.azure(), "tls": {"ca_file": settings["CA_FILE"]}}
    assert check_connect(forebay, {"type": "eventhubs", **hubs})[0] == 0
    assert issuer.asked[-1].fields["scope"] == "https://localhost/.default"

    with closing(Kafka(settings)) as kafka:
        total, ids = ride_out_expiries_and_an_outage(forebay, issuer, kafka, connection)
    assert [len(each) for each in ids] == [total] * 2


@pytest.mark.timeout(400)
def test_rabbitmq_validates_tokens_which_are_renewed_on_the_live_connection(
    forebay, issuer, start_service
):
    service = start_service(OAuthRabbitMq, issuer)
    url = "amqp://" + service.settings["URL"].partition("@")[2]
    auth = issuer.oauth(audience="rabbitmq", scope=RABBITMQ_SCOPE)
    connection = {"type": "rabbitmq", "url": url, "auth": auth}
    tell_the_issuers_refusal_from_the_brokers(forebay, issuer, connection, "RabbitMQ")
    with closing(RabbitMq(service.settings)) as rabbitmq:
        ride_out_expiries_and_an_outage(forebay, issuer, rabbitmq, connection)
    assert service.log.read_text().count("updated secret") >= 3 * 3


@pytest.mark.parametrize("has_certificate", [True, False])
def test_solace_logs_in_by_a_client_certificate_if_there_is_no_user(
    forebay, issuer, has_certificate
):
    files = issuer.certificates
    client = {"cert_file": str(files.client_cert), "key_file": str(files.client_key)}
    with logins.noting(logins.amqp, files) as (port, noted):
        tls = issuer.tls | (client if has_certificate else {})
        check_connect(forebay, {"type": "solace", "url": f"amqps://localhost:{port}", "tls": tls})
    assert ("EXTERNAL" if has_certificate else "ANONYMOUS") in noted[0]


def entra_namespace(servicebus, issuer):
    stand_in = servicebus.stand_in
    stand_in.namespace.entra = issuer.claims
    place = {"namespace": f"localhost:{stand_in.tls_port}", "auth": issuer.azure()}
    return {"type": "servicebus", **place, "tls": {"ca_file": servicebus.settings["CA_FILE"]}}


def test_service_bus_is_given_each_new_token_of_entra(forebay, issuer, servicebus):
    queue, issuer.life_s = servicebus.create(), 4
    connections = {"servicebus": entra_namespace(servicebus, issuer)}
    consume(forebay, queue.target, connections=connections, batch={"ttl": 0})
    running = forebay.start()
    for number in range(1, 3):
        feed(forebay, [{"id": number}])
        forebay.wait_for("c", delivered=number)
        wait_until(lambda: not issuer.claims(issuer.issued[0]), "the first token to expire")
    assert " WARN " not in running.log
    issuer.outage = 503
    wait_until(lambda: not issuer.claims(issuer.issued[-1]), "the last token to expire")
    feed(forebay, [{"id": 3}])
    trouble(forebay, f"the issuer at {issuer.url} answered 503")
    issuer.outage = None
    forebay.wait_for("c", delivered=3, dead_letters=0)
    servicebus.stand_in.namespace.entra = None
    assert [json.loads(it.body)["id"] for it in servicebus.drain(queue, 3)] == [1, 2, 3]


def test_a_namespace_with_keys_turned_off_says_to_use_entra(forebay, issuer, servicebus):
    entra_namespace(servicebus, issuer)
    code, said = check_connect(forebay, servicebus.connection())
    assert code != 0 and "has keys turned off" in said and "clock" not in said
    assert 'auth = { type = "azure" }' in said
