"""RabbitMQ 4 from conda-forge, with a plain and a TLS listener and the shovel plugin."""

import os
import shlex
from pathlib import Path

from testbed import conda
from testbed.certificates import make_certificates
from testbed.host import LOOPBACK, cached, free_port, is_listening
from testbed.services.base import Service

VERSION = "4.2"
USER, PASSWORD = "forebay", "rabbit-test-password"
# No busy waiting: an idle broker must cost nothing.
ERLANG_FLAGS = (
    "+sbwt none +sbwtdcpu none +sbwtdio none"
    " -start_epmd false -kernel inet_dist_use_interface {127,0,0,1}"
)


def install(folder: Path) -> None:
    conda.install(folder, f"rabbitmq-server={VERSION}")


class RabbitMqService(Service):
    name = "rabbitmq"

    def prepare(self) -> dict[str, str]:
        self.home = cached("rabbitmq", f"lib/rabbitmq/plugins/rabbit-{VERSION}.*", install)
        self.port, self.tls_port, self.epmd_port = free_port(), free_port(), free_port()
        certificates = make_certificates(self.folder / "tls")
        (self.folder / "plugins").write_text("[rabbitmq_shovel].\n")
        (self.folder / "rabbitmq.conf").write_text(
            f"listeners.tcp.1 = {LOOPBACK}:{self.port}\n"
            f"listeners.ssl.1 = {LOOPBACK}:{self.tls_port}\n"
            f"distribution.listener.interface = {LOOPBACK}\n"
            f"ssl_options.cacertfile = {certificates.ca}\n"
            f"ssl_options.certfile = {certificates.server_cert}\n"
            f"ssl_options.keyfile = {certificates.server_key}\n"
            "ssl_options.verify = verify_peer\n"
            "ssl_options.fail_if_no_peer_cert = false\n"
            f"default_user = {USER}\n"
            f"default_pass = {PASSWORD}\n"
        )
        self.env = self._environment()
        return {
            "URL": f"amqp://{USER}:{PASSWORD}@{LOOPBACK}:{self.port}/%2f",
            "TLS_URL": f"amqps://{USER}:{PASSWORD}@localhost:{self.tls_port}/%2f",
            "CTL": str(self._write_ctl()),
            **certificates.variables(),
        }

    def _environment(self) -> dict[str, str]:
        return {
            "PATH": f"{self.home / 'bin'}{os.pathsep}{os.environ['PATH']}",
            "HOME": str(self.folder),
            "LC_ALL": "C.UTF-8",
            "ERL_EPMD_ADDRESS": LOOPBACK,
            "ERL_EPMD_PORT": str(self.epmd_port),
            "RABBITMQ_DIST_PORT": str(free_port()),
            "RABBITMQ_NODENAME": "testbed@localhost",
            "RABBITMQ_MNESIA_BASE": str(self.folder / "data"),
            "RABBITMQ_LOG_BASE": str(self.folder),
            "RABBITMQ_LOGS": "-",
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(self.folder / "plugins"),
            "RABBITMQ_CONFIG_FILE": str(self.folder / "rabbitmq.conf"),
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": ERLANG_FLAGS,
            "RABBITMQ_CTL_ERL_ARGS": ERLANG_FLAGS,
        }

    def _write_ctl(self) -> Path:
        """A `rabbitmqctl` that reaches this node and no other."""
        words = [f"{name}={value}" for name, value in self.env.items()]
        command = shlex.join(["env", *words, str(self.home / "lib/rabbitmq/sbin/rabbitmqctl")])
        script = self.folder / "rabbitmqctl"
        script.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        script.chmod(0o755)
        return script

    def launch(self) -> None:
        self.spawn([self.home / "bin/epmd", "-address", LOOPBACK, "-port", str(self.epmd_port)])
        self.spawn([self.home / "lib/rabbitmq/sbin/rabbitmq-server"], self.env)

    def is_ready(self) -> bool:
        # Listeners open last, once the queues have recovered.
        return is_listening(self.port) and is_listening(self.tls_port)


class ManagedRabbitMq(RabbitMqService):
    """With the management plugin, which takes long to start."""

    def prepare(self) -> dict[str, str]:
        settings, self.http_port = super().prepare(), free_port()
        (self.folder / "plugins").write_text("[rabbitmq_management].\n")
        with (self.folder / "rabbitmq.conf").open("a") as file:
            file.write(f"management.tcp.ip = {LOOPBACK}\nmanagement.tcp.port = {self.http_port}\n")
        return settings | {"MANAGEMENT_URL": f"http://{LOOPBACK}:{self.http_port}"}

    def is_ready(self) -> bool:
        return super().is_ready() and is_listening(self.http_port)
