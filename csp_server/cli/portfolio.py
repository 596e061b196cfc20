"""Commands that show the bid, and the sizes that it is checked against."""

import json
from pathlib import Path
from typing import Annotated

import typer

from chargefed.runtime.identifiers import StationId
from csp_server.cli.admin import print_table
from csp_server.cli.arguments import AsJson, ProviderDirectory, StationName, open_provider_directory
from csp_server.cli.portfolio_options import (
    Day,
    ShortagePrice,
    SurplusPrice,
    override_market_prices,
    print_first_warnings,
    validate_day,
)

app = typer.Typer()


@app.command("portfolio")
def print_portfolio(
    directory: ProviderDirectory,
    day: Day = None,
    shortage_price: ShortagePrice = None,
    surplus_price: SurplusPrice = None,
    unit: Annotated[
        str | None, typer.Option("--unit", metavar="kWh|MW", help="MW is the mean power.")
    ] = None,
    lot: Annotated[
        float | None,
        typer.Option("--lot", metavar="SIZE", help="Round the bid to multiples of SIZE units."),
    ] = None,
    output_path: Annotated[
        Path | None,
        typer.Option("--out", metavar="FILE", help="Write to FILE, not to standard output."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="JSON, with each station.")] = False,
) -> None:
    """Print tomorrow's total demand and the bid, as CSV in kWh per interval."""
    from chargefed.runtime.errors import ChargefedError
    from chargefed.runtime.files import write_result
    from csp_server.admin.portfolio_freezing import freeze_due_days
    from csp_server.admin.portfolio_service import explain_missing_bid, load_portfolio
    from csp_server.market import portfolio_table
    from csp_server.market.tradable import parse_trade_unit

    trade_unit, delivery_day = parse_trade_unit("kWh" if unit is None else unit), validate_day(day)
    with open_provider_directory(directory) as provider:
        market = None
        if (shortage_price, surplus_price) != (None, None):
            market = override_market_prices(provider.settings.market, shortage_price, surplus_price)
        freeze_due_days(provider)
        with provider.database.begin_read() as db:
            portfolio = load_portfolio(provider, db, delivery_day, market)
    print_first_warnings(
        [
            f"{share.name} is estimated ({share.basis}): {share.note}"
            for share in portfolio.shares
            if share.is_estimated
        ]
    )
    if not portfolio.has_usable_forecast:
        raise ChargefedError(explain_missing_bid(portfolio))
    if as_json:
        text = portfolio_table.format_portfolio_json(portfolio, trade_unit, lot)
    else:
        text = portfolio_table.format_portfolio_csv(portfolio, trade_unit, lot)
    if output_path:
        write_result(output_path, text)
    else:
        typer.echo(text, nl=False)
    typer.echo(portfolio_table.format_portfolio_summary(portfolio, trade_unit, lot), err=True)


@app.command("sizes")
def print_sizes(directory: ProviderDirectory, as_json: AsJson = False) -> None:
    """List each station's declared weekly energy, and how much of it is bought for."""
    from csp_server.storage.declarations import list_declarations

    with open_provider_directory(directory) as provider, provider.database.begin_read() as db:
        rows = [
            {
                "name": station_id,
                "mode": stored.declaration.mode,
                "group": stored.group_id,
                "sites": stored.declaration.site_count,
                "declared_kwh": stored.declaration.weekly_kwh,
                "accepted_kwh": stored.size.accepted_kwh,
                "pending": stored.is_size_pending,
            }
            for station_id, stored in list_declarations(db).items()
        ]
    if as_json:
        typer.echo(json.dumps(rows, indent=2))
        return
    print_table(
        ["Station", "Shares", "Group", "Sites", "Declared kWh/week", "Accepted kWh/week", "Note"],
        [
            [
                str(row["name"]),
                str(row["mode"]),
                "" if row["group"] is None else str(row["group"]),
                str(row["sites"]),
                f"{row['declared_kwh']:,.0f}",
                f"{row['accepted_kwh']:,.0f}",
                "waits for accept-size" if row["pending"] else "",
            ]
            for row in rows
        ],
        "No station has declared a size.",
    )


@app.command("accept-size")
def accept_declared_size(directory: ProviderDirectory, name: StationName) -> None:
    """Buy for the weekly energy that a station declares now."""
    from csp_server.admin.sizes import accept_size

    with open_provider_directory(directory) as provider:
        weekly_kwh = accept_size(provider, StationId(name), "operator")
    typer.echo(f"{name} now counts as {weekly_kwh:,.0f} kWh a week.")
