"""`cs-client backup`, `cs-client restore` and `cs-client discard`."""

from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer()

StationDirectory = Annotated[Path, typer.Argument(metavar="DIR", help="The station's directory.")]
BackupFile = Annotated[Path, typer.Argument(metavar="FILE", help="The backup, a ZIP file.")]


@app.command("backup")
def create_backup(directory: StationDirectory, output_file: BackupFile) -> None:
    """Save a station's history, keys, models and ledgers. The station may be running."""
    from chargefed.runtime.clock import load_clock
    from cs_client.sites.history.maintenance import back_up_station
    from cs_client.storage.station_store import StationStore

    file_count = back_up_station(StationStore(directory), output_file, load_clock().now())
    typer.echo(f"saved {file_count:,} files in {output_file}, which holds the station's keys")


@app.command("restore")
def restore_backup(
    backup_file: BackupFile,
    directory: StationDirectory,
    is_final: Annotated[
        bool,
        typer.Option(
            "--final",
            help="The station has not run since the backup, so its privacy ledgers are complete.",
        ),
    ] = False,
) -> None:
    """Restore a station into a new directory, or add missing history to a stopped station."""
    from chargefed.runtime.clock import load_clock
    from cs_client.sites.history.maintenance import restore_station
    from cs_client.storage.station_store import StationStore

    store = StationStore(directory)
    typer.echo(restore_station(backup_file, store, load_clock().now(), is_final=is_final))


@app.command("discard")
def discard_rows(
    directory: StationDirectory,
    file: Annotated[
        Path, typer.Argument(metavar="EXPORT", help="As `inspect --station` lists it.")
    ],
) -> None:
    """Remove from a stopped station's history the rows that it read from one export."""
    from chargefed.runtime.clock import load_clock
    from cs_client.sites.history.maintenance import discard_file_rows
    from cs_client.storage.station_store import StationStore

    typer.echo(discard_file_rows(StationStore(directory), file, load_clock().now()))
