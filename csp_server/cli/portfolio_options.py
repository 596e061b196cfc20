"""Options and warnings that the commands for bids and plans share."""

from datetime import date, datetime
from typing import TYPE_CHECKING, Annotated

import typer

from csp_server.cli.admin import print_warnings

if TYPE_CHECKING:
    from csp_server.market.settings import MarketSettings

Day = Annotated[
    datetime | None,
    typer.Option("--day", formats=["%Y-%m-%d"], metavar="DATE", help="For example 2026-01-15."),
]
ShortagePrice = Annotated[
    float | None,
    typer.Option(
        "--shortage-price", metavar="PRICE", help="Per MWh of shortage, above the day-ahead price."
    ),
]
SurplusPrice = Annotated[
    float | None,
    typer.Option(
        "--surplus-price", metavar="PRICE", help="Per MWh of surplus, below the day-ahead price."
    ),
]
MAX_PRINTED_WARNINGS = 10


def override_market_prices(
    market: MarketSettings, shortage: float | None, surplus: float | None
) -> MarketSettings:
    """Return `market` with `shortage` and `surplus` as its prices, where they are not None."""
    from pydantic import ValidationError

    from chargefed.runtime.errors import InputError

    overrides = {"shortage_per_mwh": shortage, "surplus_per_mwh": surplus}
    try:
        return market.model_validate(
            dict(market) | {key: value for key, value in overrides.items() if value is not None}
        )
    except ValidationError as error:
        raise InputError(
            "--shortage-price and --surplus-price are per MWh, relative to the day-ahead price, "
            "and must be more than 0 and at most 1,000,000"
        ) from error


def validate_day(day: datetime | None) -> date | None:
    if day and not 2000 <= day.year < 2200:
        raise typer.BadParameter(f"year {day.year} is outside 2000 to 2199", param_hint="--day")
    return day.date() if day else None


def print_first_warnings(warnings: list[str]) -> None:
    omitted_count = len(warnings) - MAX_PRINTED_WARNINGS
    print_warnings(warnings[:MAX_PRINTED_WARNINGS])
    if omitted_count > 0:
        print_warnings([f"and {omitted_count} more"])
