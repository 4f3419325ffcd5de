"""Jobs that start on a schedule or after a commit."""

import json
import shutil
import time
from datetime import UTC, datetime

import pytest
from prometheus_client.openmetrics.parser import text_string_to_metric_families

from testbed import wait_until
from testbed.api import TOKEN, Api, bearer
from testbed.feed import SOURCE, feed
from testbed.host import CHECKOUT
from testbed.jobs import PROJECT, asking, lines, write_job
from testbed.tables import virtualenv

LANDED = "$FOREBAY_VAR_landed_consumer $FOREBAY_VAR_landed_messages $FOREBAY_VAR_landed_rows"
TARGET = {"address": "delta:lake", "run_job": {"job": "Log", "environment": "prod"}}
CONSUMER = {"from": SOURCE, "mode": "payload", "batch": {"ttl": 0}, "to": [TARGET]}


def shell(script):
    return f"type = 'command'\nrun = ['sh', '-c', '''{script}''']"


def schedule(forebay, cron="* * * * * *", is_on=True, **keys):
    write_job(forebay, "Log", shell('echo "$FOREBAY_VAR_region" >> ../ran'))
    entry = {"job": "Log", "cron": cron, "environment": "prod"} | keys
    forebay.config(projects=[PROJECT | {"schedules": [entry], "schedules_enabled": is_on}])


def runs(forebay):
    return forebay.json("job", "history", "--limit", "1000")


def after_commits(forebay, is_on=True):
    """Its job logs what it is told, and waits for the file `go`."""
    wait = "until [ -e ../go ]; do sleep 0.05; done"
    write_job(forebay, "Log", shell(f'echo "{LANDED}" >> ../told; {wait}'))
    feed(forebay, [])
    forebay.config(projects=[PROJECT | {"schedules_enabled": is_on}], consumers={"c": CONSUMER})


def commit(forebay, delivered):
    feed(forebay, [[{"id": 1}, {"id": 2}]])
    forebay.wait_for("c", delivered=delivered)


def test_a_schedule_runs_with_its_variables_and_needs_no_trigger(forebay):
    schedule(forebay, variables={"region": "apac"})
    forebay.start()
    wait_until(lambda: len(lines(forebay, "ran")) >= 2)
    assert set(lines(forebay, "ran")) == {"apac"}
    assert {run["started_by"] for run in runs(forebay)} == {"schedule"}


def test_the_next_run_is_on_the_zones_clock(forebay):
    schedule(forebay, "30 5 * * *", time_zone="Asia/Kolkata")
    forebay.start()
    [shown] = wait_until(lambda: forebay.status().get("jobs", {}).get("schedules"))
    next_run = datetime.fromisoformat(shown["next_run_at"])
    assert (next_run.hour, next_run.minute) == (0, 0)
    assert 0 < (next_run - datetime.now(UTC)).total_seconds() <= 86_400


def test_runs_that_were_missed_become_one(forebay):
    first = (datetime.now(UTC).second + 6) % 54
    schedule(forebay, f"{first}-{first + 3} * * * * *")
    [shown] = forebay.run_until_idle(idle="100ms")["jobs"]["schedules"]
    before = len(lines(forebay, "ran"))
    time.sleep(max(0, datetime.fromisoformat(shown["next_run_at"]).timestamp() + 4 - time.time()))
    for _ in range(2):
        forebay.run_until_idle()
        assert len(lines(forebay, "ran")) == before + 1


@pytest.mark.parametrize(("is_on", "flags"), [(False, []), (True, ["--no-schedules"])])
def test_a_schedule_that_is_off_runs_nothing_and_misses_nothing(forebay, is_on, flags):
    schedule(forebay, is_on=is_on)
    status = forebay.json("run", "--until-idle", "2s", *flags)
    assert [it["next_run_at"] for it in status["jobs"]["schedules"]] == [None]
    assert runs(forebay) == []


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"cron": "0 25 * * *"}, "0 25 * * *"),
        ({"cron": "0 0 31 2 *"}, "no date has"),
        ({"time_zone": "Europe/Berlinn"}, "Europe/Berlin`"),
        ({"job": "Lgo"}, "`Log`"),
        ({"variables": {"count": "many"}}, "count"),
    ],
)
def test_a_wrong_schedule_fails_check_at_its_place(forebay, keys, words):
    schedule(forebay, **keys)
    error = forebay.cli("check", expect=2).stderr
    assert words in error and "forebay.toml:" in error


