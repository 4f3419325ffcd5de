"""Real servers on loopback, each described by `FOREBAY_TEST_<NAME>_*` variables."""

import os

from testbed.services.artemis import ArtemisService
from testbed.services.azurite import AzuriteService
from testbed.services.base import Service
from testbed.services.iceberg import IcebergService
from testbed.services.kafka import KafkaService
from testbed.services.minio import MinioService
from testbed.services.moto import MotoService
from testbed.services.pgbouncer import PgBouncerService
from testbed.services.postgres import PostgresService
from testbed.services.pubsub import PubSubService
from testbed.services.rabbitmq import RabbitMqService

__all__ = ["SERVICES", "Service", "settings_from_environment"]

_KINDS: list[type[Service]] = [
    RabbitMqService,
    PubSubService,
    KafkaService,
    ArtemisService,
    MotoService,
    PostgresService,
    PgBouncerService,
    AzuriteService,
    MinioService,
    IcebergService,
]
SERVICES = {kind.name: kind for kind in _KINDS}


def settings_from_environment(name: str) -> dict[str, str]:
    """The settings of a service that is already running, or nothing."""
    prefix = SERVICES[name].prefix()
    return {
        variable.removeprefix(prefix): value
        for variable, value in os.environ.items()
        if variable.startswith(prefix)
    }
