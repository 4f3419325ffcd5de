"""The persistent publisher beside the bare client library, both in `publisher_bench.rs`."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from bench import orders
from bench.harness import FOREBAY, Comparison, Contender, Goal, Measurement, Trial, check_equal
from testbed.brokers import Broker, Queue

#: Gives the bodies in a queue that holds this many, in order.
Reader = Callable[[Queue, int], Iterable[bytes | None]]


def beside_bare_client(broker: Broker, library: str, count: int, read: Reader) -> Comparison:
    bodies = orders.bodies(count)

    def contender(name: str) -> Contender:
        def run(trial: Trial) -> Measurement:
            queue, lines = broker.create(), trial.dir / "lines"
            lines.write_bytes(b"\n".join(bodies))
            program = trial.binary.parent / "examples/publisher_bench"
            measurement = trial.measure([program, name, broker.type, broker.url, queue.name, lines])
            same = list(read(queue, count)) == list(bodies)
            check_equal(same, True, f"whether {name} published every body once, in order")
            broker.delete(queue)
            # From the first message to the last confirmation: reading the file is not publishing.
            return replace(measurement, wall_s=float(trial.stdout))

        return run

    contenders = {FOREBAY: contender("forebay"), library: contender("bare")}
    title = f"{count:,} orders, the persistent publisher to {broker.type}"
    return Comparison(title, count, contenders, [Goal("rate", library, 0.9)], spools=False)
