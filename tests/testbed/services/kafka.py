"""Apache Kafka from Maven: one KRaft node, with a listener for each kind of security."""

import base64
import uuid
from pathlib import Path

from testbed.certificates import Certificates, make_certificates
from testbed.host import LOOPBACK, free_port
from testbed.maven import LOGGER, libraries
from testbed.services.base import Service, java

VERSION = "4.4.0"
USER, PASSWORD = "forebay", "kafka-test-password"
SECURED = ["SSL", "SASL_PLAINTEXT", "SASL_SSL"]
# A client goes where the broker tells it to, so each of these advertises a port that is left
# for a test's proxy. There are several because tests run side by side.
PROXIED = [f"PROXIED{number}" for number in range(4)]
PROXIED_SASL_SSL = [f"PROXIEDSASL{number}" for number in range(3)]
SCRAM = ["SCRAM-SHA-256", "SCRAM-SHA-512"]

ONE_SMALL_NODE = """
process.roles=broker,controller
node.id=1
controller.listener.names=CONTROLLER
inter.broker.listener.name=PLAINTEXT
auto.create.topics.enable=false
group.initial.rebalance.delay.ms=0
group.min.session.timeout.ms=1000
offsets.topic.replication.factor=1
offsets.topic.num.partitions=1
transaction.state.log.replication.factor=1
transaction.state.log.min.isr=1
transaction.state.log.num.partitions=1
share.coordinator.state.topic.replication.factor=1
share.coordinator.state.topic.min.isr=1
num.network.threads=1
num.io.threads=2
background.threads=2
log.cleaner.dedupe.buffer.size=8388608
log.index.size.max.bytes=1048576
metadata.max.idle.interval.ms=0
"""


class KafkaService(Service):
    name = "kafka"

    def prepare(self) -> dict[str, str]:
        jars = libraries("kafka", f"org.apache.kafka:kafka_2.13:{VERSION}", LOGGER)
        self.java = [*java("768m"), "-cp", f"{jars}/*"]
        proxied = PROXIED + PROXIED_SASL_SSL
        ports = {name: free_port() for name in ["PLAINTEXT", "CONTROLLER", *SECURED, *proxied]}
        advertised = ports | {name: free_port() for name in proxied}

        def pairs(names: list[str]) -> str:
            return ",".join(f"{advertised[name]}:{ports[name]}" for name in names)

        certificates = make_certificates(self.folder / "tls")
        self.properties = self.folder / "server.properties"
        self.properties.write_text(
            ONE_SMALL_NODE
            + f"log.dirs={self.folder / 'data'}\n"
            + _listeners(ports, advertised)
            + _security(certificates, advertised)
        )
        cluster = base64.urlsafe_b64encode(uuid.uuid4().bytes).decode().rstrip("=")
        users = [f"--add-scram={kind}=[name={USER},password={PASSWORD}]" for kind in SCRAM]
        storage = ["kafka.tools.StorageTool", "format", "--standalone", f"--cluster-id={cluster}"]
        self.run([*self.java, *storage, "--config", self.properties, *users])
        return {
            "BROKERS": f"{LOOPBACK}:{ports['PLAINTEXT']}",
            **{f"{name}_BROKERS": f"{LOOPBACK}:{ports[name]}" for name in SECURED},
            "USERNAME": USER,
            "PASSWORD": PASSWORD,
            "CONNECTION_STRING": _connection_string(ports["SASL_SSL"]),
            "PROXY_PORTS": pairs(PROXIED),
            "SASL_SSL_PROXY_PORTS": pairs(PROXIED_SASL_SSL),
            **certificates.variables(),
        }

    def launch(self) -> None:
        self.log_start = self.log.stat().st_size
        self.spawn([*self.java, "kafka.Kafka", self.properties])

    def is_ready(self) -> bool:
        return b"Kafka Server started" in self.log.read_bytes()[self.log_start :]


