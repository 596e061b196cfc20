"""`cs-client statement`."""

from pathlib import Path
from typing import Annotated

import typer

from cs_client.cli.output import print_warnings
from cs_client.cli.station import SiteNames, StationDirectory

app = typer.Typer()


@app.command("statement")
def show_statement(
    directory: StationDirectory,
    site_names: SiteNames = None,
    html_file: Annotated[
        Path | None,
        typer.Option("--out", metavar="FILE", help="Also write it as one HTML file with plots."),
    ] = None,
    sent_file: Annotated[
        Path | None,
        typer.Option("--sent", metavar="FILE", help="Also write every record sent, as CSV."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show each site's forecast and accuracy, the trust, the awards and every message sent."""
    from chargefed.runtime.clock import load_clock
    from chargefed.runtime.files import write_result
    from cs_client.reporting import statement_formats as formats
    from cs_client.reporting.statement import build_statement
    from cs_client.storage.station_store import StationStore

    store = StationStore(directory)
    statement = build_statement(store, int(load_clock().now()), site_names or [])
    if html_file:
        # The plots reveal the sites' demand.
        write_result(html_file, formats.format_html(statement), secret=True)
    if sent_file:
        write_result(sent_file, formats.format_sent_csv(store.open_sent_log().read_records()))
    typer.echo(
        formats.format_json(statement) if as_json else formats.format_text(statement), nl=False
    )
    print_warnings(statement.problems)
