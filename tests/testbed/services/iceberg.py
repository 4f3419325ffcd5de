"""Apache Iceberg's own REST servlet, over SQLite. It vends no credentials and asks for none."""

from pathlib import Path
from xml.sax.saxutils import escape

from testbed import maven
from testbed.host import LOOPBACK, free_port, is_listening
from testbed.services.base import Service, java

VERSION = "1.12.0"
LIBRARIES = [
    *(f"org.apache.iceberg:iceberg-{name}:{VERSION}" for name in ["core", "aws", "aws-bundle"]),
    f"org.apache.iceberg:iceberg-core:{VERSION}:tests",
    "org.eclipse.jetty.ee10:jetty-ee10-servlet:12.0.22",
    "org.eclipse.jetty:jetty-xml:12.0.22",
    "org.xerial:sqlite-jdbc:3.49.1.0",
    *(f"org.apache.hadoop:hadoop-client-{name}:3.4.1" for name in ["api", "runtime"]),
]
SERVER = """<?xml version="1.0"?>
<!DOCTYPE Configure PUBLIC "-//Jetty//Configure//EN" "https://jetty.org/configure_10_0.dtd">
<Configure id="Server" class="org.eclipse.jetty.server.Server">
  <Call name="addConnector"><Arg><New class="org.eclipse.jetty.server.ServerConnector">
    <Arg><Ref refid="Server"/></Arg><Set name="host">{host}</Set><Set name="port">{port}</Set>
  </New></Arg></Call>
  <Call id="catalog" class="org.apache.iceberg.CatalogUtil" name="loadCatalog">
    <Arg>org.apache.iceberg.jdbc.JdbcCatalog</Arg><Arg>test</Arg>
    <Arg><Map>{entries}</Map></Arg>
    <Arg><New class="org.apache.hadoop.conf.Configuration"/></Arg>
  </Call>
  <Set name="handler"><New class="org.eclipse.jetty.ee10.servlet.ServletContextHandler">
    <Call name="addServlet">
      <Arg><New class="org.apache.iceberg.rest.RESTCatalogServlet"><Arg>
        <New class="org.apache.iceberg.rest.RESTCatalogAdapter">
          <Arg><Ref refid="catalog"/></Arg>
        </New>
      </Arg></New></Arg>
      <Arg>/*</Arg>
    </Call>
  </New></Set>
</Configure>
"""


class IcebergService(Service):
    name = "iceberg"

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        #: The catalog's, which may be changed before it starts.
        self.properties = {
            "uri": f"jdbc:sqlite:{folder}/catalog.db",
            "warehouse": f"file://{folder}/warehouse",
            "jdbc.schema-version": "V1",
            "clients": "1",
        }

    def prepare(self) -> dict[str, str]:
        self.libraries, self.port = maven.libraries("iceberg-catalog", *LIBRARIES), free_port()
        entries = "".join(
            f"<Entry><Item>{key}</Item><Item>{escape(value)}</Item></Entry>"
            for key, value in self.properties.items()
        )
        server = SERVER.format(host=LOOPBACK, port=self.port, entries=entries)
        (self.folder / "server.xml").write_text(server)
        return {"URL": f"http://{LOOPBACK}:{self.port}", "WAREHOUSE": self.properties["warehouse"]}

    def launch(self) -> None:
        main = ["org.eclipse.jetty.xml.XmlConfiguration", "server.xml"]
        self.spawn([*java("384m"), "-cp", f"{self.libraries}/*", *main])

    def is_ready(self) -> bool:
        return is_listening(self.port)
