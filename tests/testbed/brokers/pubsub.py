"""Pub/Sub through Google's client. A message's key is its ordering key."""

from contextlib import suppress
from functools import cached_property
from typing import Any

import grpc
from google.api_core.exceptions import NotFound
from google.pubsub_v1 import PublisherClient, SchemaServiceClient, SubscriberClient
from google.pubsub_v1.services.publisher.transports import PublisherGrpcTransport
from google.pubsub_v1.services.schema_service.transports import SchemaServiceGrpcTransport
from google.pubsub_v1.services.subscriber.transports import SubscriberGrpcTransport

from testbed.brokers.base import Broker, Message, Queue, Traits
from testbed.grpc_proxy import GrpcProxy
from testbed.host import unique
from testbed.proxy import Proxy
from testbed.waiting import PATIENCE_S


class PubSub(Broker):
    type = service_name = "pubsub"
    url_setting = "ENDPOINT"
    traits = Traits(
        9_990_000, ordered=None, short_lease={"ack_deadline_seconds": 10}, short_lease_s=10
    )

    def connection(self, via: Proxy | None = None) -> dict[str, Any]:
        project = self.settings["PROJECT"]
        return {"type": self.type, "project": project, "endpoint": self.url_via(via)}

    def proxy(self) -> Proxy:
        return self.cleanup.enter_context(GrpcProxy(self.url))

    @cached_property
    def _channel(self) -> Any:
        # Given a channel, the clients look for no credentials.
        options = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]
        channel = grpc.insecure_channel(self.url.removeprefix("http://"), options)
        return self.cleanup.enter_context(channel)

    @cached_property
    def publisher(self) -> Any:
        return PublisherClient(transport=PublisherGrpcTransport(channel=self._channel))

    @cached_property
    def subscriber(self) -> Any:
        return SubscriberClient(transport=SubscriberGrpcTransport(channel=self._channel))

    @cached_property
    def schemas(self) -> Any:
        return SchemaServiceClient(transport=SchemaServiceGrpcTransport(channel=self._channel))

    def topic_path(self, queue: Queue) -> str:
        return f"projects/{self.settings['PROJECT']}/topics/{queue.name}"

    def subscription_path(self, queue: Queue) -> str:
        return f"projects/{self.settings['PROJECT']}/subscriptions/{queue.name}-sub"

    def create(
        self, name: str | None = None, *, schema_settings: object = None, **subscription: Any
    ) -> Queue:
        """A topic and its subscription, which takes fields such as `ack_deadline_seconds`."""
        name = name or unique("q")
        queue = Queue(name, f"{self.type}:{name}-sub", f"{self.type}:{name}")
        self.publisher.create_topic(
            request={"name": self.topic_path(queue), "schema_settings": schema_settings}
        )
        paths = {"name": self.subscription_path(queue), "topic": self.topic_path(queue)}
        self.subscriber.create_subscription(request=paths | subscription)
        if not self._private:
            self.cleanup.callback(self.delete, queue)
        return queue

    def delete(self, queue: Queue) -> None:
        with suppress(NotFound):
            self.subscriber.delete_subscription(subscription=self.subscription_path(queue))
        with suppress(NotFound):
            self.publisher.delete_topic(topic=self.topic_path(queue))

    def send(self, queue: Queue, messages: list[Message]) -> None:
        # A request holds one ordering key, and at most 1,000 messages and 10 MB.
        requests: list[list[dict[str, Any]]] = []
        room = 0
        for message in messages:
            body, key = message.body or b"", message.key or ""
            last = requests[-1] if requests else []
            if not last or len(last) == 1000 or len(body) > room or last[0]["ordering_key"] != key:
                requests.append([])
                room = 3_000_000
            requests[-1].append({"data": body, "ordering_key": key, "attributes": message.headers})
            room -= len(body)
        for batch in requests:
            self.publisher.publish(topic=self.topic_path(queue), messages=batch, timeout=PATIENCE_S)

    def _pull(self, queue: Queue) -> list[Any]:
        subscription = self.subscription_path(queue)
        request = {"subscription": subscription, "max_messages": 1000, "return_immediately": True}
        return list(self.subscriber.pull(request=request, timeout=PATIENCE_S).received_messages)

    def receive(self, queue: Queue) -> list[Message]:
        pulled = self._pull(queue)
        if pulled:
            ids = [each.ack_id for each in pulled]
            self.subscriber.acknowledge(subscription=self.subscription_path(queue), ack_ids=ids)
        messages = [each.message for each in pulled]
        return [Message(m.data, m.ordering_key or None, dict(m.attributes), m) for m in messages]

    def count(self, queue: Queue) -> int:
        """The emulator reports no backlog, so this pulls the messages and hands them back."""
        pulls = list(iter(lambda: self._pull(queue), []))
        for pulled in pulls:
            self.subscriber.modify_ack_deadline(
                subscription=self.subscription_path(queue),
                ack_ids=[each.ack_id for each in pulled],
                ack_deadline_seconds=0,
            )
        return len({each.message.message_id for pulled in pulls for each in pulled})
