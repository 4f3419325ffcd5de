"""Who may use the server, and how much a request may take."""

import json
import os
import pty
import re
import shutil
import socket
import ssl
import subprocess
from contextlib import ExitStack

import pytest
from openapi_spec_validator import OpenAPIV31SpecValidator

from testbed.api import TOKEN, Api, bearer
from testbed.certificates import make_certificates
from testbed.host import CHECKOUT, LOOPBACK
from testbed.waiting import PATIENCE_S, wait_until

STATUS = "/api/v1/status"
SESSION = "/api/v1/session"
METRICS_TOKEN, INBOX_TOKEN, OTHER_INBOX_TOKEN = "metrics-token", "inbox-token", "other-token"
LANE_TOKEN = "lane-token"
OWN_TOKEN_ROUTES = [("POST", "/inbox/c"), ("POST", "/inbox/other"), ("POST", "/spark/s/lane")]
JSON = {"Content-Type": "application/json"}


def inbox(name, token):
    return {"from": {"address": f"inbox:{name}", "token": token}, "to": [f"file:{name}.jsonl"]}


@pytest.fixture
def api(forebay):
    api = Api(forebay)
    lane = {"mode": "payload", "to": [{"address": "spark:lane", "token": LANE_TOKEN}]}
    api.configure(
        {"metrics_token": METRICS_TOKEN, "allowed_hosts": ["forebay.test", "proxy.test:8443"]},
        consumers={
            "c": inbox("c", INBOX_TOKEN),
            "other": inbox("other", OTHER_INBOX_TOKEN),
            "s": inbox("s", "unused") | lane,
        },
    )
    api.start()
    return api


def every_route(api):
    """The documented routes, the manager's files and the rest, with all that they may be asked."""
    manager = CHECKOUT / "crates/forebay/manager"
    files = [f"/{path.relative_to(manager)}" for path in manager.rglob("*.*")]
    documented = [(method, re.sub(r"\{\w+\}", "c", path)) for method, path in api.operations()]
    assert len(documented) > 20
    rest = [("GET", path) for path in ["/", *files, "/nothing", "/api/v1/nothing"]]
    return [*documented, *rest, ("PATCH", STATUS), *OWN_TOKEN_ROUTES]


def opened_by(api, headers, query=""):
    routes = every_route(api)
    return [it for it in routes if api.send(it[0], it[1] + query, headers).status != 401]


def cookie_of(reply):
    return {"Cookie": "theme=dark; " + reply.headers["Set-Cookie"].split(";")[0]}


def test_every_route_but_the_probes_refuses_a_missing_or_wrong_token(api):
    for headers in [
        {},
        bearer(TOKEN[:-1]),
        bearer(TOKEN + "6"),
        bearer(""),
        {"Authorization": TOKEN},
        {"Cookie": f"forebay_session_{api.port}={TOKEN}"},
        {"Cookie": f"forebay_session_{api.port}="},
    ]:
        assert opened_by(api, headers) == [], headers
    assert opened_by(api, {}, f"?token={TOKEN}") == []
    assert [api.send("GET", probe).status for probe in ("/healthz", "/readyz")] == [200, 200]
    assert api.get("/status")["consumers"]["c"]["state"] == "running"


def test_each_token_opens_only_its_own_thing(api):
    assert opened_by(api, bearer(METRICS_TOKEN)) == [("GET", "/metrics")]
    assert opened_by(api, bearer(INBOX_TOKEN)) == [("POST", "/inbox/c")]
    assert opened_by(api, {}, f"?token={OTHER_INBOX_TOKEN}") == [("POST", "/inbox/other")]
    assert opened_by(api, bearer(LANE_TOKEN)) == [("POST", "/spark/s/lane")]
    assert set(every_route(api)) - set(opened_by(api, bearer(TOKEN))) == set(OWN_TOKEN_ROUTES)


def test_a_session_opens_the_manager_until_it_signs_out(api):
    page = api.send("GET", "/")
    assert (page.status, page.headers.get_content_type()) == (401, "text/html")
    assert "script-src 'sha256-" in page.headers["Content-Security-Policy"]

    signed_in = api.send("POST", SESSION, bearer(TOKEN))
    assert {"HttpOnly", "SameSite=Strict"} <= set(signed_in.headers["Set-Cookie"].split("; "))
    assert TOKEN not in signed_in.headers["Set-Cookie"]
    cookie, second = cookie_of(signed_in), cookie_of(api.send("POST", SESSION, bearer(TOKEN)))
    page = api.send("GET", "/", cookie)
    assert (page.status, page.headers.get_content_type()) == (200, "text/html")
    assert "default-src 'none'; script-src 'self';" in page.headers["Content-Security-Policy"]
    assert page.headers["X-Content-Type-Options"] == "nosniff"
    assert api.send("GET", STATUS, cookie).headers["Cache-Control"] == "no-store"
    assert api.send("POST", SESSION, cookie).status == 401, "a session must not prolong itself"

    assert api.send("DELETE", SESSION, cookie).status == 200
    assert [api.send("GET", STATUS, it).status for it in (cookie, second)] == [401, 200]


