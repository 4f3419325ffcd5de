"""What ships beside the binary. `scripts/check-install` tries the ways of installing it."""

import subprocess

import yaml

from testbed.host import CHECKOUT


def test_bash_completes_a_command(forebay):
    script = forebay.write("completions.bash", forebay.cli("completions", "bash").stdout)
    ask = "COMP_WORDS=(forebay dea); COMP_CWORD=1; _forebay forebay dea forebay; echo $COMPREPLY"
    assert subprocess.check_output(["bash", "-c", f"source {script}; {ask}"]) == b"dead-letters\n"


def test_the_kubernetes_examples_config_passes_check(forebay):
    config_map, *_ = yaml.safe_load_all((CHECKOUT / "packaging/kubernetes.yaml").read_text())
    config = config_map["data"]["forebay.toml"].replace("/var/lib/forebay", str(forebay.dir))
    forebay.write("forebay.toml", config)
    forebay.env.update(FOREBAY_TOKEN="a-token-for-this-test", AMQP_URL="amqp://127.0.0.1")
    assert "bus:orders-copy" in forebay.cli("check").stdout
