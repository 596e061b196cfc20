"""Chromium against a running provider, with stations that train over real streams."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from anyio.from_thread import start_blocking_portal
from playwright.sync_api import expect

from chargefed.protocol.plan_store import save_day_plans
from csp_server.admin.planning import get_plan_directory
from csp_server.storage import history
from tests.dashboard import seeding
from tests.dashboard.seeding import MARKUP, build_case, build_flat_forecast, fits_viewport
from tests.energy.factories import make_plan
from tests.settlement.seeding import DAY, add_bid, format_table, list_starts
from tests.support.in_process_federation import cancel_task, create_in_process_federation
from tests.support.subprocess_federation import wait_until_blocking

NAMES = ["depot", "mall", "quay", "w" * 63]


def corrupt_update(update):
    return replace(update, scales=np.full_like(update.scales, np.nan))


@pytest.fixture(scope="module")
def live_provider(tmp_path_factory):
    """One campaign has ended, and `cheat` was dequeued in it."""
    tables = {"schedule": {"min_stations": 5}, "federation": {"max_rounds": 8, "min_rounds": 8}}
    with (
        start_blocking_portal() as loop,
        loop.wrap_async_context_manager(
            create_in_process_federation(tmp_path_factory.mktemp("live"), **tables)
        ) as federation,
    ):
        provider = federation.provider
        provider_task = loop.call(lambda: [federation.start_provider()])[0]
        for name in NAMES:
            loop.call(federation.start_station, name)
        loop.call(partial(federation.start_station, "cheat", transform_update=corrupt_update))
        wait_until_blocking(lambda: federation.run_query(history.get_delivered_campaign))
        seeding.add_forecasts(provider, *(build_flat_forecast(name, 2) for name in NAMES))
        yield SimpleNamespace(
            federation=federation,
            provider=provider,
            url=seeding.get_origin(provider),
            stop=lambda: loop.call(cancel_task, provider_task),
            restart=lambda: loop.call(lambda: [federation.start_provider()]),
        )


@pytest.fixture
def authenticated_page(page, live_provider):
    login = {"token": seeding.read_token(live_provider.provider)}
    page.request.post(f"{live_provider.url}/login", form=login, max_redirects=0)
    return page


def test_the_demos_link_logs_in_and_every_page_fits_wide_and_narrow(page, live_provider):
    provider, day = live_provider.provider, seeding.get_tomorrow()
    plan = make_plan([5] * 24, 80, start=int(list_starts(day)[0]))
    save_day_plans(get_plan_directory(provider, "depot", day), [plan], by_site=False)

    page.goto(f"{live_provider.url}/login#{seeding.read_token(live_provider.provider)}")
    expect(page).to_have_url(f"{live_provider.url}/")
    expect(page.get_by_role("link", name="Dequeued: 1")).to_be_visible()
    expect(page.locator(".legendtext", has_text="80% band")).to_be_visible()
    assert page.evaluate("document.cookie") == ""

    plots = {"/": 2, "/portfolio": 1, "/stations/depot": 3, f"/stations/{NAMES[-1]}": 2}
    for path in [*plots, "/settlement", "/stations", "/rewards", "/guard", "/audit"]:
        page.goto(live_provider.url + path)
        expect(page.locator(".plot.drawn")).to_have_count(plots.get(path, 0))
        for width in (360, 1280) if path == "/" else (1280, 360):
            page.set_viewport_size({"width": width, "height": 900})
            wait_until_blocking(partial(fits_viewport, page), 20)


def test_a_station_is_found_revoked_and_reinstated_by_keyboard(authenticated_page, live_provider):
    page = authenticated_page
    page.goto(f"{live_provider.url}/stations")
    page.get_by_role("searchbox").press_sequentially("qua")
    expect(page.locator("tbody tr")).to_have_count(1)

    def tab_to(text):
        for _ in range(40):
            page.keyboard.press("Tab")
            if page.evaluate("document.activeElement.textContent") == text:
                return page.keyboard.press("Enter")
        raise AssertionError(f"the keyboard cannot reach {text!r}")

    tab_to("quay")
    expect(page.locator("h1")).to_have_text("quay")
    for verb, state in (("Revoke", "revoked"), ("Reinstate", "active")):
        page.wait_for_load_state()
        tab_to(f"{verb} this station")
        tab_to(f"{verb} quay")
        expect(page.locator("h1 + .badge")).to_have_text(state)
        assert live_provider.federation.get_status("quay").state == state


def test_alerts_arrive_by_themselves_as_text_and_can_be_decided(authenticated_page, live_provider):
    page = authenticated_page
    page.goto(f"{live_provider.url}/guard")
    expect(page.get_by_text("No station runs the guard")).to_be_visible()

    seeding.add_cases(live_provider.provider, "mall", build_case(1, MARKUP), build_case(2, "flood"))

    expect(page.locator(".items strong")).to_have_text([MARKUP, "flood"])
    for button, remaining_count in (("Dismiss as a false alarm", 1), ("Accept as an attack", 0)):
        page.get_by_text("Accept or dismiss").first.click()
        page.get_by_role("button", name=button).click()
        expect(page.locator(".items > li")).to_have_count(remaining_count)
    page.get_by_label("List", exact=True).select_option("signatures")
    expect(page.locator(".items pre")).to_have_text("calls>=62 and port=80")


def test_a_meter_total_is_uploaded_settled_and_withdrawn(authenticated_page, live_provider):
    page, provider = authenticated_page, live_provider.provider
    add_bid(provider, DAY, 10)
    content = format_table("start,kwh", list_starts(DAY), 11).encode()
    page.goto(f"{live_provider.url}/settlement?day={DAY}")
    day_row = page.get_by_role("region", name="Settlement by day").locator("tbody tr")
    expect(day_row).to_contain_text("frozen")

    file = {"name": "<b>June.csv", "mimeType": "text/csv", "buffer": content}
    page.get_by_label("File", exact=True).set_input_files(file)
    page.get_by_role("button", name="Upload").click()

    expect(day_row).to_contain_text("settled")
    expect(page.locator(".tiles")).to_contain_text("2.88 EUR")
    expect(page.locator("#day .legendtext")).to_have_text(["Meter", "Bid"])
    page.set_viewport_size({"width": 360, "height": 900})
    wait_until_blocking(partial(fits_viewport, page), 20)
    page.get_by_text("Withdraw", exact=True).click()
    page.get_by_role("button", name="Delete meter/b_June.csv").click()
    expect(day_row).to_contain_text("frozen")


def test_a_plot_follows_the_data_and_the_page_says_when_the_provider_is_gone(
    authenticated_page, live_provider
):
    page = authenticated_page
    page.goto(f"{live_provider.url}/stations/mall")
    expect(page.locator(".plot.drawn")).to_have_count(2)

    seeding.add_forecasts(live_provider.provider, build_flat_forecast("mall", 3))
    mean = "document.querySelector('.js-plotly-plot').data.at(-1).y[0]"
    wait_until_blocking(lambda: page.evaluate(mean) == 3)
    assert page.violations == []

    live_provider.stop()
    expect(page.get_by_role("status")).to_contain_text("The provider does not answer")
    live_provider.restart()
    expect(page.get_by_role("heading", name="Log in")).to_be_visible()
    page.violations[:] = [text for text in page.violations if "net::ERR_" not in text]