def test_the_generated_token_lasts_and_is_in_no_log_or_file(forebay):
    api = Api(forebay)
    api.configure({"token": None}, consumers={"c": inbox("c", INBOX_TOKEN)})
    running = api.start()
    api.token = forebay.cli("token").stdout.strip()
    api.get("/status")
    forebay.cli("key", "rotate")
    running.stop()
    assert forebay.cli("token").stdout.strip() == api.token
    second = api.start()
    api.get("/status")
    second.stop()
    assert not re.search("fb_|#code", running.log + second.log + running.stdout)
    files = [path for path in forebay.dir.rglob("*") if path.is_file()]
    assert not [path for path in files if api.token.encode() in path.read_bytes()]

    shutil.rmtree(forebay.data_dir / "server")
    api.start()
    assert api.send("GET", STATUS, bearer(api.token)).status == 401


def test_the_link_on_a_terminal_signs_in_once_and_opens_nothing_else(forebay):
    api = Api(forebay)
    api.configure()
    screen, terminal = pty.openpty()
    with subprocess.Popen(
        [forebay.binary, "run"], cwd=forebay.dir, env=forebay.env, stderr=terminal
    ) as process:
        os.close(terminal)
        try:
            shown = b""
            while not (link := re.search(rb"http://(\S+)/#code=(\S+)\s", shown)):
                shown += os.read(screen, 4096)
            wait_until(api.is_ready)
            assert link[1].decode() == f"{LOOPBACK}:{api.port}"
            code = bearer(link[2].decode())
            assert api.send("GET", STATUS, code).status == 401
            assert api.send("GET", STATUS, cookie_of(api.send("POST", SESSION, code))).status == 200
            assert api.send("POST", SESSION, code).status == 401
        finally:
            process.kill()
            os.close(screen)


def test_other_host_names_and_origins_are_refused(api):
    own = f"{LOOPBACK}:{api.port}"
    cookie = cookie_of(api.send("POST", SESSION, bearer(TOKEN)))
    for headers, expected in [
        ({"Host": f"localhost:{api.port}"}, 200),
        ({"Host": "[::1]:9"}, 200),
        ({"Host": "FOREBAY.test", "Origin": "https://forebay.test"}, 200),
        ({"Origin": f"http://{own}"}, 200),
        ({"Origin": "https://proxy.test:8443"}, 200),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}, 200),
        ({"Host": "other.test"}, 403),
        ({"Host": "other.test", "Origin": "http://other.test"}, 403),
        ({"Host": "localhost.other.test"}, 403),
        ({"Origin": "http://other.test"}, 403),
        ({"Origin": f"http://{LOOPBACK}:1"}, 403),
        ({"Origin": "https://proxy.test"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "same-site", "Sec-Fetch-Dest": "script"}, 403),
    ]:
        for credential in (cookie, bearer(TOKEN)):
            assert api.send("GET", "/api/v1/overview", credential | headers).status == expected
        assert api.send("GET", STATUS, cookie | headers).status == expected, headers
    foreign = {"Host": "other.test", "Origin": "http://other.test"}
    assert api.send("POST", "/api/v1/consumers/c/stop", cookie | foreign).status == 403
    assert api.send("GET", "/healthz", foreign).status == 200
    assert api.send("POST", "/inbox/c", foreign | bearer(INBOX_TOKEN), b"1").status == 202


@pytest.mark.parametrize("address", [LOOPBACK, "0.0.0.0"])
def test_monitors_with_a_token_may_use_any_host_name(forebay, address):
    api = Api(forebay)
    api.configure({"listen": f"{address}:{api.port}", "metrics_token": METRICS_TOKEN})
    assert ("unencrypted" in api.start().log) == (address != LOOPBACK)
    host = {"Host": "node-7.test"}
    proxied = host | {"Origin": "https://board.test"}
    assert api.send("GET", STATUS, proxied | bearer(TOKEN)).status == 200
    assert api.send("GET", STATUS, host | bearer(METRICS_TOKEN)).status == 403
    assert api.send("GET", STATUS, host | bearer(TOKEN)).status == 200
    assert api.send("GET", "/metrics", host | bearer(METRICS_TOKEN)).status == 200
    assert api.send("GET", "/", host).status == 403
    assert "allowed_hosts" in api.send("GET", "/api/v1/overview", host | bearer(TOKEN)).text


