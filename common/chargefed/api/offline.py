"""Reading and forecasting without a provider, for `cs-client forecast --data` and the API."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from datetime import date
from pathlib import Path

from chargefed.api.selection import require_sites
from chargefed.demand.directories import list_files
from chargefed.demand.holidays import validate_region
from chargefed.demand.options import ReadOptions, validate_read_settings
from chargefed.demand.reading import combine_exports, read_exports
from chargefed.demand.records import Export
from chargefed.demand.series import DemandSeries
from chargefed.demand.weather import Weather
from chargefed.forecasting.adaptation import adapt_to_series
from chargefed.forecasting.day_forecast import DayForecast
from chargefed.forecasting.first_model import load_first_model
from chargefed.forecasting.model import compute_issue_time
from chargefed.runtime.errors import InputError
from chargefed.runtime.identifiers import SiteId
from chargefed.tables.table import EmptyTableError


def read_series(
    paths: Sequence[Path], timezone: str, resolution_minutes: int, options: ReadOptions, now: float
) -> tuple[dict[SiteId, DemandSeries], list[str]]:
    """Return each site's series, and one problem per file that was skipped.

    As in a running station, an invalid file does not stop the others. Raises InputError if no
    file is usable.
    """
    validate_read_settings(timezone, resolution_minutes, options)
    exports, errors = [], []
    for _, result in read_exports(list_files(paths), timezone, options):
        if isinstance(result, Export):
            exports.append(result)
        else:
            errors.append(result)
    if not exports:
        location = ", ".join(map(str, paths))
        raise errors[0] if errors else InputError(f"no table files in {location}; check the path")
    series = combine_exports(exports, timezone, resolution_minutes, options, now=now).series
    if not series:
        raise InputError("the data has no usable row; `cs-client inspect` shows the cause")
    return series, [
        f"a file was skipped: {error}" for error in errors if not isinstance(error, EmptyTableError)
    ]


def select_series(
    series_by_site: dict[SiteId, DemandSeries], names: Sequence[str], region: str | None
) -> list[DemandSeries]:
    region = region and validate_region(region)
    site_ids = require_sites(series_by_site, names)
    return [replace(series_by_site[site_id], region=region) for site_id in site_ids]


def forecast_with_first_model(
    all_series: Iterable[DemandSeries], day: date, now: float, weather: Weather | None = None
) -> list[DayForecast]:
    """The shipped model has no response to weather, so `weather` adds an adaptation per site."""
    forecasts = []
    for series in all_series:
        model, series = load_first_model(), replace(series, weather=weather)
        if weather:
            issued_at = min(now, compute_issue_time(day, series.timezone))
            model = adapt_to_series(model, series.until(issued_at))
        forecasts.append(model.forecast_day(series, day, now))
    return forecasts
