"""An analyst's work in Chromium, against a provider and three stations in their own processes.

North and south have a trained model, and east is learning. The tests share these processes, so
each uses its own OCPP action.
"""

import json
import re
import shutil
from contextlib import suppress
from itertools import count
from urllib.parse import urlencode

import pytest
from playwright.sync_api import Error as PlaywrightError
from playwright.sync_api import expect

from chargefed.rendering.render import format_timestamp
from chargefed.runtime.clock import SYSTEM_CLOCK, SimulatedClock
from cs_client.guard.offline import train_file
from cs_client.guard.state import load_state
from cs_client.guard.storage import GuardStore
from csp_server.admin import alert_listings, alert_review
from csp_server.paths import TOKEN_FILE
from csp_server.provider import open_provider
from csp_server.storage.guard import list_reports
from tests.dashboard.conftest import browser, page  # noqa: F401
from tests.dashboard.seeding import get_origin, read_token
from tests.guard.traffic import format_ocpp_call, generate_ocpp_burst, generate_ocpp_log
from tests.support.subprocess_federation import SubprocessFederation, wait_until_blocking

# The traffic is months older than the processes' clock, as after a downtime.
TRAFFIC_START = 1_700_000_040


class GuardedFederation(SubprocessFederation):
    def __init__(self, root):
        clock = SimulatedClock(root / "clock")
        clock.set_time(SYSTEM_CLOCK.now())
        super().__init__(root, ["north", "south", "east"], days=8, clock=clock)
        self.window_starts = count(TRAFFIC_START, 1200)

    def get_store(self, name):
        return GuardStore(self.root / name)

    def get_state(self, name):
        return load_state(self.get_store(name).state_path)

    def get_traffic_path(self, name):
        return self.root / f"{name}.ocpp.log"

    def append_text(self, name, text):
        """Append `text`, and wait until the station has stored its position after it."""
        with self.get_traffic_path(name).open("a") as file:
            file.write(text)
        size = self.get_traffic_path(name).stat().st_size
        self.advance_until(lambda: self.get_state(name).position.offset == size, 0.5)

    def append_bursts(self, name, action, *counts):
        """Append one completed window per count, over healthy traffic. Return the first's start."""
        starts = [next(self.window_starts) for _ in counts]
        self.append_text(
            name,
            "".join(
                generate_ocpp_log(1, start, seed=start)
                + generate_ocpp_burst(start + 70, action, call_count)
                + format_ocpp_call(start + 600, "CP2", "Heartbeat")
                for start, call_count in zip(starts, counts, strict=True)
            ),
        )
        return starts[0]

    def advance_until(self, condition, step_s):
        return wait_until_blocking(lambda: condition() or self.clock.advance(step_s))

    def list_verdicts(self, name):
        path = self.get_store(name).alerts_path
        lines = path.read_text().splitlines() if path.exists() else []
        return [json.loads(line)["guard"]["verdict"] for line in lines]

    def restart_station(self, name):
        self.kill_process(name)
        self.start_station(name)


@pytest.fixture(scope="module")
def federation(tmp_path_factory):
    root = tmp_path_factory.mktemp("loop")
    (root / "healthy.log").write_text(generate_ocpp_log(400))
    train_file(root / "trained", root / "healthy.log")
    with GuardedFederation(root) as federation, open_provider(federation.provider) as provider:
        federation.opened_provider = provider
        federation.start_provider("--min-stations", 4)
        wait_until_blocking(lambda: (federation.provider / TOKEN_FILE).exists())
        federation.url = get_origin(provider)
        yield federation


@pytest.fixture
def analyst_page(page, federation):  # noqa: F811
    def log_in():
        with suppress(PlaywrightError):
            form = {"token": read_token(federation.opened_provider)}
            return page.request.post(f"{federation.url}/login", form=form, max_redirects=0)

    wait_until_blocking(log_in)
    page.goto(f"{federation.url}/guard")
    return page


