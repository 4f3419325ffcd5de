"""Programs from conda-forge, installed once: python -m testbed.conda SPEC PROGRAM."""

import shutil
import subprocess
import sys
from pathlib import Path

from testbed.host import cached, require


def install(folder: Path, spec: str) -> None:
    installer = shutil.which("micromamba") or shutil.which("mamba") or shutil.which("conda")
    installer = installer or require("micromamba", f"install it, or conda, to get {spec}")
    channel = ["--override-channels", "-c", "conda-forge"]
    command = [installer, "create", "-qy", "-p", str(folder), *channel, spec]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


if __name__ == "__main__":
    spec, program = sys.argv[1], f"bin/{sys.argv[2]}"
    print(cached(spec.replace("=", "-"), program, lambda folder: install(folder, spec)) / program)
