"""Each guide does what it says, when its blocks are run in order."""

import re
import subprocess

import pytest

from testbed.host import CHECKOUT, unique
from testbed.tables import virtualenv

GUIDES = CHECKOUT / "docs/guides"
NEXT = "--- next command ---"


def follow(forebay, text):
    """A TOML block is the file that it names. A console block has what each command must print."""
    program = CHECKOUT / "tests/programs/duckdb_command.py"
    script = [f'duckdb() {{ "{virtualenv()}/bin/python" "{program}" "$@"; }}']
    expected = []
    for kind, block in re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL):
        if kind == "toml":
            script.append(f"cat > {block.split()[1]} <<'TOML'\n{block}TOML")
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
    follow(forebay, (GUIDES / f"{name}.md").read_text())


def test_two_nodes(forebay, tools, kafka):
    text = (GUIDES / "two-nodes.md").read_text()
    for written, own in {
        "127.0.0.1:9092": kafka.connection()["brokers"],
        "log:orders": f"log:{kafka.create(partitions=4).name}",
        "forebay-orders": unique(),
    }.items():
        text = text.replace(written, own)
    follow(forebay, text)
