"""SeaweedFS: S3 with table buckets, and an Iceberg REST catalog that checks SigV4."""

import json
import subprocess

from testbed import conda
from testbed.host import LOOPBACK, free_port, is_listening
from testbed.services.base import Service

#: The table bucket that its catalog takes when a path names none.
BUCKET = "warehouse"


class SeaweedFsService(Service):
    name = "seaweedfs"

    def prepare(self) -> dict[str, str]:
        self.program = conda.program("seaweedfs", "4.18", "weed")
        parts = ["master", "volume", "filer", "s3"]
        names = [f"{part}.port{end}" for part in parts for end in ["", ".grpc"]]
        self.ports = {name: free_port() for name in [*names, "s3.port.iceberg"]}
        keys = {"accessKey": "forebay", "secretKey": "seaweed-test-secret"}
        user = {"name": "forebay", "credentials": [keys], "actions": ["Admin", "Read", "Write"]}
        (self.folder / "users.json").write_text(json.dumps({"identities": [user]}))
        # Without this its catalog lets in a request whose signature is wrong.
        sts = {"tokenDuration": "1h", "maxSessionLength": "1h", "issuer": "test"}
        iam = {"policy": {"defaultEffect": "Deny"}, "sts": sts | {"signingKey": "A" * 44}}
        (self.folder / "iam.json").write_text(json.dumps(iam))
        return {
            "URL": f"http://{LOOPBACK}:{self.ports['s3.port.iceberg']}",
            "ENDPOINT": f"http://{LOOPBACK}:{self.ports['s3.port']}",
            "REGION": "us-east-1",
            "ACCESS_KEY_ID": keys["accessKey"],
            "SECRET_ACCESS_KEY": keys["secretKey"],
        }

    def launch(self) -> None:
        flags = {
            "ip": LOOPBACK,
            "dir": self.folder,
            "s3.config": "users.json",
            "s3.iam.config": "iam.json",
            "s3.localSocket": self.folder / "s3.sock",
            "filer.localSocket": self.folder / "filer.sock",
            "master.volumeSizeLimitMB": 16,
            "volume.max": 32,
            **self.ports,
        }
        self.spawn([self.program, "server", "-s3", *(f"-{k}={v}" for k, v in flags.items())])

    def is_ready(self) -> bool:
        return is_listening(self.ports["s3.port.iceberg"]) and self._has_bucket()

    def _has_bucket(self) -> bool:
        master = f"-master={LOOPBACK}:{self.ports['master.port']}.{self.ports['master.port.grpc']}"
        account = "-account 000000000000"
        script = (
            f"s3tables.bucket -create -name {BUCKET} {account}\ns3tables.bucket -list {account}"
        )
        command = [str(self.program), "shell", master]
        done = subprocess.run(command, input=script, text=True, capture_output=True, timeout=60)
        return f"bucket/{BUCKET}" in done.stdout
