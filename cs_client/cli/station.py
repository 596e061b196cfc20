"""`cs-client run` and `cs-client leave`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from chargefed.demand.flags import with_read_flags

if TYPE_CHECKING:
    from chargefed.demand.options import ReadOptions

app = typer.Typer()

StationDirectory = Annotated[Path, typer.Argument(metavar="DIR", help="The station's directory.")]
DataPaths = Annotated[
    list[Path] | None,
    typer.Option("--data", metavar="PATH", help="An export, or a directory of them. Repeatable."),
]
Timezone = Annotated[
    str | None,
    typer.Option("--timezone", metavar="ZONE", help="The sites' zone, such as Europe/London."),
]
WeatherFile = Annotated[
    Path | None,
    typer.Option(
        "--weather", metavar="FILE", help="start with temperature_c, precipitation_mm or wind_ms."
    ),
]
SiteNames = Annotated[
    list[str] | None,
    typer.Option("--site", metavar="NAME", help="Use only this site of the data. Repeatable."),
]


@app.command("run")
@with_read_flags
def start_station(
    directory: StationDirectory,
    options: ReadOptions,
    data: DataPaths = None,
    timezone: Timezone = None,
    invitation: Annotated[
        Path | None,
        typer.Option("--invitation", metavar="FILE", help="From the provider; needed once."),
    ] = None,
    sites: SiteNames = None,
    weather_file: WeatherFile = None,
    server: Annotated[
        str | None,
        typer.Option("--server", metavar="HOST:PORT", help="Overrides the invitation's address."),
    ] = None,
    traffic_log: Annotated[
        Path | None,
        typer.Option(
            "--traffic-log", metavar="FILE", help="A traffic log for the guard to follow."
        ),
    ] = None,
    learning_hours: Annotated[
        float | None,
        typer.Option(
            "--learning-hours",
            metavar="H",
            help="The guard's initial learning period. By default a week.",
        ),
    ] = None,
    forget: Annotated[
        bool, typer.Option("--forget", help="Discard the stored options, and use only these.")
    ] = False,
) -> None:
    """Enrol, train and forecast every site until stopped. Options are stored for later runs."""
    from chargefed.runtime.clock import load_clock
    from chargefed.runtime.logs import configure_logs
    from cs_client.station import run_station
    from cs_client.storage.station_store import StationStore

    store = StationStore(directory)
    run_options = store.merge_options(
        forget=forget,
        data=data and tuple(path.absolute() for path in data),
        timezone=timezone,
        invitation=invitation and invitation.absolute(),
        sites=sites and tuple(sites),
        weather_file=weather_file and weather_file.absolute(),
        server=server,
        traffic_log=traffic_log and traffic_log.absolute(),
        learning_hours=learning_hours,
        read_options=options if options != type(options)() else None,
    )
    configure_logs()
    run_station(store, run_options, load_clock())


@app.command("leave")
def leave_federation(directory: StationDirectory) -> None:
    """Stop the station, and have the provider revoke it. Rejoining needs a new invitation."""
    import structlog

    from chargefed.runtime.clock import load_clock
    from cs_client.station import leave_federation
    from cs_client.storage.station_store import StationStore

    structlog.configure(logger_factory=structlog.ReturnLoggerFactory())
    station_id = leave_federation(StationStore(directory), load_clock())
    typer.echo(
        f"{station_id} has left the federation. Its data, models and reward statement stay in "
        f"{directory}.\nThe provider's operator can remove its records with `csp-server erase`."
    )
