"""The pages for the bid's states, settlement, redemption and private forecasts."""

import csv
from dataclasses import replace
from datetime import timedelta

import pytest
from starlette.testclient import TestClient

from chargefed.protocol.market_messages import Declaration
from csp_server.dashboard.app import MAX_UPLOAD_BYTES, build_app
from csp_server.federation.round import RoundReport
from csp_server.market.members import StationShare
from csp_server.storage import declarations, history, registry
from tests.dashboard.seeding import (
    ZONE,
    add_forecasts,
    build_flat_forecast,
    get_tomorrow,
)
from tests.settlement.seeding import (
    DAY,
    add_bid,
    format_table,
    list_days,
    list_starts,
    settle_month,
)


def declare(provider, name, **fields):
    declaration = Declaration(
        **{"mode": "aggregate", "timezone": ZONE, "weekly_kwh": 700, "status": "ok"} | fields
    )
    with provider.database.begin_admin_write() as db:
        declarations.add_declarations(db, {name: declaration}, 0)


def upload(client, text, name="june.csv", path="/api/settlement/upload", **fields):
    return client.post(path, data={"kind": "meter", **fields}, files={"file": (name, text)})


def list_attention(client, kind):
    return [
        item for item in client.get("/api/overview").json()["attention"] if item["kind"] == kind
    ]


def test_an_upload_settles_and_the_page_the_download_and_the_command_agree(provider, api_client):
    add_bid(provider, DAY, 10)
    text = format_table("start,kwh", list_starts(*list_days(DAY, 15)), 11)

    paths = [upload(api_client, text, "../../settings.toml.csv").json()["path"] for _ in range(2)]

    assert paths == ["meter/settings.toml.csv", "meter/settings.toml-2.csv"]
    page, command = api_client.get("/api/settlement?month=2025-06").json(), settle_month(provider)
    assert {key: page[key] for key in command} == command
    rows = list(csv.DictReader(api_client.get("/settlement.csv?month=2025-06").text.splitlines()))
    assert float(rows[0]["cost"]) == page["total"]["cost"] == pytest.approx(2.88)
    api_client.get(f"/api/overview?day={DAY}")
    html = api_client.get(f"/portfolio?day={DAY}").text
    assert "Settled" in html
    assert '"name":"Meter"' in html


def test_a_refused_upload_says_why_and_stores_nothing(provider, api_client, browser_client):
    add_bid(provider, DAY, 10)
    text = format_table("start,kwh", list_starts(DAY), 11_000)

    assert upload(api_client, text).json()["error"].startswith("meter/june.csv: wrong unit?")
    assert "kind must be" in upload(api_client, text, kind="..").json()["error"]
    assert api_client.post("/api/settlement/upload", data={"kind": "meter"}).status_code == 400
    assert upload(api_client, "x" * MAX_UPLOAD_BYTES).status_code == 413
    assert upload(browser_client, text, path="/settlement/upload").status_code == 403
    assert not (provider.directory / "meter").exists()


def test_a_late_meter_total_needs_attention_until_it_arrives(provider, api_client):
    days = [get_tomorrow() - timedelta(days=age) for age in (12, 3)]
    for day in days:
        add_bid(provider, day, 10)
    assert [item["count"] for item in list_attention(api_client, "meter")] == [1]

    upload(api_client, format_table("start,kwh", list_starts(days[0]), 11))

    assert list_attention(api_client, "meter") == []


@pytest.mark.parametrize(
    ("state", "estimated_share", "is_ready", "is_shown_ready"),
    [("frozen", 0.2, True, True), ("frozen", 0.6, False, False), ("late", 0.6, False, False)],
)
def test_a_mostly_estimated_bid_is_never_ready(
    provider, api_client, state, estimated_share, is_ready, is_shown_ready
):
    add_bid(provider, get_tomorrow(), 10, state, estimated_share=estimated_share)

    for values in (
        api_client.get("/api/overview").json()["portfolio"],
        api_client.get("/api/portfolio").json(),
    ):
        assert (values["state"], values["ready"]) == (state, is_ready)
    for path in ("/", "/portfolio"):
        html = api_client.get(path).text
        assert ("ready;" in html, "mostly estimated" in html) == (is_shown_ready, not is_ready)
        assert state.capitalize() in html


def test_advice_names_the_cause_and_ends_with_the_repair(provider, api_client):
    shares = (
        StationShare("depot", "missing", 5, "it was not connected", "offline", "aggregate"),
        StationShare("mall", "stale", None, "its data is stale", "stale-data", "aggregate"),
    )
    add_bid(provider, get_tomorrow(), 10, shares=shares)
    declare(provider, "mall", status="stale")
    with provider.database.begin_admin_write() as db:
        registry.update_registration(db, "depot", connected=False)

    advice = {
        i["examples"][0]["station"]: i["advice"] for i in list_attention(api_client, "estimated")
    }
    assert ("cs-client runs" in advice["depot"], "export" in advice["depot"]) == (True, False)
    assert "export" in advice["mall"]

    declare(provider, "mall", status="ok")
    assert [i["examples"][0]["station"] for i in list_attention(api_client, "estimated")] == [
        "depot"
    ]


def test_an_aggregating_stations_forecast_is_null_and_says_why(provider, api_client):
    add_forecasts(provider, build_flat_forecast("depot", 2))
    declare(provider, "depot")

    station = api_client.get("/api/stations/depot").json()

    assert (station["forecast"], station["plan"]) == (None, None)
    assert "only in a sum" in station["forecast_note"]
    assert "stays at the station" in station["plan_note"]
    assert api_client.get("/api/stations").json()["forecasts"] == {}
    for path in ("/stations", "/stations/depot"):
        assert "only in a sum" in api_client.get(path).text


def test_a_tripled_size_waits_for_the_operator(provider, api_client):
    declare(provider, "depot")
    declare(provider, "depot", weekly_kwh=9000)
    assert len(list_attention(api_client, "sizes")) == 1
    assert "Accept its new size" in api_client.get("/stations/depot").text

    api_client.post("/api/stations/depot/accept-size")

    assert list_attention(api_client, "sizes") == []


def test_the_invitation_command_never_assumes_a_zone(provider, api_client):
    command = "cs-client run NAME --invitation NAME.invitation --data EXPORTS --timezone "
    assert command + ZONE in api_client.get("/stations").text

    unzoned = replace(provider, settings=provider.settings.model_copy(update={"timezone": None}))
    client = TestClient(build_app(unzoned, lambda: None), headers=api_client.headers)

    assert command + "ZONE" in client.get("/stations").text


def test_a_resubmitted_redemption_form_redeems_once(provider, api_client, browser_client):
    with provider.database.begin_admin_write() as db:
        history.add_round(db, RoundReport(1, 1, {}, 0.3, None, awards={"depot": 50.0}), 0)
    form = browser_client.form | {"kwh": "20", "reference": "=CN-1"}

    for _ in range(2):
        assert browser_client.post("/stations/depot/redeem", data=form).status_code == 303

    assert api_client.get("/api/rewards").json()["balance_kwh"] == 30
    assert "=CN-1" in api_client.get("/stations/depot").text
    (row,) = csv.DictReader(api_client.get("/redemptions.csv").text.splitlines())
    assert (row["reference"], row["kwh"]) == ("'=CN-1", "20.0")
