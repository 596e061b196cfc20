"""`cs-client forecast`."""

from collections.abc import Sequence
from datetime import date, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from chargefed.demand.flags import RegionFlag, with_read_flags
from cs_client.cli.output import print_warnings
from cs_client.cli.station import DataPaths, SiteNames, Timezone, WeatherFile

if TYPE_CHECKING:
    from chargefed.demand.options import ReadOptions
    from chargefed.forecasting.day_forecast import DayForecast

MAX_LISTED_SITES = 5

app = typer.Typer()


@app.command("forecast")
@with_read_flags
def write_forecast(
    options: ReadOptions,
    directory: Annotated[
        Path | None,
        typer.Argument(metavar="[DIR]", help="A station's directory. Omit it to use --data."),
    ] = None,
    data: DataPaths = None,
    timezone: Timezone = None,
    site_names: SiteNames = None,
    day: Annotated[
        datetime | None,
        typer.Option("--day", formats=["%Y-%m-%d"], metavar="DATE", help="By default tomorrow."),
    ] = None,
    resolution_minutes: Annotated[
        int | None,
        typer.Option("--resolution", metavar="MINUTES", help="15 (the default), 30 or 60."),
    ] = None,
    weather_file: WeatherFile = None,
    region: RegionFlag = None,
    output_file: Annotated[
        Path | None, typer.Option("--out", metavar="FILE", help="By default standard output.")
    ] = None,
) -> None:
    """Forecast a day of every site as CSV, without connecting to a provider.

    With DIR, use that station's data and models. With --data, use the shipped model.
    """
    from chargefed.forecasting.forecast_table import format_forecast_csv
    from chargefed.runtime.clock import load_clock
    from chargefed.runtime.errors import InputError
    from chargefed.runtime.files import write_result

    now, requested_day, names = int(load_clock().now()), day and day.date(), site_names or []
    if directory:
        if (
            data
            or timezone
            or resolution_minutes
            or weather_file
            or region
            or options != type(options)()
        ):
            raise InputError(
                "with DIR, the station's stored options apply; "
                "omit DIR to use --data, --timezone or another option that describes the data"
            )
        forecasts, problems = _forecast_station(directory, names, requested_day, now)
    elif data and timezone:
        from chargefed.api import offline
        from chargefed.api.days import resolve_day
        from chargefed.demand.weather_file import read_optional_weather
        from chargefed.runtime.market_calendar import MarketCalendar

        calendar = MarketCalendar(
            timezone, 15 if resolution_minutes is None else resolution_minutes
        )
        requested_day = resolve_day(requested_day, calendar, now)
        series, problems = offline.read_series(
            data, timezone, calendar.resolution_minutes, options, now
        )
        weather, weather_problems = (
            read_optional_weather(weather_file, timezone) if weather_file else (None, [])
        )
        problems += weather_problems
        selected_series = offline.select_series(series, names, region)
        forecasts = offline.forecast_with_first_model(selected_series, requested_day, now, weather)
    else:
        raise InputError("give a station's DIR, or --data and --timezone")
    print_warnings([*problems, *_describe_statuses(forecasts)])
    if output_file:
        write_result(output_file, format_forecast_csv(forecasts))
    else:
        typer.echo(format_forecast_csv(forecasts), nl=False)


def _forecast_station(
    directory: Path, site_names: Sequence[str], day: date | None, now: int
) -> tuple[list[DayForecast], list[str]]:
    from chargefed.api.days import resolve_day
    from chargefed.api.selection import require_sites
    from cs_client.sites.station_sites import StationSites
    from cs_client.storage.station_store import StationStore

    store = StationStore(directory)
    sites = StationSites.load(store)
    models, day = store.load_site_models(sites.sites), resolve_day(day, sites.calendar, now)
    sites.load_weather(day)
    return [
        sites.sites[site_id].forecast_day(models[site_id], day, now)
        for site_id in require_sites(sites.sites, site_names)
    ], sites.problems


def _describe_statuses(forecasts: Sequence[DayForecast]) -> list[str]:
    from chargefed.runtime.local_time import get_local_day

    warnings = []
    for forecast in forecasts:
        if forecast.status != "ok":
            cause = "there is no earlier data"
            if forecast.status == "masked":
                cause = "readings far above the site's history were ignored"
            elif forecast.status == "silent":
                cause = "the site has delivered nothing for days"
            elif forecast.data_until:
                cause = f"the data ends on {get_local_day(forecast.data_until, forecast.timezone)}"
            prefix = f"{forecast.site_id!r}: " if len(forecasts) > 1 else ""
            warnings.append(f"{prefix}{cause}, so the forecast is marked {forecast.status}")
    if omitted_count := len(warnings[MAX_LISTED_SITES:]):
        warnings[MAX_LISTED_SITES:] = [f"the status of {omitted_count} more site(s) is not ok"]
    return warnings
