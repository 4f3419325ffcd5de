"""Java libraries from Maven, fetched once into the cache."""

import subprocess
import zlib
from pathlib import Path

from testbed.host import cached, require

LOGGER = "org.slf4j:slf4j-simple:1.7.36"


def _dependency(artifact: str) -> str:
    group, name, version, *classifier = artifact.split(":")
    tags = f"<groupId>{group}</groupId><artifactId>{name}</artifactId><version>{version}</version>"
    tags += "".join(f"<classifier>{it}</classifier>" for it in classifier)
    return f"<dependency>{tags}</dependency>"


def libraries(name: str, *artifacts: str) -> Path:
    """A folder with the jars of these `group:name:version[:classifier]` and all they need."""

    def install(folder: Path) -> None:
        maven = require("mvn", f"install Maven to get {artifacts[0]}")
        folder.mkdir()
        (folder / "pom.xml").write_text(
            "<project><modelVersion>4.0.0</modelVersion>"
            "<groupId>forebay</groupId><artifactId>testbed</artifactId><version>0</version>"
            f"<dependencies>{''.join(map(_dependency, artifacts))}</dependencies></project>"
        )
        goal = ["dependency:copy-dependencies", "-DoutputDirectory=libs"]
        subprocess.run([maven, "-q", "-B", *goal], cwd=folder, check=True)

    generation = zlib.crc32(" ".join(artifacts).encode())
    return cached(f"{name}-{generation:08x}", "libs/*.jar", install) / "libs"
