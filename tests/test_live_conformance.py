"""`scripts/conformance`, with servers on loopback in the place of a user's own."""

import os
import subprocess

from testbed.host import CHECKOUT
from testbed.servicebus.namespace import KEY


def conformance(*arguments, **settings):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("CONFORMANCE_")}
    variables = inherited | {f"CONFORMANCE_{name}": value for name, value in settings.items()}
    command = [CHECKOUT / "scripts/conformance", *arguments]
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


def test_missing_variables_are_named():
    code, output = conformance("solace")
    assert code == 1 and "CONFORMANCE_URL" in output and "CONFORMANCE_QUEUES" in output


def test_a_queue_that_holds_messages_is_left_alone(servicebus):
    empty, used = servicebus.create(), servicebus.create()
    servicebus.publish(used, ["the user's"])
    names, text = f"{empty.name},{used.name}", servicebus.connection_string
    code, output = conformance("servicebus", CONNECTION_STRING=text, QUEUES=names)
    assert code == 1 and f"`{used.name}` holds messages" in output and KEY not in output
    assert servicebus.count(used) == 1


def test_hubs_with_a_history_are_tested_and_never_deleted(eventhubs):
    hubs = [eventhubs.create(partitions=2) for _ in range(2)]
    eventhubs.publish(hubs[0], ["from before"])
    code, output = conformance(
        "eventhubs",
        "-k",
        "peek or missing_queue or restarts",
        CONNECTION_STRING=eventhubs.connection_string,
        CA_FILE=eventhubs.settings["CA_FILE"],
        QUEUES=",".join(hub.name for hub in hubs),
    )
    assert code == 0 and "1 passed, 2 skipped" in output, output
    assert "never deleted" in output and "never restarted" in output
    assert [eventhubs.count(hub) for hub in hubs] == [2, 0]
