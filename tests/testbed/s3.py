"""S3 through boto3, served by MinIO."""

from functools import cached_property
from pathlib import Path
from typing import Any

from testbed import aws
from testbed.endpoint import Endpoint
from testbed.host import unique
from testbed.proxy import Proxy


class S3(Endpoint):
    service_name = "minio"
    url_setting = "ENDPOINT"

    @cached_property
    def client(self) -> Any:
        return aws.client("s3", self.settings)

    @cached_property
    def bucket(self) -> str:
        """This test's own bucket."""
        name = unique("bucket")
        self.client.create_bucket(Bucket=name)
        return name

    def connection(self, via: Proxy | None = None) -> dict[str, Any]:
        place = {"endpoint": self.url_via(via), "allow_http": "true"}
        options = place | aws.credentials(self.settings)
        return {"type": "store", "url": f"s3://{self.bucket}", "options": options}

    def keys(self) -> list[str]:
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.bucket)
        return [entry["Key"] for page in pages for entry in page.get("Contents", [])]

    def download(self, folder: Path) -> Path:
        """Copy the bucket into `folder`, for `read_changelog`."""
        for key in self.keys():
            (folder / key).parent.mkdir(parents=True, exist_ok=True)
            body = self.client.get_object(Bucket=self.bucket, Key=key)["Body"]
            (folder / key).write_bytes(body.read())
        return folder
