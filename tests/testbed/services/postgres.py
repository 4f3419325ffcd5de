"""The machine's PostgreSQL, as a new cluster with TLS and a password."""

import os
import shutil
import signal
import subprocess
from pathlib import Path

from testbed.certificates import make_certificates
from testbed.host import LOOPBACK, free_port, require
from testbed.services.base import Service

USER, PASSWORD = "forebay", "postgres-test-password"


def find_programs() -> Path:
    # Debian keeps the server's programs off PATH.
    packaged = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    initdb = packaged[-1] if packaged else require("initdb", "install the PostgreSQL server")
    return Path(initdb).resolve().parent


class PostgresService(Service):
    name = "postgres"
    stop_signal = signal.SIGINT
    # An immediate shutdown: recovery runs as after a crash, but no backend is left behind.
    crash_signal = signal.SIGQUIT

    def prepare(self) -> dict[str, str]:
        self.programs = find_programs()
        self.port = free_port()
        self.certificates = make_certificates(self.folder / "tls")
        (self.folder / "password").write_text(PASSWORD)
        # PostgreSQL refuses to run as root.
        self.user = "nobody" if os.geteuid() == 0 else None
        if self.user:
            for path in [self.folder, *self.folder.rglob("*")]:
                shutil.chown(path, self.user)
        options = f"-D data -U {USER} --pwfile=password -A scram-sha-256 -E UTF8 --locale=C -N"
        self.run([self.programs / "initdb", *options.split()], self.user)
        login = f"postgres://{USER}:{PASSWORD}"
        return {
            "URL": f"{login}@{LOOPBACK}:{self.port}/postgres",
            "PSQL": str(self.programs / "psql"),
            "CA_FILE": str(self.certificates.ca),
        }

    def launch(self) -> None:
        settings = {
            "listen_addresses": LOOPBACK,
            "port": self.port,
            "unix_socket_directories": "",
            "ssl": "on",
            "ssl_cert_file": self.certificates.server_cert,
            "ssl_key_file": self.certificates.server_key,
            "timezone": "UTC",
            "wal_level": "logical",
        }
        flags = [f"--{name}={value}" for name, value in settings.items()]
        self.spawn([self.programs / "postgres", "-D", "data", *flags], user=self.user)

    def is_ready(self) -> bool:
        return self.accepts(self.settings["URL"])

    def accepts(self, url: str) -> bool:
        command = [str(self.programs / "pg_isready"), "-q", "-d", url]
        return subprocess.run(command, check=False).returncode == 0
