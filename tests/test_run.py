"""`run`, `status`, `start` and `stop`, and what happens when the config changes."""

import os
import pty
import signal
import stat
import subprocess

import pytest

from testbed import free_port, wait_until


def lines(numbers):
    return "".join(f'{{"n":{number}}}\n' for number in numbers)


def files_to_lake(**keys):
    return {"from": "file:in", "mode": "payload", "to": ["changelog:lake"]} | keys


def numbers(forebay, folder="lake"):
    return [row["n"] for row in forebay.rows(folder, "n")]


def state(forebay, name):
    return forebay.status()["consumers"][name]["state"]


def test_the_demo_needs_nothing_and_its_table_holds_what_it_says(forebay, tools):
    shown = forebay.cli("demo").stdout
    [folder] = forebay.dir.glob("forebay-demo*/lake/orders")
    assert f"delta_scan('lake/{folder.name}')" in shown
    sql = "SELECT count(*) AS orders, count(_rescued) rescued, count(express) late"
    [counts] = tools.run(
        "listed(duck().sql(sql).arrow())", sql=f"{sql} FROM delta_scan('{folder}')"
    )
    assert counts == {"orders": 19_999, "rescued": 1, "late": 10_000}
    assert "19,999 rows" in shown
    assert "1 dead letter" in shown
    assert "forebay-demo-2" in forebay.cli("demo").stdout


def test_init_writes_a_config_that_runs_and_overwrites_nothing(forebay):
    forebay.write(".gitignore", "*.log")
    forebay.cli("init")
    assert (forebay.dir / ".gitignore").read_text() == "*.log\n/forebay.key*\n/forebay-data/\n"
    forebay.write("incoming/a.jsonl", lines([1]))
    forebay.run_until_idle(idle="100ms")
    assert numbers(forebay, "lake/orders") == [1]
    assert "exists already" in forebay.cli("init", expect=2).stderr


def test_status_before_the_first_run_makes_no_file(forebay):
    forebay.config(consumers={"c": files_to_lake()})
    assert forebay.lane("c")["accepted"] == 0
    assert "changelog:lake" in forebay.cli("status").stdout
    assert [path.name for path in forebay.dir.iterdir()] == ["forebay.toml"]
    assert "did you mean `c`?" in forebay.cli("run", "cc", expect=2).stderr


@pytest.mark.parametrize("restart", [False, True])
def test_a_part_batch_goes_out_at_its_ttl_with_no_further_message(forebay, restart):
    def config(ttl):
        forebay.config(consumers={"c": files_to_lake(batch={"messages": 1000, "ttl": ttl})})

    forebay.write("in/a.jsonl", lines(range(3)))
    if restart:
        config("1h")
        running = forebay.start()
        forebay.wait_for("c", pending=3)
        running.kill()
        assert numbers(forebay) == []
    config("1s")
    forebay.start()
    forebay.wait_for("c", delivered=3)
    assert numbers(forebay) == [0, 1, 2]


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_cleanly_and_the_next_run_goes_on(forebay, stop_signal):
    forebay.config(consumers={"c": files_to_lake(batch={"ttl": "1h"})})
    forebay.write("in/a.jsonl", lines(range(5)))
    running = forebay.start()
    forebay.wait_for("c", accepted=5)
    running.stop(stop_signal)
    assert not (forebay.data_dir / "control.sock").exists()
    forebay.run_until_idle(idle="100ms")
    assert numbers(forebay) == list(range(5))


def test_a_signal_during_start_up_stops_cleanly(forebay, slow_disk):
    forebay.config(consumers={"c": files_to_lake()})
    forebay.write("in/a.jsonl", lines([1]))
    slow_disk.stall()
    running = forebay.start()
    slow_disk.wait_until_held()
    running.process.terminate()
    running.wait_for_log("stopping")
    slow_disk.resume()
    assert running.wait() == 0
    forebay.run_until_idle(idle="100ms")
    assert numbers(forebay) == [1]


def test_a_second_signal_ends_a_stop_that_is_stuck(forebay, slow_disk):
    forebay.config(consumers={"c": files_to_lake()})
    forebay.write("in/a.jsonl", lines([1]))
    running = forebay.start()
    forebay.wait_for("c", accepted=1)
    slow_disk.stall()
    forebay.write("in/b.jsonl", lines([2]))
    slow_disk.wait_until_held()
    running.process.terminate()
    running.wait_for_log("stopping")
    running.process.terminate()
    assert running.wait() == 1


def test_a_stop_lasts_until_a_start_under_a_very_long_path(forebay):
    data_dir = "d" * 150
    other = files_to_lake(to=["changelog:other"], batch={"ttl": 0})
    consumers = {"c": files_to_lake(batch={"ttl": 0}), "other": other}
    forebay.config(data_dir=data_dir, consumers=consumers)
    forebay.write("in/a.jsonl", lines([1]))
    running = forebay.start()
    forebay.wait_for("c", delivered=1)
    assert stat.S_IMODE((forebay.dir / data_dir / "control.sock").stat().st_mode) == 0o600
    forebay.cli("stop", "c")
    running.kill()

    forebay.write("in/b.jsonl", lines([2]))
    forebay.start()
    forebay.wait_for("other", delivered=2)
    assert (state(forebay, "c"), state(forebay, "other")) == ("stopped", "running")
    assert numbers(forebay) == [1]
    forebay.cli("start", "c")
    forebay.wait_for("c", delivered=2)


