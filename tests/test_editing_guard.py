"""The token does not amount to a shell, and no secret is shown or sent elsewhere."""

import json
import socket
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import pytest

from testbed import free_port
from testbed.api import bearer

CONSUMERS, CONNECTIONS = "/config/consumers", "/connections"
PLAIN = {"from": "file:files/in", "to": ["file:files/out.jsonl"], "enabled": False}
HIDDEN, ENV = {"hidden": True}, {"env": "WORD"}
PROJECT = {"group": "G", "name": "P", "environments": ["e"], "versions": {"v": "jobs"}}


@pytest.fixture
def here():
    """Where saved connections point. Nothing listens there."""
    return f"127.0.0.1:{free_port()}"


@pytest.fixture
def elsewhere():
    """A host of our own, which no refused request may reach."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield f"127.0.0.1:{server.getsockname()[1]}"
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def kafka(brokers, password="hunter2", **keys):
    sasl = {"mechanism": "PLAIN", "username": "u", "password": password}
    return {"type": "kafka", "brokers": brokers, "sasl": sasl} | keys


def store(endpoint, **options):
    keys = {"endpoint": f"http://{endpoint}", "access_key_id": "id", "secret_access_key": "hunter2"}
    return {"type": "store", "url": "s3://b", "options": keys | options}


def refuse(editor, section, settings, field, words, name=None):
    """Saving and trying both refuse it. `name` is the saved table that it changes."""
    trial = "/connection-test" if section == CONNECTIONS else "/consumer-check"
    if name:
        refusal = editor.change("PUT", f"{section}/{name}", 403, settings=settings)
    else:
        refusal = editor.add(section, "new", settings, 403)
    assert (refusal.get("field"), words in refusal["error"]) == (field, True), refusal
    assert editor.post(trial, {"name": name, "settings": settings}, 403) == refusal


def refuse_change(editor, section, name, field, words, **keys):
    settings = editor.get(f"{section}/{name}")["settings"] | keys
    refuse(editor, section, settings, field, words, name)


def test_no_reply_holds_a_secret_however_the_file_has_it(editor, forebay, here):
    forebay.env["WORD"] = "hunter2"
    forebay.write("word.txt", "hunter2")
    hook = {"address": f"http://{here}/a", "request_headers": {"X-Key": "hunter2"}}
    avro = {"registry": f"http://{here}", "username": "hunter2", "password": {"file": "word.txt"}}
    editor.open(
        connections={
            "bus": {"type": "rabbitmq", "url": f"amqp://u:hunter2@{here}"},
            "db": {"type": "postgres", "url": f"postgres://u@{here}/d?password=hunter2"},
            "words": {"type": "postgres", "url": "host=127.0.0.1 password=hunter2"},
            "log": kafka(here, options={"ssl.key.password": "hunter2", "linger.ms": "5"}),
            "lake": store(here, session_token=ENV),
        },
        consumers={
            "c": PLAIN | {"from": {"address": "inbox:a", "token": "hunter2"}},
            "d": PLAIN | {"to": [hook, f"http://u:hunter2@{here}/b?key=hunter2"]},
            "e": PLAIN | {"mode": "payload", "format": "avro", "avro": avro},
        },
        trigger={"enabled": False, "from": {"address": "inbox:jobs", "token": "hunter2"}},
    )
    original = editor.text
    paths = [f"{CONNECTIONS}/{name}" for name in editor.saved["connections"]]
    paths += [f"{CONSUMERS}/{name}" for name in "cde"] + ["/trigger"]
    for path in [*paths, CONNECTIONS, CONSUMERS, "/schemas", "/config"]:
        assert "hunter2" not in json.dumps(editor.get(path)), path
    shown = editor.get(f"{CONNECTIONS}/log")["settings"]["options"]
    assert shown == {"ssl.key.password": HIDDEN, "linger.ms": "5"}
    for path in paths:
        editor.put(path)
    assert editor.text == original

    editor.write(consumers={"c": PLAIN | {"mode": "payload", "rows": ENV}})
    refusal = editor.put(f"{CONSUMERS}/c", 400, format="xml", time_zone=None, rows=ENV)
    editor.write(consumers={"c": PLAIN | {"mode": "payload", "time_zone": ENV}})
    assert "hunter2" not in json.dumps([refusal, editor.get(f"{CONSUMERS}/c")])


def test_secrets_that_are_entered_never_reach_the_file(editor, here):
    editor.open()
    editor.add(CONNECTIONS, "log", kafka(here))
    editor.add(CONNECTIONS, "lake", store(here))
    hook = {"address": f"http://{here}/?key=hunter2", "request_headers": {"X-Key": "hunter2"}}
    source = {"address": "inbox:a", "token": "hunter2"}
    editor.add(CONSUMERS, "c", PLAIN | {"from": source, "to": [hook]})
    assert "hunter2" not in editor.text
    stored = editor.saved["consumers"]["c"]["to"]
    editor.put(f"{CONSUMERS}/c", to=[*PLAIN["to"], *editor.get(f"{CONSUMERS}/c")["settings"]["to"]])
    assert editor.saved["consumers"]["c"]["to"] == [*PLAIN["to"], *stored]


def test_references_cannot_be_added_changed_moved_or_aimed(editor, forebay, here, elsewhere):
    forebay.env["WORD"] = "hunter2"
    hook = {"address": f"http://{here}/", "request_headers": {"X-Key": ENV}}
    editor.open(
        connections={"log": kafka(here, ENV), "open": {"type": "kafka", "brokers": here}},
        consumers={
            "c": PLAIN | {"to": [hook]},
            "d": PLAIN | {"from": {"address": "open:t", "group": ENV}},
        },
    )
    editor.add(CONNECTIONS, "stored", kafka(here))
    stored = editor.saved["connections"]["stored"]["sasl"]["password"]
    for reference in [ENV, {"file": "forebay.key"}, stored, ENV | {"padding": None}]:
        refuse(editor, CONNECTIONS, kafka(elsewhere, reference), "sasl.password", "reference")
        refuse(editor, CONSUMERS, PLAIN | {"to": [reference]}, "to.0", "reference")
        refuse(editor, CONSUMERS, PLAIN | {"headers": [reference]}, "headers.0", "reference")
        editor.change("POST", "/schemas", 403, name="s", columns=[{"name": reference}])
        editor.change("PUT", "/trigger", 403, settings={"from": reference})
        editor.post("/trigger/test", {"settings": {"from": reference}}, 403)
        editor.post("/preview", {"settings": {"rows": reference}, "sample": "{}"}, 403)
    for password in [{"env": "PATH"}, "typed", None]:
        refuse(editor, CONNECTIONS, kafka(here, password), "sasl.password", "reference", "log")
    moved = kafka(here, ENV, options={"client.id": ENV})
    refuse(editor, CONNECTIONS, moved, "options.client.id", "reference", "log")
    refuse(editor, CONNECTIONS, kafka(elsewhere, ENV), "sasl.password", "elsewhere", "log")
    refuse_change(editor, CONNECTIONS, "open", None, "`d` uses this", brokers=elsewhere)
    aimed = hook | {"address": f"http://{elsewhere}/"}
    refuse_change(editor, CONSUMERS, "c", "to.0.request_headers.X-Key", "reference", to=[aimed])
    copied = [hook, hook | {"name": "again"}]
    refuse_change(editor, CONSUMERS, "c", "to.1.request_headers.X-Key", "reference", to=copied)

    editor.put(f"{CONNECTIONS}/log", options={"linger.ms": "5"})
    editor.put(f"{CONSUMERS}/c", to=[*PLAIN["to"], hook | {"timeout": "5s"}])
    assert editor.saved["consumers"]["c"]["to"][1]["request_headers"] == {"X-Key": ENV}


def test_a_hidden_value_cannot_be_made_into_a_reference(editor, here):
    hook = {"address": f"http://{here}/", "request_headers": {"env": "PATH", "X-Other": "x"}}
    editor.open(consumers={"c": PLAIN | {"to": [hook]}})
    to = [hook | {"request_headers": {"env": HIDDEN}}]
    refuse_change(editor, CONSUMERS, "c", "to.0.request_headers", "config file", to=to)


def test_another_host_means_entering_the_secrets_again(editor, here, elsewhere):
    keys = {"region": "r", "access_key_id": "id", "secret_access_key": "hunter2"}
    hook = {"address": f"http://{here}/", "request_headers": {"X-Key": "hunter2"}}
    avro = {"registry": f"http://{here}", "username": "u", "password": "hunter2"}
    editor.open(
        connections={
            "log": kafka(here, tls={}),
            "aws": {"type": "sqs", "endpoint": f"http://{here}"} | keys,
            "bus": {"type": "rabbitmq", "url": f"amqp://u:hunter2@{here}"},
        },
        consumers={"c": PLAIN | {"to": [hook], "format": "avro", "avro": avro}},
    )
    editor.add(CONNECTIONS, "lake", store(here))
    lake, url = editor.get(f"{CONNECTIONS}/lake")["settings"]["options"], f"http://{elsewhere}"
    for name, change, field in [
        ("log", {"brokers": elsewhere}, "sasl.password"),
        ("log", {"tls": None}, "sasl.password"),
        ("log", {"options": {"security.protocol": "sasl_plaintext"}}, "sasl.password"),
        ("aws", {"endpoint": url}, "access_key_id"),
        ("bus", {"type": "postgres"}, "url"),
        ("lake", {"options": lake | {"endpoint": url}}, "options.access_key_id"),
        ("lake", {"url": "s3://other"}, "options.access_key_id"),
    ]:
        refuse_change(editor, CONNECTIONS, name, field, "enter it again", **change)
    for option in ["proxy_url", "aws_endpoint", "ENDPOINT"]:
        options = lake | {option: url}
        refuse_change(editor, CONNECTIONS, "lake", f"options.{option}", "file", options=options)
    refuse(editor, CONNECTIONS, kafka(elsewhere, HIDDEN), "sasl.password", "enter it again")
    moved = {"mechanism": "PLAIN", "username": HIDDEN, "password": HIDDEN}
    refuse_change(editor, CONNECTIONS, "log", "sasl.username", "enter it again", sasl=moved)

    to = [{"address": url, "request_headers": {"X-Key": HIDDEN}}]
    refuse_change(editor, CONSUMERS, "c", "to.0.request_headers.X-Key", "enter it again", to=to)
    to = [hook | {"request_headers": {"X-Key": HIDDEN, "Host": "other"}}]
    refuse_change(editor, CONSUMERS, "c", "to.0.request_headers.X-Key", "enter it again", to=to)
    settings = {"format": "avro", "avro": {"registry": url, "username": "u", "password": HIDDEN}}
    refusal = editor.post("/preview", {"name": "c", "settings": settings, "sample": "x"}, 403)
    assert refusal["field"] == "avro.password"

    editor.change("PUT", f"{CONNECTIONS}/log", settings=kafka(elsewhere))
    assert editor.saved["connections"]["log"]["brokers"] == elsewhere


def test_the_machines_own_credentials_go_to_no_chosen_host(editor, elsewhere):
    editor.open()
    plain = f"http://{elsewhere}"
    for settings, field in [
        ({"type": "sqs", "region": "r", "endpoint": plain}, "endpoint"),
        ({"type": "sqs", "region": f"{elsewhere}/#"}, "region"),
        ({"type": "pubsub", "project": "p", "endpoint": f"https://{elsewhere}"}, "endpoint"),
        (store(elsewhere, access_key_id=None, secret_access_key=None), "options.endpoint"),
        (store(elsewhere, secret_access_key=""), "options.endpoint"),
        (store(elsewhere) | {"instance_credentials": True}, "instance_credentials"),
    ]:
        assert editor.add(CONNECTIONS, "x", settings, 403)["field"] == field
    keys = {"access_key_id": "id", "secret_access_key": "s"}
    editor.add(CONNECTIONS, "x", {"type": "sqs", "region": "r", "endpoint": plain} | keys)
    assert editor.put(f"{CONNECTIONS}/x", 403, **dict.fromkeys(keys))["field"] == "endpoint"


def test_a_key_that_reads_no_does_not_bring_in_the_environments(editor, forebay):
    forebay.env["AZURE_STORAGE_TOKEN"] = "hunter2"
    heard = []

    class Store(BaseHTTPRequestHandler):
        def do_GET(self):
            heard.append(str(self.headers))
            self.send_error(403)

    editor.open()
    with HTTPServer(("127.0.0.1", 0), Store) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        options = {"account_name": "a", "endpoint": f"http://127.0.0.1:{server.server_port}"}
        settings = {"type": "store", "url": "az://c", "options": options | {"access_key": "off0"}}
        assert not editor.post("/connection-test", {"settings": settings})["ok"]
        for key in ["access_key", "sas_key"]:
            body = json.dumps({"settings": settings | {"options": options | {key: "0"}}})
            headers = bearer(editor.token) | {"Content-Type": "application/json"}
            editor.send("POST", "/api/v1/connection-test", headers, body)
        server.shutdown()
    assert heard
    assert "hunter2" not in str(heard)


def test_a_password_in_a_setting_that_is_otherwise_shown_is_hidden(editor):
    conf = {"spark.a.url": "jdbc:x://h;password=hunter2", "spark.b.url": "jdbc:y:u/hunter2@h"}
    editor.open(connections={"big": {"type": "spark", "master": "local[1]", "conf": conf}})
    assert editor.get(f"{CONNECTIONS}/big")["settings"]["conf"] == dict.fromkeys(conf, HIDDEN)


def test_targets_that_look_alike_are_never_taken_for_each_other(editor, here):
    first, second = (f"http://{here}/{path}?key=hunter2" for path in "ab")
    slow = {"address": second, "timeout": "9s"}
    editor.open(
        consumers={"c": PLAIN | {"to": [first, second]}, "d": PLAIN | {"to": [first, slow]}}
    )
    alike = editor.get(f"{CONSUMERS}/c")["settings"]["to"]
    assert alike[0] == alike[1]
    refuse_change(editor, CONSUMERS, "c", "to.0", "enter it again", to=alike[1:])
    editor.put(f"{CONSUMERS}/c", to=[*PLAIN["to"], *alike])
    assert editor.saved["consumers"]["c"]["to"] == [*PLAIN["to"], first, second]
    editor.put(f"{CONSUMERS}/d", to=editor.get(f"{CONSUMERS}/d")["settings"]["to"][1:])
    assert editor.saved["consumers"]["d"]["to"] == [slow]


def test_programs_libraries_and_files_are_shown_and_edited_in_the_file(editor, here, elsewhere):
    named = {"ssl.key.location": "client.key"}
    editor.open(connections={"log": {"type": "kafka", "brokers": here, "options": named}})
    assert editor.get(f"{CONNECTIONS}/log")["settings"]["options"] == named
    editor.put(f"{CONNECTIONS}/log", options=named | {"linger.ms": "5"})
    field = "options.ssl.key.location"
    for change in [{"options": {}}, {"options": {"ssl.key.location": "x"}}, {"brokers": elsewhere}]:
        refuse_change(editor, CONNECTIONS, "log", field, "config file", **change)

    for option in ["plugin.library.paths", "sasl.kerberos.kinit.cmd", "ssl.engine.location"]:
        settings = kafka(elsewhere, options={option: "files/x"})
        refuse(editor, CONNECTIONS, settings, f"options.{option}", "config file")
    pubsub = {"type": "pubsub", "project": "p", "endpoint": f"http://{elsewhere}"}
    folder = str(editor.forebay.dir).replace("/", "%2F")
    for settings, field in [
        (kafka(elsewhere, tls={"ca_file": "files/x"}), "tls.ca_file"),
        (pubsub | {"credentials_file": "files/x"}, "credentials_file"),
        (store(elsewhere, web_identity_token_file="files/x"), "options.web_identity_token_file"),
        (store(elsewhere) | {"url": f"file://{editor.forebay.dir}"}, "url"),
        ({"type": "postgres", "url": f"postgres://{elsewhere}/d?sslkey=forebay.key"}, "url"),
        ({"type": "postgres", "url": f"postgres://{elsewhere}/d?host={folder}"}, "url"),
        ({"type": "postgres", "url": f"postgres://u@{folder}/d"}, "url"),
        ({"type": "spark", "master": "local[1]"}, "type"),
    ]:
        refuse(editor, CONNECTIONS, settings, field, "config file")
    words = {"type": "postgres", "url": f"host={editor.forebay.dir}"}
    assert editor.add(CONNECTIONS, "x", words, 400)["field"] == "url"
    to = [{"address": f"https://{elsewhere}", "tls": {"key_file": "files/x"}}]
    refuse(editor, CONSUMERS, PLAIN | {"to": to}, "to.0.tls.key_file", "config file")

    editor.write(connections={"big": {"type": "spark", "master": "local[1]"}})
    view = editor.get(f"{CONNECTIONS}/big")
    assert (view["editable"], view["settings"]["master"]) == (False, "local[1]")
    refuse(editor, CONNECTIONS, kafka(elsewhere), "type", "Spark", "big")
    editor.change("DELETE", f"{CONNECTIONS}/big", 403)


def test_no_route_reaches_the_server_the_top_level_or_a_project(editor, forebay, here, elsewhere):
    forebay.env["WORD"] = "hunter2"
    step = 'name = "Q"\ntype = "publish"\nto = "log:t"\nbody = { env = "WORD" }'
    start = 'name = "S"\ntype = "start"\nnext = ["Q"]'
    forebay.write("jobs/j.toml", f'name = "J"\n[[components]]\n{start}\n[[components]]\n{step}\n')
    editor.open(projects=[PROJECT], connections={"log": {"type": "kafka", "brokers": here}})
    before = editor.saved
    for key in ["server", "data_dir", "key_file", "projects"]:
        refuse(editor, CONSUMERS, PLAIN | {key: "x"}, key, "config file")
        editor.change("PUT", "/trigger", 403, settings={"from": "log:t", key: "x"})
    editor.change("PUT", "/projects/G/P/schedules", 400, enabled=True, versions={"v": "files"})
    editor.add(CONNECTIONS, 'x]\n[server]\ntoken = "mine"\n[y', kafka(here), 400)
    assert "used by `_jobs`" in editor.change("DELETE", f"{CONNECTIONS}/log", 409)["error"]
    refuse_change(editor, CONNECTIONS, "log", None, "`_jobs` uses this", brokers=elsewhere)
    assert editor.saved == before


def refuse_path(editor, path, words):
    for keys, field in [
        ({"from": f"file:{path}"}, "from"),
        ({"from": {"address": f"changelog:{path}"}}, "from.address"),
        ({"to": [f"changelog:{path}"]}, "to.0"),
        ({"to": [f"file:{path}"]}, "to.0"),
        ({"format": "avro", "avro": {"schema_file": path}}, "avro.schema_file"),
    ]:
        refuse(editor, CONSUMERS, PLAIN | keys, field, words)
    editor.post("/preview", {"settings": {"from": f"file:{path}"}, "peek": True}, 403)


def test_paths_stay_under_the_files_root(editor, forebay, tmp_path):
    outside = PLAIN | {"to": ["changelog:lake"]}
    editor.open(consumers={"c": outside})
    assert editor.get("/config")["files_root"] == "files"
    files = forebay.dir / "files"
    (files / "up").symlink_to(tmp_path)
    (files / "dangling.jsonl").symlink_to(tmp_path / "made.jsonl")
    for path in [
        *("x.jsonl", "files-2/x.jsonl", "files/../x.jsonl", "new/../files/x.jsonl"),
        *(f"{tmp_path}/x.jsonl", "files/up/x.jsonl", "files/dangling.jsonl"),
    ]:
        refuse_path(editor, path, "server.files_root")
    (files / "linked").mkdir()
    (files / "linked/a").symlink_to(editor.file)
    refuse(editor, CONSUMERS, PLAIN | {"from": "file:files/linked"}, "from", "files_root")
    refuse(editor, CONSUMERS, PLAIN | {"to": ["file:files/run.sh"]}, "to.0", ".jsonl")
    to = [{"address": "changelog:files/lake", "pgp": {"recipients": ["pub.asc"]}}]
    refuse(editor, CONSUMERS, PLAIN | {"to": to}, "to.0.pgp.recipients.0", "files_root")

    editor.put(f"{CONSUMERS}/c", mode="message", to=[f"file:{files}/x.jsonl", "changelog:lake"])
    refuse_change(editor, CONSUMERS, "c", "from", "files_root", **{"from": "changelog:lake"})


def test_a_wide_files_root_still_keeps_forebays_own_files_out(editor, forebay, here):
    forebay.write("jobs/j.toml", 'name = "J"\n[[components]]\nname = "S"\ntype = "start"\n')
    forebay.write("private/word.txt", "hunter2")
    editor.open(
        server={"files_root": "."},
        projects=[PROJECT],
        connections={"log": kafka(here, {"file": "private/word.txt"})},
    )
    for path, words in [
        (".", "the config"),
        ("forebay.toml", "the config"),
        ("forebay.key", "the key"),
        ("forebay.key.tmp", "the key"),
        ("forebay-data/stopped/x.jsonl", "the data folder"),
        ("jobs/x.jsonl", "jobs"),
        ("private", "a secret's file"),
        (".ssh/x.jsonl", "hidden"),
    ]:
        refuse_path(editor, path, words)
    editor.add(CONSUMERS, "c", PLAIN | {"to": ["changelog:lake"]})
