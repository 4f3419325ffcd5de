"""Shared access signatures and Entra's tokens, as they are put to the `$cbs` node."""

import base64
import hmac
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote_plus, urlsplit

from testbed.servicebus.refusal import Refusal

HOSTS = ("127.0.0.1", "localhost")
PREFIX = "SharedAccessSignature "


@dataclass(frozen=True)
class Policy:
    key: str
    rights: frozenset[str] = frozenset({"Listen", "Send"})


@dataclass(frozen=True)
class Grant:
    """Rights to `path` and all below it."""

    path: str
    rights: frozenset[str]
    expires_at: float


def path_of(address: str) -> str:
    """An address may be a URI or a path, and its case does not count."""
    return (urlsplit(address).path if "://" in address else address).strip("/").lower()


def covers(outer: str, inner: str) -> bool:
    return not outer or inner == outer or inner.startswith(f"{outer}/")


def verify_entra(claims: Mapping[str, Any] | None, kind: str, audience: str) -> Grant:
    if kind != "jwt":
        why = (
            "LocalAuthDisabled: Authorization failed because SAS authentication has been disabled."
        )
    elif not claims or claims["aud"].rstrip("/") != "https://servicebus.azure.net":
        why = "InvalidToken: the token is expired, or for another resource."
    else:
        return Grant(path_of(audience), frozenset({"Listen", "Send"}), claims["exp"])
    raise Refusal("com.microsoft:auth-failed", why)


def verify(token: object, audience: str, policies: Mapping[str, Policy]) -> Grant:
    def refused(why: str) -> Refusal:
        return Refusal("com.microsoft:auth-failed", why)

    if not isinstance(token, str) or not token.startswith(PREFIX):
        raise refused("MalformedToken: the body is not a shared access signature.")
    fields = dict(part.partition("=")[::2] for part in token.removeprefix(PREFIX).split("&"))
    if not fields.keys() >= {"sr", "sig", "se", "skn"} or not fields["se"].isdigit():
        raise refused("MalformedToken: it needs sr, sig, se and skn.")
    policy = policies.get(unquote_plus(fields["skn"]))
    # What is signed is the resource as the token spells it, still encoded.
    signed = f"{fields['sr']}\n{fields['se']}".encode()
    signature = policy and base64.b64encode(hmac.digest(policy.key.encode(), signed, "sha256"))
    if not policy or signature != unquote_plus(fields["sig"]).encode():
        raise refused("InvalidSignature: the token has an invalid signature.")
    if int(fields["se"]) <= time.time():
        raise refused("ExpiredToken: the token is expired.")
    resource = unquote_plus(fields["sr"])
    resource = resource if "://" in resource else f"sb://{resource}"
    # Ports are not compared, so that a proxy can stand in front.
    ours = all(urlsplit(uri).hostname in HOSTS for uri in (resource, audience))
    if not ours or not covers(path_of(resource), path_of(audience)):
        raise refused("InvalidAudience: the token is for another resource.")
    return Grant(path_of(audience), policy.rights, int(fields["se"]))
