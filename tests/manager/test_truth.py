"""A screen shows what the running process holds, and one fault spoils only its own part."""

import json
import re

from playwright.sync_api import expect

from testbed.api import TOKEN
from testbed.feed import feed
from testbed.jobs import GATED, PROJECT, asking, write_job
from testbed.waiting import wait_until

from .scenes import STRICT, add_lines, begin_consumer, down_url, start_consumer

ECHO = "type = 'command'\nrun = ['echo', '{}']"


def run_now(manager, job):
    manager.open("/jobs", "Jobs")
    manager.press(f"Run now: {job}")
    manager.press("Run")
    manager.expect_heading(job)


def test_a_preview_has_the_targets_own_mode_and_stored_columns(manager):
    targets = ["changelog:files/lake", {"address": "changelog:files/raw", "mode": "message"}]
    start_consumer(manager, [{"id": 1, "price": 1.5}], to=targets)
    manager.forebay.wait_for("c", delivered=1)
    manager.follow("Edit c")
    manager.field("Sample message").fill('{"price": 2}')
    manager.press("Parse sample")
    headings = manager.page.get_by_role("group", name="Preview rows").locator("th")
    expect(headings).to_contain_text(["idbigint", "pricedouble"])
    manager.field("Rows for").select_option(label="files/raw")
    expect(manager.cells("Preview rows")).to_contain_text(['{"price": 2}'])


def test_results_and_rows_go_when_what_gave_them_changes(manager):
    begin_consumer(manager, [{"n": 1}])
    manager.press("Test")
    manager.press("Peek at the source")
    manager.sees("1 row")
    manager.sees("works")
    manager.field("Source file or folder").fill("files/other.jsonl")
    expect(manager.page.get_by_text("works")).to_have_count(0)
    expect(manager.cells("Preview rows")).to_have_count(0)
    manager.press("Parse sample")
    manager.sees("1 row")
    manager.field("Sample message").fill('{"n": 2}')
    expect(manager.cells("Preview rows")).to_have_count(0)


def test_a_changed_config_is_offered_for_reload(manager):
    start_consumer(manager)
    manager.rewrite("files/lake", "files/other")
    manager.sees("The files have changed for c")
    manager.sees("changelog:files/lake")
    assert manager.barriers() == []
    manager.press("Reload")
    manager.sees("changelog:files/other")
    expect(manager.button("Reload")).to_have_count(0)


def test_jobs_are_shown_as_they_would_run_until_a_reload(manager):
    write_job(manager.forebay, "Load", ECHO.format("old"))
    manager.start(trigger={"from": "file:files/requests"}, projects=[PROJECT])
    write_job(manager.forebay, "Load", ECHO.format("new"), ECHO.format("more"))
    manager.open("/jobs/Sales/Warehouse/default/Load", "Load")
    manager.sees("The job files have changed")
    expect(manager.page.locator(".graph .node")).to_have_count(2)
    manager.press("Run now")
    manager.press("Run")
    expect(manager.page.get_by_label("Output of Step 0")).to_have_text("old")
    manager.follow("Open the job")
    manager.press("Reload")
    expect(manager.page.locator(".graph .node")).to_have_count(3)
    expect(manager.button("Reload")).to_have_count(0)


def test_a_stopped_trigger_is_shown_and_saving_starts_it(manager):
    write_job(manager.forebay, "Load", ECHO.format("hello"))
    manager.start(trigger={"from": "file:files/requests"}, projects=[PROJECT])
    manager.forebay.cli("stop", "_trigger")
    add_lines(manager, "files/requests/a.jsonl", [asking("Load")])
    manager.follow("Jobs")
    manager.sees("The trigger is stopped")
    manager.follow("Show the trigger")
    expect(manager.page.get_by_role("article")).to_contain_text("Stopped")
    manager.press("Save trigger")
    expect(manager.page.get_by_role("article")).to_contain_text("Running")
    assert "_trigger" not in manager.page.locator("body").inner_text()
    manager.follow("History")
    expect(manager.cells("Runs")).to_contain_text(["Success"])