def test_tls_is_a_setting_and_may_ask_for_a_client_certificate(forebay, tmp_path):
    files = make_certificates(tmp_path / "certificates")
    tls = {"cert_file": str(files.server_cert), "key_file": str(files.server_key)}
    api = Api(forebay, ssl.create_default_context(cafile=files.ca))
    api.configure({"tls": tls | {"key_file": str(files.client_key)}})
    assert "server.tls.key_file" in forebay.cli("check", expect=2).stderr

    api.configure({"tls": tls})
    running = api.start()
    assert "; Secure" in api.send("POST", SESSION, bearer(TOKEN)).headers["Set-Cookie"]
    with socket.create_connection((LOOPBACK, api.port), PATIENCE_S) as plain:
        plain.sendall(b"GET /healthz HTTP/1.1\r\n\r\n")
        assert not plain.recv(100).startswith(b"HTTP")
    running.stop()

    api.configure({"tls": tls | {"client_ca_file": str(files.ca)}})
    api.tls.load_cert_chain(files.client_cert, files.client_key)
    api.start()
    api.tls = ssl.create_default_context(cafile=files.ca)
    with pytest.raises((ssl.SSLError, ConnectionError)):
        api.send("GET", "/healthz")


def test_a_bad_request_gets_an_error_that_names_its_field(api):
    path, headers = "/api/v1/consumers/c/dead-letters/drop", bearer(TOKEN) | JSON
    large = b" " * (1 << 20) + b'{"all": true}'
    for method, extra, body, status, words in [
        ("POST", {}, large[-(1 << 20) :], 200, "Dropped 0"),
        ("POST", {}, large, 413, "1MiB"),
        ("POST", {}, iter([large]), 413, "1MiB"),
        ("POST", {"Content-Length": str(1 << 40), "Expect": "100-continue"}, None, 413, "1MiB"),
        ("POST", {"Content-Type": "text/plain"}, b'{"all": true}', 415, "application/json"),
        ("POST", {}, b"{", 400, "not valid JSON"),
        ("POST", {}, b"[" * 100_000, 400, "not valid JSON"),
        ("PUT", {}, None, 405, "another method"),
    ]:
        reply = api.send(method, path, headers | extra, body)
        assert (reply.status, words in reply.text) == (status, True), reply.text
        assert list(json.loads(reply.body)) == ["message" if status == 200 else "error"]
    assert api.post("/consumers/c/dead-letters/drop", {"ids": [1, "x"]}, 400)["field"] == "ids.1"
    assert api.get("/consumers/c/dead-letters", 400, limit=501)["field"] == "limit"
    assert "limt" in api.get("/consumers/c/dead-letters", 400, limt=5)["error"]
    api.post("/consumers/..%2F..%2Fc/stop", expect=404)
    assert api.send("GET", "/healthz", {"Long": "x" * 70_000}).status == 431


def test_idle_connections_make_way_once_every_place_is_taken(api):
    with ExitStack() as stack:
        held = []
        for _ in range(512):
            held.append(stack.enter_context(socket.create_connection((LOOPBACK, api.port))))
            held[-1].sendall(b"GET /healthz HTTP/1.1\r\n\r\n")
            assert held[-1].recv(1000).endswith(b"ok\n")
        assert api.send("GET", "/healthz").status == 200
        # Sooner than the 75 s after which it would be closed anyway.
        held[0].settimeout(30)
        assert held[0].recv(1) == b""


def test_the_openapi_document_is_valid_and_the_manual_lists_its_routes(api):
    OpenAPIV31SpecValidator(api.document).validate()
    manual = (CHECKOUT / "docs/api.md").read_text()
    routes = [f"{method} {path.removeprefix('/api/v1')}" for method, path in api.operations()]
    assert [route for route in routes if f"`{route}`" not in manual] == []


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"metrics_token": TOKEN}, "a value of its own"),
        ({"metrics_token": ""}, "server.metrics_token"),
        ({"allowed_hosts": ["https://forebay.test"]}, "no scheme"),
        ({"allowed_hosts": ["*.test"]}, "wildcard"),
        ({"tls": {"cert_file": "absent.pem", "key_file": "k"}}, "server.tls.cert_file"),
    ],
)
def test_a_wrong_server_setting_is_named(forebay, keys, words):
    Api(forebay).configure(keys)
    error = forebay.cli("check", expect=2).stderr
    assert words in error
    assert TOKEN not in error
