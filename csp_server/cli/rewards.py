"""Commands for awards and their redemption."""

import json
from dataclasses import asdict
from enum import StrEnum
from functools import cache, partial
from typing import TYPE_CHECKING, Annotated, Any

import typer

from chargefed.runtime.identifiers import StationId
from csp_server.cli.admin import print_table
from csp_server.cli.arguments import AsJson, ProviderDirectory, StationName, open_provider_directory

if TYPE_CHECKING:
    from sqlalchemy import Connection

app = typer.Typer()


class Grouping(StrEnum):
    CAMPAIGN = "campaign"
    MONTH = "month"
    STATION = "station"
    REDEMPTION = "redemption"


_HEADINGS = {
    "station": "Station",
    "campaign": "Campaign",
    "settled_at": "Settled",
    "kwh": "Award (kWh)",
    "unscaled_kwh": "Before scaling (kWh)",
    "month": "Month",
    "awarded_kwh": "Awarded (kWh)",
    "redeemed_kwh": "Redeemed (kWh)",
    "balance_kwh": "Balance (kWh)",
    "reference": "Reference",
    "redeemed_at": "Redeemed",
}


@app.command("rewards")
def show_rewards(
    directory: ProviderDirectory,
    grouping: Annotated[
        Grouping | None,
        typer.Option("--by", help="Show only one table. With --json, the default is campaign."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show each station's award for each campaign, the totals by month, and the balances."""
    groupings = [grouping or Grouping.CAMPAIGN] if grouping or as_json else list(Grouping)
    with open_provider_directory(directory) as provider, provider.database.begin_read() as db:
        timezone = provider.get_timezone(db)
        tables = [rows for one in groupings if (rows := _list_rows(db, one, timezone))]
    if as_json:
        typer.echo(json.dumps(tables[0] if tables else []))
        return
    if not tables:
        is_redemption = grouping == Grouping.REDEMPTION
        empty_message = "No awards yet; they are settled when a campaign ends."
        typer.echo("No redemptions yet." if is_redemption else empty_message)
    for index, rows in enumerate(tables):
        if index:
            typer.echo()
        cells = ([_format_cell(key, value) for key, value in row.items()] for row in rows)
        print_table([_HEADINGS[key] for key in rows[0]], cells, "")


# Without this setting, a negative amount is reported as an unknown option.
@app.command("redeem", context_settings={"ignore_unknown_options": True})
def redeem_award(
    directory: ProviderDirectory,
    name: StationName,
    amount: Annotated[str, typer.Argument(metavar="KWH", help="The amount that was paid out.")],
    reference: Annotated[
        str,
        typer.Option("--reference", metavar="TEXT", help="Unique, such as a credit note's number."),
    ],
    is_reconciled: Annotated[
        bool,
        typer.Option("--reconciled", help="After a restore: you have checked the balance."),
    ] = False,
) -> None:
    """Record a payment from a station's balance. Repeating the command changes nothing."""
    from csp_server.admin import rewards

    kwh = rewards.parse_amount(amount)
    with open_provider_directory(directory) as provider:
        result = rewards.redeem_award(
            provider, StationId(name), kwh, reference, is_reconciled=is_reconciled
        )
    outcome = "Redeemed" if result.is_new else "Nothing changed: this reference already redeemed"
    typer.echo(
        f"{outcome} {kwh:,.3f} kWh for {name}. The balance is {result.balance_kwh:,.3f} kWh."
    )


def _list_rows(db: Connection, grouping: Grouping, timezone: str) -> list[dict[str, Any]]:
    from chargefed.runtime.local_time import format_local_time
    from csp_server.admin.rewards import list_month_totals
    from csp_server.storage import ledger

    format_time = cache(partial(format_local_time, zone=timezone))
    match grouping:
        case Grouping.CAMPAIGN:
            return [
                {
                    "station": station,
                    "campaign": campaign,
                    "settled_at": format_time(settled_at),
                    "kwh": kwh,
                    "unscaled_kwh": unscaled_kwh,
                }
                for station, campaign, settled_at, kwh, unscaled_kwh in ledger.list_award_rows(db)
            ]
        case Grouping.MONTH:
            return [asdict(total) for total in list_month_totals(db, timezone)]
        case Grouping.STATION:
            return [
                {
                    "station": balance.station,
                    "awarded_kwh": balance.awarded_kwh,
                    "redeemed_kwh": balance.redeemed_kwh,
                    "balance_kwh": balance.balance_kwh,
                }
                for balance in ledger.list_balances(db)
            ]
        case Grouping.REDEMPTION:
            return [
                {
                    "station": row.station,
                    "reference": row.reference,
                    "redeemed_at": format_time(row.redeemed_at),
                    "redeemed_kwh": row.kwh,
                }
                for row in ledger.list_redemption_rows(db)
            ]


def _format_cell(key: str, value: object) -> object:
    if value is None:
        return "-"
    # An operator redeems amounts from the balances, which therefore show every decimal.
    precision = 3 if key in ("balance_kwh", "redeemed_kwh") else 1
    return f"{value:.{precision}f}" if key.endswith("kwh") else value
