"""Jobs started by a message, with the vendor's client sending requests and reading results."""

import gzip
import json
import os
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from testbed import Message, unique, wait_until
from testbed.jobs import GATED, PROJECT, asking, lines, write_job

RESULT_KEYS = [
    *("type", "groupName", "projectName", "versionName", "environmentName", "state"),
    *("enqueuedTime", "startTime", "endTime", "message", "originator ID", "tasks", "rowCount"),
]
TASK_KEYS = [
    *("type", "jobName", "componentName", "orchestrationJobName", "orchestrationComponentName"),
    *("state", "rowCount", "startTime", "endTime", "message"),
]
AWKWARD = "x'); DROP TABLE t; --\"$(touch pwned) `id` ../?a=b&${count} é"


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rsplit(")", 1)[1].split()[0] != "Z"
    except OSError:
        return False


class Listener:
    def __init__(self, forebay, broker):
        self.forebay, self.broker = forebay, broker
        self.requests, self.success, self.failure = (broker.create() for _ in range(3))

    def configure(self, projects=(PROJECT,), connections=None, compress=False, **trigger):
        trigger = {
            "enabled": True,
            "from": self.requests.source,
            "success": {"enabled": True, "to": self.success.target, "compress": compress},
            "failure": {"enabled": True, "to": self.failure.target},
            **trigger,
        }
        connections = {self.broker.type: self.broker.connection(), **(connections or {})}
        self.forebay.config(connections=connections, trigger=trigger, projects=list(projects))

    def ask(self, *requests):
        self.broker.publish(self.requests, requests)

    def results(self, queue, count):
        return [json.loads(each.body) for each in self.broker.drain(queue, count)]

    def wait_for(self, **counts):
        wait_until(lambda: counts.items() <= self.forebay.status().get("jobs", {}).items())


@pytest.fixture
def listener(forebay, rabbitmq):
    return Listener(forebay, rabbitmq)


@pytest.mark.parametrize("kind", ["pubsub", "rabbitmq", "kafka"])
def test_a_request_loads_postgres_and_its_result_has_the_documented_keys(
    forebay, postgres, kind, request
):
    broker, table = request.getfixturevalue(kind), unique()
    listener = Listener(forebay, broker)
    postgres.query(f'CREATE TABLE "{table}" (n int, region text)')
    insert = f'INSERT INTO "{table}" SELECT n, ${{region}} FROM generate_series(1, ${{count}}) n'
    write_job(forebay, "Load", f"type = 'sql'\nconnection = 'warehouse'\nsql = '{insert}'")
    forebay.write(
        "jobs/empty.toml",
        'name = "Empty"\ncomponents = [{ name = "Start 0", type = "start", next = ["End Success 0"]'
        ' }, { name = "End Success 0", type = "end_success" }]',
    )
    mapped = {**PROJECT, "connections": {"dev": {"warehouse": "db"}, "prod": {"warehouse": "db"}}}
    for compress, job in [(False, "Load"), (True, "Empty")]:
        listener.configure([mapped], {"db": postgres.connection()}, compress)
        body = asking(job, variables={"region": AWKWARD}, unknown=1).encode()
        listener.ask(Message(body, headers={"trace": "7", "run_id": "theirs"}))
        running = forebay.start()
        [message] = broker.drain(listener.success, 1)
        running.stop()
        result = json.loads(gzip.decompress(message.body) if compress else message.body)
        assert list(result) == RESULT_KEYS
        assert all(list(task) == TASK_KEYS for task in result["tasks"])
        assert [result[key] for key in RESULT_KEYS[:6]] == [
            *("PUBSUB_ORCHESTRATION", "Sales", "Warehouse", "default", "prod", "SUCCESS")
        ]
        assert result["originator ID"] == "q_Topic"
        assert result["enqueuedTime"] <= result["startTime"] <= result["endTime"]
        assert result["rowCount"] == result["tasks"][-1]["rowCount"] == (0 if compress else 3)
        headers, run = message.headers, forebay.json("job", "history")[-1]
        assert (headers["run_id"], headers["job"], headers["trace"]) == (run["run_id"], job, "7")
        assert headers.get("content-encoding") == ("gzip" if compress else None)
        assert headers.get("request_message_id") == run["request_message_id"]
    assert [(task["type"], task["componentName"], task["message"]) for task in result["tasks"]] == [
        ("VALIDATE_ORCHESTRATION", "Start 0", ""),
        ("VALIDATE_ORCHESTRATION", "End Success 0", ""),
        ("EXECUTE_ORCHESTRATION", "End Success 0", ""),
    ]
    assert postgres.query(f'SELECT region FROM "{table}"') == [{"region": AWKWARD}] * 3


