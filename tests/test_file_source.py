"""The `file:` source through the binary."""

import json

import fastavro

from testbed.feed import reasons

RECORD = {"type": "record", "name": "R", "fields": [{"name": "id", "type": "long"}]}


def consumer(folder, **options):
    to = [f"changelog:lake/{folder}"]
    return {"from": f"file:{folder}", "mode": "payload", "to": to, **options}


def ids(forebay, folder):
    return [row["id"] for row in forebay.rows(f"lake/{folder}", "id")]


def test_every_line_element_record_and_file_is_taken_once_across_kills(forebay):
    rounds, each = 8, 4000
    small = {"max_message_size": "4KiB", "batch": {"messages": 3000, "ttl": "100ms"}}
    forebay.config(
        consumers={
            "json": consumer("json", **small),
            "avro": consumer("avro", format="avro", **small),
        }
    )
    tailed = forebay.write("json/tailed.jsonl", "")
    forebay.write("avro/.keep", "")

    def write(number):
        first = number * (2 * each + 1)
        records = [{"id": first + offset} for offset in range(2 * each + 1)]
        forebay.write(f"json/array-{number}.json", json.dumps(records[:each]))
        forebay.write(f"json/one-{number}.json", json.dumps(records[each]))
        partial = forebay.dir / "avro/partial.tmp"
        with partial.open("wb") as file:
            numbers = range(number * each, (number + 1) * each)
            fastavro.writer(file, RECORD, ({"id": n} for n in numbers), sync_interval=500)
        partial.rename(partial.with_name(f"{number}.avro"))
        # The writer's buffer ends in the middle of lines.
        with tailed.open("a", buffering=1000) as file:
            file.writelines(json.dumps(record) + "\n" for record in records[each + 1 :])

    forebay.kill_repeatedly(write, times=rounds, consumer="json", window=1.5)
    status = forebay.run_until_idle()["consumers"]

    assert sorted(ids(forebay, "json")) == list(range(rounds * (2 * each + 1)))
    assert sorted(ids(forebay, "avro")) == list(range(rounds * each))
    assert [status[name]["targets"][0]["dead_letters"] for name in ["json", "avro"]] == [0, 0]


def test_a_second_run_takes_only_what_is_new(forebay):
    forebay.config(consumers={"c": consumer("in")})
    tailed = forebay.write("in/a.jsonl", '\ufeff{"id":1}\r\n\r\n{"id":2}'.encode("utf-16-le"))
    forebay.write("in/b.json", '{\n  "id": 3\n}')
    forebay.write("in/c.json", '{"id":4}')
    forebay.run_until_idle(idle="300ms")
    assert ids(forebay, "in") == [1, 2, 3, 4]

    with tailed.open("ab") as file:
        file.write('\r\n{"id":5}\r\n'.encode("utf-16-le"))
    forebay.write("in/b.json", '{"id":6}')
    (forebay.dir / "in/c.json").rename(forebay.dir / "in/c.done")
    forebay.run_until_idle(idle="300ms")
    assert ids(forebay, "in") == [1, 2, 3, 4, 5, 6]


def test_a_row_path_finds_the_same_rows_in_an_array_that_is_split(forebay):
    forebay.config(consumers={"c": consumer("in", rows="$[*]", max_message_size="1KiB")})
    forebay.write("in/large.json", json.dumps([{"id": n} for n in range(200)]))
    forebay.write("in/small.json", json.dumps([{"id": 200}, {"id": 201}]))
    forebay.run_until_idle()

    assert ids(forebay, "in") == list(range(202))
    assert forebay.lane("c")["delivered"] == 201


def test_an_oversized_line_and_a_pretty_printed_document_are_one_dead_letter_each(forebay):
    forebay.config(consumers={"c": consumer("in", max_message_size="1KiB")})
    lines = ['{"id":1}', json.dumps({"id": "x" * 5000}), json.dumps({"id": [2]}, indent=2)]
    forebay.write("in/a.jsonl", "\n".join([*lines, '{"id":3}\n']))
    forebay.run_until_idle()

    assert ids(forebay, "in") == [1, 3]
    too_large, indented = reasons(forebay)
    assert "is 5010 bytes" in too_large
    assert "pretty-printed" in indented


def test_what_was_over_the_size_limit_is_replayed_whole_under_a_higher_one(forebay):
    forebay.config(consumers={"c": consumer("in", max_message_size="1KiB")})
    line, element, file = ({"id": n, "text": "x" * 100_000} for n in range(3))
    forebay.write("in/a.jsonl", json.dumps(line) + "\n")
    forebay.write("in/b.json", json.dumps([element]))
    forebay.write("in/c.json", json.dumps(file))
    forebay.run_until_idle()
    assert ["size limit of 1KiB" in reason for reason in reasons(forebay)] == [True] * 3

    forebay.config(consumers={"c": consumer("in")})
    forebay.cli("dead-letters", "replay", "c")
    forebay.run_until_idle()
    assert forebay.rows("lake/in", "id, text") == [line, element, file]
