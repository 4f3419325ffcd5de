"""Microsoft's own client against the Service Bus stand-in. Forebay takes no part."""

import time
from datetime import UTC, datetime

import pytest
from azure.core.credentials import AccessToken
from azure.servicebus import (
    NEXT_AVAILABLE_SESSION,
    ServiceBusClient,
    ServiceBusMessage,
    TransportType,
)
from azure.servicebus import exceptions as errors
from azure.servicebus._pyamqp.utils import generate_sas_token

from testbed import Message, wait_until
from testbed.brokers.eventhubs import with_key
from testbed.servicebus.namespace import KEY, KEY_NAME
from testbed.servicebus.tokens import Policy


def impatient(connection_string, **options):
    return ServiceBusClient.from_connection_string(connection_string, retry_total=0, **options)


def send(client, queue, message="x"):
    with client, client.get_queue_sender(queue.name) as sender:
        sender.send_messages(ServiceBusMessage(message) if isinstance(message, str) else message)


def signed(servicebus, path, life_s=60):
    """A connection string that holds a ready signature."""
    token = generate_sas_token(f"{servicebus.url}{path}", KEY_NAME, KEY, time.time() + life_s)
    return f"Endpoint={servicebus.url};SharedAccessSignature={token};UseDevelopmentEmulator=true"


def take(receiver):
    return wait_until(lambda: receiver.receive_messages(1, 1), "a message")[0]


def test_a_batch_arrives_as_its_messages_numbered_in_order(servicebus):
    queue = servicebus.create()
    servicebus.publish(queue, ["a", "b", "c"])
    assert servicebus.stand_in.namespace.calls["send"] == 1
    received = [(m.body, m.native.sequence_number) for m in servicebus.drain(queue, 3)]
    assert received == [(b"a", 1), (b"b", 2), (b"c", 3)]


def test_each_subscription_gets_its_own_copy(servicebus):
    queue = servicebus.create(topic=True)
    other = servicebus.stand_in.create(f"{queue.name}/subscriptions/other")
    servicebus.publish(queue, ["news"])
    assert servicebus.drain(queue, 1) == [Message(b"news")]
    assert len(other.messages) == 1


def test_the_tls_listener_serves_the_client(servicebus):
    queue, settings = servicebus.create(), servicebus.stand_in.settings
    # Except for its emulator, the client takes a port only from a custom endpoint.
    client = impatient(
        settings["TLS_CONNECTION_STRING"],
        custom_endpoint_address=f"sb://localhost:{servicebus.stand_in.tls_port}",
        transport_type=TransportType.Amqp,
        connection_verify=settings["CA_FILE"],
    )
    send(client, queue)
    assert servicebus.count(queue) == 1


def test_a_signature_must_have_the_right_key_audience_and_expiry(servicebus):
    queue = servicebus.create()
    for text in [
        with_key(servicebus.connection_string, "wrong"),
        servicebus.connection_string.replace(KEY_NAME, "nobody"),
        signed(servicebus, "another"),
        signed(servicebus, queue.name[:-1]),
    ]:
        with pytest.raises(errors.ServiceBusAuthenticationError):
            send(impatient(text), queue)

    class Expired:
        def get_token(self, *_):
            token = generate_sas_token(servicebus.url, KEY_NAME, KEY, time.time() - 5)
            return AccessToken(token, int(time.time()) + 600)

    host = servicebus.url.removeprefix("sb://").rstrip("/")
    with pytest.raises(errors.ServiceBusAuthenticationError):
        send(ServiceBusClient(host, Expired(), use_tls=False, retry_total=0), queue)
    for path in ["", queue.name]:
        send(impatient(signed(servicebus, path)), queue)
    assert servicebus.count(queue) == 2


def test_a_policy_gives_only_its_rights(servicebus):
    queue = servicebus.create()
    servicebus.stand_in.namespace.policies[KEY_NAME] = Policy(KEY, frozenset({"Listen"}))
    with pytest.raises(errors.ServiceBusAuthorizationError):
        send(impatient(servicebus.connection_string), queue)
    assert servicebus.count(queue) == 0


def test_a_link_is_detached_when_its_token_expires(servicebus):
    queue = servicebus.create()
    servicebus.stand_in.namespace.token_life_s = 3
    with (
        impatient(servicebus.connection_string) as client,
        pytest.raises(errors.ServiceBusAuthorizationError, match="ExpiredToken"),
    ):
        client.get_queue_receiver(queue.name).receive_messages(1, 60)