def test_a_faulty_request_runs_nothing_and_its_result_and_history_name_the_cause(forebay, listener):
    write_job(forebay, "Load", 'type = "command"\nrun = ["touch", "../ran"]')
    listener.configure()
    faults = {
        '{"group": ': "not valid JSON",
        "[]": "not an object",
        asking("Load").replace('"job"', '"Job"'): "has no `job`, only `Job`",
        asking("Load", group="sales"): "unknown group `sales`; did you mean `Sales`?",
        asking("Load", project="Warehous"): "did you mean `Warehouse`?",
        asking("Load", version="../jobs"): "unknown version",
        asking("Load", environment="Prod"): "did you mean `prod`?",
        asking("load"): "unknown job `load`; did you mean `Load`?",
        asking("Load", variables={"regoin": "x"}): "did you mean `region`?",
        asking("Load", variables={"count": "many"}): "`count` is numeric",
        asking("Load", variables={"region": 5}): "`region` is text",
    }
    listener.ask(*faults)
    forebay.run_until_idle()
    results, history = listener.results(listener.failure, 11), forebay.json("job", "history")
    for cause, result, entry in zip(faults.values(), results, history, strict=True):
        assert cause in result["message"]
        assert (list(result), result["state"], result["tasks"]) == (RESULT_KEYS, "FAILED", [])
        assert (entry["state"], entry["message"]) == ("FAILED", result["message"])
    assert not (forebay.dir / "ran").exists()


def test_requests_wait_visibly_while_schedules_are_off_and_other_projects_go_on(forebay, listener):
    write_job(forebay, "Load", 'type = "end_success"')
    other = {**PROJECT, "name": "Other"}
    listener.configure([{**PROJECT, "schedules_enabled": False}, other])
    listener.ask(asking("Load"), asking("Load"), asking("Load", project="Other"))
    forebay.run_until_idle()
    assert [each["projectName"] for each in listener.results(listener.success, 1)] == ["Other"]
    assert forebay.status()["jobs"]["waiting"] == {"Sales/Warehouse": 2}
    assert "2 requests for Sales/Warehouse waiting" in forebay.cli("status").stdout
    forebay.start().wait_for_log("ready")
    listener.configure([PROJECT, other])
    forebay.cli("start", "_trigger")
    assert len(listener.results(listener.success, 2)) == 2


def test_the_global_switch_takes_no_request_and_a_topic_switch_sends_no_result(forebay, listener):
    write_job(forebay, "Load", 'type = "end_success"')
    listener.ask(asking("Load"))
    listener.configure(enabled=False)
    forebay.run_until_idle()
    assert listener.broker.count(listener.requests) == 1
    listener.configure(success={"enabled": False, "to": listener.success.target})
    forebay.run_until_idle()
    assert [run["state"] for run in forebay.json("job", "history")] == ["SUCCESS"]
    assert listener.broker.count(listener.success) == 0


