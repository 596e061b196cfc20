"""The `[sites.NAME]` tables of a station's settings: aliases, exclusion and declared closures."""

from datetime import date
from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from chargefed.demand.holidays import validate_region
from chargefed.demand.sites import normalize_site_name
from chargefed.runtime.documents import StrictModel

type Region = Annotated[str, AfterValidator(validate_region)]
type ClosureDate = Annotated[date, Field(ge=date(1990, 1, 1), le=date(2100, 12, 31))]


class Closure(StrictModel):
    """Local days, both included. Without `last_day`, the site is closed until further notice."""

    first_day: ClosureDate
    last_day: ClosureDate | None = None

    @model_validator(mode="after")
    def _validate_order(self) -> Self:
        if self.last_day and self.last_day < self.first_day:
            raise ValueError(f"last_day {self.last_day} is before first_day {self.first_day}")
        return self

    def includes_day(self, day: date) -> bool:
        return self.first_day <= day <= (self.last_day or date.max)


class SiteSettings(StrictModel):
    aliases: tuple[str, ...] = ()  # other names in the data whose rows belong to this site
    exclude: bool = False
    closures: tuple[Closure, ...] = ()
    region: Region | None = None  # overrides the station's


def _validate_unique_names(sites: dict[str, SiteSettings]) -> dict[str, SiteSettings]:
    table_by_key: dict[str, str] = {}
    for table_name, settings in sites.items():
        for name in (table_name, *settings.aliases):
            if not (key := normalize_site_name(name)):
                raise ValueError(f"the table {table_name!r} has an empty site name")
            if (other := table_by_key.setdefault(key, table_name)) != table_name:
                raise ValueError(
                    f"{name!r} belongs to both {other!r} and {table_name!r}; "
                    "a name or alias can be in one table only"
                )
    return sites


type SiteTables = Annotated[dict[str, SiteSettings], AfterValidator(_validate_unique_names)]
