"""What ships beside the binary. `scripts/check-install` tries the ways of installing it."""

import re
import subprocess

import pytest
import yaml

from testbed import wait_until
from testbed.api import Api, bearer
from testbed.host import CHECKOUT


def test_bash_completes_a_command(forebay):
    script = forebay.write("completions.bash", forebay.cli("completions", "bash").stdout)
    ask = "COMP_WORDS=(forebay dea); COMP_CWORD=1; _forebay forebay dea forebay; echo $COMPREPLY"
    assert subprocess.check_output(["bash", "-c", f"source {script}; {ask}"]) == b"dead-letters\n"


@pytest.mark.parametrize(
    ("name", "guarantee"),
    [("kubernetes", "at least once"), ("kubernetes-stateless", "exactly once")],
)
def test_the_kubernetes_examples_config_passes_check(forebay, name, guarantee):
    config_map, *_ = yaml.safe_load_all((CHECKOUT / f"packaging/{name}.yaml").read_text())
    config = config_map["data"]["forebay.toml"].replace("/var/lib/forebay", str(forebay.dir))
    forebay.write("forebay.toml", config)
    forebay.env.update(FOREBAY_TOKEN="a-token-for-this-test", AMQP_URL="amqp://127.0.0.1")
    forebay.env.update(POSTGRES_URL="postgres://127.0.0.1/shop")
    (target,) = forebay.json("check")["consumers"]["orders"]["targets"]
    assert target["several_nodes"] == guarantee


def test_the_alerts_and_the_dashboard_use_only_metrics_that_exist(forebay, rabbitmq):
    api, consumer = Api(forebay), {"from": rabbitmq.create().source, "to": ["changelog:lake"]}
    api.configure(connections={"rabbitmq": rabbitmq.connection()}, consumers={"c": consumer})
    api.start()
    wait_until(lambda: forebay.status()["consumers"]["c"]["source"]["lag"] == 0, "a lag")
    scraped = api.send("GET", "/metrics", headers=bearer(api.token)).text
    for name in ["prometheus-alerts.yaml", "grafana-dashboard.json"]:
        used = set(re.findall(r"forebay_\w+", (CHECKOUT / "packaging" / name).read_text()))
        assert len(used) > 5 and used <= set(re.findall(r"^(\w+)\{", scraped, re.M))
