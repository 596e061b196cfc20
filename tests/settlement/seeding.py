"""Simulated frozen bids and settlement files for a provider's directory."""

import json
from datetime import date, timedelta

import numpy as np
from typer.testing import CliRunner

from chargefed.runtime.local_time import format_local_time, list_interval_starts
from chargefed.secure_aggregation.cumulants import CUMULANT_COUNT
from csp_server.cli.main import app
from csp_server.market.distribution import LEVELS, TotalDistribution
from csp_server.market.estimation import PoolEstimate
from csp_server.market.members import StationShare
from csp_server.market.portfolio import Portfolio
from csp_server.storage import bids
from tests.dashboard.seeding import ZONE

DAY = date(2025, 6, 10)


def list_days(first_day, day_count):
    return [first_day + timedelta(days=offset) for offset in range(day_count)]


def list_starts(*days):
    return np.concatenate([list_interval_starts(day, ZONE, 15) for day in days])


def build_profile(*days):
    """Peaks in the morning and the evening, between 2 and 12 kWh an interval."""
    hours = np.concatenate([np.arange(len(list_starts(day))) / 4 for day in days])
    return (2 + 10 * np.exp(-((hours - 8) ** 2) / 3) + 6 * np.exp(-((hours - 18) ** 2) / 5)).round(
        3
    )


def add_bid(provider, day, kwh=10.0, state="frozen", shares=None, estimated_share=0.0):
    starts = list_starts(day)
    mean = np.zeros(len(starts)) + kwh
    pool = PoolEstimate(
        cumulants=np.tile(mean, (CUMULANT_COUNT, 1)),
        estimated=estimated_share * mean,
        shares=shares or (StationShare("depot", "forecast", None, "", mode="aggregate"),),
        site_count=1,
        weekly_kwh=7 * float(mean.sum()),
        list_digests=(),
        has_usable_forecast=True,
        has_fresh_input=True,
    )
    total = TotalDistribution(mean, np.outer(mean, 0.5 + LEVELS))
    portfolio = Portfolio(day, ZONE, 15, starts, total, mean, provider.settings.market, pool, state)
    with provider.database.begin_admin_write() as db:
        bids.add_bid(db, provider.audit, portfolio, int(starts[0]) - 45_000)


def format_table(header, starts, *columns, zone=ZONE, has_offset=True):
    """A column is an array or one number. NaN becomes an empty cell."""
    values = np.column_stack([np.zeros(len(starts)) + column for column in columns])
    lines = [
        ",".join(
            [format_local_time(start, zone)[: None if has_offset else 16]]
            + ["" if np.isnan(value) else f"{value:.10g}" for value in row]
        )
        for start, row in zip(starts.tolist(), values.tolist(), strict=True)
    ]
    return "\n".join([header, *lines]) + "\n"


def write_table(provider, path, *arguments, **options):
    target = provider.directory / path
    target.parent.mkdir(exist_ok=True)
    target.write_text(format_table(*arguments, **options))
    return target


def run_command(provider, command, *arguments):
    result = CliRunner().invoke(
        app, [command, str(provider.directory), *map(str, arguments)], catch_exceptions=False
    )
    assert result.exit_code == 0, result.output
    return result


def settle_month(provider, day=DAY):
    return json.loads(
        run_command(provider, "settlement", "--month", f"{day:%Y-%m}", "--json").stdout
    )


def settle_day(provider, day=DAY):
    return next(row for row in settle_month(provider, day)["days"] if row["day"] == str(day))
