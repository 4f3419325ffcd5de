"""The routes that watch and steer a live node."""

import json
from urllib.parse import quote

import pytest
from prometheus_client.openmetrics.parser import text_string_to_metric_families

from testbed.api import TOKEN, Api, bearer
from testbed.host import LOOPBACK
from testbed.waiting import wait_until

LAKE = "changelog:lake"
LETTERS = "/consumers/c/dead-letters"
BIG = 9007199254740993
JOB = """
name = "Report"
components = [
  { name = "Start", type = "start", next = ["Say"] },
  { name = "Say", type = "command", run = ["sh", "-c", 'echo "$FOREBAY_VAR_n"; sleep "$FOREBAY_VAR_wait"'], on_success = ["End"] },
  { name = "End", type = "end_success" },
]
"""  # noqa: E501
RUN = {"group": "G", "project": "P", "version": "v", "environment": "dev", "job": "Report"}


def typed(kind="bigint", **keys):
    schema = {"columns": [{"name": "n", "type": kind}]}
    base = {"from": "file:in", "mode": "payload", "batch": {"ttl": 0}, "to": [LAKE]}
    return base | {"schema": schema} | keys


def numbered(values):
    return "".join(json.dumps({"n": value}) + "\n" for value in values)


@pytest.fixture
def api(forebay):
    (forebay.dir / "in").mkdir()
    return Api(forebay)


def overview(api, name="c"):
    [consumer] = api.get("/overview", consumer=name)["consumers"]
    return consumer


def pages(api, path, items, cursor, **query):
    found, place = [], None
    while True:
        page = api.get(path, **query, **{cursor: place})
        found += page[items]
        if (place := page["next"]) is None:
            return found


def test_the_overview_shows_a_stuck_target_and_remembers_its_error(api, forebay):
    forebay.write("out", "a file where a folder should be")
    api.configure(consumers={"c": {"from": "file:in", "to": ["file:out/copy.jsonl"]}})
    api.start()
    wait_until(lambda: overview(api)["history"]["rate"])
    forebay.write("in/a.jsonl", numbered(range(30)))
    wait_until(lambda: 30 in overview(api)["history"]["backlog"])
    stuck = overview(api)
    assert (stuck["from"], stuck["mode"], stuck["backlog"]) == ("file:in", "passthrough", 30)
    assert max(stuck["history"]["rate"]) > 0
    assert stuck["oldest_undelivered_seconds"] > 0
    error = stuck["last_error"]
    assert (error["place"], error["is_current"]) == ("file:out/copy.jsonl", True)

    api.post("/consumers/c/stop")
    assert forebay.status()["consumers"]["c"]["state"] == "stopped"
    (forebay.dir / "out").unlink()
    api.post("/consumers/c/start")
    forebay.wait_for("c", delivered=30)
    mended = overview(api)
    assert (mended["backlog"], mended["oldest_undelivered_seconds"]) == (0, None)
    assert mended["last_error"] == error | {"is_current": False}
    assert "did you mean `c`" in api.post("/consumers/cc/start", expect=404)["error"]


def test_dead_letters_are_paged_shown_dropped_and_replayed(api, forebay):
    api.configure(consumers={"c": typed()})
    running = api.start()
    assert api.get(LETTERS)["dead_letters"] == []
    forebay.write("in/a.jsonl", numbered([1, *(f"<b>{n}" for n in range(25))]))
    forebay.wait_for("c", dead_letters=25)
    listed = pages(api, LETTERS, "dead_letters", "from", limit=10)
    assert listed == forebay.json("dead-letters", "list", "c")["dead_letters"]
    assert api.get(LETTERS)["targets"] == [{"name": LAKE, "count": 25}]
    ids = [letter["id"] for letter in listed]
    shown = api.get(f"{LETTERS}/{ids[3]}", target=LAKE)
    assert (shown["body"], shown["column"], shown["is_cut"]) == ('{"n": "<b>3"}', "n", False)
    assert "on request" not in running.log

    for unclear in [{}, {"ids": ids}, {"target": LAKE}, {"target": LAKE, "ids": [], "all": True}]:
        api.post(f"{LETTERS}/drop", unclear, 400)
    api.post(f"{LETTERS}/drop", {"target": LAKE, "ids": [ids[0], 999]}, 400)
    api.post(f"{LETTERS}/drop", {"target": LAKE, "ids": ids[:5]})
    api.get(f"{LETTERS}/{ids[0]}", 404)
    assert api.get(LETTERS)["total"] == 20

    columns = [{"name": "text", "type": "string", "path": "n"}]
    api.configure(consumers={"c": typed(schema={"columns": columns})})
    api.post(f"{LETTERS}/replay", {"all": True})
    forebay.wait_for("c", delivered=21, discarded=5, dead_letters=0)
    assert [row["text"] for row in forebay.rows("lake")][1:] == [f"<b>{n}" for n in range(5, 25)]


