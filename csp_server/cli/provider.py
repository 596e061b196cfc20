"""`init`, `invite` and `run`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from chargefed.demand.flags import with_read_flags
from chargefed.protocol.network import DEFAULT_PORT
from chargefed.runtime.identifiers import StationId
from csp_server.cli.arguments import ProviderDirectory, open_provider_directory

if TYPE_CHECKING:
    from chargefed.demand.options import ReadOptions

app = typer.Typer()

AuthorityDirectory = Annotated[
    Path | None,
    typer.Option(
        "--authority", metavar="PATH", help="The master key's directory. Default: DIR-authority."
    ),
]


@app.command("init")
@with_read_flags
def create_federation(
    directory: ProviderDirectory,
    options: ReadOptions,
    host: Annotated[
        str, typer.Option("--host", metavar="HOST", help="The host that stations connect to.")
    ],
    port: Annotated[
        int,
        typer.Option("--port", metavar="N", help="N+1 is for enrolment, and N+2 the dashboard."),
    ] = DEFAULT_PORT,
    history_paths: Annotated[
        list[Path] | None,
        typer.Option(
            "--history", metavar="FILE", help="Charging data for the first model. Repeatable."
        ),
    ] = None,
    authority_directory: AuthorityDirectory = None,
    timezone: Annotated[
        str | None,
        typer.Option("--timezone", metavar="ZONE", help="Of the market day, and of --history."),
    ] = None,
    resolution_minutes: Annotated[
        int, typer.Option("--resolution", metavar="MINUTES", help="Of all forecasts: 15, 30 or 60.")
    ] = 15,
    database_url: Annotated[
        str | None,
        typer.Option("--database", metavar="URL", help="PostgreSQL, instead of SQLite in DIR."),
    ] = None,
) -> None:
    """Create a federation: its keys, its database and its first model."""
    from pydantic import ValidationError
    from rich.console import Console

    from chargefed.runtime.clock import load_clock
    from chargefed.runtime.errors import InputError, format_validation_error
    from chargefed.runtime.local_time import RESOLUTIONS_MINUTES
    from csp_server.admin import provision
    from csp_server.federation.policy import DEFAULT_BUDGET_SHARE, Policy
    from csp_server.settings import Settings

    authority_directory = authority_directory or provision.get_default_authority_directory(
        directory
    )
    provision.require_unused_directories(directory, authority_directory)
    if resolution_minutes not in RESOLUTIONS_MINUTES:
        raise InputError(f"--resolution must be 15, 30 or 60, not {resolution_minutes}")
    try:
        settings = Settings(
            host=host,
            port=port,
            timezone=timezone,
            database_url=database_url,
            federation=Policy(budget_share=DEFAULT_BUDGET_SHARE),
        )
    except ValidationError as error:
        raise InputError(format_validation_error(error)) from error
    series = []
    if history_paths:
        from chargefed.demand.reading import read_demand

        if not timezone:
            typer.echo("warning: no --timezone, so --history is read as UTC", err=True)
        dataset = read_demand(
            history_paths,
            timezone=timezone or "UTC",
            resolution_minutes=resolution_minutes,
            options=options,
        )
        if not (series := list(dataset.series.values())):
            raise InputError("--history holds no usable row; `cs-client inspect` shows why")
    with Console(stderr=True).status("Preparing the first model"):
        provision.create_federation_from_history(
            directory, authority_directory, settings, resolution_minutes, series, load_clock()
        )
    typer.echo(f"Created a federation in {directory}. Next, invite its stations.")
    typer.echo(
        f"Only `invite` needs the master key in {authority_directory}: keep it off the server."
    )


@app.command("invite")
def invite_stations(
    directory: ProviderDirectory,
    names: Annotated[list[str], typer.Argument(metavar="NAME...", help="The stations' names.")],
    output_directory: Annotated[
        Path, typer.Option("--out", metavar="PATH", help="The directory for NAME.invitation.")
    ],
    authority_directory: AuthorityDirectory = None,
) -> None:
    """Write one-time invitations. Inviting an existing name replaces its credentials."""
    from csp_server.admin import provision
    from csp_server.storage import registry

    station_ids = [StationId(name) for name in names]
    with open_provider_directory(directory) as provider:
        authority_directory = authority_directory or provision.get_default_authority_directory(
            directory
        )
        for path in provision.invite_stations(
            provider, authority_directory, station_ids, output_directory
        ):
            typer.echo(path)
        with provider.database.begin_read() as db:
            registrations = registry.list_registrations(db)
    for name in (name for name in station_ids if registrations[name].identity):
        typer.echo(f"note: {name} stays enrolled until its new invitation is used", err=True)


@app.command("run")
def serve_federation(
    directory: ProviderDirectory,
    min_stations: Annotated[
        int | None,
        typer.Option(
            "--min-stations", min=1, metavar="N", help="Required for a round. Default: 2."
        ),
    ] = None,
    rounds: Annotated[
        int | None,
        typer.Option(
            "--rounds", min=1, metavar="N", help="Run one campaign of N rounds, and then exit."
        ),
    ] = None,
) -> None:
    """Serve the federation: train, collect forecasts, and retrain on schedule."""
    from chargefed.runtime.logs import configure_logs
    from csp_server.service import run_provider

    configure_logs()
    run_provider(directory, min_stations=min_stations, rounds=rounds)
