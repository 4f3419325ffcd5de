"""The fixtures of the end-to-end tests; docs/testing.md describes them.

A vendor's client is imported by its fixture, since loading them all takes seconds.
"""

import os
import subprocess
import tempfile
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from pkgutil import resolve_name

import pytest

from testbed import gate as gate_server
from testbed import issuer as issuer_stand_in
from testbed import live
from testbed import registry as registry_stand_in
from testbed.editor import Editor
from testbed.forebay import Forebay, find_binary
from testbed.host import CHECKOUT, MissingToolError, unique
from testbed.services.pool import Pool, private_service, temporary, unwind_on_sigterm
from testbed.slow_disk import SlowDisk
from testbed.small_disk import mounted
from testbed.tables import Table, Tools

#: The fixtures of the brokers that are tested with each other. The rest meet RabbitMQ only.
PAIRED = ["rabbitmq", "pubsub", "kafka", "sqs"]
BROKERS = [*PAIRED, "eventhubs", "amqp_rabbitmq", "amqp_artemis", "solace", "servicebus", "msmq"]
if live.chosen():
    BROKERS = ["live_broker"]


def pytest_configure():
    # Once Google's client has run, gRPC's handlers for a fork would abort the start of Spark.
    os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"
    unwind_on_sigterm()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    # By then the nodes' folders may be gone, and a failure to close one quotes its log.
    if report.failed and report.when != "teardown":
        for node in item.stash.get(NODES, []):
            report.sections.append(("forebay", node.report()))
    return report


NODES = pytest.StashKey[list[Forebay]]()


@pytest.fixture
def new_forebay(request, tmp_path):
    """Makes nodes, each with a folder of its own."""
    binary = find_binary()
    if not binary.is_file():
        pytest.fail(f"{binary} is missing: run `cargo build`, or set FOREBAY_BIN", pytrace=False)
    nodes = request.node.stash.setdefault(NODES, [])

    def new():
        nodes.append(Forebay(binary, tmp_path / f"node{len(nodes)}"))
        request.addfinalizer(nodes[-1].close)
        return nodes[-1]

    return new


@pytest.fixture
def forebay(new_forebay):
    return new_forebay()


@pytest.fixture
def editor(forebay):
    return Editor(forebay)


@pytest.fixture
def gpg():
    # A socket's path is short, so the agent cannot live under pytest's folder.
    with tempfile.TemporaryDirectory() as home:
        Path(home, "gpg-agent.conf").write_text("s2k-count 65536\n")

        def run(*args, passphrase=""):
            options = ["--batch", "--pinentry-mode=loopback", f"--passphrase={passphrase}"]
            command = ["gpg", "--homedir", home, *options, *args]
            return subprocess.run(command, check=True, capture_output=True).stdout

        yield run
        subprocess.run(["gpgconf", "--homedir", home, "--kill", "gpg-agent"], check=True)


@pytest.fixture
def slow_disk(forebay, tmp_path):
    """Controls the syncs of every command that `forebay` starts."""
    disk = SlowDisk(tmp_path)
    forebay.env.update(disk.env)
    yield disk
    disk.resume()


@pytest.fixture(scope="session")
def shared_data():
    folder = CHECKOUT.parent / "shared/data"
    if not folder.is_dir():
        pytest.skip("the public sample data is not in ../shared/data")
    return folder


@pytest.fixture(scope="session")
def service_pool():
    with Pool() as pool:
        yield pool


@contextmanager
def skipped_if_not_installed():
    try:
        yield
    except MissingToolError as error:
        if os.environ.get("CI") == "true":
            raise
        pytest.skip(str(error))


@pytest.fixture
def small_disk(tmp_path):
    """A real file system of 200 MiB. Name it before `forebay`, so that it is the last to go."""
    with skipped_if_not_installed(), mounted(tmp_path / "disk", 200 << 20) as folder:
        yield folder


def shared_fixture(client):
    @pytest.fixture
    def fixture(service_pool):
        kind = resolve_name(client)
        with skipped_if_not_installed():
            settings = service_pool.settings(kind.service_name)
        with closing(kind(settings)) as endpoint:
            yield endpoint

    return fixture


def private_fixture(client):
    @pytest.fixture
    def fixture():
        kind = resolve_name(client)
        with (
            skipped_if_not_installed(),
            private_service(kind.service_name) as service,
            closing(kind(service.settings, service)) as endpoint,
        ):
            yield endpoint

    return fixture


