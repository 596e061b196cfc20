"""`backup`, `restore` and `health`."""

from pathlib import Path
from typing import Annotated

import typer

from csp_server.cli.arguments import ProviderDirectory, open_provider_directory

app = typer.Typer()


@app.command("backup")
def create_backup(
    directory: ProviderDirectory,
    output_path: Annotated[
        Path, typer.Option("--out", metavar="FILE", help="A new file, outside DIR.")
    ],
) -> None:
    """Save the directory and the database in one file. The provider may keep running."""
    from csp_server.storage import backup

    _clean_up_on_sigterm()
    with open_provider_directory(directory) as provider:
        manifest = backup.create_backup(
            directory, provider.database, output_path, now=provider.clock.now()
        )
    typer.echo(
        f"Saved round {manifest.round_number} and {manifest.file_count} files in {output_path}."
    )
    typer.echo("It holds the provider's keys, unencrypted, but not the master key.")


@app.command("restore")
def restore_backup(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="Written by `backup`.")],
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty directory.")],
    database_url: Annotated[
        str | None,
        typer.Option(
            "--database",
            metavar="URL",
            envvar="CHARGEFED_DATABASE_URL",
            help="An empty PostgreSQL database, instead of SQLite in DIR.",
        ),
    ] = None,
) -> None:
    """Restore a provider from a backup, on SQLite or PostgreSQL."""
    from csp_server.storage import backup

    _clean_up_on_sigterm()
    manifest = backup.restore_backup(file, directory, database_url)
    taken_at = f"{manifest.taken_at:%Y-%m-%d %H:%M} UTC"
    typer.echo(f"Restored round {manifest.round_number}, as of {taken_at}, in {directory}.")
    typer.echo(
        "When it runs, it recovers later revocations and awards from the stations. "
        "Repeat any `invite`, `erase` and guard decision made since then."
    )


@app.command("health")
def probe_health(
    directory: ProviderDirectory,
    timeout_s: Annotated[int, typer.Option("--timeout", min=1, max=600, metavar="SECONDS")] = 3,
) -> None:
    """Exit with 0 if the provider on this machine is serving. A standby is not."""
    from csp_server.rpc.health import check_health

    typer.echo(f"Serving at {check_health(directory, timeout_s)}.")


def _clean_up_on_sigterm() -> None:
    """Raise KeyboardInterrupt on SIGTERM, so that staged copies of the keys are deleted."""
    import signal

    signal.signal(signal.SIGTERM, signal.default_int_handler)