@pytest.fixture
def guard_page(analyst_page, federation):
    """The Guard page, with every station running and no pending case."""
    for name in sorted({"north", "south", "east"} - set(federation.processes)):
        if name != "east":
            shutil.copytree(federation.root / "trained" / "guard", federation.root / name / "guard")
        federation.get_traffic_path(name).touch()
        federation.start_station(name, "--traffic-log", federation.get_traffic_path(name))
    provider = federation.opened_provider
    with provider.database.begin_read() as db:
        pending_cases = alert_listings.list_pending_cases(db, list_reports(db))
    for pending in pending_cases:
        alert_review.dismiss_case(provider, pending.reference)
    for name in ("north", "south", "east"):
        wait_until_blocking(lambda name=name: not federation.get_state(name).cases)
    analyst_page.reload()
    return analyst_page


def open_case(browser_page, text):
    item = browser_page.locator(".items > li", has_text=text).first
    item.get_by_text("Accept or dismiss").click()
    return item


def submit_form(browser_page, item, button):
    with browser_page.expect_event("load"):
        item.get_by_role("button", name=button).dblclick()


def search_audit(browser_page, federation, text):
    browser_page.goto(f"{federation.url}/audit?{urlencode({'q': text})}")
    return browser_page.locator("tbody tr")


def test_empty_pages_instruction_starts_the_guard(analyst_page, federation):
    if federation.processes.keys() != {"provider"}:
        pytest.skip("needs a federation in which no station has started")
    option, _ = analyst_page.locator(".empty code").last.inner_text().split()

    federation.start_station("east", option, federation.get_traffic_path("east"))

    expect(analyst_page.get_by_text("Stations still learning: 1")).to_be_visible()
    expect(analyst_page.get_by_text("Traffic logs that cannot be read: 1")).to_be_visible()
    federation.get_traffic_path("east").touch()
    expect(analyst_page.get_by_text("Traffic logs that cannot be read")).to_be_hidden()


def test_flood_in_the_learning_week_is_a_case_with_the_traffics_times(guard_page, federation):
    start = federation.append_bursts("east", "Heartbeat", 80, 80)

    # The log's times have no offset, and the station's zone is the market's.
    first, last = (format_timestamp(time, "UTC") for time in (start, start + 1200 + 77))
    item = guard_page.locator(".items > li", has_text="heartbeat-flood at east")
    expect(item).to_contain_text(f"2 ocpp flows from {first} to {last}")


def test_built_in_attack_shows_on_guard_and_overview_and_in_searches(guard_page, federation):
    federation.append_bursts("north", "BootNotification", 50, 50)

    item = guard_page.locator(".items > li", has_text="boot-flood at north")
    words = set(item.locator("p.soft").inner_text().split()) | {"boot-flood", "signature"}
    for word in words:
        response = guard_page.request.get(f"{federation.url}/api/guard", params={"q": word})
        assert response.json()["listing"]["total"] == 1, word
    guard_page.goto(federation.url)
    expect(guard_page.get_by_role("link", name="Guard alerts waiting: 1")).to_be_visible()
    expect(guard_page.get_by_text("boot-flood")).to_be_visible()


def test_dismissing_a_built_in_alert_closes_only_that_case(guard_page, federation):
    federation.append_bursts("north", "RemoteStopTransaction", 30)
    submit_form(guard_page, open_case(guard_page, "remote-stop-flood"), "Dismiss")
    expect(guard_page.get_by_text("No alert is waiting")).to_be_visible()
    wait_until_blocking(lambda: not federation.get_state("north").cases)

    federation.append_bursts("north", "RemoteStopTransaction", 30)

    submit_form(guard_page, open_case(guard_page, "remote-stop-flood"), "Mute")
    guard_page.get_by_role("link", name="Muted signatures: 1").click()
    submit_form(guard_page, guard_page.locator(".items > li", has_text="stop-flood"), "Unmute")
    wait_until_blocking(lambda: not federation.get_state("north").muted_ids)
    entry = search_audit(guard_page, federation, "dismiss north remote-stop-flood")
    expect(entry).to_have_count(1)
    expect(
        search_audit(guard_page, federation, " ".join(entry.inner_text().split()))
    ).to_have_count(1)


