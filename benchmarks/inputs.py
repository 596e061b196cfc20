"""Simulated benchmark inputs of any size: provider history, sessions and planning files."""

import time
from dataclasses import replace
from datetime import timedelta

import numpy as np
import polars as pl
import sqlalchemy as sa

from chargefed.forecasting.forecast_table import format_forecast_csv
from chargefed.protocol.codec import encode_forecast
from chargefed.protocol.detection_rules import Signature
from chargefed.protocol.guard_messages import Offer, PeerAuditCounts, Report
from chargefed.protocol.market_messages import Declaration
from chargefed.security.identity import Identity
from csp_server.admin.settlement_import import import_settlement_files
from csp_server.federation.state import Member
from csp_server.storage import declarations, guard, history, registry, tables
from csp_server.storage.audit import AuditEvent
from tests.dashboard import seeding
from tests.energy import factories
from tests.settlement import seeding as market

ROUNDS_PER_CAMPAIGN = 30
PEER_COUNT = 32
MUTED_SIGNATURE_ID = seeding.build_case(8).proposal.id
SITE_TOML = f"""timezone = "{seeding.ZONE}"
grid_limit_kw = 120
demand_charge_per_kw = 8
flexible_share = 0.25
[battery]
capacity_kwh = 60
power_kw = 30
initial_kwh = 20
"""


