from dataclasses import replace

import numpy as np
import pytest
from playwright.sync_api import expect

from csp_server.simulation.report import render_report_html
from tests.bid.factories import build_backtest, evaluate_backtest, simulate_sites
from tests.dashboard.conftest import browser, page  # noqa: F401
from tests.dashboard.seeding import MARKUP, fits_viewport

A4_TEXT_WIDTH_PX = 688


def render_report(fleet, day_count=8, simulated=False):
    result = build_backtest(fleet, day_count)
    return render_report_html(
        result, evaluate_backtest(result), title="Report", simulated=simulated
    )


def test_the_report_draws_offline_and_prints_whole_and_names_stay_text(page, tmp_path):  # noqa: F811
    names = [MARKUP, "<b>Café</b> & co", "long-" * 16]
    fleet = [replace(s, site_id=name) for s, name in zip(simulate_sites(3), names, strict=True)]
    path = tmp_path / "report.html"
    path.write_text(render_report(fleet, simulated=True), encoding="utf-8")
    page.set_viewport_size({"width": 360, "height": 2000})

    page.goto(path.as_uri())

    expect(page.get_by_text("Simulated data")).to_be_visible()
    for name in names:
        expect(page.locator("td.name", has_text=name).first).to_be_visible()
    assert fits_viewport(page)

    page.set_viewport_size({"width": A4_TEXT_WIDTH_PX, "height": 1000})
    page.emulate_media(media="print")
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    expect(page.locator(".plot.drawn:visible")).to_have_count(3 + len(names))
    assert fits_viewport(page)


def test_sites_without_demand_get_no_gain():
    fleet = simulate_sites(4)
    for series in fleet[:2]:
        series.kwh[-10 * 24 :] = 0

    text = render_report(fleet).partition("</main>")[0]

    assert "of 2 sites with demand" in text and "2 more delivered nothing" in text
    assert text.count(">no demand<") == 2
    assert "Dual imbalance prices hold" in text and "Simulated data" not in text


@pytest.mark.parametrize("kwh", [0.0, np.nan])
def test_a_fleet_without_demand_has_a_report_without_scores(kwh):
    fleet = [replace(series, kwh=np.full_like(series.kwh, kwh)) for series in simulate_sites(2)]

    text = render_report(fleet).partition("</main>")[0]

    assert "0 of 0 sites with demand" in text
    assert "NaN" not in text


def test_a_large_fleet_adds_only_table_rows_to_the_report():
    (series,) = simulate_sites(1)
    small, large = (
        render_report([replace(series, site_id=f"site-{n}") for n in range(count)], day_count=1)
        for count in (45, 90)
    )

    assert "site-89" in large
    assert len(large) - len(small) < 45 * 1000
