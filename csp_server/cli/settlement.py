"""Commands for the settlement of bids against the meter."""

import json
from typing import Annotated, Any

import typer

from csp_server.cli.admin import escape_text, print_table, print_warnings
from csp_server.cli.arguments import AsJson, ProviderDirectory, open_provider_directory

app = typer.Typer()

_COLUMNS = {
    "bid_kwh": "Bid",
    "position_kwh": "Position",
    "meter_kwh": "Meter",
    "shortage_kwh": "Shortage",
    "surplus_kwh": "Surplus",
    "cost": "Cost",
    "baseline_cost": "Baseline cost",
}


@app.command("settlement")
def show_settlement(
    directory: ProviderDirectory,
    month: Annotated[
        str | None, typer.Option("--month", metavar="YYYY-MM", help="Default: the current month.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Settle a month's bids against the files in meter/, imbalance/, positions/ and prices/."""
    from csp_server.admin import settlement_service
    from csp_server.admin.settlement_import import import_settlement_files

    first_day = None if month is None else settlement_service.parse_month(month)
    with open_provider_directory(directory) as provider:
        problems = import_settlement_files(provider)
        with provider.database.begin_read() as db:
            today = provider.get_market_calendar(db).get_day(provider.clock.now())
            report = settlement_service.load_month(provider, db, first_day or today.replace(day=1))
    if as_json:
        typer.echo(json.dumps(report.values | {"refused_files": problems}))
    else:
        _print_month(report.values)
    print_warnings(f"not used: {problem}" for problem in problems)


@app.command("imports")
def list_imports(
    directory: ProviderDirectory,
    withdrawn_path: Annotated[
        str | None,
        typer.Option(
            "--withdraw", metavar="PATH", help="Delete a listed file and all values that it gave."
        ),
    ] = None,
) -> None:
    """List the settlement files that were imported or refused, the last imported first."""
    from chargefed.runtime.local_time import format_local_time
    from csp_server.admin import settlement_import
    from csp_server.storage.settlement import list_imported_files

    with open_provider_directory(directory) as provider:
        if withdrawn_path is not None:
            settlement_import.withdraw_file(provider, withdrawn_path)
            typer.echo(f"{withdrawn_path} is withdrawn, and its days are settled without it.")
            return
        settlement_import.import_settlement_files(provider)
        with provider.database.begin_read() as db:
            files, timezone = list_imported_files(db), provider.get_timezone(db)

    def format_time(timestamp: int | None) -> str:
        return "-" if timestamp is None else format_local_time(timestamp, timezone)

    rows = [
        (
            file.path,
            "refused" if file.error else "imported",
            format_time(file.first_start),
            format_time(file.last_end),
            escape_text(file.error or file.warning or ""),
        )
        for file in files.values()
    ]
    empty_message = "No files yet; put them in meter/, imbalance/, positions/ or prices/."
    print_table(["File", "State", "From", "To", "Note"], rows, empty_message)


def _print_month(values: dict[str, Any]) -> None:
    days, total, currency = values["days"], values["total"], values["currency"]
    if not days:
        typer.echo(f"No bid, position or meter total for {values['month']}.")
        return

    def format_cells(row: dict[str, Any]) -> list[str]:
        return [
            "-" if row[key] is None else f"{row[key]:z.{1 if key.endswith('kwh') else 2}f}"
            for key in _COLUMNS
        ]

    typer.echo(f"Settlement for {values['month']} in {values['timezone']}, in kWh and {currency}.")
    rows = [[day["day"], day["state"], *format_cells(day), "; ".join(day["notes"])] for day in days]
    settled = f"{total['settled_days']} of {total['days']}"
    rows.append(["Settled", settled, *format_cells(total), ""])
    print_table(["Day", "State", *_COLUMNS.values(), "Notes"], rows, "")
    if total["compared_days"]:
        typer.echo(
            f"On {total['compared_days']} days, imbalance cost {total['compared_cost']:z,.2f} "
            f"{currency}, against {total['baseline_cost']:z,.2f} {currency} for the baseline, "
            "which bids from the meter's recent days."
        )
    typer.echo(values["pricing_note"])
    print_warnings(values["warnings"])
