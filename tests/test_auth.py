"""`auth` on HTTP targets, registries, catalogs and Postgres, and what the API may do with it."""

import hmac
import json
from base64 import b64encode

import pytest

from testbed import free_port, wait_until
from testbed.feed import consume, feed, trouble
from testbed.host import unique
from testbed.inbox import Inbox
from testbed.issuer import SECRET
from testbed.tables import Table

CONSUMERS, CONNECTIONS = "/config/consumers", "/connections"


def posted(gate):
    return [json.loads(line)["id"] for _, body in gate.admitted for line in body.splitlines()]


def said(done):
    return done.stdout + done.stderr


@pytest.mark.parametrize(("takes_basic", "status"), [(True, 401), (False, 403)])
def test_one_token_serves_until_it_is_revoked(forebay, issuer, gate, takes_basic, status):
    issuer.takes_basic, gate.refusal_status = takes_basic, status
    consume(forebay, {"address": gate.url, "auth": issuer.oauth(scope="a b")}, batch={"ttl": 0})
    running = forebay.start()
    for number in range(1, 4):
        feed(forebay, [{"id": number}])
        forebay.wait_for("c", delivered=number)
        gate.revoked = set(issuer.issued if number == 2 else [])
    assert [issuer.issued.index(token) for token, _ in gate.admitted] == [0, 0, 1]
    assert posted(gate) == [1, 2, 3] and issuer.claims(issuer.issued[0])["scope"] == "a b"
    assert " WARN " not in running.log


def test_an_issuer_that_refuses_pauses_the_lane_until_the_secrets_file_is_right(
    forebay, issuer, gate
):
    forebay.env["FOREBAY_LOG"] = "trace"
    forebay.write("keys/secret", "hunter2-old\n")
    auth = issuer.oauth(client_secret={"file": "keys/secret"})
    consume(forebay, {"address": gate.url, "auth": auth}, batch={"ttl": 0})
    refusal = f"the issuer at {issuer.url} refused to give a token (401"
    checked = said(forebay.cli("check", "--connect", expect=1))
    running = forebay.start()
    feed(forebay, [{"id": 1}])
    paused = trouble(forebay, refusal)
    forebay.write("keys/secret", f"\ufeff{SECRET}\r\n")
    forebay.wait_for("c", delivered=1, dead_letters=0)
    assert refusal in checked and posted(gate) == [1]
    issuer.assert_not_in(checked, json.dumps(paused), running.log)


def test_a_token_that_the_server_echoes_is_hidden_and_its_file_is_read_again(forebay, issuer, gate):
    forebay.write("token", "hunter2-stale")
    auth = {"type": "token", "token": {"file": "token"}}
    consume(forebay, {"address": gate.url, "auth": auth}, batch={"ttl": 0})
    running = forebay.start()
    feed(forebay, [{"id": 1}])
    paused = trouble(forebay, "no use for ***")
    forebay.write("token", issuer.issue())
    forebay.wait_for("c", delivered=1, dead_letters=0)
    issuer.assert_not_in(json.dumps(paused), running.log)


def test_a_registry_gets_the_token_and_confluents_headers(forebay, issuer, registry):
    extensions = {"logicalCluster": "lsrc-1", "identityPoolId": "pool-2"}

    def admits(headers):
        pool = [headers["target-sr-cluster"], headers["Confluent-Identity-Pool-Id"]]
        return pool == list(extensions.values()) and issuer.claims(headers["Authorization"])

    def configure(auth):
        keys = {key: registry.settings[key] for key in ["registry", "tls"]} | {"auth": auth}
        inbox.configure(mode="payload", format="avro", avro=keys)

    registry.admits, inbox = admits, Inbox(forebay)
    record = {"type": "record", "name": "r", "fields": [{"name": "id", "type": "long"}]}
    frame = b"\0" + registry.add("s", record)["id"].to_bytes(4)
    configure(issuer.oauth())
    refused = said(forebay.cli("check", "--connect", expect=1))
    assert "401 Unauthorized to the token; check `avro.auth`" in refused

    configure(issuer.oauth(extensions=extensions))
    forebay.cli("check", "--connect")
    issuer.outage = 503
    inbox.start()
    assert inbox.post(frame + b"\x0e") == 202
    trouble(forebay, f"the issuer at {issuer.url} answered 503")
    issuer.outage = None
    forebay.wait_for("c", delivered=1, dead_letters=0)
    assert forebay.rows("lake", "id") == [{"id": 7}]


