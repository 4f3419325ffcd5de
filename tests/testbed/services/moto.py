"""moto, a stand-in for SQS and SNS. It is slow, checks no credentials and keeps nothing."""

import sys

from testbed.host import LOOPBACK, free_port, is_listening
from testbed.services.base import Service


class MotoService(Service):
    name = "moto"

    def prepare(self) -> dict[str, str]:
        self.port = free_port()
        return {
            "ENDPOINT": f"http://{LOOPBACK}:{self.port}",
            "REGION": "us-east-1",
            "ACCESS_KEY_ID": "testing",
            "SECRET_ACCESS_KEY": "moto-test-secret",
        }

    def launch(self) -> None:
        self.spawn([sys.executable, "-m", "moto.server", "-H", LOOPBACK, "-p", str(self.port)])

    def is_ready(self) -> bool:
        return is_listening(self.port)
