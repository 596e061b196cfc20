"""A backtest's bids and each site's gain, as bids.csv, JSON and terminal output."""

from typing import Any

import numpy as np
from rich import box
from rich.table import Table
from rich.text import Text

from chargefed.forecasting.day_forecast import QUANTILE_COLUMNS
from chargefed.planning.cost_share import PRICING_NOTES
from chargefed.runtime.local_time import format_local_time
from chargefed.tables.writing import format_csv
from csp_server.simulation.benefits import Gain, PoolOutcome, SiteBenefit
from csp_server.simulation.pool import PoolBacktest

MAX_TABLE_SITES = 30


def format_bids_csv(pool: PoolBacktest) -> str:
    kwh = np.column_stack([pool.mean, pool.quantiles, pool.bid]).round(4) + 0.0  # -0.0 becomes 0.0
    rows = (
        (format_local_time(start, pool.calendar.timezone), *values)
        for start, values in zip(pool.starts.tolist(), kwh.tolist(), strict=True)
    )
    return format_csv(("start", "mean", *QUANTILE_COLUMNS, "bid"), rows)


def list_pool_assumptions(outcome: PoolOutcome) -> list[str]:
    pool = outcome.pool
    sentences = [
        PRICING_NOTES[pool.market.imbalance_pricing],
        *outcome.valuation.assumptions,
        f"The meter total is the sites' sum, and is known with a lag of "
        f"{pool.market.meter_lag_days} d. No gain includes a battery or managed charging.",
    ]
    if pool.warmup_days:
        sentences.append(
            f"The pool is assumed to have bid on the {pool.warmup_days} days before these, and to "
            "have learned from its errors."
        )
    if pool.has_weather:
        sentences.append(
            "Observed weather stands in for its forecast, so real bids will gain less from it."
        )
    if pool.is_private:
        sentences.append(
            "Each site counts as a separate owner. Sites that run as one station share one award, "
            "and the sites of one owner can pool their bids without joining."
        )
    else:
        sentences.append("A single site has no pool: its forecast is sent individually.")
    return sentences


def serialize_pool(outcome: PoolOutcome) -> dict[str, Any]:
    """Return `bid` of report.json."""
    pool, baseline = outcome.pool, outcome.baseline
    return {
        "wql": outcome.score.wql,
        "bias": outcome.score.bias,
        "coverage_80": outcome.band_coverage,
        "delivered_kwh": outcome.score.delivered_kwh,
        "imbalance_kwh": outcome.settled.kwh,
        "imbalance_cost": outcome.settled.cost,
        "recent_days_imbalance_kwh": baseline and baseline.kwh,
        "recent_days_imbalance_cost": baseline and baseline.cost,
        "imbalance_pricing": pool.market.imbalance_pricing,
        "meter_lag_days": pool.market.meter_lag_days,
        "warmup_days": pool.warmup_days,
        "weather": "observed" if pool.has_weather else None,
        "assumptions": list_pool_assumptions(outcome),
    }


def serialize_bid_comparison(outcome: PoolOutcome) -> dict[str, Any]:
    """Return `energy.bids` of report.json. Its shares count every metered interval."""
    pool, settled, last_week = outcome.pool, outcome.settled, outcome.last_week
    is_above, is_below = (
        pool.meter_kwh > pool.quantiles[:, -1],
        pool.meter_kwh < pool.quantiles[:, 0],
    )
    interval_count = max(1, outcome.score.intervals)
    return {
        "delivered_kwh": outcome.score.delivered_kwh,
        "forecast": {"imbalance_kwh": settled.kwh, "imbalance_cost": settled.cost},
        "last_week": {"imbalance_kwh": last_week.kwh, "imbalance_cost": last_week.cost},
        "imbalance_reduction": 1 - settled.kwh / last_week.kwh if last_week.kwh else None,
        "coverage_80": 1 - float((is_above | is_below).sum()) / interval_count,
        "above_q90": float(is_above.sum()) / interval_count,
    }


def serialize_benefit(benefit: SiteBenefit) -> dict[str, Any]:
    """Return the keys that the pool adds to one of `stations` in report.json."""

    def serialize_gain(gain: Gain) -> dict[str, float]:
        return gain._asdict() | {"total": gain.total}

    imbalance = benefit.imbalance_kwh
    return {
        "imbalance_kwh": {"in_pool": imbalance.in_pool, "alone": imbalance.alone},
        "recommendation": benefit.recommendation,
        "monthly_gain": {
            "kwh": serialize_gain(benefit.monthly_kwh),
            "money": serialize_gain(benefit.monthly_money),
        },
    }


def format_bid_summary(outcome: PoolOutcome) -> str:
    settled, baseline = outcome.settled, outcome.baseline
    summary = (
        f"Of {outcome.score.delivered_kwh:,.0f} kWh delivered, the pool's bids missed by "
        f"{settled.kwh:,.0f} kWh, which cost {settled.cost:,.2f}."
    )
    if baseline:
        summary += (
            f" Bidding from the meter's recent days would have missed by {baseline.kwh:,.0f} kWh "
            f"and cost {baseline.cost:,.2f}."
        )
    return summary


def build_benefit_table(outcome: PoolOutcome) -> Table:
    """Build a table of the sites that gain the most, and the total of all."""
    table = Table(
        title="Gain from joining, per month",
        box=box.SIMPLE_HEAD,
        collapse_padding=True,
        pad_edge=False,
    )
    table.add_column("site", overflow="fold")
    table.add_column("advice", no_wrap=True)
    for heading in ("forecast\nkWh", "pooling\nkWh", "award\nkWh", "total\nmoney"):
        table.add_column(heading, justify="right", no_wrap=True)

    def format_cells(kwh: Gain, money: Gain) -> list[str]:
        return [*(f"{value:z,.0f}" for value in kwh), f"{money.total:z,.2f}"]

    sites = sorted(outcome.sites.items(), key=lambda item: -item[1].monthly_money.total)
    for site_id, benefit in sites[:MAX_TABLE_SITES]:
        has_demand = benefit.recommendation != "no demand"
        cells = format_cells(benefit.monthly_kwh, benefit.monthly_money) if has_demand else "----"
        table.add_row(Text(site_id), benefit.recommendation, *cells)
    if len(sites) > MAX_TABLE_SITES:
        table.add_row(f"{len(sites) - MAX_TABLE_SITES} more in the report")
    cells = format_cells(outcome.monthly_kwh, outcome.monthly_money)
    table.add_row("all sites", "", *cells, style="bold")
    return table