def test_a_version_lists_its_own_runs_and_history_keeps_its_filter(manager):
    write_job(manager.forebay, "Load", "type = 'end_failure'")
    manager.start(projects=[PROJECT | {"versions": {"v1": "jobs", "v2": "jobs"}}])
    manager.api.post("/runs", json.loads(asking("Load", version="v1")))
    manager.open("/jobs/Sales/Warehouse/v1/Load", "Load")
    expect(manager.cells("Runs")).to_contain_text(["Failed"])
    manager.open("/jobs/Sales/Warehouse/v2/Load", "Load")
    manager.sees("No runs")
    manager.open("/jobs/history", "Jobs")
    manager.field("State").select_option("FAILED")
    manager.follow("Load")
    manager.expect_heading("Load")
    manager.page.go_back()
    expect(manager.field("State")).to_have_value("FAILED")


def test_a_tasks_output_is_read_as_it_comes_and_outlasts_a_cancel(manager):
    script = r"""printf '\033[32mfirst\033[0m\n'; until [ -e ../go ]; do sleep 0.05; done
echo second; sleep 600"""
    write_job(manager.forebay, "Slow", f"type = 'command'\nrun = ['sh', '-c', '''{script}''']")
    manager.start(projects=[PROJECT])
    run_now(manager, "Slow")
    first, output = manager.page.url, manager.page.get_by_label("Output of Step 0")
    expect(output).to_have_text("first")
    manager.forebay.write("go", "")
    expect(output).to_have_text("first second")
    assert manager.barriers() == []

    run_now(manager, "Slow")
    manager.sees("It has not started yet")
    manager.page.goto(first)
    expect(output).to_have_text("first second")
    manager.press("Cancel the run")
    manager.press("Cancel the run")
    task = manager.page.locator(".task", has=output)
    expect(task).to_contain_text("Failed")
    expect(output).to_contain_text("first second")
    expect(task.locator("> .small")).not_to_have_text("0 ms")


def test_values_attempts_and_long_names_are_shown_whole(manager, postgres):
    long = "Load the orders of the region "
    steps = f"""name = "Load"
components = [
  {{ name = "Start", type = "start", next = ["{long}north", "{long}south"] }},
  {{ name = "{long}north", type = "sql", connection = "db", sql = "SELECT 1 WHERE false", \
for_each = {{ variable = "region", values = ["eu"] }} }},
  {{ name = "{long}south", type = "command", run = ["false"], retry = {{ times = 1, delay = 0 }} }},
]"""
    manager.forebay.write("jobs/load.toml", steps)
    manager.start(connections={"db": postgres.connection()}, projects=[PROJECT])
    run_now(manager, "Load")
    manager.sees("for eu, 0 rows")
    manager.sees("attempt 2")
    for node in manager.page.locator(".graph .node").all()[1:]:
        name, box = node.locator("text").first, node.locator("rect")
        expect(name).to_have_text(re.compile(f"^{long}(north|south)$"))
        assert name.bounding_box()["width"] < box.bounding_box()["width"]


def test_a_full_spool_keeps_the_error_of_the_target_that_is_to_blame(manager):
    healthy = {"address": "changelog:files/lake", "batch": {"ttl": "1h"}}
    targets = [healthy, {"address": down_url(), "name": "hook"}]
    messages = [{"n": n, "text": "x" * 10_000} for n in range(400)]
    start_consumer(manager, messages, to=targets, spool={"max_size": "1MiB"})
    card = manager.page.get_by_role("article")
    expect(card.locator(".badge").first).to_have_text("Stuck")
    expect(card.locator(".notice", has_text="The target hook has been failing")).to_be_visible()
    expect(card.locator(".notice", has_text="The source")).to_contain_text("hook")
    expect(manager.page.locator(".stats strong").first).to_have_text("0")
    manager.press("Stop c")
    expect(card).to_contain_text("Last error")
    expect(card).to_contain_text("pending")
    assert not re.search("All delivered|over now", card.inner_text())


