"""SQS through boto3, served by moto. A message's key is its group id."""

from functools import cached_property
from typing import Any

from testbed import aws
from testbed.brokers.base import Broker, Message, Queue, Traits, text_if_possible
from testbed.host import unique
from testbed.proxy import Proxy


class Sqs(Broker):
    type = "sqs"
    service_name = "moto"
    url_setting = "ENDPOINT"
    traits = Traits(
        1 << 20,
        text_only=True,
        keys=False,
        ordered={"fifo": True},
        short_lease={"VisibilityTimeout": 4},
        short_lease_s=4,
    )
    live_settings = {
        "ENDPOINT": "https://sqs.REGION.amazonaws.com",
        "REGION": "the queues' region",
        "ACCESS_KEY_ID": "of a user who may send, receive, delete and read attributes",
        "SECRET_ACCESS_KEY": "that user's key",
    }

    def connection(self, via: Proxy | None = None) -> dict[str, Any]:
        return {"type": self.type, "endpoint": self.url_via(via), **aws.credentials(self.settings)}

    @cached_property
    def client(self) -> Any:
        return aws.client("sqs", self.settings)

    def queue_url(self, queue: Queue) -> str:
        return str(self.client.get_queue_url(QueueName=queue.name)["QueueUrl"])

    def create(self, name: str | None = None, *, fifo: bool = False, **attributes: object) -> Queue:
        """A queue, with attributes such as `VisibilityTimeout=2`."""
        queue = self._queue(name or unique("q") + (".fifo" if fifo else ""))
        texts = {key: str(value) for key, value in attributes.items()}
        kind = {"FifoQueue": "true"} if fifo else {}
        self.client.create_queue(QueueName=queue.name, Attributes=kind | texts)
        return queue

    def delete(self, queue: Queue) -> None:
        self.client.delete_queue(QueueUrl=self.queue_url(queue))

    def send(self, queue: Queue, messages: list[Message]) -> None:
        url = self.queue_url(queue)
        entries = [_entry(message, fifo=queue.name.endswith(".fifo")) for message in messages]
        step = 1 if any(len(message.body or b"") > 20_000 for message in messages) else 10
        for start in range(0, len(entries), step):
            reply = self.client.send_message_batch(QueueUrl=url, Entries=entries[start:][:step])
            assert not reply.get("Failed"), reply["Failed"]

    def receive(self, queue: Queue) -> list[Message]:
        url = self.queue_url(queue)
        received = self.client.receive_message(
            QueueUrl=url,
            MaxNumberOfMessages=10,
            MessageAttributeNames=["All"],
            MessageSystemAttributeNames=["All"],
        ).get("Messages", [])
        if received:
            handles = [{"Id": unique(), "ReceiptHandle": m["ReceiptHandle"]} for m in received]
            self.client.delete_message_batch(QueueUrl=url, Entries=handles)
        return [_message(each) for each in received]

    def count(self, queue: Queue) -> int:
        name = "ApproximateNumberOfMessages"
        url = self.queue_url(queue)
        reply = self.client.get_queue_attributes(QueueUrl=url, AttributeNames=[name])
        return int(reply["Attributes"][name])


def _entry(message: Message, *, fifo: bool) -> dict[str, Any]:
    attributes = {
        name: {"DataType": "Binary", "BinaryValue": value}
        if isinstance(value, bytes)
        else {"DataType": "String", "StringValue": value}
        for name, value in message.headers.items()
    }
    body = (message.body or b"").decode()
    entry: dict[str, Any] = {"Id": unique(), "MessageBody": body, "MessageAttributes": attributes}
    if fifo:
        entry["MessageDeduplicationId"] = unique()
    if fifo or message.key:
        entry["MessageGroupId"] = text_if_possible(message.key) or "default"
    return entry


def _message(received: dict[str, Any]) -> Message:
    headers = {
        name: value.get("StringValue", value.get("BinaryValue"))
        for name, value in received.get("MessageAttributes", {}).items()
    }
    key = received["Attributes"].get("MessageGroupId")
    return Message(received["Body"].encode(), key, headers, received)