def test_mistyped_signature_is_refused_beside_its_text(guard_page, federation):
    federation.append_bursts("north", "UnlockConnector", 9)
    item = open_case(guard_page, "unlocks = 9")
    item.get_by_label("Name of the attack").fill("mass-unlock")

    for text, cause in [("data_transfers=>20", "operator must be"), ("unloks>=5", "are unlocks")]:
        item.get_by_label("Signature").fill(text)
        item.get_by_role("button", name="Accept").click()
        expect(item.get_by_role("alert")).to_contain_text(cause)
        expect(item.get_by_label("Signature")).to_have_value(text)
        expect(item.get_by_label("Name of the attack")).to_have_value("mass-unlock")
    guard_page.violations[:] = [text for text in guard_page.violations if "400" not in text]

    item.get_by_label("Signature").fill("")
    submit_form(guard_page, item, "Accept")
    expect(search_audit(guard_page, federation, "mass-unlock")).to_contain_text(["guard-accept"])
    expect(guard_page.locator("tbody tr")).to_have_count(1)


def test_dismissed_burst_stays_silent_but_a_larger_one_alerts(guard_page, federation):
    federation.append_bursts("south", "GetDiagnostics", 21)
    submit_form(guard_page, open_case(guard_page, "other_calls = 21"), "Dismiss")
    wait_until_blocking(lambda: not federation.get_state("south").cases)

    federation.append_bursts("south", "GetDiagnostics", *[20, 21, 22, 20, 22] * 2)
    assert federation.get_state("south").cases == []
    federation.advance_until(lambda: not federation.get_state("south").needs_retraining, 10)
    federation.append_bursts("south", "GetDiagnostics", *[20, 21, 22, 20, 22] * 2)
    assert federation.get_state("south").cases == []

    federation.append_bursts("south", "GetDiagnostics", 200)
    item = guard_page.locator(".items > li", has_text="Unknown activity at south")
    expect(item).to_contain_text(re.compile(r"Unusual: (other_calls|calls|results) = 20\d"))


def test_open_window_survives_a_restart(guard_page, federation):
    federation.append_text("east", generate_ocpp_burst(next(federation.window_starts), "Reset", 40))
    assert "reset-flood" not in federation.list_verdicts("east")

    federation.restart_station("east")

    federation.append_bursts("east", "Heartbeat", 1)
    expect(guard_page.locator(".items > li", has_text="reset-flood")).to_contain_text("resets = 40")


def test_withdrawn_attack_raises_no_alert_by_its_name(guard_page, federation):
    def list_new_verdicts(name):
        previous_count = len(federation.list_verdicts(name))
        federation.append_bursts(name, "DataTransfer", 30)
        return set(federation.list_verdicts(name)[previous_count:])

    def has_neighbours_copy():
        north = federation.get_state("south").neighbours.by_station.get("north")
        return north and "vendor-exfil" in [signature.attack for signature in north.offered]

    assert "unknown" in list_new_verdicts("north")
    item = open_case(guard_page, "data_transfers = 30")
    item.get_by_label("Name of the attack").fill("vendor-exfil")
    item.get_by_label("Signature").fill("data_transfers>=20")
    submit_form(guard_page, item, "Accept")
    federation.advance_until(has_neighbours_copy, 2)
    assert "vendor-exfil" in list_new_verdicts("south")

    guard_page.goto(f"{federation.url}/guard?show=signatures&q=vendor-exfil+endorsed")
    guard_page.get_by_text("Withdraw it").click()
    submit_form(guard_page, guard_page, "Withdraw for every station")

    for name in ("north", "south"):
        wait_until_blocking(
            lambda name=name: all(
                s.attack != "vendor-exfil" for s in federation.get_state(name).endorsed
            )
        )
        verdicts = list_new_verdicts(name)
        federation.restart_station(name)
        verdicts_after_restart = list_new_verdicts(name)
        assert verdicts and verdicts_after_restart
        assert "vendor-exfil" not in verdicts | verdicts_after_restart
    expect(search_audit(guard_page, federation, "withdraw vendor-exfil north")).to_have_count(1)
