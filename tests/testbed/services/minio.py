"""MinIO, a real S3 server. It checks signatures, and honours conditional writes."""

from urllib.request import ProxyHandler, build_opener

from testbed import conda
from testbed.host import LOOPBACK, free_port
from testbed.services.base import Service


class MinioService(Service):
    name = "minio"

    def prepare(self) -> dict[str, str]:
        self.program = conda.program("minio-server", "2025.01.20.14.49.07", "minio")
        self.port = free_port()
        return {
            "ENDPOINT": f"http://{LOOPBACK}:{self.port}",
            "REGION": "us-east-1",
            "ACCESS_KEY_ID": "forebay",
            "SECRET_ACCESS_KEY": "minio-test-secret",
        }

    def launch(self) -> None:
        env = {
            "MINIO_ROOT_USER": self.settings["ACCESS_KEY_ID"],
            "MINIO_ROOT_PASSWORD": self.settings["SECRET_ACCESS_KEY"],
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
            # It would refuse a folder on the system's own disk.
            "MINIO_CI_CD": "on",
        }
        place = ["--address", f"{LOOPBACK}:{self.port}", "--certs-dir", "certificates"]
        self.spawn([self.program, "server", "--quiet", *place, "data"], env)

    def is_ready(self) -> bool:
        url = f"{self.settings['ENDPOINT']}/minio/health/cluster"
        try:
            build_opener(ProxyHandler({})).open(url, timeout=5).close()
        except OSError:
            return False
        return True
