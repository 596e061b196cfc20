import csv
import re
import threading
import time
from dataclasses import replace

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from starlette.testclient import TestClient

from csp_server.admin import provision
from csp_server.dashboard import access, refreshing_cache
from csp_server.dashboard.app import build_app
from csp_server.federation.round import RoundReport, StationRoundResult
from csp_server.paths import TOKEN_FILE
from csp_server.provider import open_provider
from csp_server.storage import history, registry
from tests.dashboard import seeding
from tests.dashboard.seeding import (
    MARKUP,
    add_cases,
    add_forecasts,
    build_case,
    build_flat_forecast,
    read_token,
)
from tests.operations.postgres import PostgresCluster, find_postgres_bin_directory
from tests.support.subprocess_federation import wait_until_blocking

PAGES = [
    "/",
    "/portfolio",
    "/settlement",
    "/stations",
    "/stations/depot",
    "/rewards",
    "/guard",
    "/audit",
]


def add_round(provider, number, verdicts, awards=None):
    report = RoundReport(number, number, verdicts, 0.3, None, awards=awards or {})
    with provider.database.begin_admin_write() as db:
        history.add_round(db, report, time.time())
        state = history.read_state(db)
        history.write_state(db, replace(state, round=number, campaign=number))


def get_station_state(program, name):
    return program.get(f"/api/stations/{name}").json()["station"]["state"]


def test_every_address_but_the_login_needs_the_token(anonymous_client, api_client):
    routes = [r for r in anonymous_client.app.routes if r.path not in ("/login", "/static/{name}")]
    assert len(routes) > 20
    for route in routes:
        method = "POST" if "POST" in route.methods else "GET"
        path = re.sub("{.*?}", "depot", route.path)
        for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": "Bearer"}):
            response = anonymous_client.request(method, path, headers=headers)
            assert response.status_code == 401 or response.headers["Location"] == "/login"
            assert "mall" not in response.text
    assert get_station_state(api_client, "depot") == "active"


def test_a_wrong_token_gets_a_clear_page_and_no_session(anonymous_client):
    response = anonymous_client.post("/login", data={"token": "pässword"})

    assert response.status_code == 401
    assert "That is not this provider's token" in response.text
    assert not anonymous_client.cookies


def test_an_empty_token_file_lets_nobody_in(provider, anonymous_client):
    (provider.directory / TOKEN_FILE).write_text("")

    response = anonymous_client.post("/login", data={"token": ""})

    assert response.status_code == 503
    assert "at least 20 random characters" in response.text


@pytest.mark.parametrize("end", ["log out", "new token", "time"])
def test_a_session_ends(provider, browser_client, monkeypatch, end):
    cookies = dict(browser_client.cookies)
    if end == "log out":
        browser_client.post("/logout", data=browser_client.form)
    elif end == "new token":
        (provider.directory / TOKEN_FILE).write_text("another-token-of-good-length\n")
    else:
        later = time.time() + access.SESSION_LIFETIME_S + 1
        monkeypatch.setattr(time, "time", lambda: later)

    assert TestClient(browser_client.app, cookies=cookies).get("/api/stations").status_code == 401


def test_an_action_needs_the_sessions_form_key_and_its_own_origin(browser_client, api_client):
    path, cross_origin_headers = "/stations/depot/revoke", {"Sec-Fetch-Site": "same-site"}

    assert browser_client.get(path).status_code == 405
    assert browser_client.post(path).status_code == 403
    assert browser_client.post(f"/api{path}", data={"form_key": "guess"}).status_code == 403
    assert (
        browser_client.post(
            path, data=browser_client.form, headers=cross_origin_headers
        ).status_code
        == 403
    )
    assert get_station_state(api_client, "depot") == "active"

    assert (
        browser_client.post(path, data=browser_client.form).headers["Location"] == "/stations/depot"
    )
    assert get_station_state(api_client, "depot") == "revoked"
    assert api_client.post("/api/stations/depot/reinstate").json()["done"]
    entries = api_client.get("/api/audit?q=DEPOT").json()["entries"]["rows"]
    assert [(e["actor"], e["action"]) for e in entries] == [
        ("api", "reinstate"),
        ("dashboard", "revoke"),
    ]


