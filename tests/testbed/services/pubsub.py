"""Google's Pub/Sub emulator. It keeps nothing across a restart."""

import os
import shutil
from pathlib import Path

from testbed.host import LOOPBACK, MissingToolError, free_port, is_listening
from testbed.services.base import Service, java


def find_emulator() -> Path:
    if jar := os.environ.get("FOREBAY_PUBSUB_EMULATOR_JAR"):
        return Path(jar)
    sdks = [Path("/usr/lib/google-cloud-sdk")]
    if gcloud := shutil.which("gcloud"):
        sdks.append(Path(gcloud).resolve().parents[1])
    for sdk in sdks:
        for found in sdk.glob("platform/pubsub-emulator/lib/*-all.jar"):
            return found
    raise MissingToolError(
        "Google's Pub/Sub emulator was not found: install the package "
        "google-cloud-cli-pubsub-emulator, or set FOREBAY_PUBSUB_EMULATOR_JAR"
    )


class PubSubService(Service):
    name = "pubsub"

    def prepare(self) -> dict[str, str]:
        self.jar = find_emulator()
        self.port = free_port()
        return {"ENDPOINT": f"http://{LOOPBACK}:{self.port}", "PROJECT": "forebay-test"}

    def launch(self) -> None:
        self.spawn([*java("1g"), "-jar", self.jar, f"--host={LOOPBACK}", f"--port={self.port}"])

    def is_ready(self) -> bool:
        return is_listening(self.port)
