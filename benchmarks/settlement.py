"""How often the checks of a meter total object to right data, and find a wrong time zone.

The meter total is a public fleet's sum, and the bids are the means of its recent similar days.
Run it from the checkout: python -m benchmarks.settlement DIRECTORY
"""

import argparse
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import numpy as np

from benchmarks.public_fleets import TIMEZONES, load_fleet
from chargefed.runtime.market_calendar import MarketCalendar
from csp_server.market import settlement_checks as checks
from csp_server.market.settlement import build_baseline_bid

SCORED_DAY_COUNT = 168


def load_total_and_bids(directory, name):
    fleet, calendar = load_fleet(directory, name), MarketCalendar(TIMEZONES[name], 60)
    longest = max(fleet, key=lambda series: len(series.kwh))
    total = np.nansum([series.get_kwh_at(longest.starts) for series in fleet], axis=0)
    meter, last_day = replace(longest, kwh=total), calendar.get_day(longest.end)
    days = [last_day - timedelta(days=age) for age in range(SCORED_DAY_COUNT + 1, 1, -1)]
    starts = np.concatenate([calendar.list_interval_starts(day) for day in days])
    bids = np.concatenate([build_baseline_bid(meter, calendar, day, None) for day in days])
    return meter.get_kwh_at(starts), bids


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="with dundee.csv.gz and the other fleets")
    directory = parser.parse_args().directory
    print("Share of files marked or refused / refused, by the file's true shift")
    for name in TIMEZONES:
        meter, bids = load_total_and_bids(directory, name)
        for day_count in (1, 7, 28):
            size, cells = 24 * day_count, []
            for hours in (0, 1, 2, 6):
                shifted = np.roll(meter, hours)
                shifts = [
                    checks.find_time_shift(shifted[i : i + size], bids[i : i + size], 3600)
                    for i in range(0, len(meter) - size + 1, 24)
                ]
                marked = np.mean([shift is not None for shift in shifts])
                refused = np.mean([bool(shift and shift[1]) for shift in shifts])
                cells.append(f"{hours} h: {marked:4.0%} / {refused:4.0%}")
            print(f"{name:<8}{day_count:>3} days   " + "   ".join(cells))


if __name__ == "__main__":
    main()