def test_the_overview_says_whether_the_bid_is_ready_and_how_much_is_estimated(provider, api_client):
    assert not api_client.get("/api/overview").json()["portfolio"]["ready"]
    assert api_client.get("/portfolio.csv").status_code == 404

    add_forecasts(provider, build_flat_forecast("depot", 2), build_flat_forecast("mall", 2))

    overview = api_client.get("/api/overview").json()
    rows = list(csv.DictReader(api_client.get("/portfolio.csv").text.splitlines()))
    assert overview["portfolio"]["ready"]
    assert overview["portfolio"]["expected_kwh"] == pytest.approx(6 * len(rows))
    assert overview["portfolio"]["estimated_share"] == pytest.approx(1 / 3)
    bid = sum(float(row["bid"]) for row in rows)
    assert overview["portfolio"]["bid_kwh"] == pytest.approx(bid, abs=0.01)
    assert [(a["kind"], a["examples"][0]["station"]) for a in overview["attention"]] == [
        ("estimated", "quay")
    ]
    assert len(api_client.get("/api/portfolio").json()["intervals"]) == len(rows)


def test_each_attention_item_links_to_just_those_stations(provider, api_client):
    with provider.database.begin_admin_write() as db:
        registry.update_registration(db, "depot", connected=False)
        registry.update_registration(db, "mall", certificate_expires=int(time.time()) + 3600)
        registry.update_registration(db, "quay", refusal="its clock is wrong")

    listed = {
        item["kind"]: [s["name"] for s in api_client.get(f"/api{link}").json()["stations"]["rows"]]
        for item in api_client.get("/api/overview").json()["attention"]
        if (link := item["link"]).startswith("/stations")
    }

    assert listed == {"offline": ["depot"], "expiring": ["mall"], "refused": ["quay"]}


def test_lists_are_searched_sorted_and_paged(provider, api_client):
    add_round(provider, 1, {}, {"depot": 10.0, "mall": 30.0, "quay": 20.0})

    def names(query):
        listing = api_client.get(f"/api/stations?{query}").json()["stations"]
        return [row["name"] for row in listing["rows"]], listing["more"]

    assert names("q=+MAL+") == (["mall"], False)
    assert names("sort=reward_kwh&rows=2") == (["mall", "quay"], True)
    assert names("sort=reward_kwh&rows=2&page=2") == (["depot"], False)
    assert api_client.get("/api/rewards").json()["total_kwh"] == 60
    assert api_client.get("/api/audit?q=%25").json()["entries"]["rows"] == []


def test_pages_say_what_to_do_about_stations_that_take_no_part(provider, api_client):
    provision.invite_stations(
        provider, provider.directory.parent / "authority", ["new"], provider.directory.parent
    )
    api_client.post("/api/stations/mall/revoke")
    add_cases(provider, "depot", build_case(1))
    api_client.get("/api/guard?show=stations")

    assert "Has not enrolled yet" in api_client.get("/stations/new").text
    assert "Reinstate mall" in api_client.get("/stations/mall").text
    assert "Not enrolled yet: 1" in api_client.get("/").text
    assert 'href="?rows=1&amp;page=2"' in api_client.get("/stations?rows=1").text
    assert "Clear the search" in api_client.get("/stations?q=nobody").text
    assert 'href="/stations/depot"' in api_client.get("/guard?show=stations").text


def test_a_stations_history_joins_rounds_with_the_same_reason(provider, api_client):
    for number, reason in enumerate(["", "", "too large", ""], 1):
        add_round(
            provider,
            number,
            {"depot": StationRoundResult(not reason, 1 - number / 10, False, reason, 0)},
        )

    runs = api_client.get("/api/stations/depot").json()["history"]

    assert [(r["first_round"], r["round"], r["reason"]) for r in runs] == [
        (4, 4, ""),
        (3, 3, "too large"),
        (1, 2, ""),
    ]


def test_text_stays_text_in_pages_and_spreadsheets(provider, api_client):
    verdicts = {"depot": StationRoundResult(False, 0.9, False, MARKUP, 0)}
    add_round(provider, 1, verdicts, {"=1+1": 5.0, MARKUP: 1.0})

    for path in ("/stations", "/stations/depot", "/rewards", f"/audit?q={MARKUP}"):
        text = api_client.get(path).text
        assert "&lt;img src=x" in text
        assert "<img" not in text
    rows = csv.DictReader(api_client.get("/rewards.csv").text.splitlines())
    assert {row["station"]: row["kwh"] for row in rows} == {"'=1+1": "5.0", MARKUP: "1.0"}