def _listeners(ports: dict[str, int], advertised: dict[str, int]) -> str:
    def addresses(chosen: dict[str, int]) -> str:
        return ",".join(f"{name}://{LOOPBACK}:{port}" for name, port in chosen.items())

    secured = {name: name for name in SECURED} | dict.fromkeys(PROXIED_SASL_SSL, "SASL_SSL")
    protocols = ",".join(f"{name}:{secured.get(name, 'PLAINTEXT')}" for name in ports)
    return (
        f"listeners={addresses(ports)}\n"
        f"advertised.listeners={addresses(advertised)}\n"
        f"listener.security.protocol.map={protocols}\n"
        f"controller.quorum.bootstrap.servers={LOOPBACK}:{ports['CONTROLLER']}\n"
    )


def _connection_string(port: int) -> str:
    """Event Hubs takes this, whole, as the password of one fixed user."""
    return f"Endpoint=sb://{LOOPBACK}:{port}/;SharedAccessKeyName={USER};SharedAccessKey={PASSWORD}"


def _security(certificates: Certificates, advertised: dict[str, int]) -> str:
    lines = [
        "ssl.keystore.type=PEM",
        f"ssl.keystore.location={certificates.server_bundle()}",
        "ssl.truststore.type=PEM",
        f"ssl.truststore.location={certificates.ca}",
        "ssl.client.auth=requested",
        f"sasl.enabled.mechanisms=PLAIN,{','.join(SCRAM)}",
    ]
    package = "org.apache.kafka.common.security"
    for listener in ["SASL_PLAINTEXT", "SASL_SSL", *PROXIED_SASL_SSL]:
        hubs = _connection_string(advertised[listener])
        users = f'user_{USER}="{PASSWORD}" user_$ConnectionString="{hubs}"'
        logins = {
            "plain": f"{package}.plain.PlainLoginModule required {users};",
            **{kind.lower(): f"{package}.scram.ScramLoginModule required;" for kind in SCRAM},
        }
        for mechanism, login in logins.items():
            lines.append(f"listener.name.{listener.lower()}.{mechanism}.sasl.jaas.config={login}")
    return "\n".join(lines) + "\n"


class KafkaCluster(Service):
    """Three brokers that are controllers too, so that any one of them may be lost."""

    name = "kafka"
    SIZE = 3

    def prepare(self) -> dict[str, str]:
        jars = libraries("kafka", f"org.apache.kafka:kafka_2.13:{VERSION}", LOGGER)
        self.java = [*java("384m"), "-cp", f"{jars}/*"]
        ports = [(free_port(), free_port()) for _ in range(self.SIZE)]
        voters = ",".join(f"{n}@{LOOPBACK}:{port}" for n, (_, port) in enumerate(ports))
        cluster = base64.urlsafe_b64encode(uuid.uuid4().bytes).decode().rstrip("=")
        replicated = ONE_SMALL_NODE.replace("replication.factor=1", "replication.factor=3")
        for number, (client, controller) in enumerate(ports):
            self._properties(number).write_text(
                replicated.replace("node.id=1", f"node.id={number}")
                + f"log.dirs={self.folder / f'data{number}'}\n"
                + f"listeners=PLAINTEXT://{LOOPBACK}:{client},CONTROLLER://{LOOPBACK}:{controller}\n"
                + f"controller.quorum.voters={voters}\n"
                + "min.insync.replicas=2\n"
            )
            storage = ["kafka.tools.StorageTool", "format", f"--cluster-id={cluster}"]
            self.run([*self.java, *storage, "--config", self._properties(number)])
        return {"BROKERS": ",".join(f"{LOOPBACK}:{client}" for client, _ in ports)}

    def _properties(self, number: int) -> Path:
        return self.folder / f"server{number}.properties"

    def launch(self) -> None:
        for number in range(self.SIZE):
            self.spawn([*self.java, "kafka.Kafka", self._properties(number)])

    def is_ready(self) -> bool:
        return self.log.read_bytes().count(b"Kafka Server started") >= self.SIZE

    def lose(self, number: int) -> None:
        """`kill -9` one broker, for good."""
        self.processes[number].kill()
