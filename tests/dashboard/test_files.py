"""The single-file pages: the plan, and the figures that they share."""

from dataclasses import replace
from datetime import date, timedelta

from playwright.sync_api import expect

from chargefed.rendering.figures import build_forecast_figure
from chargefed.rendering.plan_page import render_plan_page
from tests.dashboard.seeding import MARKUP, build_flat_forecast
from tests.energy.factories import make_plan

DAYS = [date(2026, 10, 24) + timedelta(days=n) for n in range(8)]  # Summer time ends on the 25th.


def test_the_repeated_hour_is_drawn_twice():
    labels = build_forecast_figure([build_flat_forecast("depot", 1, DAYS[1])])["data"][0]["x"]

    assert len(set(labels)) == 100
    assert [label[-10:].strip() for label in labels if "02:00" in label] == [
        "02:00 CEST",
        "02:00 CET",
    ]


def test_the_plan_draws_offline_and_its_name_stays_text(page, tmp_path):
    battery = {"capacity_kwh": 20, "power_kw": 10}
    plan = replace(make_plan([5] * 24, [30] * 12 + [90] * 12, battery=battery), site_id=MARKUP)
    (tmp_path / "plan.html").write_text(render_plan_page([plan]), encoding="utf-8")

    page.goto((tmp_path / "plan.html").as_uri())

    expect(page.locator(".plot.drawn .legend")).to_contain_text("Battery")
    expect(page.get_by_role("heading", level=1)).to_contain_text(MARKUP)