def populate_provider(provider, names, days):
    """Store a daily forecast, a weekly campaign and a fortnightly renewal for each station."""
    now, campaigns, rng = time.time(), max(1, days // 7), np.random.default_rng(0)
    name_column, last_round = tables.stations.c.name, campaigns * ROUNDS_PER_CAMPAIGN
    for age_days in range(days, -1, -1):
        day = seeding.get_tomorrow() - timedelta(days=age_days)
        payloads = [
            encode_forecast(seeding.build_flat_forecast("", kwh, day)) for kwh in range(1, 11)
        ]
        rows = [
            {"day": day, "station": name, "content": payloads[number % 10]}
            for number, name in enumerate(names)
            if rng.random() > 0.02
        ]
        with provider.database.begin_admin_write() as db:
            timestamp = int(now - age_days * 86_400)
            db.execute(tables.forecasts.insert().values(received_at=timestamp, late=False), rows)
    for campaign in range(1, campaigns + 1):
        timestamp = int(now - (campaigns - campaign) * 7 * 86_400)
        with provider.database.begin_admin_write() as db:
            for step in range(1, ROUNDS_PER_CAMPAIGN + 1):
                number = (campaign - 1) * ROUNDS_PER_CAMPAIGN + step
                is_last_round = step == ROUNDS_PER_CAMPAIGN
                row = (
                    number,
                    campaign,
                    timestamp,
                    len(names),
                    len(names),
                    0.3,
                    0.0,
                    is_last_round,
                    is_last_round,
                    "simulated",
                )
                db.execute(tables.rounds.insert().values(row))
                reason = "" if number % 5 else "it sent no update in time"
                result_values = map(sa.literal, (not reason, rng.uniform(0.9, 1), False, reason, 1))
                rows = sa.select(sa.literal(number), name_column, *result_values).order_by(
                    name_column
                )
                db.execute(tables.verdicts.insert().from_select(tables.verdicts.c, rows))
            rows = sa.select(name_column, *map(sa.literal, (campaign, timestamp, 950.0, 1000.0)))
            db.execute(tables.ledger.insert().from_select(tables.ledger.c, rows))
            if campaign % 2:
                provider.audit.append(db, *(AuditEvent(name, "renew", name) for name in names))
    with provider.database.begin_admin_write() as db:
        members = {name: Member(rng.uniform(0, 0.1)) for name in names}
        members |= {name: Member(0.3, last_round, "simulated") for name in names[::50]}
        state = replace(
            history.read_state(db), round=last_round, campaign=campaigns, members=members
        )
        history.write_state(db, state)
        history.set_delivered_campaign(db, campaigns)
        guard.add_reports(db, build_guard_reports(names), int(now))


def populate_settlement(provider, day_count):
    """Store a frozen bid, a meter total and prices for each day before today."""
    days = market.list_days(seeding.get_tomorrow() - timedelta(days=day_count + 1), day_count)
    rng, starts = np.random.default_rng(0), market.list_starts(*days)
    for day in days:
        market.add_bid(provider, day, 100 * market.build_profile(day))
    meter = 100 * market.build_profile(*days) * rng.gamma(100, 0.01, len(starts))
    day_ahead = rng.normal(90, 30, len(starts)).round(2)
    market.write_table(provider, "meter/total.csv", "start,kwh", starts, meter.round(2))
    header = "start,shortage_price,surplus_price,day_ahead_price"
    prices = day_ahead + 35, day_ahead - 20, day_ahead
    market.write_table(provider, "imbalance/prices.csv", header, starts, *prices)
    if problems := import_settlement_files(provider):
        raise ValueError(problems)


def populate_members(provider, names):
    """Mark each of the invited `names` as enrolled, with a declared size."""
    declaration = Declaration(
        mode="individual", timezone=seeding.ZONE, site_count=1, weekly_kwh=3700, status="ok"
    )
    with provider.database.begin_admin_write() as db:
        declarations.add_declarations(db, dict.fromkeys(names, declaration), int(time.time()))
        for name in names:
            identity = Identity.generate("simulated", "station", name, not_after=2**32)
            registry.update_registration(db, name, identity=identity.encoded, connected=True)


def build_offered_signature(station_number):
    """Each has its own attack name, because withdrawing one hides all offers of that attack."""
    conditions = seeding.build_case(9 + station_number).proposal.conditions
    return Signature(attack=f"flood-{station_number}", conditions=conditions)


def build_guard_reports(names):
    """Every report has peer audit counts. Every tenth also has cases and a signature offer."""
    cases = tuple(map(seeding.build_case, range(5)))
    audit_counts = PeerAuditCounts(passed=9, failed=1, blocked=False)
    reports = {}
    for number, name in enumerate(names):
        peers = (names[(number + step) % len(names)] for step in range(1, PEER_COUNT + 1))
        reports[name] = Report(peer_audits=dict.fromkeys(peers, audit_counts))
        if number % 10 == 0:
            offer = Offer(identity=b"-", signatures=(build_offered_signature(number),), proof=b"")
            reports[name] = reports[name].model_copy(
                update={"cases": cases, "offer": offer, "muted": {MUTED_SIGNATURE_ID: "flood"}}
            )
    return reports


def write_sessions(path, sites, days, per_day):
    """Write a session export that ends yesterday, with two daily peaks, in local time."""
    rng, count = np.random.default_rng(sites * days), sites * days * per_day
    hours = rng.normal(rng.choice([8.5, 17], count), 2).clip(0, 23.9)
    day = int(time.time()) // 86_400 - rng.integers(1, days + 1, count)
    start = np.sort(day * 86_400 + (3600 * hours).astype(int))
    pl.DataFrame(
        {
            "Location": [f"Depot {number}" for number in rng.integers(sites, size=count)],
            "Started": start,
            "Ended": start + rng.integers(900, 20_000, count),
            "Energy (kWh)": rng.gamma(3, 4, count).round(2),
        }
    ).with_columns(
        pl.from_epoch(name, "s").dt.replace_time_zone("UTC").dt.convert_time_zone(seeding.ZONE)
        for name in ("Started", "Ended")
    ).write_csv(path, separator=";", decimal_comma=True, datetime_format="%d.%m.%Y %H:%M:%S")


def write_planning_files(directory, names):
    """Write tomorrow's forecasts, prices and site files in a provider directory's layout."""
    rng, day = np.random.default_rng(len(names)), seeding.get_tomorrow()
    forecasts = []
    for name in names:
        flat = seeding.build_flat_forecast(name, 1)
        shape = rng.gamma(2, 4, len(flat.mean))
        forecasts.append(replace(flat, mean=shape, quantiles=flat.quantiles * shape[:, None]))
    (directory / "forecast.csv").write_text(format_forecast_csv(forecasts))
    for subdirectory in ("prices", "sites"):
        (directory / subdirectory).mkdir(exist_ok=True)
    prices = factories.make_price_csv(day, rng.normal(90, 45, 24).round(2), seeding.ZONE)
    (directory / "prices" / "prices.csv").write_text(prices)
    for name in names:
        (directory / "sites" / f"{name}.toml").write_text(SITE_TOML)