rabbitmq = shared_fixture("testbed.brokers.rabbitmq:RabbitMq")
pubsub = shared_fixture("testbed.brokers.pubsub:PubSub")
kafka = shared_fixture("testbed.brokers.kafka:Kafka")
sqs = shared_fixture("testbed.brokers.sqs:Sqs")
eventhubs = shared_fixture("testbed.brokers.eventhubs:EventHubs")
amqp_rabbitmq = shared_fixture("testbed.brokers.amqp:AmqpOnRabbitMq")
amqp_artemis = shared_fixture("testbed.brokers.amqp:AmqpOnArtemis")
solace = shared_fixture("testbed.brokers.amqp:SolaceOnArtemis")
s3 = shared_fixture("testbed.s3:S3")
postgres = shared_fixture("testbed.postgres:Postgres")
pgbouncer = shared_fixture("testbed.postgres:PgBouncer")
azure_blob = shared_fixture("testbed.azure_blob:AzureBlob")
catalog = shared_fixture("testbed.iceberg:Catalog")

private_rabbitmq = private_fixture("testbed.brokers.rabbitmq:RabbitMq")
private_kafka = private_fixture("testbed.brokers.kafka:Kafka")
private_amqp_artemis = private_fixture("testbed.brokers.amqp:AmqpOnArtemis")
private_amqp_rabbitmq = private_fixture("testbed.brokers.amqp:AmqpOnRabbitMq")
private_eventhubs = private_fixture("testbed.brokers.eventhubs:EventHubs")
private_solace = private_fixture("testbed.brokers.amqp:SolaceOnArtemis")
private_postgres = private_fixture("testbed.postgres:Postgres")


@pytest.fixture
def servicebus():
    with closing(resolve_name("testbed.brokers.servicebus:ServiceBusStandIn")()) as endpoint:
        yield endpoint


@pytest.fixture
def live_broker(request):
    """The user's own service, under `scripts/conformance`."""
    if live.chosen() in request.fixturenames:
        pytest.skip("this test needs a broker of another type beside the live one")
    with closing(live.connect()) as endpoint:
        yield endpoint
        # A run that ends cleanly gives back the messages that it holds.
        for node in request.node.stash.get(NODES, []):
            node.interrupt()


@pytest.fixture
def private_live_broker():
    pytest.skip("a live service is never restarted")


@pytest.fixture
def msmq():
    with closing(resolve_name("testbed.brokers.msmq:MsmqStandIn")()) as endpoint:
        yield endpoint


@pytest.fixture
def private_msmq(msmq):
    return msmq


@pytest.fixture(params=BROKERS)
def broker(request):
    """Each broker in turn."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def spark_cluster(tmp_path):
    cluster = resolve_name("testbed.spark:StandaloneCluster")(tmp_path / "cluster")
    with skipped_if_not_installed():
        cluster.start()
    yield cluster
    cluster.stop(crash=True)


@pytest.fixture
def registry(tmp_path):
    with registry_stand_in.running(tmp_path / "registry") as server:
        yield server


@pytest.fixture
def issuer(forebay, tmp_path):
    """Every command that `forebay` starts takes it for Entra ID."""
    with issuer_stand_in.running(tmp_path / "issuer") as server:
        forebay.env.update(server.entra_variables())
        yield server


@pytest.fixture
def gate(issuer):
    with gate_server.running(issuer) as server:
        yield server


@pytest.fixture
def start_service():
    """Starts a server of a kind that only this test needs, with these arguments."""
    with ExitStack() as stack:

        def start(kind, *args):
            with skipped_if_not_installed():
                return stack.enter_context(temporary(kind.name, lambda path: kind(path, *args)))

        yield start


@pytest.fixture(scope="session")
def tools(tmp_path_factory):
    with skipped_if_not_installed(), closing(Tools(tmp_path_factory.mktemp("tools"))) as running:
        yield running


@pytest.fixture(params=["delta", "iceberg"])
def table(request, tools, tmp_path):
    """The place for a table of each format in turn."""
    if request.param == "delta":
        return Table.delta(tools, tmp_path / "tables/t")
    return Table.iceberg(tools, request.getfixturevalue("catalog"))


@pytest.fixture
def mirror(forebay, postgres, catalog, tools):
    """Places for the mirrors of a database's tables."""
    module = resolve_name("testbed.mirror")
    return module.Mirror(forebay, module.new_database(postgres), catalog, tools, unique("n"))
