"""A stand-in for Azure Service Bus, on Apache Qpid Proton.

It follows Microsoft's protocol guide and the source of Microsoft's Python client, and
tests/test_servicebus_stand_in.py runs that client against it. It has no transactions, rules,
scheduling, deferral, expiry of messages or SASL PLAIN.
"""

from testbed.servicebus.server import StandIn

__all__ = ["StandIn"]
