"""Each guide does what it says, when its blocks are run in order."""

import re
import shlex
import subprocess
from urllib.parse import urlsplit

import pytest

from conftest import skipped_if_not_installed
from testbed import debezium
from testbed.host import CHECKOUT, free_port, unique
from testbed.tables import virtualenv

GUIDES = CHECKOUT / "docs/guides"
NEXT = "--- next command ---"


def follow(forebay, name, own=None, setup=()):
    """A block of settings is the file that it names, and a console block has what its command must
    print. `own` has what the test uses in place of the guide's names and ports."""
    text = (GUIDES / f"{name}.md").read_text()
    for written, replacement in (own or {}).items():
        assert written in text
        text = text.replace(written, replacement)
    program = CHECKOUT / "tests/programs/duckdb_command.py"
    script = [f'duckdb() {{ "{virtualenv()}/bin/python" "{program}" "$@"; }}', *setup]
    expected = []
    for kind, block in re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL):
        if kind in ("toml", "properties"):
            script.append(f"cat > {block.split()[1]} <<'END'\n{block}END")
        elif kind == "sh":
            script.append(f"{{\n{block}}} >&2")
        else:
            command, _, output = block.removeprefix("$ ").partition("\n")
            script.append(f"{command}; echo '{NEXT}'")
            expected.append(output)
    env = forebay.env | {"PATH": f"{forebay.binary.parent}:{forebay.env['PATH']}"}
    command = ["bash", "-eo", "pipefail", "-c", "\n".join(script)]
    done = subprocess.run(command, cwd=forebay.dir, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert expected and done.stdout.split(f"{NEXT}\n") == [*expected, ""]


@pytest.mark.parametrize("name", ["first-table", "masking", "job"])
def test_a_guide_that_needs_no_broker(forebay, tools, name):
    follow(forebay, name)


def test_two_nodes(forebay, tools, kafka):
    own = {
        "127.0.0.1:9092": kafka.connection()["brokers"],
        "log:orders": f"log:{kafka.create(partitions=4).name}",
        "forebay-orders": unique(),
    }
    follow(forebay, "two-nodes", own)


def test_mirror(forebay, tools, kafka, private_postgres):
    with skipped_if_not_installed():
        connect = shlex.join(debezium.connect_standalone())
    database, prefix = urlsplit(private_postgres.url), unique("shop")
    own = {
        "=5432": f"={database.port}",
        "=postgres ": f"={database.username} ",
        "=postgres\n": f"={database.username}\n",
        "=secret": f"={database.password}",
        "127.0.0.1:9092": kafka.connection()["brokers"],
        ":8083": f":{free_port()}",
        "prefix=shop": f"prefix={prefix}",
        "log:shop": f"log:{prefix}",
        "'shop": f"'{prefix}",
        # Other tests keep Debezium from the cores.
        "5s": "12s",
    }
    setup = [
        "mkdir plugins",
        f'connect-standalone.sh() {{ exec {connect} "$@"; }}',
        "trap 'kill -9 $!' EXIT",
        'sleep() { ((SECONDS < 240)) && kill -0 $! && command sleep "$1"; }',
    ]
    follow(forebay, "mirror", own, setup)
