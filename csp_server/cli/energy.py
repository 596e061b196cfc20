"""The command that turns forecasts into site plans."""

from datetime import date
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from csp_server.cli.arguments import open_provider_directory
from csp_server.cli.portfolio_options import Day, print_first_warnings, validate_day

if TYPE_CHECKING:
    from chargefed.planning.plan import Plan
    from chargefed.tables.dates import DateOrder

app = typer.Typer()


@app.command("plan")
def write_site_plans(
    output_directory: Annotated[
        Path, typer.Option("--out", metavar="DIR", help="The output directory.")
    ],
    forecast_path: Annotated[
        Path | None,
        typer.Option("--forecast", metavar="FILE", help="site,start,mean,q10...q90 in kWh."),
    ] = None,
    price_path: Annotated[
        Path | None,
        typer.Option("--prices", metavar="FILE", help="A price file, or a directory of them."),
    ] = None,
    site_path: Annotated[
        Path | None,
        typer.Option("--site", metavar="FILE", help="A site file, or a directory of SITE.toml."),
    ] = None,
    provider_directory: Annotated[
        Path | None,
        typer.Option(
            "--federation", metavar="DIR", help="Collect the plans of this provider's stations."
        ),
    ] = None,
    day: Day = None,
    date_order: Annotated[
        Literal["day-first", "month-first", "year-first"] | None,
        typer.Option("--date-order", help="How to read dates such as 01/02/2026."),
    ] = None,
    area: Annotated[
        str | None,
        typer.Option("--area", help="The price area, such as DE-LU, if the file has several."),
    ] = None,
) -> None:
    """Schedule each site's charging and battery at the lowest cost, with OCPP profiles."""
    from chargefed.planning.files import list_plan_warnings, summarise_plans, write_plans
    from chargefed.runtime.errors import InputError
    from chargefed.runtime.files import write_result

    if forecast_path and price_path and site_path and not provider_directory:
        plans, warnings = _plan_from_files(
            forecast_path, price_path, site_path, validate_day(day), date_order, area
        )
    elif provider_directory and not (forecast_path or price_path or site_path):
        plans, warnings = _plan_from_federation(provider_directory, validate_day(day))
    else:
        raise InputError("give either --forecast, --prices and --site, or --federation")

    from chargefed.rendering.plan_page import render_plan_page

    write_result(output_directory / "plan.html", render_plan_page(plans))
    write_plans(output_directory, plans)
    print_first_warnings(
        warnings
        + [f"{plan.site_id}: {warning}" for plan in plans for warning in list_plan_warnings(plan)]
    )
    totals, charge_note = summarise_plans(plans), ""
    if totals["demand_charge"] + totals["unmanaged_demand_charge"] >= 0.005:
        charge_note = (
            f"Of the cost, {totals['demand_charge']:,.2f} (unmanaged "
            f"{totals['unmanaged_demand_charge']:,.2f}) is demand charge, paid once a month.\n"
        )
    typer.echo(
        f"Planned {totals['demand_kwh']:,.1f} kWh at {len(plans)} site{'s' * (len(plans) > 1)}: "
        f"cost {totals['cost']:,.2f} (unmanaged {totals['unmanaged_cost']:,.2f}), "
        f"peak {totals['peak_kw']:,.1f} kW (unmanaged {totals['unmanaged_peak_kw']:,.1f}), "
        f"shortfall {totals['shortfall_kwh']:,.1f} kWh.\n"
        f"{charge_note}Wrote the plan to {output_directory}"
    )


def _plan_from_files(
    forecast_path: Path,
    price_path: Path,
    site_path: Path,
    day: date | None,
    date_order: DateOrder | None,
    area: str | None,
) -> tuple[list[Plan], list[str]]:
    from chargefed.planning.file_planning import plan_from_files
    from chargefed.planning.site_files import read_sites

    load_sites = partial(read_sites, site_path)
    return plan_from_files(forecast_path, price_path, load_sites, day, date_order, area)


def _plan_from_federation(directory: Path, day: date | None) -> tuple[list[Plan], list[str]]:
    from chargefed.runtime.errors import InputError
    from csp_server.admin.planning import collect_plans

    with open_provider_directory(directory) as provider, provider.database.begin_read() as db:
        day = day or provider.get_market_calendar(db).get_delivery_day(provider.clock.now())
        plans, warnings = collect_plans(provider, db, day)
    if not plans:
        print_first_warnings(warnings)
        raise InputError(
            f"nothing to plan for {day}: a station needs send_forecasts = true, a forecast for "
            f"that day, a site file such as {directory}/sites/NAME.toml, and the day's prices"
        )
    return plans, warnings
