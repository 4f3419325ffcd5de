"""An issuer of signed tokens on loopback, which answers as OAuth 2, Entra ID and Google do."""

import json
import ssl
import time
from base64 import b64decode
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread
from typing import Any
from urllib.parse import parse_qsl, unquote_plus, urlsplit

from joserfc import jwt
from joserfc.errors import JoseError
from joserfc.jwk import RSAKey

from testbed.certificates import make_certificates
from testbed.host import LOOPBACK, unique

Json = dict[str, Any]
CLIENT_ID, SECRET = "forebay-client", "hunter2 +/&=:secret"
TENANT = "11111111-2222-3333-4444-555555555555"
#: What stands in a workload's token file, and in the header of a managed identity's request.
ASSERTION, IDENTITY_HEADER = "hunter2.workload.assertion", "hunter2-identity"
NAME = "https://issuer.test"


@dataclass
class Asked:
    method: str
    path: str
    #: From the form and the query.
    fields: dict[str, str]
    headers: dict[str, str]


class Issuer(ThreadingHTTPServer):
    def __init__(self, folder: Path) -> None:
        super().__init__((LOOPBACK, 0), _Handler)
        self.folder, self.certificates = folder, make_certificates(folder)
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(self.certificates.server_bundle())
        self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"https://{LOOPBACK}:{self.server_port}"
        self.tls = {"ca_file": str(self.certificates.ca)}
        self.key = RSAKey.generate_key(2048, {"kid": "one", "alg": "RS256", "use": "sig"})
        self.life_s, self.secret = 3600, SECRET
        #: A status that every request gets.
        self.outage: int | None = None
        self.takes_basic = True
        self.asked: list[Asked] = []
        self.issued: list[str] = []

    def oauth(self, **keys: object) -> Json:
        """The `auth` table for it."""
        client = {"client_id": CLIENT_ID, "client_secret": SECRET, "tls": self.tls}
        return {"type": "oauth", "token_url": f"{self.url}/token", **client, **keys}

    def azure(self, **keys: object) -> Json:
        """The same for Entra ID. It needs `entra_variables` too."""
        client = {"client_id": CLIENT_ID, "client_secret": SECRET, "tls": self.tls}
        return {"type": "azure", "tenant_id": TENANT, **client, **keys}

    def entra_variables(self) -> dict[str, str]:
        identity = {"IDENTITY_ENDPOINT": f"{self.url}/identity", "IDENTITY_HEADER": IDENTITY_HEADER}
        return {"AZURE_AUTHORITY_HOST": self.url, **identity}

    def public_keys(self) -> Path:
        path = self.folder / "keys.json"
        path.write_text(json.dumps({"keys": [self.key.as_dict(private=False)]}))
        return path

    def issue(self, audience: str = "api", scope: str = "") -> str:
        now = int(time.time())
        times = {"iat": now, "exp": now + self.life_s + 1, "jti": unique("t")}
        claims = {"iss": NAME, "sub": CLIENT_ID, "aud": audience, "scope": scope or "all", **times}
        self.issued.append(jwt.encode({"alg": "RS256", "kid": "one"}, claims, self.key))
        return self.issued[-1]

    def claims(self, token: object) -> Json | None:
        """Those of a token that is its own and has not expired."""
        try:
            claims = jwt.decode(str(token).removeprefix("Bearer "), self.key).claims
        except (JoseError, ValueError):
            return None
        return claims if claims["exp"] > time.time() else None

    def assert_not_in(self, *texts: str) -> None:
        for text in texts:
            assert "hunter2" not in text
            assert not any(token.rpartition(".")[2] in text for token in self.issued)

    def answer(self, asked: Asked) -> tuple[int, Json]:
        if asked.path.endswith("openid-configuration"):
            base = f"{self.url}/{TENANT}"
            ends = {"authorization_endpoint": "authorize", "token_endpoint": "token"}
            urls = {name: f"{base}/oauth2/v2.0/{end}" for name, end in ends.items()}
            return 200, {"issuer": f"{base}/v2.0", **urls}
        self.asked.append(asked)
        if self.outage:
            return self.outage, {"error": "temporarily_unavailable"}
        fields = asked.fields
        if not self._knows(asked):
            # As careless issuers do, it echoes what it was sent.
            return 401, {"error": "invalid_client", "error_description": json.dumps(fields)}
        scope = fields.get("scope", "")
        resource = fields.get("resource") or scope.endswith("/.default") and scope[:-9]
        token = self.issue(resource or fields.get("audience", "api"), scope)
        reply = {"access_token": token, "token_type": "Bearer", "expires_in": self.life_s}
        if asked.path == "/identity":
            return 200, reply | {
                "expires_on": str(int(time.time()) + self.life_s),
                "resource": resource,
            }
        kind = {"issued_token_type": "urn:ietf:params:oauth:token-type:access_token"}
        return 200, reply | kind | {"ext_expires_in": self.life_s}

    def _knows(self, asked: Asked) -> bool:
        fields, header = asked.fields, asked.headers.get("authorization")
        if asked.path == "/identity":
            return asked.headers.get("x-identity-header") == IDENTITY_HEADER
        if "assertion" in fields:
            return self.claims(fields["assertion"]) is not None
        if assertion := fields.get("client_assertion") or fields.get("subject_token"):
            return assertion == ASSERTION
        login = [fields.get("client_id"), fields.get("client_secret")]
        if header and self.takes_basic:
            login = [unquote_plus(it) for it in b64decode(header[6:]).decode().split(":")]
        return login == [CLIENT_ID, self.secret]


class _Handler(BaseHTTPRequestHandler):
    server: Issuer

    def do_GET(self) -> None:
        url = urlsplit(self.path)
        form = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        headers = {name.lower(): value for name, value in self.headers.items()}
        fields = dict(parse_qsl(url.query) + parse_qsl(form))
        status, reply = self.server.answer(Asked(self.command, url.path, fields, headers))
        body = json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def do_POST(self) -> None:
        self.do_GET()

    def log_message(self, *_: object) -> None:
        pass


@contextmanager
def running(folder: Path) -> Iterator[Issuer]:
    with Issuer(folder) as server:
        Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