def test_commits_during_a_run_become_one_more_run(forebay):
    after_commits(forebay)
    forebay.start()
    commit(forebay, 1)
    wait_until(lambda: lines(forebay, "told"))
    for delivered in (2, 3, 4):
        commit(forebay, delivered)
    forebay.write("go", "")
    wait_until(lambda: [run["state"] for run in runs(forebay)] == ["SUCCESS"] * 2)
    assert lines(forebay, "told") == ["c 1 2", "c 3 6"]


def test_a_crash_loses_no_commit_and_a_restart_repeats_none(forebay):
    after_commits(forebay)
    running = forebay.start()
    commit(forebay, 1)
    wait_until(lambda: lines(forebay, "told"))
    commit(forebay, 2)
    running.kill()
    forebay.write("go", "")
    for _ in range(2):
        forebay.run_until_idle()
        assert lines(forebay, "told") == ["c 1 2", "c 2 4"]


def test_commits_wait_for_the_projects_switch(forebay):
    after_commits(forebay, is_on=False)
    forebay.write("go", "")
    feed(forebay, [{"id": 1}])
    assert forebay.run_until_idle()["jobs"]["waiting"] == {"Sales/Warehouse": 1}
    assert lines(forebay, "told") == []
    after_commits(forebay)
    forebay.run_until_idle()
    assert lines(forebay, "told") == ["c 1 1"]


def test_a_wrong_run_job_fails_check_at_its_place(forebay):
    after_commits(forebay)
    config = forebay.dir / "forebay.toml"
    config.write_text(config.read_text().replace('"Log"', '"Lgo"'))
    error = forebay.cli("check", expect=2).stderr
    assert "`Log`" in error and "forebay.toml:" in error


def test_metrics_count_failures_and_give_each_jobs_last_success(forebay):
    api, name = Api(forebay), 'Say "it"'
    forebay.write(
        "jobs/say.toml",
        f"""name = '{name}'
components = [{{ name = "Start", type = "start", next = ["Do"] }},
  {{ name = "Do", type = "command", run = ["test", "-e", "../go"] }}]""",
    )
    api.configure(projects=[PROJECT])
    running = api.start()
    began = time.time()
    for state in ("FAILED", "SUCCESS"):
        run = api.post("/runs", json.loads(asking(name)))["run_id"]
        wait_until(lambda: api.get(f"/runs/{run}")["state"] == state)  # noqa: B023
        forebay.write("go", "")
    running.stop()
    api.start()
    text = api.send("GET", "/metrics", bearer(TOKEN)).text
    families = text_string_to_metric_families(text)
    samples = {it.name: it for family in families for it in family.samples}
    assert samples["forebay_runs_failed_total"].value == 1
    assert samples["forebay_job_runs_failed_total"].value == 1
    success = samples["forebay_job_last_success_timestamp_seconds"]
    assert success.labels["job_name"] == name and began - 1 <= success.value <= time.time()


def test_the_example_lands_rows_in_delta_and_then_builds_a_report(forebay, tools):
    shutil.copytree(CHECKOUT / "examples/report", forebay.dir, dirs_exist_ok=True)
    forebay.env["PATH"] = f"{virtualenv() / 'bin'}:{forebay.env['PATH']}"
    forebay.run_until_idle()
    assert lines(forebay, "report.csv") == ["city,orders,revenue", "Lisbon,2,61.50", "Oslo,2,45.49"]
    forebay.write("orders/more.jsonl", '{"id": 6, "city": "Oslo", "total": 100, "state": "paid"}\n')
    forebay.run_until_idle()
    assert lines(forebay, "report.csv")[1] == "Oslo,3,145.49"
