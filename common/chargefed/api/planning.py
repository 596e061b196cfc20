"""`chargefed.plan_site`."""

from collections.abc import Mapping, Sequence
from datetime import date
from functools import partial
from pathlib import Path
from typing import Any

import polars as pl
from pydantic import ValidationError

from chargefed.api.days import parse_day
from chargefed.api.demand import report_problems
from chargefed.api.frames import create_interval_frame
from chargefed.api.sources import FilePath, TableSource, open_as_paths
from chargefed.planning.file_planning import plan_from_files
from chargefed.planning.files import list_plan_warnings
from chargefed.planning.site import Site
from chargefed.planning.site_files import read_sites
from chargefed.runtime.errors import InputError, format_validation_error
from chargefed.runtime.identifiers import SiteId
from chargefed.tables.dates import DateOrder


def plan_site(
    forecast: TableSource,
    prices: TableSource,
    site: FilePath | Mapping[str, Any],
    *,
    day: date | str | None = None,
    date_order: DateOrder | None = None,
    area: str | None = None,
) -> pl.DataFrame:
    """Return the cheapest schedule of charging and battery, with the columns of `plan.csv`.

    `forecast` is the result of `forecast_demand` or a file like it, and `prices` are per MWh.
    `site` is a site file, a directory of them, or a mapping with a site file's keys. Every site of
    `forecast` that `site` describes is planned. Raises InputError for invalid input.
    """
    with (
        open_as_paths(forecast, "forecast") as (forecast_path,),
        open_as_paths(prices, "prices") as (price_path,),
    ):
        plans, warnings = plan_from_files(
            forecast_path, price_path, partial(_load_sites, site), parse_day(day), date_order, area
        )
    report_problems(warnings)
    report_problems(f"{p.site_id!r}: {text}" for p in plans for text in list_plan_warnings(p))
    # A column has one time zone, so all sites use that of the first.
    return pl.concat(
        create_interval_frame(plan.site_id, plan.starts, plans[0].timezone, plan.schedule.to_dict())
        for plan in plans
    )


def _load_sites(
    source: FilePath | Mapping[str, Any], site_ids: Sequence[SiteId]
) -> dict[SiteId, Site]:
    if not isinstance(source, Mapping):
        return read_sites(Path(source), site_ids)
    try:
        site = Site.model_validate(source)
    except ValidationError as error:
        raise InputError(f"site: {format_validation_error(error)}") from None
    if site.name and site.name not in site_ids:
        raise InputError(f"site has the name {site.name!r}, which is not in the forecast")
    return dict.fromkeys([SiteId(site.name)] if site.name else site_ids, site)