def test_a_missing_entity_is_refused(servicebus):
    queue = servicebus.create()
    servicebus.delete(queue)
    with pytest.raises(errors.MessagingEntityNotFoundError):
        send(impatient(servicebus.connection_string), queue)


def test_a_lock_hides_a_message_is_renewed_and_once_lost_settles_nothing(servicebus):
    queue = servicebus.create(lock_s=100)
    servicebus.publish(queue, ["x"])
    with servicebus.receiver(queue) as receiver:
        first = take(receiver)
        until = first.locked_until_utc
        assert 0 < (until - datetime.now(UTC)).total_seconds() <= 100
        assert servicebus.receive(queue) == []
        assert receiver.renew_message_lock(first) > until
        servicebus.stand_in.expire_locks()
        for action in [receiver.renew_message_lock, receiver.complete_message]:
            with pytest.raises(errors.MessageLockLostError):
                action(first)
        second = take(receiver)
        assert (first.delivery_count, second.delivery_count, second.sequence_number) == (0, 1, 1)
        receiver.complete_message(second)
    assert servicebus.count(queue) == 0


def test_locks_run_out_by_themselves_until_the_message_is_a_dead_letter(servicebus):
    queue = servicebus.create(lock_s=0.2, max_delivery_count=2)
    servicebus.publish(queue, ["x"])
    with servicebus.receiver(queue) as receiver:
        assert [take(receiver).delivery_count for _ in range(2)] == [0, 1]
        wait_until(lambda: servicebus.stand_in.entity(queue.name).dead_letters)
    assert servicebus.count(queue) == 0


def test_a_peek_is_no_delivery(servicebus):
    queue = servicebus.create()
    servicebus.publish(queue, ["a", "b"])
    with servicebus.receiver(queue) as receiver:
        assert [str(m) for m in receiver.peek_messages(5, sequence_number=2)] == ["b"]
    assert [m.native.delivery_count for m in servicebus.drain(queue, 2)] == [0, 0]


def test_a_session_has_one_receiver_until_its_lock_is_lost(servicebus):
    queue = servicebus.create(sessions=True)
    servicebus.publish(queue, [Message(b"1", "a"), Message(b"2", "b"), Message(b"3", "a")])
    with pytest.raises(errors.ServiceBusError, match="SessionId"):
        send(impatient(servicebus.connection_string), queue)
    with impatient(servicebus.connection_string) as client:
        with pytest.raises(errors.ServiceBusError, match="requires sessions"):
            client.get_queue_receiver(queue.name).receive_messages(1, 60)
        receiver = client.get_queue_receiver(queue.name, session_id=NEXT_AVAILABLE_SESSION)
        assert [str(take(receiver)) for _ in range(2)] == ["1", "3"]
        until = receiver.session.locked_until_utc
        assert receiver.session.session_id == "a" and receiver.session.renew_lock() > until
        with pytest.raises(errors.SessionCannotBeLockedError):
            client.get_queue_receiver(queue.name, session_id="a").receive_messages(1, 60)
        servicebus.stand_in.expire_locks()
        with pytest.raises(errors.SessionLockLostError):
            receiver.receive_messages(1, 60)
    assert [message.body for message in servicebus.drain(queue, 3)] == [b"1", b"3", b"2"]


def test_sizes_are_limited(servicebus):
    queue = servicebus.create()
    large_property = ServiceBusMessage("x", application_properties={"p": "x" * 33_000})
    for message in ["x" * (256 << 10), large_property]:
        with pytest.raises(errors.MessageSizeExceededError):
            send(impatient(servicebus.connection_string), queue, message)
    assert servicebus.count(queue) == 0


def test_a_repeated_message_id_is_dropped_where_the_queue_detects_duplicates(servicebus):
    queue = servicebus.create(duplicate_detection=True)
    for name in "aab":
        send(impatient(servicebus.connection_string), queue, ServiceBusMessage("", message_id=name))
    assert servicebus.count(queue) == 2


def test_the_client_understands_busy_replies_and_forced_detaches(servicebus):
    queue = servicebus.create()
    servicebus.stand_in.refuse("send")
    with pytest.raises(errors.ServiceBusServerBusyError):
        send(impatient(servicebus.connection_string), queue)
    servicebus.publish(queue, ["x"])
    with impatient(servicebus.connection_string) as client:
        receiver = client.get_queue_receiver(queue.name)
        take(receiver)
        servicebus.stand_in.detach_links()
        with pytest.raises(errors.ServiceBusConnectionError):
            receiver.receive_messages(1, 60)
    assert servicebus.drain(queue, 1) == [Message(b"x")]
