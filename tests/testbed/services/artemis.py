"""Apache Artemis from Maven: AMQP 1.0 on a plain and a TLS listener, with a journal."""

from pathlib import Path

from testbed.certificates import make_certificates
from testbed.host import LOOPBACK, free_port
from testbed.maven import libraries
from testbed.services.base import Service, java

VERSION = "2.57.0"
ARTIFACTS = [f"org.apache.artemis:artemis-{part}:{VERSION}" for part in ("server", "amqp-protocol")]
USER, PASSWORD = "forebay", "artemis-test-password"
RIGHTS = (
    "createAddress deleteAddress createDurableQueue deleteDurableQueue createNonDurableQueue"
    " deleteNonDurableQueue send consume browse manage"
)
# With these prefixes an address is written as it is for Solace.
LISTENER = "protocols=AMQP;useEpoll=false;anycastPrefix=queue://;multicastPrefix=topic://"

CONFIG = """<configuration xmlns="urn:activemq"><core xmlns="urn:activemq:core">
  <name>testbed</name>
  <jmx-management-enabled>false</jmx-management-enabled>
  <max-disk-usage>-1</max-disk-usage>
  <journal-type>NIO</journal-type>
  <journal-buffer-timeout>100000</journal-buffer-timeout>
  <acceptors>
    <acceptor name="plain">{plain}</acceptor>
    <acceptor name="tls">{tls}</acceptor>
  </acceptors>
  <security-settings><security-setting match="#">{rights}</security-setting></security-settings>
  <address-settings><address-setting match="#">
    <auto-create-queues>false</auto-create-queues>
    <auto-create-addresses>false</auto-create-addresses>
    <max-delivery-attempts>-1</max-delivery-attempts>
  </address-setting></address-settings>
</core></configuration>
"""


class ArtemisService(Service):
    name = "artemis"

    def prepare(self) -> dict[str, str]:
        self.jars = libraries("artemis", *ARTIFACTS, "org.slf4j:slf4j-simple:2.0.17")
        port, tls_port = free_port(), free_port()
        certificates = make_certificates(self.folder / "tls")
        keystore = f"keyStoreType=PEM;keyStorePath={certificates.server_bundle()}"
        (self.folder / "broker.xml").write_text(
            CONFIG.format(
                plain=f"tcp://{LOOPBACK}:{port}?{LISTENER}",
                tls=f"tcp://{LOOPBACK}:{tls_port}?{LISTENER};sslEnabled=true;{keystore}",
                rights="".join(f'<permission type="{r}" roles="all"/>' for r in RIGHTS.split()),
            )
        )
        return {
            "URL": f"amqp://{USER}:{PASSWORD}@{LOOPBACK}:{port}",
            "TLS_URL": f"amqps://{USER}:{PASSWORD}@localhost:{tls_port}",
            "CA_FILE": str(certificates.ca),
        }

    def launch(self) -> None:
        self.log_start = self.log.stat().st_size if self.log.exists() else 0
        quiet = "-Dorg.slf4j.simpleLogger.log.org.apache.activemq.audit=off"
        program = ["-cp", f"{self.jars}/*", str(Path(__file__).with_name("Artemis.java"))]
        config = (self.folder / "broker.xml").as_uri()
        self.spawn([*java("768m"), quiet, *program, config, USER, PASSWORD])

    def is_ready(self) -> bool:
        return b"Server is now active" in self.log.read_bytes()[self.log_start :]