def test_notices_stand_beside_their_consumer(manager):
    start_consumer(manager, [{"n": 1, "extra": 2}], **STRICT)
    expect(manager.page.get_by_role("article").locator(".notice")).to_contain_text("extra")


def test_an_empty_page_of_dead_letters_shows_the_first(manager):
    start_consumer(manager, **STRICT)
    manager.follow("Dead letters")
    manager.sees("No dead letters")
    feed(manager.forebay, [{"n": "a"}])
    expect(manager.cells("Dead letters")).to_contain_text(["column"])


def test_a_bad_job_file_spoils_only_its_own_part(manager):
    write_job(manager.forebay, "Slow", GATED)
    manager.start(trigger={"from": "file:files/requests"}, projects=[PROJECT])
    run_now(manager, "Slow")
    run = manager.page.url
    manager.forebay.write("jobs/bad.toml", 'name = "Bad"\ncomponents = [')
    manager.follow("Jobs")
    manager.sees("bad.toml")
    expect(manager.button("Run now: Slow")).to_be_visible()
    assert manager.barriers() == []
    manager.follow("Trigger")
    manager.page.get_by_role("switch", name="Listen for requests").uncheck()
    manager.press("Save trigger")
    wait_until(lambda: manager.saved()["trigger"].get("enabled") is False)
    expect(manager.page.locator("[aria-busy]")).to_have_count(0)
    manager.page.goto(run)
    manager.press("Cancel the run")
    manager.press("Cancel the run")
    manager.sees("Failed")


def test_a_halted_consumer_spoils_only_its_own_schemas(manager):
    other = {"from": "file:in.jsonl", "mode": "payload", "to": ["changelog:files/other"]}
    running = start_consumer(manager, [{"n": 1}], others={"sound": other | {"batch": {"ttl": 0}}})
    manager.forebay.wait_for("c", delivered=1)
    manager.forebay.wait_for("sound", delivered=1)
    running.stop()
    for file in (manager.forebay.data_dir / "consumers/c").rglob("*"):
        if file.is_file():
            file.write_bytes(b"damaged" * 20)
    manager.api.start()
    manager.page.goto("about:blank")
    manager.sign_in()
    manager.sees("Halted")
    manager.follow("Schemas")
    manager.sees("The schemas of c cannot be read")
    expect(manager.button("View sound")).to_be_visible()


def test_a_session_that_ends_keeps_the_open_edit(manager):
    begin_consumer(manager, [{"n": 1}])
    manager.page.context.clear_cookies()
    manager.press("Create and start")
    manager.field("Token").fill("wrong")
    manager.press("Sign in")
    manager.sees("That is not the token")
    assert manager.barriers() == []
    manager.field("Token").fill(TOKEN)
    manager.press("Sign in")
    manager.sees("1 delivered")


def test_errors_name_the_field_and_the_columns_fit_a_laptop(manager):
    manager.page.set_viewport_size({"width": 1280, "height": 800})
    begin_consumer(manager)
    manager.tab("Schema")
    manager.choose("Built-in")
    manager.field("Column 1 name").fill("n")
    grid = manager.page.locator(".scroller.columns")
    assert grid.evaluate("grid => grid.scrollWidth - grid.clientWidth") == 0
    manager.tab("Advanced")
    manager.field("Batch TTL").fill("")
    manager.field("Batch messages").fill("0")
    manager.press("Test")
    expect(manager.field("Batch TTL")).to_have_accessible_description("Fill this in.")
    manager.field("Batch TTL").fill("1s")
    manager.press("Test")
    expect(manager.field("Batch messages")).to_have_accessible_description(re.compile("number"))
    assert not re.search("usize|forebay.toml", manager.page.locator("form").inner_text())
