"""Requests for one trivial job through RabbitMQ, until the success queue holds every result."""

import json
import time

from bench import rabbitmq
from bench.harness import FOREBAY, Bench, Comparison, Goal, Measurement, Trial, check_equal

IDLE = f"{FOREBAY}, with no request"
IDLE_S = 3
NAMES = {"group": "G", "project": "P", "version": "default", "environment": "prod", "job": "J"}
PROJECT = {
    "group": "G",
    "name": "P",
    "schedules_enabled": True,
    "environments": ["prod"],
    "versions": {"default": "jobs"},
}
JOB = """name = "J"
components = [
  { name = "Start 0", type = "start", next = ["End Success 0"] },
  { name = "End Success 0", type = "end_success" },
]"""


def compare(bench: Bench) -> Comparison:
    count = bench.scaled(1000)
    broker = rabbitmq.connect(bench)

    def answer(trial: Trial, requests: int, linger_s: float) -> Measurement:
        (trial.dir / "jobs").mkdir()
        (trial.dir / "jobs" / "job.toml").write_text(JOB)
        with (
            rabbitmq.queue_of(broker, [json.dumps(NAMES).encode()] * requests) as source,
            rabbitmq.queue_of(broker, []) as results,
            broker.channel() as channel,
        ):
            earliest_end = time.monotonic() + linger_s

            def finished() -> bool:
                held = channel.queue_declare(results.name, passive=True).method.message_count
                return bool(held >= requests) and time.monotonic() >= earliest_end

            measurement = trial.forebay(
                finished,
                connections={broker.type: broker.connection()},
                trigger={"from": source.source, "success": {"to": results.target}},
                projects=[PROJECT],
            )
            check_equal(broker.count(results), requests, "the results")
            bodies = [message.body or b"" for message in broker.drain(results)]
        states = [json.loads(body)["state"] for body in bodies]
        check_equal(states.count("SUCCESS"), requests, "the successes")
        return measurement

    def busy(trial: Trial) -> Measurement:
        return answer(trial, count, 0)

    def idle(trial: Trial) -> Measurement:
        return answer(trial, 0, IDLE_S)

    goals = [Goal("rate", None, 500), Goal("memory", None, 40, subject=IDLE)]
    title = f"{count:,} job requests through RabbitMQ"
    return Comparison(title, count, {FOREBAY: busy, IDLE: idle}, goals)