def test_a_redelivered_request_runs_once_with_dedup_and_check_warns_without(forebay, listener):
    write_job(forebay, "Load", 'type = "end_success"')
    listener.configure()
    assert "a redelivered request runs its job again" in forebay.cli("check").stderr
    listener.configure(dedup={"header": "id"})
    assert "warning" not in forebay.cli("check", "--connect").stderr
    for _ in range(2):
        listener.ask(Message(asking("Load").encode(), headers={"id": "1"}))
        forebay.run_until_idle()
    assert len(forebay.json("job", "history")) == 1
    listener.broker.delete(listener.failure)
    tests = json.loads(forebay.cli("check", "--connect", "--json", expect=1).stdout)["tests"]
    assert [test["subject"] for test in tests if not test["ok"]] == [
        f"failure results to {listener.failure.target}"
    ]


@pytest.mark.parametrize("idempotent", [False, True])
def test_a_kill_while_queued_and_running_gives_every_result_and_leaves_no_command(
    forebay, listener, idempotent
):
    write_job(forebay, "Slow", GATED, idempotent=idempotent)
    listener.configure()
    listener.ask(*(asking("Slow", variables={"region": each}) for each in "abc"))
    running = forebay.start()
    listener.wait_for(running=1, queued=2)
    wait_until(lambda: lines(forebay, "pids") and listener.broker.count(listener.requests) == 0)
    running.kill()
    wait_until(lambda: not is_alive(lines(forebay, "pids")[0]))
    forebay.write("go", "")
    forebay.run_until_idle()
    assert lines(forebay, "started") == list("aabc" if idempotent else "abc")
    assert len(listener.results(listener.success, 2 + idempotent)) == 2 + idempotent
    failures = listener.results(listener.failure, 1 - idempotent)
    assert ["outcome is unknown" in each["message"] for each in failures] == [True][idempotent:]


def test_a_result_waits_for_its_topic_through_a_kill_and_its_job_runs_once(forebay, listener):
    write_job(forebay, "Slow", GATED)
    forebay.write("go", "")
    listener.configure()
    listener.broker.delete(listener.success)
    listener.ask(asking("Slow"), asking("Unknown"))
    running = forebay.start()
    assert len(listener.results(listener.failure, 1)) == 1
    wait_until(lambda: listener.success.name in str(forebay.status()["jobs"]["error"]))
    listener.wait_for(unreported=1)
    running.kill()
    forebay.cli("key", "rotate")
    listener.broker.create(listener.success.name)
    forebay.run_until_idle()
    [message] = listener.broker.drain(listener.success, 1)
    assert message.headers["run_id"] == forebay.json("job", "history")[0]["run_id"]
    assert lines(forebay, "started") == ["eu"]
    stored = b"".join(path.read_bytes() for path in forebay.data_dir.rglob("*") if path.is_file())
    assert b"Warehouse" not in stored


def test_jobs_run_side_by_side_up_to_the_limit_and_a_run_can_be_cancelled(forebay, listener):
    for name in "ABC":
        write_job(forebay, name, GATED)
    listener.configure(max_running_jobs=2)
    listener.ask(*(asking(job, variables={"region": job}) for job in "AABC"))
    forebay.start()
    listener.wait_for(running=2, queued=2)
    wait_until(lambda: len(lines(forebay, "pids")) == 2)
    assert sorted(lines(forebay, "started")) == ["A", "B"]
    first, second, *_ = forebay.json("job", "history")
    forebay.cli("job", "cancel", second["run_id"])
    forebay.cli("job", "cancel", first["run_id"])
    wait_until(lambda: lines(forebay, "started")[2:] == ["C"])
    wait_until(lambda: not all(map(is_alive, lines(forebay, "pids")[:2])))
    messages = [each["message"] for each in listener.results(listener.failure, 2)]
    assert messages == ["cancelled before it started", "cancelled"]
    forebay.cli("job", "cancel", first["run_id"], expect=2)
    forebay.write("go", "")
    assert forebay.json("job", "run", "A", "--env", "dev")["state"] == "SUCCESS"


