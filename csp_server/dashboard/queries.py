"""Query parameters and pagination."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from csp_server.market.tradable import MAX_LOT, MIN_LOT, TradeUnit, parse_trade_unit

PAGE_ROWS = 50


def _validate_text(text: str) -> str:
    if not text.strip().isprintable():
        raise ValueError("must not contain control characters")
    return text.strip()


Text = Annotated[str, Field(max_length=200), AfterValidator(_validate_text)]


@dataclass(frozen=True)
class Listing[Row]:
    rows: Sequence[Row]
    page: int
    more: bool
    total: int | None  # None where counting would mean reading a whole log


class Query(BaseModel):
    model_config = ConfigDict(frozen=True)

    q: Text = ""
    show: Text = ""
    sort: Literal["name", "state", "trust", "reward_kwh"] = "name"
    page: int = Field(default=1, ge=1, le=1_000_000)
    rows: int = Field(default=PAGE_ROWS, ge=1, le=10_000)
    day: date | None = Field(default=None, ge=date(2000, 1, 1), le=date(2200, 1, 1))
    month: Text = ""
    unit: Annotated[TradeUnit, BeforeValidator(parse_trade_unit)] = "kWh"
    lot: float | None = Field(default=None, ge=MIN_LOT, le=MAX_LOT)

    @property
    def offset(self) -> int:
        return (self.page - 1) * self.rows

    def matches(self, *texts: str) -> bool:
        """Return whether each word of the search occurs in one of `texts`, ignoring case."""
        words = self.q.casefold().split()
        return all(any(word in text.casefold() for text in texts) for word in words)

    def paginate[Row](self, rows: Sequence[Row]) -> Listing[Row]:
        end = self.offset + self.rows
        return Listing(rows[self.offset : end], self.page, len(rows) > end, len(rows))

    def paginate_prefetched[Row](self, rows: Sequence[Row]) -> Listing[Row]:
        """Paginate `rows` that were read from `offset` with a limit of one more than a page."""
        return Listing(rows[: self.rows], self.page, len(rows) > self.rows, None)
