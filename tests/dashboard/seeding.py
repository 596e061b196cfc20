"""Simulated forecasts and alerts, inserted directly into a provider's database."""

import time
from datetime import timedelta

import numpy as np

from chargefed.forecasting.day_forecast import DayForecast
from chargefed.protocol.detection_rules import Condition, Signature
from chargefed.protocol.guard_messages import Case, Report
from chargefed.protocol.network import DASHBOARD_PORT_OFFSET
from chargefed.runtime.local_time import get_local_day, list_interval_starts
from chargefed.security.identity import Identity
from csp_server.admin import provision
from csp_server.federation.state import create_initial_state
from csp_server.paths import TOKEN_FILE
from csp_server.provider import open_provider
from csp_server.settings import Settings
from csp_server.simulation.processes import find_free_ports
from csp_server.storage import forecasts, guard, registry
from tests.support.in_process_federation import TOY_LAYOUT

ZONE = "Europe/Berlin"
MARKUP = "<img src=x onerror=alert(1)></script>{{7*7}}"


def get_tomorrow():
    return get_local_day(time.time(), ZONE) + timedelta(days=1)


def build_flat_forecast(name, kwh, day=None):
    """`kwh` in every interval, with deciles from 60% to 140% of it."""
    day, now = day or get_tomorrow(), int(time.time())
    mean = np.full(len(list_interval_starts(day, ZONE, 15)), float(kwh))
    quantiles = np.outer(mean, np.linspace(0.6, 1.4, 9))
    return DayForecast(name, day, ZONE, 15, mean, quantiles, now, now - 3 * 3600, 1, "ok")


def add_forecasts(provider, *day_forecasts):
    with provider.database.begin_admin_write() as db:
        forecasts.add_forecasts(
            db, [forecasts.ReceivedForecast(one, int(time.time()), False) for one in day_forecasts]
        )


def build_case(number, likely=None):
    conditions = (
        Condition(feature="calls", min=60 + number),
        Condition(feature="port", one_of=("80",)),
    )
    return Case(
        id=f"{number:08x}",
        log="ocpp",
        detector="anomaly",
        likely_attack=likely,
        flow_count=120,
        opened_at=int(time.time()) - 600 * number,
        score=0.97,
        unusual_features={"calls": 84.0, "action": likely or "Heartbeat"},
        proposal=Signature(attack="flood", conditions=conditions),
    )


def add_cases(provider, name, *cases):
    with provider.database.begin_admin_write() as db:
        guard.add_reports(db, {name: Report(cases=cases)}, int(time.time()))


def create_provider(root, names=(), **settings):
    """A provider's directory in which `names` count as enrolled."""
    state = create_initial_state(np.zeros(TOY_LAYOUT.size, np.float32), TOY_LAYOUT)
    settings = Settings(host="127.0.0.1", port=find_free_ports(), timezone=ZONE, **settings)
    provision.create_federation(root / "provider", root / "authority", settings, 15, state, b"")
    with open_provider(root / "provider") as provider:
        enrol_stations(provider, names)
    return root / "provider"


def enrol_stations(provider, names):
    with provider.database.begin_admin_write() as db:
        for name in names:
            identity = Identity.generate(provider.secrets.federation, "station", name, 0).encoded
            registry.add_invitation(db, name, identity, name.encode(), b"-", 0)
            registry.update_registration(db, name, identity=identity, connected=True)


def read_token(provider):
    return (provider.directory / TOKEN_FILE).read_text()


def get_origin(provider):
    return f"http://127.0.0.1:{provider.settings.port + DASHBOARD_PORT_OFFSET}"


def fits_viewport(page):
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")
