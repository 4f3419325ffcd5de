"""The consumers of a soak, and the verdict on what their targets hold at the end."""

import hmac
import json
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

from soak import lanes, sources
from soak.lanes import Lane, Rows
from soak.rig import Rig
from soak.sources import Source, body_of, is_bad, text_of
from testbed import wait_until
from testbed.forebay import Json


@dataclass
class Verdict:
    name: str
    exactly_once: bool
    expected: int
    lost: int
    duplicates: int
    #: Anything else that is wrong: a changed value, a stranger, a count in the status.
    faults: list[str] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return not (self.lost or self.faults or (self.exactly_once and self.duplicates))


def compare(name: str, exactly_once: bool, expected: dict[int, Any], found: list[Any]) -> Verdict:
    """`found` has a key and a value for each row."""
    keys = {key for key, _ in found}
    lost, duplicates = len(expected.keys() - keys), len(found) - len(keys)
    verdict = Verdict(name, exactly_once, len(expected), lost, duplicates)
    if wrong := [(key, value) for key, value in found if expected.get(key) != value]:
        verdict.faults.append(f"{len(wrong)} rows were changed or never sent, such as {wrong[0]}")
    return verdict


@dataclass
class Flow:
    name: str
    source: Source
    lanes: list[Lane]

    def consumer(self) -> dict[str, Any]:
        to = [lane.target for lane in self.lanes]
        return self.source.keys | {"mode": "payload", "batch": {"ttl": "100ms"}, "to": to}

    def compare(self, name: str, exactly_once: bool, rows: Rows) -> Verdict:
        expected = {n: text_of(n) for n in range(self.source.sent) if not is_bad(n)}
        return compare(name, exactly_once, expected, [(row["id"], row["text"]) for row in rows])

    def finish(self) -> None:
        """Send one more message: the last post to an inbox may be there without its 202."""
        source = self.source
        source.sent += wait_until(lambda: source.send(range(source.sent, source.sent + 1)))

    def is_drained(self, status: Json) -> bool:
        targets = status["consumers"][self.name]["targets"]
        return all(t["accepted"] >= self.source.sent and not t["pending"] for t in targets)

    def judge(self, status: Json) -> list[Verdict]:
        sent, once = self.source.sent, self.source.stores_once
        bad = sum(map(is_bad, range(sent)))
        wanted = {"discarded": 0, "lost": 0, "pending": 0}
        wanted |= {"accepted": sent, "delivered": sent - bad, "dead_letters": bad} if once else {}
        verdicts = []
        for lane, counts in zip(self.lanes, status["consumers"][self.name]["targets"], strict=True):
            name = f"{self.name} to {lane.kind}"
            verdict = self.compare(name, once and lane.exactly_once, lane.read())
            wrong = {key: count for key, count in wanted.items() if counts[key] != count}
            verdict.faults += [
                f"status has {key} {counts[key]}, not {n}" for key, n in wrong.items()
            ]
            verdicts.append(verdict)
        return verdicts


class Windows(Flow):
    """Sliding windows. Message `n` is dated `n` seconds after the start of a window."""

    SIZE_S, SLIDE_S = 20, 10

    def consumer(self) -> dict[str, Any]:
        at = {"name": "at", "type": "timestamp", "pattern": "epoch_ms"}
        columns = [{"name": "id", "type": "bigint"}, {"name": "text", "type": "string"}, at]
        aggregate = {"newest": "max(id)", "messages": "count(*)", "total": "sum(id)"}
        return super().consumer() | {
            "schema": {"columns": columns},
            "watermark": {"column": "at"},
            "window": {"size": self.SIZE_S, "slide": self.SLIDE_S, "aggregate": aggregate},
        }

    def compare(self, name: str, exactly_once: bool, rows: Rows) -> Verdict:
        watermark = max(n for n in range(self.source.sent) if not is_bad(n))
        expected = {}
        for end in range(self.SLIDE_S, watermark + 1, self.SLIDE_S):
            numbers = [n for n in range(max(0, end - self.SIZE_S), end) if not is_bad(n)]
            expected[max(numbers)] = (len(numbers), sum(numbers))
        found = [(row["newest"], (row["messages"], row["total"])) for row in rows]
        return compare(name, exactly_once, expected, found)


class Shaped(Flow):
    """Leaves out every third row, and hashes the text."""

    KEY = "soak-mask-key"

    def consumer(self) -> dict[str, Any]:
        masks = {"mask": {"text": "hash"}, "mask_key": self.KEY}
        return (
            super().consumer() | masks | {"where": "id % 3 > 0", "select": ["*", "id % 3 as part"]}
        )

    def compare(self, name: str, exactly_once: bool, rows: Rows) -> Verdict:
        numbers = (n for n in range(self.source.sent) if n % 3 and not is_bad(n))
        key = self.KEY.encode()
        expected = {n: hmac.digest(key, text_of(n).encode(), "sha256").hex() for n in numbers}
        return compare(name, exactly_once, expected, [(row["id"], row["text"]) for row in rows])


class Keyed(Flow):
    """Keeps the newest message of each key."""

    KEYS = 500

    def consumer(self) -> dict[str, Any]:
        return super().consumer() | {"select": ["*", f"id % {self.KEYS} as k"], "key": ["k"]}

    def compare(self, name: str, exactly_once: bool, rows: Rows) -> Verdict:
        numbers = (n for n in range(self.source.sent) if not is_bad(n))
        expected = {n % self.KEYS: (n, text_of(n)) for n in numbers}
        found = [(row["k"], (row["id"], row["text"])) for row in rows]
        return compare(name, exactly_once, expected, found)


