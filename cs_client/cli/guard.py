"""`cs-client guard`: train the intrusion detector on a file, and scan files with it."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from chargefed.runtime.command import create_command_group

if TYPE_CHECKING:
    from cs_client.guard.offline import FlowSummary

app = typer.Typer()
guard = create_command_group(
    "Detect intrusions in traffic logs. The guard only reads logs and alerts."
)
app.add_typer(guard, name="guard")

DirectoryArgument = Annotated[Path, typer.Argument(metavar="DIR", help="The station's directory.")]
FileArgument = Annotated[
    Path,
    typer.Argument(
        metavar="FILE",
        help="A flow table, an OCPP-J message log, NFStream CSV, Suricata EVE or Zeek conn.log.",
    ),
]
TimezoneOption = Annotated[
    str, typer.Option("--timezone", metavar="ZONE", help="For OCPP log times without an offset.")
]


@guard.command("train")
def train_guard(
    station_directory: DirectoryArgument,
    input_path: FileArgument,
    all_benign: Annotated[
        bool, typer.Option("--all-benign", help="Treat a table without labels as benign traffic.")
    ] = False,
    timezone: TimezoneOption = "UTC",
) -> None:
    """Train on the benign traffic and any labelled attacks in FILE.

    A table has a `label` column, where `normal` is benign. A log is treated as benign.
    """
    from chargefed.runtime.local_time import find_zone
    from cs_client.guard.offline import train_file

    summary = train_file(
        station_directory, input_path, all_benign=all_benign, zone=find_zone(timezone)
    )
    _print_summary("Trained on", summary)
    for signature in summary.signatures:
        typer.echo(f"Signature for {signature.attack}: {signature.rule}")


@guard.command("scan")
def scan_traffic(
    station_directory: DirectoryArgument,
    input_path: FileArgument,
    output_path: Annotated[
        Path, typer.Option("--out", metavar="FILE", help="CSV with one row per flow.")
    ],
    alerts_path: Annotated[
        Path | None,
        typer.Option("--alerts", metavar="FILE", help="Also write grouped alerts as EVE JSON."),
    ] = None,
    timezone: TimezoneOption = "UTC",
) -> None:
    """Give each flow in FILE a verdict and a score. A score above 1 is an alert."""
    from chargefed.runtime.clock import load_clock
    from chargefed.runtime.local_time import find_zone
    from cs_client.guard.offline import scan_file

    summary = scan_file(
        station_directory,
        input_path,
        output_path,
        alerts_path=alerts_path,
        zone=find_zone(timezone),
        clock=load_clock(),
    )
    _print_summary("Scanned", summary)


def _print_summary(action: str, summary: FlowSummary) -> None:
    for note in summary.notes:
        typer.echo(f"note: {note}", err=True)
    counts = ", ".join(f"{count:,} {name}" for name, count in summary.counts.items())
    typer.echo(f"{action} {sum(summary.counts.values()):,} {summary.schema} flows: {counts}")