def test_a_backlog_survives_a_new_address_a_new_name_a_bad_edit_and_a_second_process(forebay):
    def config(address, name, **keys):
        lane = {"address": address, "name": name}
        forebay.config(consumers={"c": files_to_lake(to=[lane], batch={"ttl": 0}, **keys)})

    forebay.write("blocked", "a file where the folder should be")
    forebay.write("in/a.jsonl", lines(range(499)))
    config("changelog:blocked/a", "first")
    running = forebay.start()
    forebay.wait_for("c", pending=499)

    assert "already" in forebay.cli("run", expect=1).stderr
    config("changelog:lake", "first", mdoe="payload")
    assert "mdoe" in forebay.cli("start", "c", expect=2).stderr
    assert "mdoe" in forebay.cli("dead-letters", "replay", "c", expect=2).stderr
    forebay.write("in/b.jsonl", lines([499]))
    assert forebay.wait_for("c", pending=500)["address"] == "changelog:blocked/a"

    for address, name in [("changelog:blocked/a", "second"), ("changelog:lake", "second")]:
        config(address, name)
        forebay.cli("stop", "c")
        forebay.cli("start", "c")
    forebay.wait_for("c", delivered=500, pending=0)
    running.stop()
    assert numbers(forebay) == list(range(500))


def test_a_lane_with_a_backlog_is_not_dropped_by_an_edit(forebay):
    forebay.write("in/a.jsonl", lines(range(3)))
    forebay.config(
        consumers={"c": files_to_lake(to=["changelog:lake", "file:old"], batch={"ttl": "1h"})}
    )
    running = forebay.start()
    forebay.wait_for("c", 1, pending=3)
    running.kill()
    forebay.config(consumers={"c": files_to_lake()})
    assert "file:old" in forebay.cli("run", "--until-idle", "100ms", expect=1).stderr
    forebay.cli("lane", "skip", "c", "file:old", "--yes")
    forebay.run_until_idle(idle="100ms")
    assert numbers(forebay) == [0, 1, 2]


def test_until_idle_fails_with_the_reason_when_an_end_stays_down(forebay):
    forebay.write("blocked", "a file where the folder should be")
    forebay.write("in/a.jsonl", lines([1]))
    forebay.config(
        connections={"bus": {"type": "rabbitmq", "url": f"amqp://127.0.0.1:{free_port()}"}},
        consumers={
            "fine": files_to_lake(),
            "deaf": {"from": "bus:q", "to": ["file:out"]},
            "mute": files_to_lake(to=["changelog:blocked/lake"]),
        },
    )
    error = forebay.cli("run", "--until-idle", "100ms", expect=1).stderr.split("error: ")[-1]
    assert "deaf: bus:q: " in error
    assert "mute: changelog:blocked/lake: " in error
    assert "fine" not in error
    assert numbers(forebay) == [1]


def test_a_terminal_gets_live_counts_and_no_control_characters_from_messages(forebay):
    forebay.config(consumers={"c": files_to_lake()})
    forebay.write("in/a.jsonl", lines(range(1234)) + "\x1b]0;owned\x07\n")
    forebay.env["TERM"] = "xterm"

    def on_a_terminal(*args):
        reader, terminal = pty.openpty()
        command = [forebay.binary, *args]
        with subprocess.Popen(
            command, cwd=forebay.dir, env=forebay.env, stdout=terminal, stderr=terminal
        ) as process:
            os.close(terminal)
            shown = b""
            try:
                while chunk := os.read(reader, 65536):
                    shown += chunk
            except OSError:
                pass  # Linux reports the end of a terminal this way.
        os.close(reader)
        assert process.returncode == 0, shown
        return shown.decode()

    live = on_a_terminal("run", "--until-idle", "1s")
    assert "BACKLOG" in live
    assert "1,235" in live
    [letter] = forebay.json("dead-letters", "list", "c")["dead_letters"]
    shown = on_a_terminal("dead-letters", "show", "c", str(letter["id"]))
    assert "\\u001b]0;owned" in shown
    assert "\x1b]" not in shown + live


def test_a_closed_pipe_ends_a_command_quietly(forebay):
    forebay.config(consumers={"c": files_to_lake()})
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run(
        [forebay.binary, "status"], cwd=forebay.dir, stdout=writer, stderr=subprocess.PIPE
    )
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, b"")


def test_a_run_outlives_the_reader_of_its_log(forebay):
    forebay.config(consumers={"c": files_to_lake(batch={"ttl": 0})})
    forebay.write("in/a.jsonl", lines([1]) + "not json\n")
    reader, writer = os.pipe()
    os.close(reader)
    with subprocess.Popen([forebay.binary, "run"], cwd=forebay.dir, stderr=writer) as process:
        os.close(writer)
        try:
            wait_until(lambda: process.poll() is not None or forebay.lane("c")["delivered"])
        finally:
            process.terminate()
    assert process.returncode == 0