@dataclass
class Forwarding(Flow):
    """Acknowledges only what is delivered, and sends its dead letters on."""

    dead: Lane

    def consumer(self) -> dict[str, Any]:
        return super().consumer() | {"ack": "delivered", "dead_letters_to": self.dead.target}

    def is_drained(self, status: Json) -> bool:
        last = max(n for n in range(self.source.sent) if not is_bad(n))
        lag = status["consumers"][self.name]["source"]["lag"]
        has_last = (any(row["id"] == last for row in lane.read()) for lane in self.lanes)
        return lag == 0 and super().is_drained(status) and all(has_last)

    def judge(self, status: Json) -> list[Verdict]:
        """A crash has a message stored again, so status counts more than was sent."""
        bad = {n: body_of(n) for n in range(self.source.sent) if is_bad(n)}
        found = [(json.loads(row["body"] + b"}")["id"], row["body"]) for row in self.dead.read()]
        verdicts = [self.compare(f"{self.name} to {it.kind}", True, it.read()) for it in self.lanes]
        return [*verdicts, compare(f"{self.name}, dead letters", False, bad, found)]


def flows(rig: Rig) -> list[Flow]:
    def flow(name: str, source: Source, *kinds: Any) -> Flow:
        return Flow(name, source, [kind(rig) for kind in kinds])

    # By default a quorum queue drops a message that twenty crashes have handed back.
    patient = {"x-delivery-limit": -1}
    rabbit, plain = (rig.rabbitmq.create(quorum=True, arguments=patient) for _ in range(2))
    once = [lanes.changelog, lanes.postgres, lanes.kafka]
    tables = [lanes.postgres, lanes.delta, lanes.iceberg]
    as_amqp = {"from": f"amqp:/queues/{plain.name}"}
    return [
        flow(
            lanes.SPARK_CONSUMER,
            sources.from_broker(rig, rig.kafka, rig.kafka.create(partitions=3)),
            *(*once, lanes.file, lanes.rabbitmq, lanes.amqp, lanes.pubsub, lanes.spark),
        ),
        flow(
            "rabbitmq",
            sources.from_broker(rig, rig.rabbitmq, rabbit, {"dedup": {"header": "n"}}),
            *(*once, lanes.http, lanes.delta, lanes.iceberg),
        ),
        flow(
            "amqp",
            sources.from_broker(rig, rig.rabbitmq, plain, as_amqp, stores_once=False),
            lanes.changelog,
        ),
        flow(
            "pubsub",
            sources.from_broker(rig, rig.pubsub, rig.pubsub.create(ack_deadline_seconds=10)),
            *(lanes.changelog, lanes.file),
        ),
        flow("file", sources.from_file(rig, "in.jsonl"), lanes.changelog, lanes.postgres),
        flow("inbox", sources.from_inbox(rig), lanes.changelog),
        Windows("windows", sources.from_file(rig, "times.jsonl"), [kind(rig) for kind in once]),
        Shaped(
            "shaped", sources.from_file(rig, "shaped.jsonl"), [lanes.routes(rig), lanes.delta(rig)]
        ),
        Keyed("keyed", sources.from_file(rig, "keyed.jsonl"), [kind(rig) for kind in tables]),
        Forwarding(
            "forwarding",
            sources.from_broker(rig, rig.kafka, rig.kafka.create(partitions=3)),
            [kind(rig) for kind in tables],
            dead=lanes.changelog(rig),
        ),
    ]


class Jobs:
    """Requests for a job that appends a line. It is not idempotent, so none may run twice."""

    JOB = """name = "Append"
components = [
  { name = "Start", type = "start", next = ["Append"] },
  { name = "Append", type = "command", run = ["sh", "-c", "echo $FOREBAY_VAR_n >> ../ran"] },
]"""

    def __init__(self, rig: Rig) -> None:
        def request(number: int) -> bytes:
            names = {"group": "g", "project": "p", "version": "v", "environment": "e"}
            return json.dumps(names | {"job": "Append", "variables": {"n": number}}).encode()

        self.rig = rig
        self.source = sources.from_broker(rig, rig.kafka, rig.kafka.create(), body=request)
        self.results = {"success": rig.rabbitmq.create(), "failure": rig.rabbitmq.create()}
        self.outcomes: dict[int, set[tuple[str, str]]] = defaultdict(set)
        rig.forebay.write("jobs/append.toml", self.JOB)
        self.ran = rig.forebay.write("ran", "")

    def tables(self) -> dict[str, Any]:
        results = {name: {"enabled": True, "to": q.target} for name, q in self.results.items()}
        project = {
            "group": "g",
            "name": "p",
            "schedules_enabled": True,
            "environments": ["e"],
            "versions": {"v": "jobs"},
            "variables": {"n": {"type": "numeric", "defaults": {"e": -1}}},
        }
        return {"trigger": self.source.keys | results, "projects": [project]}

    def count_results(self) -> int:
        for outcome, queue in self.results.items():
            for message in self.rig.rabbitmq.drain(queue):
                self.outcomes[int(message.headers["n"])].add((outcome, message.headers["run_id"]))
        return len(self.outcomes)

    def is_drained(self, _: Json) -> bool:
        return self.count_results() >= self.source.sent

    def judge(self, status: Json) -> list[Verdict]:
        self.count_results()
        ran = Counter(map(int, self.ran.read_text().split()))
        lost = sum(number not in self.outcomes for number in range(self.source.sent))
        verdict = Verdict("kafka to jobs", True, self.source.sent, lost, ran.total() - len(ran))
        succeeded = {n for n, each in self.outcomes.items() if "success" in dict(each)}
        if torn := sum(len(each) > 1 for each in self.outcomes.values()):
            verdict.faults.append(f"{torn} requests have two runs or two outcomes")
        if not succeeded or succeeded - ran.keys():
            verdict.faults.append("no run succeeded, or one that did left no line")
        return [verdict]
