"""The owner's statement as text, JSON and a page."""

import asyncio
import csv
import json
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import date, timedelta

import numpy as np
import pytest
from playwright.sync_api import expect
from typer.testing import CliRunner

from chargefed.demand.series import DemandSeries
from chargefed.forecasting.first_model import load_first_model
from chargefed.forecasting.model import SiteModel
from chargefed.runtime.local_time import get_local_day, get_local_timestamp
from chargefed.security.statement import Award, Awards, sign_statement
from cs_client.cli.main import app
from cs_client.reporting.statement import TotalForecast
from cs_client.storage.adapted_models import dump_adapted_models
from cs_client.storage.settings import RunOptions
from cs_client.storage.station_store import SignedStatement, TrustStatus
from tests.dashboard.conftest import browser, page  # noqa: F401 (fixtures)
from tests.dashboard.seeding import MARKUP, fits_viewport
from tests.station.fleets import TIMEZONE, write_export
from tests.support.in_process_federation import create_in_process_federation

# ruff: noqa: F811 (the imported fixtures are parameters)

KWH_BY_SITE = {"Depot": 1, MARKUP: 2}


@pytest.fixture
def store(tmp_path):
    """Enrolled, with 40 days of constant demand at two sites, and ten signed awards of 90 kWh."""

    async def enrol():
        async with create_in_process_federation(tmp_path) as federation:
            federation.start_provider()
            return await federation.enrol_station("owner"), federation.provider

    with ThreadPoolExecutor(1) as thread:  # Playwright may have an event loop on this one.
        connection, provider = thread.submit(asyncio.run, enrol()).result()
    store, now = connection.store, time.time()
    start = get_local_timestamp(get_local_day(now, TIMEZONE) - timedelta(days=40), TIMEZONE)
    fleet = {
        name: DemandSeries(name, TIMEZONE, 15, start, np.full(42 * 96, float(kwh))).until(now)
        for name, kwh in KWH_BY_SITE.items()
    }
    data = write_export(tmp_path / "export.csv", fleet)
    RunOptions(data=(data,), timezone=TIMEZONE).save(store.options_file)
    model = SiteModel(load_first_model().weights, 3)
    store.model_file.write_bytes(dump_adapted_models(dict.fromkeys(fleet, model)))
    trust_status = TrustStatus(round=9, trust=0.9, dequeued=False, reason=MARKUP + "\x1b[2J")
    trust_status.save(store.trust_status_file)
    paid_awards = [Award(campaign=number, settled_at=start, kwh=90) for number in range(1, 11)]
    awards = Awards(federation=provider.secrets.federation, station="owner", awards=paid_awards)
    signed = SignedStatement.from_protobuf(sign_statement(provider.signer, awards))
    signed.save(store.statement_file)
    for number in range(1, 601):
        store.open_sent_log().append_record("update", b"12345", "=a change", number, now=now)
    return store


def run_statement(store, *flags):
    result = CliRunner().invoke(app, ["statement", str(store.path), *map(str, flags)], color=True)
    assert result.exit_code == 0, result.output
    return result


def open_statement(store, page, width):
    path = store.path.parent / "statement.html"
    run_statement(store, "--out", path)
    page.set_viewport_size({"width": width, "height": 800})
    page.goto(path.as_uri())


def test_statement_has_the_totals_and_each_site(store, tmp_path):
    statement = json.loads(run_statement(store, "--json", "--sent", tmp_path / "sent.csv").stdout)

    assert [site["site"] for site in statement["sites"]] == [MARKUP, "Depot"]
    for site in statement["sites"]:
        expected_kwh = 14 * 96 * KWH_BY_SITE[site["site"]]
        assert site["accuracy"]["delivered_kwh"] == pytest.approx(expected_kwh, abs=8)
    site_kwh = [site["forecast"]["kwh"] for site in statement["sites"]]
    assert statement["forecast"]["kwh"] == pytest.approx(sum(site_kwh))
    assert statement["forecast"]["model_version"] == 3
    assert statement["accuracy"]["delivered_kwh"] == pytest.approx(3 * 14 * 96, abs=12)
    assert statement["accuracy"]["last_week"]["wql"] == 0
    assert (statement["standing"]["trust"], statement["reward_kwh"]) == (0.9, 900)
    sent_counts = [(kind["kind"], kind["records"]) for kind in statement["sent"]]
    assert sent_counts == [("enrolment", 1), ("update", 600)]
    rows = list(csv.DictReader((tmp_path / "sent.csv").read_text().splitlines()))
    assert (len(rows), rows[-1]["summary"]) == (601, "'=a change")


def test_text_lists_the_selected_sites_without_control_characters(store):
    text, depot_text = run_statement(store).stdout, run_statement(store, "--site", "depot").stdout

    assert "900.0 kWh in all; the provider's signature is valid" in text
    assert "Depot" in text
    assert "\x1b" not in text
    assert "Sites" not in depot_text


def test_edited_awards_and_a_damaged_model_are_named_and_the_rest_is_shown(store, tmp_path):
    signed = SignedStatement.load(store.statement_file)
    signed.model_copy(update={"text": signed.text.replace("90.0", "9000.0")}).save(
        store.statement_file
    )
    store.model_file.write_bytes(b"truncated")

    result = run_statement(store, "--out", tmp_path / "statement.html")

    assert "none verified" in result.stdout
    assert "9,000" not in result.stdout
    assert "90% since round 9" in result.stdout
    assert "does not carry the provider's signature" in result.stderr
    assert "model.safetensors" in result.stderr


def test_table_drills_down_to_a_site_on_a_phone(store, page):
    open_statement(store, page, 360)

    page.get_by_role("link", name=MARKUP).click()

    expect(page.locator("details[open] .plot.drawn")).to_have_count(2)
    expect(page.locator("details[open] summary")).to_have_text(MARKUP)
    assert fits_viewport(page)


@pytest.mark.parametrize("screen_width", [360, 1400])
def test_printed_page_shows_every_award_and_no_plot_covers_text(store, page, screen_width):
    open_statement(store, page, screen_width)
    expect(page.locator(".plot.drawn").first).to_be_visible()

    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    page.emulate_media(media="print")

    awards = page.get_by_role("region", name="Awards")
    assert awards.locator("tbody tr").count() == 10
    assert awards.evaluate("region => region.scrollHeight <= region.clientHeight")
    plot_box = page.locator(".plot").first.bounding_box()
    image_box = page.locator(".plot .main-svg").first.bounding_box()
    assert image_box == pytest.approx(plot_box, abs=1)


@pytest.mark.parametrize(
    ("statuses", "expected"),
    [
        (["silent", "ok", "stale"], "ok"),
        (["ok", "masked"], "masked"),
        (["stale", "silent"], "silent"),
    ],
)
def test_total_is_silent_only_if_every_current_site_is(statuses, expected):
    series = DemandSeries("Depot", TIMEZONE, 15, 0, np.empty(0))
    forecast = load_first_model().forecast_day(series, date(2026, 1, 5), 0)

    total = TotalForecast.from_forecasts([replace(forecast, status=s) for s in statuses])

    assert total.status == expected
