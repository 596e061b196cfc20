"""The CDR feed, against a loopback server written from OCPI 2.2.1. All CDRs are simulated."""

import base64
import json
import threading
import time
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlencode, urlsplit

import pytest
from pydantic import ValidationError

from cs_client.sites.history.layout import HistoryLayout
from cs_client.sites.history.store import HistoryStore
from cs_client.storage.ocpi_settings import OcpiSettings

TOKEN = "s3cret-token"
FIRST_START = (time.time() // 86400 - 30) * 86400


def format_day(day):
    return f"{datetime.fromtimestamp(FIRST_START + day * 86400, UTC):%Y-%m-%dT%H:%M:%SZ}"


def build_cdr(cdr_id, day, kwh=10, **fields):
    return {
        "country_code": "NL",
        "party_id": "CPO",
        "id": cdr_id,
        "start_date_time": format_day(day + 0.25),
        "end_date_time": format_day(day + 0.5),
        "cdr_token": {"uid": "CARD-04A1", "contract_id": "CARD-NL-1"},
        "cdr_location": {"id": "L1", "name": "Depot", "evse_uid": "E1", "connector_id": "1"},
        "total_energy": kwh,
        "total_time": 6,
        "last_updated": format_day(day + 0.6),
    } | fields


class CdrHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, query = self.server, dict(parse_qsl(urlsplit(self.path).query))
        server.requests.append((query, dict(self.headers)))
        fault = server.get_fault(query)
        if fault == "hang":
            server.released.wait(30)
        elif self.headers["Authorization"] != f"Token {server.token}":
            self.send_body(401, {})
        elif isinstance(fault, int):
            self.send_body(fault, {}, Location=server.link_url)
        elif isinstance(fault, dict):
            self.send_body(200, fault)
        else:
            cdrs = [cdr for cdr in server.cdrs if cdr["last_updated"] >= query["date_from"]]
            offset = 0 if fault == "repeat" else int(query["offset"])
            end = offset + min(int(query["limit"]), 2)
            link = f'<{server.link_url}?{urlencode(query | {"offset": end})}>; rel="next"'
            headers = {"Link": link} if end < len(cdrs) and fault != "no link" else {}
            self.send_body(200, {"status_code": 1000, "data": cdrs[offset:end]}, **headers)

    def send_body(self, status, body, **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def start_server():
    servers = []

    def start_server():
        server = ThreadingHTTPServer(("127.0.0.1", 0), CdrHandler)
        server.url = server.link_url = f"http://127.0.0.1:{server.server_port}/ocpi/2.2.1/cdrs"
        server.token, server.released = base64.b64encode(TOKEN.encode()).decode(), threading.Event()
        server.requests, server.get_fault = [], lambda _: None
        server.cdrs = [build_cdr(f"C{day}", day) for day in range(7)]
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        servers.append(server)
        return server

    yield start_server
    for server in servers:
        server.released.set()
        server.shutdown()
        server.server_close()


@pytest.fixture
def server(start_server, station, monkeypatch):
    monkeypatch.setattr("cs_client.sites.ocpi_client.FIRST_RETRY_DELAY_S", 0)
    server = start_server()
    station.directory.mkdir()
    (station.directory / "token").write_text(TOKEN + "\n")
    connect_feed(station, server)
    return server


def connect_feed(station, server, **settings):
    station.restart([], feed=OcpiSettings(url=server.url, token_file="token", **settings))


def poll_totals(station):
    station.watcher._poller.poll()
    return station.read_totals()


@pytest.mark.parametrize("is_plain", [False, True])
def test_feed_alone_supplies_a_station_and_stores_no_token_or_card(station, server, is_plain):
    server.token = TOKEN if is_plain else server.token

    assert (poll_totals(station), station.watcher.problems) == ({"Depot": 70}, [])

    assert len({headers["X-Request-ID"] for _, headers in server.requests}) == 4 + is_plain
    assert station.restart([]).read_totals() == {"Depot": 70}
    layout = HistoryLayout(station.directory)
    stored = [segment.rows.write_csv() for segment in HistoryStore(layout).load().segments]
    stored += [p.read_text("latin-1") for p in layout.directory.rglob("*") if p.is_file()]
    assert not any("CARD" in text or TOKEN in text for text in stored)


def test_overlap_adds_late_cdrs_and_credits_once(station, server):
    assert poll_totals(station) == poll_totals(station) == {"Depot": 70}
    connect_feed(station, server)
    updated = {"last_updated": format_day(6)}
    server.cdrs += [
        build_cdr("C0-C", 0, credit=True, credit_reference_id="c0", **updated),
        build_cdr("C0-B", 0, kwh=8, **updated),
        build_cdr("late", 2.5, kwh=1, end_date_time="1970-1-1T00:00:00Z", **updated),
    ]

    assert poll_totals(station) == poll_totals(station) == {"Depot": 69}
    assert server.requests[-1][0]["date_from"] == format_day(4.6)


def test_cdr_that_a_moving_row_pushes_past_a_page_is_fetched_by_the_next_poll(station, server):
    def move_first_cdr(query):
        if query["offset"] == "2" and server.cdrs[0]["id"] == "C0":
            server.cdrs.append(server.cdrs.pop(0) | {"last_updated": format_day(8)})

    server.get_fault = move_first_cdr

    assert (poll_totals(station), poll_totals(station)) == ({"Depot": 60}, {"Depot": 70})


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (503, "HTTP status 503"),
        ("hang", "did not answer"),
        ("repeat", "repeats its pages"),
        ({"status_code": 3000, "status_message": TOKEN}, "OCPI status 3000"),
        ({"error": TOKEN}, "no OCPI list"),
    ],
)
def test_fault_is_reported_and_loses_nothing(station, server, fault, message):
    connect_feed(station, server, timeout_s=1 if fault == "hang" else 60)
    server.get_fault = lambda query: fault if query["offset"] != "0" else None

    assert poll_totals(station) == {"Depot": 20}
    (problem,) = station.watcher.problems
    assert message in problem and TOKEN not in problem

    server.get_fault = lambda _: None
    assert (poll_totals(station), station.watcher.problems) == ({"Depot": 70}, [])


