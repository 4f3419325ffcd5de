"""The other side of each connector: the vendor's own client behind one small interface."""

from testbed.brokers.base import Broker, Message, Queue

__all__ = ["Broker", "Message", "Queue"]