def test_a_long_error_fits_a_pubsub_result_and_stays_whole_in_the_history(forebay, pubsub):
    listener = Listener(forebay, pubsub)
    write_job(
        forebay, "Loud", 'type = "command"\nrun = ["sh", "-c", "yes é | head -n 2000; false"]'
    )
    listener.configure()
    listener.ask(asking("Loud"), b"x" * 9_000_000)
    forebay.start()
    messages = pubsub.drain(listener.failure, 2)
    assert all(len(value.encode()) <= 1024 for each in messages for value in each.headers.values())
    assert any("the limit is 256 KiB" in json.loads(each.body)["message"] for each in messages)
    [run] = forebay.json("job", "history", "--job", "Loud")
    assert run["tasks"][-1]["message"].count("é") == 2000


def run_by_hand(forebay, job, *arguments, expect=0, **tables):
    forebay.config(projects=[PROJECT], **tables)
    command = ("job", "run", job, "--environment", "dev", "--json", *arguments)
    return json.loads(forebay.cli(*command, expect=expect).stdout)


def test_a_command_gets_only_its_own_environment_and_shows_no_secret(forebay):
    forebay.env.update(OTHER="hidden", TOKEN="s3cret-value")
    write_job(forebay, "Env", 'type = "command"\nrun = ["env"]\nenv.API = { env = "TOKEN" }')
    run = run_by_hand(forebay, "Env", "--var", f"region={AWKWARD}")
    seen = dict(line.split("=", 1) for line in run["tasks"][-1]["message"].splitlines())
    for inherited in ("PATH", "HOME", "LANG", "TZ"):
        seen.pop(inherited, None)
    seen = {name: value for name, value in seen.items() if "_landed_" not in name}
    assert seen == {"API": "***", "FOREBAY_VAR_region": AWKWARD, "FOREBAY_VAR_count": "1"}


def test_a_time_out_ends_the_whole_process_group(forebay):
    write_job(forebay, "Slow", GATED + '\ntimeout = "2s"')
    assert "timed out after 2s" in run_by_hand(forebay, "Slow", expect=1)["message"]
    wait_until(lambda: not is_alive(lines(forebay, "pids")[0]))


def test_a_list_of_statements_commits_whole_or_not_at_all(forebay, postgres):
    table = unique()
    postgres.query(f'CREATE TABLE "{table}" (n int)')
    inserts = [f'INSERT INTO "{table}" VALUES ({value})' for value in ("1", "${count}")]
    write_job(forebay, "Two", f"type = 'sql'\nconnection = 'db'\nsql = {json.dumps(inserts)}")
    connections = {"db": postgres.connection()}
    run = run_by_hand(forebay, "Two", "--var", "count=2.9", expect=1, connections=connections)
    assert "invalid input syntax for type integer" in run["message"]
    assert run_by_hand(forebay, "Two", connections=connections)["row_count"] == 2
    assert len(postgres.query(f'SELECT * FROM "{table}"')) == 2


def test_sql_runs_through_a_pooler_after_its_table_has_changed(forebay, pgbouncer):
    table = unique()
    pgbouncer.query(f"CREATE TABLE {table} AS SELECT 1 AS n")
    with pgbouncer.connect() as one, pgbouncer.connect() as other:
        one.execute("BEGIN")
        other.execute("BEGIN")
    sql = f"SELECT * FROM {table} WHERE n <= ${{count}}"
    write_job(forebay, "Read", f"type = 'sql'\nconnection = 'db'\nsql = '{sql}'")
    for column in "abc":
        run = run_by_hand(
            forebay, "Read", "--var", "count=1", connections={"db": pgbouncer.connection()}
        )
        assert run["row_count"] == 1
        pgbouncer.query(f"ALTER TABLE {table} ADD {column} int")