def test_transient_errors_are_retried_and_missing_links_are_replaced(station, server):
    connect_feed(station, server, page_size=2)
    server.get_fault = lambda _: 429 if len(server.requests) % 2 else "no link"

    assert (poll_totals(station), station.watcher.problems) == ({"Depot": 70}, [])


def test_invalid_cdr_is_reported_and_the_others_are_used(station, server):
    server.cdrs[3]["total_energy"] = "NaN"

    assert poll_totals(station) == {"Depot": 60}
    assert "1 CDR(s)" in station.watcher.problems[0]


@pytest.mark.parametrize(("fault", "totals"), [(None, {"Depot": 70}), (307, {})])
def test_link_or_redirect_never_reaches_another_host(station, server, start_server, fault, totals):
    other_server = start_server()
    server.link_url, server.get_fault = other_server.url, lambda _: fault

    assert poll_totals(station) == totals
    assert (other_server.requests, len(station.watcher.problems)) == ([], 1)


def test_hanging_feed_does_not_delay_files(station, server):
    server.get_fault = lambda _: "hang"
    station.restart(feed=OcpiSettings(url=server.url, token_file="token"))

    assert station.write("a.csv", [("Mall", 8, 9, 3)]).read_totals() == {"Mall": 3}
    assert station.watcher._poller._thread.is_alive()
    station.watcher.close()


def test_damaged_cdrs_are_fetched_again(station, server):
    assert poll_totals(station) == poll_totals(station) == {"Depot": 70}
    for path in station.directory.rglob("*.parquet"):
        path.write_bytes(b"damaged")

    assert station.restart([]).read_totals() == {}
    connect_feed(station, server)
    assert poll_totals(station) == {"Depot": 70}


@pytest.mark.parametrize("url", ["http://example.com/cdrs", "https://a:b@example.com", "cdrs"])
def test_settings_refuse_a_url_that_would_expose_the_token(url):
    with pytest.raises(ValidationError):
        OcpiSettings(url=url, token_file="token")
