"""boto3 clients that reach a server of the test bed and nothing else."""

from collections.abc import Mapping
from typing import Any

import boto3


def client(service: str, settings: Mapping[str, str]) -> Any:
    return boto3.client(
        service,
        endpoint_url=settings["ENDPOINT"],
        region_name=settings["REGION"],
        aws_access_key_id=settings["ACCESS_KEY_ID"],
        aws_secret_access_key=settings["SECRET_ACCESS_KEY"],
    )


def credentials(settings: Mapping[str, str]) -> dict[str, str]:
    """The same account, in the words of Forebay's config."""
    return {key.lower(): settings[key] for key in ["REGION", "ACCESS_KEY_ID", "SECRET_ACCESS_KEY"]}