def test_a_large_or_binary_body_is_cut_for_show_and_downloads_whole(api, forebay):
    bodies = ["€".encode() * 100_000, b"\xff<script>"]
    for number, body in enumerate(bodies):
        forebay.write(f"in/{number}.json", body)
    api.configure(consumers={"c": typed()})
    api.start()
    forebay.wait_for("c", dead_letters=2)
    ids = [letter["id"] for letter in api.get(LETTERS)["dead_letters"]]
    large, binary = (api.get(f"{LETTERS}/{it}") for it in ids)
    assert (large["body"], large["is_cut"]) == ("€" * ((256 << 10) // 3), True)
    assert binary["body_base64"] == "/zxzY3JpcHQ+"
    for letter, body in zip(ids, bodies, strict=True):
        reply = api.send("GET", f"/api/v1{LETTERS}/{letter}/body", bearer(TOKEN))
        assert (reply.body, reply.headers.get_content_disposition()) == (body, "attachment")
        assert reply.headers["Content-Type"] == "application/octet-stream"


def test_late_rows_are_listed_with_their_digits_and_dropped(api, forebay):
    columns = [{"name": "n", "type": "bigint"}, {"name": "at", "type": "timestamp"}]
    watermark = {"time": "event", "column": "at", "delay": "1s"}
    window = {"size": "1m", "aggregate": {"total": "sum(n)"}}
    consumer = typed(schema={"columns": columns}, watermark=watermark, window=window)
    api.configure(consumers={"c": consumer})
    api.start()
    forebay.write("in/a.jsonl", '{"n": 1, "at": "2020-01-02T00:00:00Z"}\n')
    forebay.wait_for("c", delivered=1)
    forebay.write("in/b.jsonl", f'{{"n": {BIG}, "at": "2020-01-01T00:00:00Z"}}\n' * 3)
    forebay.wait_for("c", late_rows=3)
    rows = pages(api, "/consumers/c/late-rows", "late_rows", "from", limit=2)
    assert [json.loads(row["row"])["n"] for row in rows] == [BIG] * 3
    api.post("/consumers/c/late-rows/drop", {"target": LAKE, "through": rows[1]["id"]})
    assert api.get("/consumers/c/late-rows")["late_rows"] == rows[2:]


def test_a_change_log_is_read_in_pages_with_every_digit(api, forebay):
    kinds = {"n": "bigint", "d": "decimal(30,2)", "s": "string", "l": "array<bigint>", "j": "json"}
    columns = [{"name": name, "type": kind} for name, kind in kinds.items()]
    api.configure(consumers={"c": typed(schema={"columns": columns}, to=[LAKE, "file:copy.jsonl"])})
    api.start()
    assert api.get("/consumers/c/changelog/rows")["rows"] == []
    forebay.write("in/a.jsonl", numbered(range(120)))
    forebay.wait_for("c", delivered=120)
    forebay.write("in/b.jsonl", f'{{"n":{BIG},"d":{BIG}0.10,"s":"null","l":[{BIG}],"j":"x"}}\n')
    forebay.wait_for("c", delivered=121)

    [log] = api.get("/changelogs")["changelogs"]
    assert (log["consumer"], log["target"], log["rows"]) == ("c", LAKE, 121)
    files = pages(api, "/consumers/c/changelog/files", "files", "offset", target=LAKE, limit=1)
    assert files[::-1] == forebay.json("changelog", "list", "lake")
    newest = api.get("/consumers/c/changelog/rows")
    assert newest["columns"][:5] == columns
    assert newest["rows"][0][:5] == [str(BIG), f"{BIG}0.10", "null", f"[{BIG}]", '"x"']
    rows = [
        row
        for file in files[:0:-1]
        for row in pages(api, "/consumers/c/changelog/rows", "rows", "offset", file=file["file"])
    ]
    assert [row[:2] for row in rows] == [[str(n), None] for n in range(120)]
    api.get("/consumers/c/changelog/rows", 404, file="../forebay.key")
    api.get("/consumers/c/changelog/files", 404, target="file:copy.jsonl")


def test_a_change_log_is_replayed_from_a_file_into_a_target(api, forebay):
    api.configure(consumers={"c": typed()})
    api.start()
    for count, value in enumerate([1, BIG, 3], 1):
        forebay.write(f"in/{count}.jsonl", numbered([value]))
        forebay.wait_for("c", delivered=count)
    since = api.get("/consumers/c/changelog/files")["files"][1]["file"]
    path = "/consumers/c/changelog/replay"
    replay = {"target": LAKE, "since": since, "to": "file:files/again.jsonl", "consumer": "again"}
    for field, value, status in [
        ("since", "yesterday", 400),
        ("to", "nowhere:x", 400),
        ("to", "file:forebay.toml", 403),
        ("consumer", "c", 409),
    ]:
        assert api.post(path, replay | {field: value}, status)["field"] == field
    api.post(path, replay)
    forebay.wait_for("again", delivered=2)
    written = (forebay.dir / "files/again.jsonl").read_text().splitlines()
    assert [json.loads(line)["n"] for line in written] == [BIG, 3]


def test_a_job_is_drawn_run_cancelled_and_found_in_the_history(api, forebay):
    forebay.write("jobs/report.toml", JOB)
    variables = {name: {"type": "numeric", "defaults": {"dev": 0}} for name in ("n", "wait")}
    project = {"group": "G", "name": "P", "environments": ["dev"], "versions": {"v": "jobs"}}
    api.configure(projects=[project | {"variables": variables}])
    api.start()
    [project] = api.get("/jobs")["projects"]
    assert project["variables"][0] == {"name": "n", "type": "numeric", "defaults": {"dev": "0"}}
    say = project["versions"][0]["jobs"][0]["components"][1]
    assert (say["type"], say["links"]) == ("command", [{"when": "on_success", "to": "End"}])
    assert "did you mean `Report`" in api.post("/runs", RUN | {"job": "Reprot"}, 400)["error"]
    assert "numeric" in api.post("/runs", RUN | {"variables": {"n": "x"}}, 400)["error"]
    assert api.get("/runs") == {"runs": [], "next": None}

    def run(state, **variables):
        run_id = api.post("/runs", RUN | {"variables": variables})["run_id"]
        wait_until(lambda: api.get(f"/runs/{run_id}")["state"] == state)
        return run_id

    ids = [run("SUCCESS", n=str(BIG + number)) for number in range(4)]
    first = api.get(f"/runs/{ids[0]}")
    assert first == forebay.json("job", "history", ids[0])
    assert first["variables"] == {"n": str(BIG)}
    assert str(BIG) in [task["message"].strip() for task in first["tasks"]]
    ids.append(run("RUNNING", wait="600"))
    api.post(f"/runs/{ids[-1]}/cancel")
    api.post(f"/runs/{ids[-1]}/cancel", expect=409)
    api.get("/runs/none", 404)

    def listed(**query):
        return [run["run_id"] for run in pages(api, "/runs", "runs", "before", limit=2, **query)]

    assert listed() == ids[::-1]
    assert (listed(state="FAILED"), listed(job="Other")) == (ids[-1:], [])


def test_metrics_agree_with_the_status_whatever_a_target_is_named(api, forebay):
    name = 'a "b"\\\n'
    api.configure(consumers={"c": typed(to=[{"address": LAKE, "name": name}])})
    forebay.write("in/a.jsonl", numbered([1, 2, "x"]))
    api.start()
    forebay.wait_for("c", delivered=2, dead_letters=1)
    text = api.send("GET", "/metrics", bearer(TOKEN)).text
    samples = {
        it.name: it for family in text_string_to_metric_families(text) for it in family.samples
    }
    assert samples["forebay_delivered_total"].labels == {"consumer": "c", "target": name}
    expected = {"received_total": 3, "delivered_total": 2, "dead_letters": 1, "pending": 0}
    assert {key: samples[f"forebay_{key}"].value for key in expected} == expected
    assert samples["forebay_consumer_running"].value == 1
    assert api.send("GET", f"/api/v1{LETTERS}?target={quote(name)}", bearer(TOKEN)).status == 200


def test_json_logs_are_an_object_a_line_to_the_last(forebay):
    forebay.config(consumers={"c": typed(to=[{"address": LAKE, "name": "a\u202e\nb"}])})
    forebay.write("in/a.jsonl", numbered([1]))
    log = forebay.cli("--log-format", "json", "run", "--until-idle", "200ms").stderr
    events = [json.loads(line) for line in log.splitlines()]
    assert all({"timestamp", "level", "message"} <= set(event) for event in events)
    assert (events[-1]["lane"], events[-1]["delivered"]) == ("a\u202e\nb", 1)
    forebay.env["FOREBAY_LOG_FORMAT"] = "json"
    assert json.loads(forebay.cli("run", "none", expect=2).stderr)["level"] == "ERROR"


def test_the_served_demo_gives_every_screen_something_to_show(forebay):
    api = Api(forebay)
    running = api.start("demo", "--serve", "--listen", f"{LOOPBACK}:{api.port}")
    api.token = forebay.cli("-c", "forebay-demo/forebay.toml", "token").stdout.strip()
    wait_until(lambda: overview(api, "orders")["status"]["received"] > 2000)
    wait_until(lambda: {"SUCCESS", "FAILED"} <= {run["state"] for run in api.get("/runs")["runs"]})
    wait_until(lambda: api.get("/consumers/order-lines/dead-letters")["total"])
    wait_until(lambda: api.get("/consumers/order-lines/changelog/rows")["rows"])
    running.stop()
