"""Forecasts after an injected outlier or closure, relative to those from the unedited series.

Run it from the checkout: python -m benchmarks.anomalies FLEETS
"""

import argparse
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import numpy as np

from benchmarks.public_fleets import load_fleet
from chargefed.demand.outages import find_meter_outages
from chargefed.forecasting.first_model import load_first_model
from chargefed.runtime.local_time import get_local_day, get_local_timestamp

MIN_DAILY_KWH = 20
REFERENCE_DAYS = 28


def edit_days(series, first_day, day_count, transform):
    """Apply `transform` to `day_count` days, and mask meter outages as the reader does."""
    days = first_day, first_day + timedelta(days=day_count)
    first, end = (
        (get_local_timestamp(d, series.timezone) - series.start) // series.step_s for d in days
    )
    kwh = series.kwh.copy()
    kwh[first:end] = transform(kwh[first:end])
    outages = find_meter_outages(replace(series, kwh=kwh))
    for outage in outages:
        kwh[(series.starts >= outage.start) & (series.starts < outage.end)] = np.nan
    return replace(series, kwh=kwh, outages=tuple(outages))


def add_spike(kwh):
    return np.where(np.arange(len(kwh)) == len(kwh) // 3, 5000, kwh)


def compute_week_ratio(edited, clean, first_day):
    model, days = load_first_model(), [first_day + timedelta(days=n) for n in range(7)]
    edited_kwh, clean_kwh = (
        sum(model.forecast_day(series, day, series.end).mean.sum() for day in days)
        for series in (edited, clean)
    )
    return edited_kwh / clean_kwh


def measure_site(series, day, closure_days):
    """Return the ratios for edits that start on `day`. Outliers give the worst of four weeks."""
    clean, ratios = edit_days(series, day, 0, np.copy), {}
    for name, transform in (
        ("hour of 5,000 kWh", add_spike),
        ("day in Wh", lambda kwh: 1000 * kwh),
    ):
        edited = edit_days(series, day, 1, transform)
        weeks = [
            compute_week_ratio(edited, clean, day + timedelta(days=1 + 7 * n)) for n in range(4)
        ]
        ratios[name] = max(weeks, key=lambda ratio: abs(ratio - 1))
    closed = edit_days(series, day, closure_days, np.zeros_like)
    ratios["closure, days 8 to 14"] = compute_week_ratio(closed, clean, day + timedelta(days=7))
    ratios["reopened, days 5 to 11"] = compute_week_ratio(
        closed, clean, day + timedelta(days=closure_days + 4)
    )
    return ratios


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--fleets", nargs="+", default=["dundee", "boulder", "sap", "jeju"])
    options = parser.parse_args()
    results = []
    for name in options.fleets:
        for series in load_fleet(options.directory, name):
            day = get_local_day(series.end, series.timezone) - timedelta(days=100)
            before = series.until(get_local_timestamp(day, series.timezone))
            kwh = np.nansum(before.kwh[-REFERENCE_DAYS * 86_400 // series.step_s :])
            if kwh >= MIN_DAILY_KWH * REFERENCE_DAYS:
                results.append(measure_site(series, day, closure_days=28))
    print(f"{len(results)} sites of at least {MIN_DAILY_KWH} kWh a day")
    for name in results[0]:
        ratios = np.sort([result[name] for result in results])
        print(
            f"{name:<24}median {np.median(ratios):.2f}, "
            f"lowest {ratios[:4].round(2)}, highest {ratios[-4:].round(2)}"
        )


if __name__ == "__main__":
    main()
