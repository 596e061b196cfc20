"""Public holidays and the year-end period, by day number.

A region is an ISO 3166-2 code such as `GB-SCT`, or a country code alone for national holidays.
"""

from collections import Counter
from functools import cache
from importlib.resources import files

import numpy as np
from numpy.typing import NDArray

from chargefed.demand.day_grid import from_day_number, to_day_number
from chargefed.runtime.errors import InputError


def validate_region(region: str) -> str:
    """Return `region` in upper case. Raise InputError if its holidays are unknown."""
    import holidays

    code = region.strip().upper()
    country, _, subdivision = code.partition("-")
    if len(country) != 2 or not hasattr(holidays, country):
        raise InputError(f"unknown region {region!r}; use an ISO 3166 code such as GB-SCT or DE")
    subdivisions = _list_subdivisions(country)
    if subdivision and subdivision not in subdivisions:
        choices = ", ".join([country, *(f"{country}-{name}" for name in subdivisions)])
        raise InputError(f"unknown region {region!r}; use one of {choices}")
    return code


def compute_holiday_shares(
    days: NDArray[np.int64], timezone: str, region: str | None = None
) -> NDArray[np.float32]:
    """Return 1 for each of `days` that is a holiday in `region`, else 0.

    Without `region`, return the share of the subdivisions of `timezone`'s country that observe the
    day, and 1 for a national holiday. A zone without a country, such as UTC, has no holidays.
    """
    first, last = int(days.min()), int(days.max())
    shares = np.zeros(last - first + 1, np.float32)
    for year in range(from_day_number(first).year, from_day_number(last).year + 1):
        for day, share in _load_shares(timezone, region, year).items():
            if first <= day <= last:
                shares[day - first] = share
    return shares[days - first]


def is_holiday(
    days: NDArray[np.int64], timezone: str, region: str | None = None
) -> NDArray[np.bool_]:
    """Return a mask of the `days` with a holiday share above one half."""
    return compute_holiday_shares(days, timezone, region) > 0.5


def is_year_end(days: NDArray[np.int64]) -> NDArray[np.bool_]:
    """Return a mask of the day numbers from 24 December to 1 January."""
    new_year = (days + 8).astype("datetime64[D]").astype("datetime64[Y]").astype("datetime64[D]")
    return days <= new_year.astype(np.int64)


@cache
def _find_country(timezone: str) -> str | None:
    def read_rows(name: str) -> list[list[str]]:
        text = files("tzdata").joinpath(f"zoneinfo/{name}").read_text(encoding="utf-8")
        return [line.split() for line in text.splitlines() if not line.startswith("#")]

    countries = {row[2]: row[0] for row in read_rows("zone.tab")}
    if timezone in countries or "/" not in timezone:  # Zones such as CET span many countries.
        return countries.get(timezone)
    aliases = {row[2]: row[1] for row in read_rows("tzdata.zi") if row[0] == "L"}
    return countries.get(aliases.get(timezone, ""))


def _list_subdivisions(country: str) -> list[str]:
    """The library also lists some cities by name, which have no ISO 3166-2 code."""
    import holidays

    return [name for name in holidays.country_holidays(country).subdivisions if len(name) <= 3]


@cache
def _load_shares(timezone: str, region: str | None, year: int) -> dict[int, float]:
    import holidays

    country, _, subdivision = (region or _find_country(timezone) or "").partition("-")
    if not country or not hasattr(holidays, country):
        return {}

    def list_days(subdivision: str | None) -> list[int]:
        return list(map(to_day_number, holidays.country_holidays(country, subdivision, year)))

    subdivisions = [] if region else _list_subdivisions(country)
    counts = Counter(day for name in subdivisions for day in list_days(name))
    shares = {day: count / len(subdivisions) for day, count in counts.items()}
    return shares | dict.fromkeys(list_days(subdivision or None), 1.0)