def test_a_catalog_gets_a_new_token_after_each_expiry(forebay, issuer, gate, catalog, tools):
    table, gate.upstream, issuer.life_s = Table.iceberg(tools, catalog), catalog.url, 3
    lake = {"type": "iceberg", "url": gate.url, "auth": issuer.oauth()}
    consume(forebay, table.target, connections={"lake": lake}, batch={"ttl": 0})
    running = forebay.start()
    for number in range(1, 3):
        feed(forebay, [{"id": number}])
        forebay.wait_for("c", delivered=number)
        wait_until(lambda: not issuer.claims(issuer.issued[0]), "the first token to expire")
    assert table.ids() == [1, 2] and " WARN " not in running.log


def test_each_connection_to_postgres_takes_the_newest_token(forebay, postgres):
    user, table = unique("u").replace("-", "_"), unique("t").replace("-", "_")
    postgres.query(f"CREATE ROLE {user} SUPERUSER LOGIN")
    url = f"postgres://{user}@{postgres.url.partition('@')[2]}"
    db = {"type": "postgres", "url": url, "auth": {"type": "token", "token": {"file": "token"}}}
    forebay.write("token", "none")
    consume(forebay, f"db:{table}", connections={"db": db})
    assert "certificate" in said(forebay.cli("check", "--connect", expect=1))

    db["tls"] = {"ca_file": postgres.settings["CA_FILE"]}
    consume(forebay, f"db:{table}", connections={"db": db}, batch={"ttl": 0})
    forebay.start()
    for number in range(1, 3):
        postgres.query(f"ALTER ROLE {user} PASSWORD 'token-{number}'")
        postgres.query(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = %s", [user]
        )
        forebay.write("token", f"token-{number}\n")
        feed(forebay, [{"id": number}])
        forebay.wait_for("c", delivered=number)
    assert postgres.query(f"SELECT id FROM {table} ORDER BY id") == [{"id": 1}, {"id": 2}]


@pytest.mark.parametrize(
    ("connection", "words"),
    [
        ({"type": "rabbitmq", "url": "amqp://u:hunter2@h"}, "both `auth` and a user in `url`"),
        ({"type": "postgres", "url": "postgres://u:hunter2@h/d"}, "both `auth` and a password"),
        ({"type": "eventhubs", "namespace": "acme"}, "no sign-in by `token`"),
        ({"type": "store", "url": "s3://b"}, "no sign-in by `token`"),
    ],
)
def test_a_login_that_would_be_ignored_is_refused(forebay, connection, words):
    auth = {"type": "token", "token": {"file": "token"}}
    forebay.write("token", "hunter2")
    forebay.config(connections={"c": connection | {"auth": auth}})
    refusal = said(forebay.cli("check", expect=2))
    assert words in refusal and "hunter2" not in refusal


