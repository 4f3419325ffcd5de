"""Programs from conda-forge."""

import shutil
import subprocess
from pathlib import Path

from testbed.host import cached, require


def install(folder: Path, spec: str) -> None:
    installer = shutil.which("micromamba") or shutil.which("mamba") or shutil.which("conda")
    installer = installer or require("micromamba", f"install it, or conda, to get {spec}")
    channel = ["--override-channels", "-c", "conda-forge"]
    command = [installer, "create", "-qy", "-p", str(folder), *channel, spec]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def program(package: str, version: str, name: str | None = None) -> Path:
    """A package's program, by default that of the same name, installed once into the cache."""
    path, spec = f"bin/{name or package}", f"{package}={version}"
    return cached(f"{package}-{version}", path, lambda folder: install(folder, spec)) / path