def test_a_failed_http_step_does_not_quote_the_key_in_its_path(forebay):
    class Hook(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(404, explain=f"Cannot GET {self.path}")

    with HTTPServer(("127.0.0.1", 0), Hook) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/hook/hunter2"
        write_job(forebay, "Tell", f"type = 'http'\nurl = '{url}'")
        run = json.dumps(run_by_hand(forebay, "Tell", expect=1))
        server.shutdown()
    assert "Cannot GET" in run
    assert "hunter2" not in run


def test_a_good_reply_keeps_its_values_and_loses_the_credentials_that_it_echoes(forebay):
    class Echo(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(f"{self.path}\n{self.headers}".encode())

    with HTTPServer(("127.0.0.1", 0), Echo) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        path = "/hunter4Tq/runs/2026-03-01/12345?area=north&api_key=hunter2&code=hunter5Zx"
        url = f"http://127.0.0.1:{server.server_port}{path}"
        secret = "Authorization = 'Bearer hunter3', X-Auth = 'hunter/k9Rw+aB7c='"
        headers = f"{{ {secret}, X-Team = 'billing' }}"
        write_job(forebay, "Ask", f"type = 'http'\nurl = '{url}'\nheaders = {headers}")
        run = json.dumps(run_by_hand(forebay, "Ask"))
        server.shutdown()
    assert "/***/runs/2026-03-01/12345?area=north&" in run
    assert "billing" in run
    assert "hunter" not in run


def test_http_and_publish_carry_a_variable_as_text_with_all_its_digits(forebay, rabbitmq):
    received = []

    class Hook(BaseHTTPRequestHandler):
        def do_POST(self):
            received.append((self.path, self.rfile.read(int(self.headers["content-length"]))))
            self.send_response(503 if len(received) == 1 else 204)
            self.end_headers()

    queue, body = rabbitmq.create(), """body = '{"region": "${region}", "count": ${count}}'"""
    with HTTPServer(("127.0.0.1", 0), Hook) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/hook/${{region}}"
        http = f"type = 'http'\nurl = '{url}'\nretry = {{ times = 1 }}\n{body}"
        write_job(forebay, "Tell", http, f"type = 'publish'\nto = '{queue.target}'\n{body}")
        variables = ("--var", f"region={AWKWARD}", "--var", "count=9007199254740993")
        run_by_hand(forebay, "Tell", *variables, connections={"rabbitmq": rabbitmq.connection()})
        server.shutdown()
    path, posted = received[1]
    assert (path.count("/"), "?" in path) == (2, False)
    expected = {"region": AWKWARD, "count": 9007199254740993}
    assert json.loads(posted) == json.loads(rabbitmq.drain(queue, 1)[0].body) == expected


@pytest.mark.parametrize(
    ("component", "expected"),
    [
        ('type = "or"\nnext = ["Start 0"]', "cycle: Start 0 → Step 0 → Start 0"),
        ('type = "or"\nnext = ["Step 9"]', "did you mean `Step 0`?"),
        ('type = "run_job"\njob = "Bad"', "call each other in a cycle"),
        ('type = "sql"\nconnection = "db"\nsql = "SELECT 1"', "unknown connection `db`"),
        ('type = "http"\nurl = "https://example.com/${regoin}"', "did you mean `region`?"),
    ],
)
def test_check_shows_the_file_and_line_of_a_faulty_job(forebay, component, expected):
    write_job(forebay, "Bad", component)
    forebay.config(projects=[PROJECT])
    error = forebay.cli("check", expect=2).stderr
    assert expected in error
    assert "Bad.toml:" in error


def test_check_names_a_missing_default(forebay):
    variables = {"region": {"type": "text", "defaults": {"dev": "test"}}}
    forebay.config(projects=[{**PROJECT, "variables": variables}])
    assert "`region` has no default for `prod`" in forebay.cli("check", expect=2).stderr


def test_the_example_project_runs_its_request(forebay):
    example = Path(__file__).parent.parent / "examples" / "jobs"
    ignored = shutil.ignore_patterns("forebay-data", "forebay.key")
    shutil.copytree(example, forebay.dir, dirs_exist_ok=True, ignore=ignored)
    assert os.access(forebay.dir / "jobs" / "extract.sh", os.X_OK)
    forebay.run_until_idle()
    [run] = forebay.json("job", "history")
    shown = forebay.cli("job", "history", run["run_id"]).stdout
    assert run["state"] == "SUCCESS"
    assert "extracted 7 days of customers for us" in shown
    assert "weekly report for us" in shown
    # No step of it counts rows, so its line ends with the time, and not with a 0.
    assert forebay.cli("job", "history").stdout.split()[-2] == "SUCCESS"


def test_a_secret_is_masked_whole_also_when_it_holds_another_or_is_a_default(forebay):
    forebay.env.update(NAME="app", URL="app:s3cret", DEFAULT="hunter2")
    command = """run = ["sh", "-c", "echo $A $B $FOREBAY_VAR_key"]
env = { A = { env = "NAME" }, B = { env = "URL" } }"""
    write_job(forebay, "Echo", f'type = "command"\n{command}')
    key = {"type": "text", "defaults": {"dev": {"env": "DEFAULT"}, "prod": "x"}}
    forebay.config(projects=[{**PROJECT, "variables": {"key": key}}])
    assert (
        forebay.json("job", "run", "Echo", "--env", "dev")["tasks"][-1]["message"] == "*** *** ***"
    )


def test_a_request_that_cannot_be_decompressed_gets_a_result_and_stays_among_the_failures(
    forebay, listener
):
    write_job(forebay, "Load", 'type = "end_success"')
    listener.configure(decompress="gzip")
    listener.ask(gzip.compress(asking("Load").encode())[:20])
    forebay.run_until_idle()
    listener.ask(*[gzip.compress(asking("Load").encode())] * 10)
    forebay.run_until_idle()
    assert "damaged or cut short" in listener.results(listener.failure, 1)[0]["message"]
    assert len(forebay.json("job", "history", "--failed", "--limit", "2")) == 1


def test_a_cut_run_is_reported_while_schedules_are_off(forebay, listener):
    write_job(forebay, "Slow", GATED)
    listener.configure()
    listener.ask(asking("Slow"))
    running = forebay.start()
    wait_until(lambda: lines(forebay, "pids"))
    running.kill()
    listener.configure([{**PROJECT, "schedules_enabled": False}])
    forebay.run_until_idle()
    assert "outcome is unknown" in listener.results(listener.failure, 1)[0]["message"]


def test_a_clean_stop_lets_a_job_finish_and_sends_its_result(forebay, listener):
    write_job(forebay, "Slow", GATED)
    listener.configure()
    listener.ask(asking("Slow"))
    running = forebay.start()
    wait_until(lambda: lines(forebay, "pids"))
    threading.Timer(1, forebay.write, ("go", "")).start()
    running.stop()
    assert len(listener.results(listener.success, 1)) == 1


def test_an_interrupted_manual_run_is_not_repeated_and_its_ledger_refuses_another_key(forebay):
    write_job(forebay, "Slow", GATED, idempotent=True)
    forebay.config(projects=[PROJECT])
    running = forebay.start("job", "run", "Slow", "--env", "dev")
    wait_until(lambda: lines(forebay, "pids"))
    running.kill()
    forebay.write("go", "")
    run_by_hand(forebay, "Slow")
    assert len(lines(forebay, "started")) == 2
    forebay.config(consumers={"new": {"from": "file:in.jsonl", "to": ["changelog:lake"]}})
    forebay.env["FOREBAY_KEY"] = "ab" * 32
    assert "wrong key" in forebay.cli("run", "--until-idle", "1s", expect=1).stderr
    assert not (forebay.data_dir / "consumers" / "new").exists()
