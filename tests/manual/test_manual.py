"""The manual's commands, links and settings are the product's."""

import os
import re
import shlex
import signal
import subprocess
import sys
from contextlib import suppress
from datetime import date
from pathlib import Path

import pytest
import typer
from pydantic import BaseModel

from chargefed.forecasting.simulated import simulate_fleet
from chargefed.runtime.local_time import format_local_time
from chargefed.tables.writing import format_csv
from cs_client.cli.main import app as station_app
from cs_client.storage.settings import StationSettings
from csp_server.cli.main import app as provider_app
from csp_server.settings import Settings
from csp_server.simulation.demo_fleet import format_series_csv
from csp_server.simulation.processes import find_free_ports

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
APPS = {"csp-server": provider_app, "cs-client": station_app}


def list_code_blocks(page, language=r"\w*"):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def run_page(page, directory):
    """A page's `sh` blocks, in order, as one script."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    script = subprocess.Popen(
        ["bash", "-e", "-c", "\n".join(list_code_blocks(page, "sh"))],
        cwd=directory,
        env=os.environ | {"PATH": path, "HOST": "127.0.0.1", "PORT": str(find_free_ports())},
        start_new_session=True,
    )
    try:
        assert script.wait(240) == 0
    finally:
        with suppress(ProcessLookupError):
            os.killpg(script.pid, signal.SIGKILL)


def sites(zone):
    return simulate_fleet(2, 60, end=date(2025, 6, 1), timezone=zone, resolution_minutes=60, seed=2)


def test_the_readme_leads_from_an_export_to_a_plan(tmp_path):
    fleet = sites("Europe/London")
    export = "".join(map(format_series_csv, fleet)).replace("\nsite,start,kwh", "")
    (tmp_path / "sessions.csv").write_text(export)
    prices = [
        (format_local_time(at, "UTC"), 50 + at // 3600 % 24) for at in fleet[0].starts.tolist()
    ]
    (tmp_path / "prices.csv").write_text(format_csv(["start", "price"], prices))
    run_page(ROOT / "README.md", tmp_path)
    assert (tmp_path / "run" / "report.html").exists()
    assert (tmp_path / "plan" / "summary.json").exists()


def test_the_first_deployment_works_as_written(tmp_path):
    (tmp_path / "exports").mkdir()
    for name, series in zip(("depot", "mall"), sites("Europe/Berlin"), strict=True):
        (tmp_path / "exports" / f"{name}.csv").write_text(format_series_csv(series))
    run_page(ROOT / "docs" / "deployment.md", tmp_path)
    assert (tmp_path / "tomorrow.csv").read_text().startswith("site,start,mean,q10")


def test_every_command_shown_exists_with_its_options():
    documented_commands = [
        (page.name, *found)
        for page in PAGES
        for text in [*list_code_blocks(page), *re.findall(r"`([^`\n]+)`", page.read_text())]
        for found in re.findall(
            r"(csp-server|cs-client) ([a-z][^\n|>#&…]*)", text.replace("\\\n", "")
        )
    ]
    assert len(documented_commands) > 40
    for page, program, line in documented_commands:
        command, words = typer.main.get_command(APPS[program]), shlex.split(line)
        while words and hasattr(command, "commands"):
            assert words[0] in command.commands, f"{page}: {program} {line}"
            command = command.commands[words.pop(0)]
        known = {name for option in command.params for name in option.opts + option.secondary_opts}
        used = set(re.findall(r"--[a-z][a-z-]*", line))
        assert used <= known | {"--help"}, f"{page}: {program} {line}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]


def iterate_settings(model):
    for name, field in model.model_fields.items():
        if isinstance(field.default, BaseModel):
            yield from iterate_settings(type(field.default))
        else:
            yield name, field.default


def test_every_setting_is_documented_and_the_listed_defaults_are_true():
    manual = "".join(page.read_text() for page in PAGES)
    documented_defaults = dict(
        re.findall(r"\| `(\w+)` \| (\d+\.?\d*) \|", (ROOT / "docs/settings.md").read_text())
    )
    for name, _ in [*iterate_settings(Settings), *iterate_settings(StationSettings)]:
        assert name in manual
    defaults = dict(iterate_settings(Settings))
    assert len(documented_defaults) > 20
    assert {name: defaults[name] for name in documented_defaults} == {
        k: float(v) for k, v in documented_defaults.items()
    }
