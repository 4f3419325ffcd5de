"""Prints the licence texts of the crates in the binary: notices.py TARGET_TRIPLE."""

import json
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

PREFIXES = ("license", "licence", "copying", "notice", "copyright")


def cargo(*arguments: str) -> str:
    return subprocess.run(
        ["cargo", *arguments, "--locked"], check=True, stdout=subprocess.PIPE, text=True
    ).stdout


def main(target: str) -> None:
    tree = cargo("tree", "-p", "forebay", "-e", "normal,no-proc-macro", "--prefix", "none")
    linked = {tuple(line.split()[:2]) for line in tree.splitlines()}
    metadata = json.loads(cargo("metadata", "--format-version=1", f"--filter-platform={target}"))
    users_by_text: dict[str, list[str]] = defaultdict(list)
    for package in metadata["packages"]:
        if not package["source"] or (package["name"], f"v{package['version']}") not in linked:
            continue
        # One level down too, where a crate keeps the C library that it builds.
        folder = Path(package["manifest_path"]).parent
        files = sorted([*folder.glob("*"), *folder.glob("*/*")])
        texts = {
            file.read_text(errors="replace").strip()
            for file in files
            if file.is_file() and file.name.lower().startswith(PREFIXES)
        }
        for text in sorted(texts) or [f"Licensed under {package['license']}."]:
            users_by_text[text].append(f"{package['name']} {package['version']}")
    for text, users in users_by_text.items():
        print("=" * 80, ", ".join(users), "=" * 80, text, sep="\n", end="\n\n")


if __name__ == "__main__":
    main(sys.argv[1])