def test_accepting_sends_the_proposal_unchanged_or_as_edited(provider, api_client):
    add_cases(provider, "depot", build_case(1), build_case(2), build_case(3))
    path = "/api/guard/cases/depot/0000000{}/accept".format

    assert api_client.post(path(1), json={"conditions": "calls>=9"}).status_code == 415
    assert "cannot use the condition" in api_client.post(path(1), data={"conditions": "x"}).text
    api_client.post(path(1), data={"attack": "same", "conditions": "calls>=61\r\nport=80"})
    api_client.post(path(2), data={"attack": "edited", "conditions": "calls>=99"})

    rows = api_client.get("/api/guard?show=signatures").json()["listing"]["rows"]
    conditions_by_attack = {
        row["signature"]["attack"]: row["signature"]["conditions"][-1] for row in rows
    }
    assert conditions_by_attack["same"]["one_of"] == ["80"]
    assert conditions_by_attack["edited"]["min"] == 99
    assert api_client.get("/api/guard").json()["listing"]["total"] == 1
    assert api_client.post(path(1), data={"attack": "other"}).status_code == 400
    api_client.post(f"/api/guard/signatures/{rows[0]['id']}/withdraw")
    assert api_client.get("/api/guard?show=signatures").json()["listing"]["total"] == 1


@pytest.mark.parametrize(
    ("path", "status", "expected_text"),
    [
        ("/stations/nobody", 404, "no station"),
        ("/nowhere", 404, "no such page"),
        ("/stations?page=0", 400, "page"),
        ("/stations?show=odd", 400, "must be one of"),
        ("/portfolio?day=2027-02-30", 400, "day"),
        ("/settlement?month=June", 400, "YYYY-MM"),
        ("/portfolio.csv?unit=GW", 400, "kWh or MW"),
        ("/metrics", 503, "stopped reporting"),
    ],
)
def test_a_failure_is_a_clear_page(api_client, path, status, expected_text):
    response = api_client.get(path)

    assert response.status_code == status
    assert expected_text in response.text
    assert "frame-ancestors 'none'" in response.headers["Content-Security-Policy"]


@pytest.mark.skipif(find_postgres_bin_directory() is None, reason="PostgreSQL is not installed")
def test_every_page_reads_postgresql(tmp_path):
    with (
        PostgresCluster() as cluster,
        open_provider(
            seeding.create_provider(tmp_path, ["depot"], database_url=cluster.url)
        ) as provider,
    ):
        add_round(provider, 1, {"depot": StationRoundResult(True, 1, False, "", 0)}, {"depot": 5.0})
        add_forecasts(provider, build_flat_forecast("depot", 2))
        headers = {"Authorization": f"Bearer {read_token(provider)}"}
        client = TestClient(build_app(provider, lambda: None), headers=headers)

        assert client.get("/api/overview").json()["portfolio"]["ready"]
        assert client.get("/api/audit?q=INIT").json()["entries"]["rows"][0]["number"] == 1
        for path in [*PAGES, "/rewards.csv", "/stations?q=nobody"]:
            assert client.get(path).status_code == 200
        assert client.post("/api/stations/a%00b/revoke").status_code == 404


def test_an_oversized_form_is_refused(anonymous_client):
    assert anonymous_client.post("/login", data={"token": "x" * 20_000}).status_code == 413


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    path=st.sampled_from(PAGES),
    query=st.dictionaries(
        st.sampled_from(
            ["q", "show", "sort", "page", "rows", "day", "month", "unit", "lot", "self", "request"]
        ),
        st.text() | st.integers().map(str) | st.dates().map(str),
        max_size=2,
    ),
)
def test_no_query_breaks_a_page(api_client, path, query):
    assert api_client.get(path, params=query).status_code in (200, 400)


def test_slow_work_shows_as_loading_and_then_arrives():
    cache, finish = refreshing_cache.RefreshingCache(), threading.Event()

    assert cache.get("day", lambda: finish.wait(60) and "total", blocking=False) is None
    finish.set()
    wait_until_blocking(lambda: cache.get("day", lambda: "total", blocking=False) == "total")
    assert cache.get("another day", lambda: "other", blocking=True) == "other"


def test_a_result_is_never_shown_once_it_is_old(monkeypatch):
    cache, finish = refreshing_cache.RefreshingCache(), threading.Event()
    cache.get("day", lambda: "old", blocking=True)
    monkeypatch.setattr(refreshing_cache, "MAX_AGE_S", 0)

    assert cache.get("day", lambda: finish.wait(60), blocking=False) is None
    finish.set()


def test_a_failure_in_the_background_reaches_a_page_and_is_not_kept():
    cache = refreshing_cache.RefreshingCache()

    with pytest.raises(ZeroDivisionError):
        wait_until_blocking(lambda: cache.get("day", lambda: 1 / 0, blocking=False))
    wait_until_blocking(lambda: cache.get("day", lambda: "recovered", blocking=False))
