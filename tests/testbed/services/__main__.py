"""Start, describe and stop services that outlive this command."""

import argparse
import json
import os
import shlex
import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from testbed.host import MissingToolError
from testbed.services import SERVICES
from testbed.services.base import end_group

ROOT = Path(
    os.environ.get("FOREBAY_SERVICES_DIR")
    or Path(tempfile.gettempdir(), f"forebay-services-{os.getuid()}")
).resolve()


def state_file(name: str) -> Path:
    return ROOT / f"{name}.json"


def live_pids(name: str) -> list[int]:
    """The service's processes; the start time tells them from later owners of the same id."""
    if not state_file(name).exists():
        return []
    pids = []
    for pid, started in json.loads(state_file(name).read_text())["processes"]:
        try:
            process = psutil.Process(pid)
            if abs(process.create_time() - started) < 2 and process.status() != "zombie":
                pids.append(pid)
        except psutil.NoSuchProcess:
            continue
    return pids


def is_up(name: str) -> bool:
    pids = live_pids(name)
    return bool(pids) and len(pids) == len(json.loads(state_file(name).read_text())["processes"])


def up(name: str) -> None:
    if is_up(name):
        return
    down(name)
    service = SERVICES[name](ROOT / name)
    service.start()
    processes = [(each.pid, psutil.Process(each.pid).create_time()) for each in service.processes]
    state_file(name).write_text(json.dumps({"processes": processes, "settings": service.settings}))
    print(f"{name} is up; its log is {service.log}", file=sys.stderr)


def down(name: str) -> None:
    for pid in reversed(live_pids(name)):
        end_group(pid, SERVICES[name].crash_signal)
    state_file(name).unlink(missing_ok=True)
    shutil.rmtree(ROOT / name, ignore_errors=True)


def env(name: str) -> None:
    if is_up(name):
        for key, value in json.loads(state_file(name).read_text())["settings"].items():
            print(f"export {SERVICES[name].prefix()}{key}={shlex.quote(value)}")


def main() -> None:
    actions = {"up": up, "down": down, "env": env}
    parser = argparse.ArgumentParser(prog="scripts/services", description=__doc__)
    parser.add_argument("action", choices=actions)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(SERVICES)}")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(SERVICES):
        parser.error(f"no service is named {min(unknown)}; choose from {', '.join(SERVICES)}")
    with ThreadPoolExecutor(1 if arguments.action == "env" else len(SERVICES)) as pool:
        names = dict.fromkeys(arguments.names or SERVICES)
        results = [pool.submit(actions[arguments.action], name) for name in names]
    try:
        for result in results:
            result.result()
    except (MissingToolError, RuntimeError, TimeoutError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
