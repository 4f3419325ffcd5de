"""Publish to any broker that Forebay knows, and read Forebay's consumers from Spark.

The native library is loaded by the first `Connection`, so `forebay.spark` works without it.
"""

import importlib
from types import ModuleType

from forebay._builder import Connection, DirectPublisherBuilder, PersistentPublisherBuilder
from forebay._errors import (
    BrokerError,
    ForebayError,
    MessageRejectedError,
    MessageUnsentError,
    PublisherOverflowError,
    PublishError,
    PublisherTerminatedError,
    PublishTimeoutError,
    SettingsError,
    UndeliveredError,
)
from forebay._publisher import DirectPublisher, PersistentPublisher, Receipt
from forebay._values import Counts, HeaderValue, Message

__all__ = [
    "BrokerError",
    "Connection",
    "Counts",
    "DirectPublisher",
    "DirectPublisherBuilder",
    "ForebayError",
    "HeaderValue",
    "Message",
    "MessageRejectedError",
    "MessageUnsentError",
    "PersistentPublisher",
    "PersistentPublisherBuilder",
    "PublishError",
    "PublishTimeoutError",
    "PublisherOverflowError",
    "PublisherTerminatedError",
    "Receipt",
    "SettingsError",
    "UndeliveredError",
]


def __getattr__(name: str) -> ModuleType:
    # On first use, since a program that only publishes has no PySpark.
    if name == "spark":
        return importlib.import_module("forebay.spark")
    raise AttributeError(f"module 'forebay' has no attribute {name!r}")
