"""`csp-server demo`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from chargefed.demand.flags import with_read_flags

if TYPE_CHECKING:
    from chargefed.demand.options import ReadOptions

app = typer.Typer()


@app.command("demo")
@with_read_flags
def run_demo_command(
    options: ReadOptions,
    data: Annotated[
        list[Path] | None,
        typer.Option(
            "--data",
            metavar="FILE",
            description="An export or a directory of them, instead of simulated sites. Repeatable.",
        ),
    ] = None,
    timezone: Annotated[
        str | None,
        typer.Option(
            "--timezone", metavar="ZONE", description="The sites' zone; needed with --data."
        ),
    ] = None,
    output_directory: Annotated[
        Path,
        typer.Option("--out", metavar="DIR", description="Directory for the report and tables."),
    ] = Path("demo-output"),
    exit_after: Annotated[
        bool,
        typer.Option("--exit", description="Stop after the report; do not open the dashboard."),
    ] = False,
) -> None:
    """Run a real provider and six stations on this machine. One of them is a poisoner."""
    from chargefed.runtime.clock import load_clock
    from chargefed.runtime.errors import InputError

    if data and not timezone:
        raise InputError("--data needs --timezone, such as Europe/London")

    from csp_server.simulation.demo import run_demo

    run_demo(
        data or [],
        timezone or "Europe/Berlin",
        options,
        output_directory,
        load_clock(),
        exit_after=exit_after,
    )