def test_the_api_cannot_choose_where_the_machine_signs_in(editor, issuer, gate):
    here, elsewhere = f"127.0.0.1:{free_port()}", gate.url.removeprefix("http://")
    managed = {"type": "azure", "scope": "api://x/.default"}
    editor.open(connections={"msk": {"type": "kafka", "brokers": here, "auth": {"type": "aws"}}})

    def refused(refusal, field):
        assert refusal["field"] == field and "signs in as the machine" in refusal["error"], refusal

    for auth in [{"type": "aws"}, {"type": "google"}, managed, managed | {"client_secret": ""}]:
        for settings in [
            {"type": "kafka", "brokers": elsewhere},
            {"type": "iceberg", "url": gate.url},
            {"type": "postgres", "url": f"postgres://u@{elsewhere}/d?sslmode=disable"},
        ]:
            refused(
                editor.post("/connection-test", {"settings": settings | {"auth": auth}}, 403),
                "auth",
            )
    consumer = {"from": "file:files/in", "to": [{"address": gate.url, "auth": managed}]}
    refused(editor.add(CONSUMERS, "c", consumer, 403), "to.0.auth")
    consumer |= {
        "to": ["file:files/out.jsonl"],
        "format": "avro",
        "avro": {"registry": gate.url, "auth": managed},
    }
    refused(editor.add(CONSUMERS, "c", consumer, 403), "avro.auth")

    refused(editor.put(f"{CONNECTIONS}/msk", 403, brokers=elsewhere), "auth")
    editor.put(f"{CONNECTIONS}/msk", options={"linger.ms": "5"})
    assert (issuer.asked, gate.admitted) == ([], [])


def test_the_api_stores_a_clients_secret_and_sends_it_nowhere_else(editor, issuer, gate):
    editor.open()
    auth = {"type": "oauth", "token_url": f"{issuer.url}/token", "client_id": "me"}
    lake = {"type": "iceberg", "url": f"http://127.0.0.1:{free_port()}"}
    editor.add(CONNECTIONS, "lake", lake | {"auth": auth | {"client_secret": "hunter2"}})
    shown = editor.get(f"{CONNECTIONS}/lake")["settings"]
    assert shown["auth"] == auth | {"client_secret": {"hidden": True}}
    assert "hunter2" not in editor.text
    for change in [{"url": gate.url}, {"auth": shown["auth"] | {"token_url": gate.url}}]:
        refusal = editor.put(f"{CONNECTIONS}/lake", 403, **change)
        assert (refusal["field"], "enter it again" in refusal["error"]) == (
            "auth.client_secret",
            True,
        )
    for token in [{"file": "forebay.toml"}, {"file": "forebay.toml", "more": "x"}]:
        trial = {"settings": lake | {"url": gate.url, "auth": {"type": "token", "token": token}}}
        assert editor.post("/connection-test", trial, 403)["field"]


def test_an_inbox_takes_only_what_is_signed_with_its_secret(forebay):
    # The example in GitHub's guide to validating deliveries.
    secret, body = "It's a Secret to Everybody", b"Hello, World!"
    tag = "757107ea0eb2509fc211221cce984b8a37570b6d7586c22c46f4379c8b043e17"
    forebay.write("secret.txt", f"{secret} \r\n")
    source = {
        "address": "inbox:hooks",
        "signature": {"header": "X-Hub-Signature-256", "secret": {"file": "secret.txt"}},
    }
    inbox = Inbox(forebay, mode="message", **{"from": source})
    inbox.start()

    def post(signature, body=body):
        headers = {"X-Hub-Signature-256": signature} if signature else {}
        return inbox.request("POST", "/inbox/hooks", body, headers | {"X-Event": "push"}).status

    other = hmac.new(b"another", body, "sha256").hexdigest()
    wrong = [None, "sha256=", f"sha256={other}", f"sha256={tag[:-2]}", secret]
    assert [post(it) for it in wrong] + [post(f"sha256={tag}", body + b" ")] == [401] * 6
    right = [f"sha256={tag}", tag.upper(), b64encode(bytes.fromhex(tag)).decode()]
    assert [post(it) for it in right] == [202] * 3
    forebay.wait_for("c", accepted=3, delivered=3)
    stored = str(forebay.rows("lake")).lower()
    assert stored.count("x-event") == 3 and "signature" not in stored

    forebay.write("secret.txt", "another")
    wait_until(lambda: post(other) == 202, "the new secret to count")
    assert post(tag) == 401
