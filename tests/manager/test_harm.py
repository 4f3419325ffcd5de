"""No slip in the manager loses, strands or repeats messages without a word."""

import json
from datetime import UTC, datetime, timedelta

import pytest
from playwright.sync_api import expect

from testbed.feed import feed
from testbed.host import unique
from testbed.jobs import PROJECT, asking, write_job
from testbed.waiting import wait_until

from .scenes import STRICT, add_lines, begin_consumer, down_url, start_consumer


def test_enter_creates_nothing(manager):
    begin_consumer(manager)
    for label in ("Source file or folder", "Consumer name", "Target folder"):
        manager.field(label).press("Enter")
    manager.press("Test")
    manager.sees("exactly once")
    assert "consumers" not in manager.saved()


def test_a_second_click_on_stop_starts_nothing(manager):
    start_consumer(manager)
    manager.sees("Running")
    box = manager.button("Stop c").bounding_box()
    manager.press("Stop c")
    expect(manager.button("Start c")).to_be_enabled()
    posts = manager.posts()
    manager.page.mouse.click(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    manager.follow("c")
    manager.sees("Stopped")
    assert posts == []


def test_a_second_click_on_replay_replays_no_more(manager):
    start_consumer(manager, [{"n": "a"}, {"n": "b"}], **STRICT)
    manager.follow("2 dead letters")
    manager.page.get_by_label("Select dead letter").first.check()
    box, posts = manager.button("Replay selected").bounding_box(), manager.posts()
    manager.press("Replay selected")
    expect(manager.button("Replay selected")).to_be_disabled()
    manager.page.mouse.click(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    manager.open("/", "Overview")
    assert [len(each["ids"]) for each in posts] == [1]


def test_a_drop_takes_only_the_dead_letters_that_it_named(manager):
    start_consumer(manager, [{"n": "a"}, {"n": "b"}], **STRICT)
    manager.follow("2 dead letters")
    manager.press("Drop all")
    manager.sees("Drop 2 dead letters?")
    feed(manager.forebay, [{"n": "later"}])
    expect(manager.page.get_by_text("3 dead letters")).to_be_attached()
    manager.press("Drop")
    manager.forebay.wait_for("c", discarded=2, dead_letters=1)


def test_ticks_outlast_paging_and_the_consumer_a_reload(manager):
    other = {"from": "file:other.jsonl", "to": ["changelog:files/other"], "batch": {"ttl": 0}}
    manager.forebay.write("other.jsonl", '{"n": "x"}\n')
    others = {"a": other | STRICT, "clean": other | {"to": ["file:files/out"]}}
    start_consumer(manager, [{"n": "x"}] * 30, others=others, **STRICT)
    manager.forebay.wait_for("c", dead_letters=30)
    manager.open("/dead-letters?consumer=clean", "Dead letters")
    manager.sees("No dead letters for clean")
    expect(manager.button("Drop all")).to_have_count(0)

    manager.field("Consumer and target").select_option(label="c → changelog:files/lake")
    manager.sees("30 dead letters")
    manager.page.reload()
    manager.sees("30 dead letters")
    boxes = manager.page.get_by_label("Select dead letter")
    boxes.first.check()
    manager.press("Next page of dead letters")
    expect(boxes).to_have_count(5)
    boxes.first.check()
    manager.press("Previous page of dead letters")
    expect(boxes).to_have_count(25)
    expect(boxes.first).to_be_checked()
    manager.press("Drop selected")
    manager.press("Drop")
    manager.forebay.wait_for("c", discarded=2, dead_letters=28)


@pytest.mark.parametrize("slip", ["row path", "columns", "partition"])
def test_settings_that_give_no_values_are_named_by_test_and_before_saving(manager, slip):
    begin_consumer(manager, [{"lines": [{"sku": "A", "qty": 1}]}])
    if slip == "row path":
        manager.field("Row path").fill("$.linse[*]")
        said = "only dead letters"
    elif slip == "columns":
        manager.press("Peek at the source")
        manager.sees("1 row")
        manager.tab("Schema")
        manager.choose("Built-in")
        manager.press("A row for each lines ×1")
        said = "only nulls in"
    else:
        manager.unfold("Target options")
        manager.field("Partition by").fill("contry")
        said = "contry"
    manager.press("Test")
    expect(manager.page.locator("form > [role=status]")).to_contain_text(said)
    manager.press("Create and start")
    expect(manager.page.get_by_role("dialog")).to_contain_text(said)
    manager.press("Cancel")
    assert "consumers" not in manager.saved()


def test_a_consumer_under_a_deleted_ones_name_can_start_afresh(manager):
    def create(folder):
        manager.field("Target folder").fill(folder)
        manager.press("Create and start")

    begin_consumer(manager, [{"n": 1}, {"n": 2}])
    create("files/first")
    manager.sees("2 delivered")
    manager.press("Stop in.jsonl")
    expect(manager.button("Start in.jsonl")).to_be_enabled()
    manager.press("Delete")
    manager.press("Delete")
    manager.expect_heading("Overview")

    begin_consumer(manager, is_started=True)
    create("files/second")
    manager.sees("It was deleted after 2 messages")
    manager.press("Start afresh")
    manager.sees("2 delivered")
    manager.forebay.wait_for("in.jsonl", delivered=2)
    assert manager.forebay.rows("files/second", "n") == [{"n": 1}, {"n": 2}]


def test_a_save_that_would_strand_a_backlog_says_so_and_the_backlog_can_be_skipped(manager):
    start_consumer(manager, [{"n": 1}, {"n": 2}], to=[{"address": down_url(), "name": "hook"}])
    manager.forebay.wait_for("c", pending=2)
    manager.follow("Edit c")
    manager.press("Stop and edit")
    expect(manager.button("Save")).to_be_enabled()
    manager.press("Add target")
    manager.press("Add target")
    manager.press("Remove target 1")
    for label, folder in [("Target", "files/a"), ("Target 2", "files/b")]:
        manager.field(f"{label} connection").select_option("changelog")
        manager.field(f"{label} folder").fill(folder)
    manager.press("Save and start")
    manager.sees("has 2 undelivered messages, which no target would get")
    manager.press("Save anyway")

    manager.sees("2 messages cannot reach hook")
    manager.press("Skip hook")
    manager.sees("Skip 2 pending messages?")
    manager.press("Skip")
    expect(manager.page.get_by_text("cannot reach hook")).to_have_count(0)
    manager.press("Rewind changelog:files/a")
    manager.choose("Everything")
    manager.press("Rewind")
    wait_until(lambda: manager.forebay.lane("c")["delivered"] == 2)
    assert manager.forebay.rows("files/a", "n") == [{"n": 1}, {"n": 2}]


def test_a_skip_gives_up_nothing_that_came_after_its_question(manager):
    start_consumer(manager, [{"n": 1}], to=[{"address": down_url(), "name": "hook"}])
    manager.forebay.wait_for("c", pending=1)
    manager.follow("c")
    manager.press("Skip hook")
    manager.sees("Skip 1 pending message?")
    feed(manager.forebay, [{"n": 2}])
    manager.forebay.wait_for("c", pending=2)
    manager.press("Skip")
    manager.sees("so none was skipped")
    assert manager.forebay.lane("c")["discarded"] == 0
    manager.follow("Schemas")
    expect(manager.page.get_by_text("so none was skipped")).to_have_count(0)


def test_a_removed_targets_dead_letter_is_not_replayed_into_nothing(manager):
    start_consumer(manager, [{"n": "a"}], **STRICT)
    manager.forebay.wait_for("c", dead_letters=1)
    manager.rewrite('"changelog:files/lake"', '"file:files/a", "file:files/b"')
    manager.forebay.cli("reload")
    manager.open("/dead-letters", "Dead letters")
    manager.press("Replay all")
    manager.sees("put it back first")
    lanes = manager.forebay.status()["consumers"]["c"]["targets"]
    assert [(it["dead_letters"], it["pending"]) for it in lanes if it["accepted"]] == [(1, 0)]


def test_a_duration_needs_its_unit(manager):
    write_job(manager.forebay, "Empty")
    manager.start(trigger={"from": "file:files/requests"}, projects=[PROJECT])
    manager.open("/jobs/trigger", "Jobs")
    manager.unfold("More settings")
    manager.field("Keep history for").fill("30")
    manager.press("Save trigger")
    manager.sees("Add a unit, as in 30s or 30m or 30h or 30d.")
    assert "keep_history" not in manager.saved()["trigger"]
    manager.field("Keep history for").fill("30d")
    manager.press("Save trigger")
    wait_until(lambda: manager.saved()["trigger"].get("keep_history") == "30d")


@pytest.mark.parametrize("manager", [["Asia/Tokyo"]], indirect=True)
def test_a_replay_starts_at_a_time_on_the_users_clock(manager):
    options = {"metadata": ["received_at"], "batch": {"ttl": "1h", "messages": 2}}
    start_consumer(manager, [{"n": 1}], **options)
    manager.forebay.wait_for("c", accepted=1)
    since = datetime.now(UTC).replace(microsecond=0) + timedelta(seconds=1)
    wait_until(lambda: datetime.now(UTC) > since)
    feed(manager.forebay, [{"n": 2}])
    manager.forebay.wait_for("c", delivered=2)
    manager.open("/change-logs/c/changelog%3Afiles%2Flake", "changelog:files/lake")
    manager.press("Replay")
    typed = f"{since + timedelta(hours=9):%Y-%m-%dT%H:%M:%S}".removesuffix(":00")
    manager.field("Start at").fill(typed)
    manager.field("Target connection").select_option("file")
    manager.field("Target file").fill("files/out.jsonl")
    manager.press("Start the replay")
    manager.sees("1 delivered")
    assert json.loads((manager.forebay.dir / "files/out.jsonl").read_text())["n"] == 2


def test_a_result_topic_that_feeds_the_requests_is_refused(manager, pubsub):
    requests = pubsub.create()
    write_job(manager.forebay, "Empty")
    trigger = {"from": requests.source}
    manager.start(connections={"pubsub": pubsub.connection()}, trigger=trigger, projects=[PROJECT])
    manager.open("/jobs/trigger", "Jobs")
    manager.page.get_by_role("switch", name="Send a message on failure").check()
    manager.field("Failure connection").select_option("pubsub")
    manager.field("Failure topic").fill(requests.target.partition(":")[2])
    manager.press("Test")
    expect(manager.page.locator(".notice.tone-bad")).to_contain_text("request")

    manager.press("Save trigger")
    wait_until(lambda: "failure" in manager.saved()["trigger"])
    pubsub.publish(requests, [asking("No such job")])
    expect(manager.page.get_by_role("article")).to_contain_text("result")
    # The request and its result are refused, and the second gets no result.
    wait_until(lambda: len(manager.api.get("/runs")["runs"]) == 2)
    assert manager.forebay.status()["jobs"]["unreported"] == 0


def test_switching_a_result_topic_off_names_the_results_that_wait(manager, rabbitmq):
    write_job(manager.forebay, "Empty")
    add_lines(manager, "files/requests/a.jsonl", [asking("Empty")])
    trigger = {"from": "file:files/requests", "success": {"to": f"rabbitmq:{unique()}"}}
    with rabbitmq.proxy() as proxy:
        proxy.refuse()
        connections = {"rabbitmq": rabbitmq.connection(proxy)}
        manager.start(connections=connections, trigger=trigger, projects=[PROJECT])
        manager.open("/jobs/trigger", "Jobs")
        manager.sees("Jobs need attention")
        manager.page.get_by_role("switch", name="Send a message on success").uncheck()
        manager.press("Save trigger")
        manager.sees("Give up 1 waiting result?")
        manager.press("Cancel")
    assert manager.saved()["trigger"] == trigger
    assert manager.forebay.status()["jobs"]["unreported"] == 1
