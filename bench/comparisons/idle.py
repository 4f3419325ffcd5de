"""Consumers that have each written one RabbitMQ message to Parquet, and then have nothing to do."""

import time
from contextlib import ExitStack

import psutil

from bench import orders, rabbitmq
from bench.harness import Bench, Comparison, Contender, Goal, Measurement, Trial

ONE, MANY = "1 consumer", "100 consumers"
RESIDENT, BUSY = "Idle MiB", "Idle % of a core"
SETTLE_S = 2


def compare(bench: Bench) -> Comparison:
    watch_s = bench.scaled(10)
    broker = rabbitmq.connect(bench)

    def contender(count: int) -> Contender:
        def run(trial: Trial) -> Measurement:
            figures: dict[str, float] = {}

            def watched() -> bool:
                if not all(any((trial.dir / name).rglob("*.parquet")) for name in consumers):
                    return False
                time.sleep(SETTLE_S)
                process = trial.process()
                before_s = _cpu_s(process)
                time.sleep(watch_s)
                figures[BUSY] = (_cpu_s(process) - before_s) / watch_s * 100
                figures[RESIDENT] = process.memory_info().rss / 2**20
                return True

            with ExitStack() as queues:
                consumers = {}
                for name in (f"c{number}" for number in range(count)):
                    queue = queues.enter_context(rabbitmq.queue_of(broker, orders.bodies(1)))
                    target = {"address": f"changelog:{name}", "batch": {"ttl": "1s"}}
                    consumers[name] = {"from": queue.source, "mode": "payload", "to": [target]}
                connections = {broker.type: broker.connection()}
                whole = trial.forebay(watched, connections=connections, consumers=consumers)
            return Measurement(whole.wall_s, whole.cpu_s, whole.peak_mib, figures)

        return run

    goals = [Goal(RESIDENT, None, 30, ONE), Goal(BUSY, None, 0.5, ONE)]
    contenders = {ONE: contender(1), MANY: contender(100)}
    return Comparison("Idle consumers", None, contenders, goals, spools=False)


def _cpu_s(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system
