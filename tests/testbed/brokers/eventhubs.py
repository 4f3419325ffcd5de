"""Event Hubs through its Kafka endpoint. Apache Kafka, with the same login, stands in for it."""

import re
from typing import Any
from urllib.parse import urlsplit

from testbed.brokers.base import Traits
from testbed.brokers.kafka import Kafka
from testbed.host import LOOPBACK
from testbed.proxy import Proxy

KAFKA_PORT = 9093


class EventHubs(Kafka):
    type = "eventhubs"
    url_setting = "CONNECTION_STRING"
    proxy_setting = "SASL_SSL_PROXY_PORTS"
    traits = Traits(999_800, peek_is_a_delivery=False, durable=True)
    live_settings = {"CONNECTION_STRING": "the namespace's, with Listen and Send"}

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.connection_string = self.url
        endpoint = urlsplit(self.url.partition("Endpoint=")[2].partition(";")[0])
        self.url = f"{endpoint.hostname}:{endpoint.port or KAFKA_PORT}"

    def connection(self, via: Proxy | None = None) -> dict[str, Any]:
        text = self.connection_string
        if via:
            text = text.replace(self.url, f"{LOOPBACK}:{via.port}")
        tls = {"ca_file": self.settings.get("CA_FILE")}
        return {"type": self.type, "connection_string": text, "tls": tls}

    def connection_with_password(self, password: str) -> dict[str, Any]:
        return self.connection() | {"connection_string": with_key(self.connection_string, password)}

    def producer_config(self) -> dict[str, Any]:
        return {"enable.idempotence": False, "max.in.flight": 1}

    def client_config(self) -> dict[str, Any]:
        ca_file = self.settings.get("CA_FILE")
        return super().client_config() | {
            "security.protocol": "SASL_SSL",
            "sasl.mechanism": "PLAIN",
            "sasl.username": "$ConnectionString",
            "sasl.password": self.connection_string,
            "message.max.bytes": 1_000_000,
            **({"ssl.ca.location": ca_file} if ca_file else {}),
        }


def with_key(connection_string: str, key: str) -> str:
    return re.sub("SharedAccessKey=[^;]*", f"SharedAccessKey={key}", connection_string)
