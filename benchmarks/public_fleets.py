"""Load the public fleets on which the benchmarks run."""

from pathlib import Path

from chargefed.demand.reading import read_demand
from chargefed.demand.series import DemandSeries
from chargefed.demand.weather import Weather
from chargefed.demand.weather_file import read_weather

TIMEZONES = {
    "dundee": "Europe/London",
    "boulder": "America/Denver",
    "sap": "Europe/Paris",
    "jeju": "Asia/Seoul",
}
SMALL_FLEETS = ("dundee", "boulder", "sap")
NEWCOMER_FLEETS = tuple(f"{name}-newcomers" for name in SMALL_FLEETS)
FLEET_NAMES = (*SMALL_FLEETS, *NEWCOMER_FLEETS)


def load_fleet(directory: Path, name: str) -> list[DemandSeries]:
    """Read the hourly series in `directory`/`name`.csv.gz, sorted by site."""
    timezone = TIMEZONES[name.removesuffix("-newcomers")]
    dataset = read_demand([directory / f"{name}.csv.gz"], timezone=timezone, resolution_minutes=60)
    return [dataset.series[site_id] for site_id in sorted(dataset.series)]


def load_weather(directory: Path, name: str) -> Weather | None:
    """Read the weather of the fleet `name`, if `directory` has any."""
    area = name.removesuffix("-newcomers")
    path = directory / f"{area}-weather.csv.gz"
    return read_weather(path, TIMEZONES[area]) if path.exists() else None


def get_scored_day_count(name: str) -> int:
    return 28 if name.endswith("-newcomers") else 112 if name == "jeju" else 56
