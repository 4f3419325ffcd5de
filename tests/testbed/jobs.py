"""A project, and jobs to put in it."""

import json

from testbed.forebay import Forebay, Json

PROJECT: Json = {
    "group": "Sales",
    "name": "Warehouse",
    "schedules_enabled": True,
    "environments": ["dev", "prod"],
    "versions": {"default": "jobs"},
    "variables": {
        "region": {"type": "text", "defaults": {"dev": "test", "prod": "eu"}},
        "count": {"type": "numeric", "defaults": {"dev": 1, "prod": 3}},
    },
}
# It logs its start, and waits for the file `go` in a child of its own. `timeout` leaves the group.
GATED = """type = "command"
run = ["timeout", "600", "sh", "-c", '''echo "$FOREBAY_VAR_region" >> ../started
(until [ -e ../go ]; do sleep 0.05; done) & echo $! >> ../pids; wait''']"""


def write_job(forebay: Forebay, name: str, *components: str, idempotent: bool = False) -> None:
    """A job that runs its components one after another."""
    text = f'name = "{name}"\nidempotent = {json.dumps(idempotent)}\n'
    names = ["Start 0", *(f"Step {index}" for index in range(len(components)))]
    for index, keys in enumerate(['type = "start"', *components]):
        link = f'on_success = ["{names[index + 1]}"]' if index < len(components) else ""
        text += f'[[components]]\nname = "{names[index]}"\n{link}\n{keys}\n'
    forebay.write(f"jobs/{name}.toml", text)


def asking(job: str, **changes: object) -> str:
    names = {"group": "Sales", "project": "Warehouse", "version": "default", "environment": "prod"}
    return json.dumps({**names, "job": job, **changes})


def lines(forebay: Forebay, name: str) -> list[str]:
    path = forebay.dir / name
    return path.read_text().splitlines() if path.exists() else []
