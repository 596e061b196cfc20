"""Static checks of the deployment files, which need no container engine."""

import re
import shlex
from pathlib import Path

import pytest
import typer
import yaml

from chargefed.protocol.network import DASHBOARD_PORT_OFFSET, DEFAULT_PORT
from cs_client.cli.main import app as station_app
from csp_server.cli.main import app as provider_app
from csp_server.connections.metrics import Metrics
from csp_server.settings import Settings

DEPLOY_DIRECTORY = Path(__file__).parents[2] / "deploy"
DOCKERFILE = (DEPLOY_DIRECTORY / "Dockerfile").read_text()
SERVICES = yaml.safe_load((DEPLOY_DIRECTORY / "compose.yaml").read_text())["services"]
POD = yaml.safe_load((DEPLOY_DIRECTORY / "kubernetes/provider.yaml").read_text())["spec"][
    "template"
]["spec"]


def iterate_deployed_commands():
    (container,) = POD["containers"]
    yield from (container["command"], container["readinessProbe"]["exec"]["command"])
    yield from (service["command"] for name, service in SERVICES.items() if name != "provision")
    yield SERVICES["provider"]["healthcheck"]["test"][1:]
    for unit in sorted(DEPLOY_DIRECTORY.glob("systemd/*.service")):
        (line,) = re.findall(r"/opt/chargefed/bin/([^'\n]*)", unit.read_text())
        yield shlex.split(re.sub(r"\$\$\(.*?\)", "", line))


@pytest.mark.parametrize(
    "command", list(iterate_deployed_commands()), ids=lambda c: " ".join(c[:2])
)
def test_deployed_command_parses(command):
    program, subcommand, *arguments = command
    app = {"csp-server": provider_app, "cs-client": station_app}[program]
    parsed = typer.main.get_command(app).commands[subcommand].make_context(subcommand, arguments)
    assert str(parsed.params["directory"]).startswith(("/srv/", "/var/lib/chargefed/"))


def test_compose_environment_overrides_settings(monkeypatch):
    for name, value in SERVICES["provider"]["environment"].items():
        with monkeypatch.context() as patch:
            defaults = Settings(host="provider")
            patch.setenv(name, value)
            assert Settings(host="provider") != defaults, name


def test_long_running_services_share_no_volume_and_cannot_read_master_key():
    long_running = [service for name, service in SERVICES.items() if name != "provision"]
    volumes = [mount.partition(":")[0] for service in long_running for mount in service["volumes"]]
    assert len(volumes) == len(set(volumes))
    assert "authority" not in volumes
    assert "authority:/srv/authority" in SERVICES["provision"]["volumes"]
    assert "--authority=/srv/authority" in SERVICES["provision"]["command"]
    assert SERVICES["provision"]["network_mode"] == "none"


def test_image_user_owns_every_mount_point():
    owned_directories = re.search(r"install --directory --owner 10001(.*?)\n\n", DOCKERFILE, re.S)[
        1
    ].split()
    targets = {mount.partition(":")[2] for s in SERVICES.values() for mount in s["volumes"]}
    assert targets <= set(owned_directories)
    assert re.findall("^USER (.*)", DOCKERFILE, re.M) == ["10001:10001"]
    assert POD["securityContext"]["runAsUser"] == 10001


def test_dockerfile_uses_pinned_python_version():
    expected = (DEPLOY_DIRECTORY.parent / ".python-version").read_text().strip()
    base_images = re.findall(r"^FROM (\S+)", DOCKERFILE, re.M)
    assert {image.partition("-")[0] for image in base_images} == {f"python:{expected}"}


def test_prometheus_can_reach_the_metrics_of_every_pod():
    (container,) = POD["containers"]
    service, _ = yaml.safe_load_all((DEPLOY_DIRECTORY / "kubernetes/metrics.yaml").read_text())
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    assert {"name": "CHARGEFED_DASHBOARD_LISTEN", "value": "0.0.0.0"} in container["env"]
    assert ports[service["spec"]["ports"][0]["targetPort"]] == DEFAULT_PORT + DASHBOARD_PORT_OFFSET
    assert service["spec"]["publishNotReadyAddresses"]


def test_alert_rules_use_only_exported_metrics():
    used = set(
        re.findall(r"chargefed_\w+", (DEPLOY_DIRECTORY / "prometheus/alerts.yaml").read_text())
    )
    exported = {sample.name for metric in Metrics().registry.collect() for sample in metric.samples}
    assert {"chargefed_bid_missing", "chargefed_meter_overdue_days"} <= used <= exported
