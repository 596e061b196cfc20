"""Formatting a portfolio as CSV, JSON or a one-line summary."""

import json

import numpy as np

from chargefed.forecasting.day_forecast import QUANTILE_COLUMNS
from chargefed.runtime.local_time import format_local_time
from chargefed.tables.writing import format_csv
from csp_server.market.portfolio import Portfolio
from csp_server.market.tradable import TradableBid, TradeUnit, to_tradable

FORMAT_VERSION = 1
COLUMNS = ("start", "mean", *QUANTILE_COLUMNS, "bid", "estimated")
DECIMALS = {"kWh": 4, "MW": 7}


def format_portfolio_csv(
    portfolio: Portfolio, unit: TradeUnit = "kWh", lot: float | None = None
) -> str:
    """Every value is in `unit`. With `lot`, `bid` is rounded and `remainder` is what that left."""
    columns, rows = _build_table(portfolio, unit, lot)
    if unit != "kWh":  # A table without a unit is imported as kWh.
        columns, rows = (*columns, "unit"), [[*row, unit] for row in rows]
    return format_csv(columns, rows)


def format_portfolio_json(
    portfolio: Portfolio, unit: TradeUnit = "kWh", lot: float | None = None
) -> str:
    columns, rows = _build_table(portfolio, unit, lot)
    frozen_at = portfolio.frozen_at and format_local_time(portfolio.frozen_at, portfolio.timezone)
    content = {
        "format": FORMAT_VERSION,
        "day": portfolio.day.isoformat(),
        "timezone": portfolio.timezone,
        "state": portfolio.state,
        "ready": portfolio.is_ready,
        "frozen_at": frozen_at,
        "estimated_share": round(portfolio.estimated_share, 4),
        "imbalance_pricing": portfolio.settings.imbalance_pricing,
        "bid_quantile": portfolio.bid_level,
        "unit": unit,
        "lot": lot,
        "intervals": [dict(zip(columns, row, strict=True)) for row in rows],
        "stations": [share.to_dict() for share in portfolio.shares],
    }
    return json.dumps(content, indent=2) + "\n"


def format_portfolio_summary(
    portfolio: Portfolio, unit: TradeUnit = "kWh", lot: float | None = None
) -> str:
    estimated_count = sum(share.is_estimated for share in portfolio.shares)
    is_mean = portfolio.settings.imbalance_pricing == "single"
    level = "the mean" if is_mean else f"the {portfolio.bid_level:.0%} quantile"
    text = (
        f"{portfolio.day} in {portfolio.timezone}: {portfolio.mean.sum():,.1f} kWh expected; "
        f"bid {portfolio.bid.sum():,.1f} kWh, at {level}. "
        f"Stations: {len(portfolio.shares)}, of which estimated: {estimated_count}. "
        f"State: {portfolio.state}"
    )
    if not portfolio.is_ready:
        text += f", and not ready: {portfolio.estimated_share:.0%} of it is estimated"
    if lot is not None:
        tradable = _to_tradable(portfolio, unit, lot)
        text += (
            f". Lots of {lot:g} {unit} buy {tradable.quantity_kwh.sum():,.1f} kWh, and leave a "
            f"remainder of {tradable.remainder_kwh.sum():,.1f} kWh"
        )
    return text + "."


def _to_tradable(portfolio: Portfolio, unit: TradeUnit, lot: float | None) -> TradableBid:
    return to_tradable(portfolio.bid, 60 * portfolio.resolution_minutes, unit, lot)


def _build_table(
    portfolio: Portfolio, unit: TradeUnit, lot: float | None
) -> tuple[tuple[str, ...], list[list[object]]]:
    tradable = _to_tradable(portfolio, unit, lot)
    kwh = np.column_stack([portfolio.mean, portfolio.quantiles, portfolio.bid, portfolio.estimated])
    values = (kwh / tradable.kwh_per_unit).round(DECIMALS[unit])
    if lot is not None:
        values[:, -2] = tradable.quantity
        values = np.column_stack([values, tradable.remainder.round(DECIMALS[unit]) + 0.0])
    starts = [format_local_time(start, portfolio.timezone) for start in portfolio.starts.tolist()]
    rows = [[start, *row] for start, row in zip(starts, values.tolist(), strict=True)]
    return (COLUMNS if lot is None else (*COLUMNS, "remainder")), rows
