"""The JSON messages that relay planning inputs to a station, and report its plans back."""

import hashlib
from collections.abc import Sequence
from itertools import pairwise
from typing import Annotated, Self

import numpy as np
from pydantic import AfterValidator, Field, model_validator

from chargefed.planning.prices import Prices
from chargefed.planning.site import Site
from chargefed.protocol.codec import MAX_TIMESTAMP, sanitize_text
from chargefed.protocol.handler import Message
from chargefed.protocol.market_messages import DeliveryDay, JsonMessage
from chargefed.protocol.service_pb2 import PLANNING_STATUS, PRICES, SITE_FILES
from chargefed.runtime.documents import StrictModel

MAX_PRICE_PERIODS = 20_000
MAX_PLANNED_SITES = 2000
MAX_PROBLEMS = 50
MAX_PROBLEM_LENGTH = 600

Problem = Annotated[str, AfterValidator(lambda text: sanitize_text(text, MAX_PROBLEM_LENGTH))]
type Price = Annotated[float, Field(ge=-1e10, le=1e10)]


class PriceRun(StrictModel):
    """Consecutive periods of equal length."""

    start: int = Field(gt=0, lt=MAX_TIMESTAMP)
    step_s: int = Field(gt=0, lt=MAX_TIMESTAMP)
    per_mwh: tuple[Price, ...] = Field(min_length=1)

    @property
    def end(self) -> int:
        return self.start + self.step_s * len(self.per_mwh)


class PriceRelay(JsonMessage):
    """The recent and the coming day-ahead prices. Every station gets the same message."""

    kind = PRICES

    runs: tuple[PriceRun, ...] = ()
    problems: tuple[Problem, ...] = Field(default=(), max_length=MAX_PROBLEMS)

    @model_validator(mode="after")
    def _validate_runs(self) -> Self:
        if any(first.end > second.start for first, second in pairwise(self.runs)):
            raise ValueError("runs must be sorted and must not overlap")
        if (count := sum(len(run.per_mwh) for run in self.runs)) > MAX_PRICE_PERIODS:
            raise ValueError(f"expected at most {MAX_PRICE_PERIODS} prices, got {count}")
        return self

    @classmethod
    def from_prices(cls, prices: Prices | None, problems: Sequence[str] = ()) -> Self:
        runs = []
        if prices is not None:
            steps = prices.ends - prices.starts
            breaks = (prices.starts[1:] != prices.ends[:-1]) | (np.diff(steps) != 0)
            for rows in np.split(np.arange(len(steps)), np.flatnonzero(breaks) + 1):
                start, step_s = int(prices.starts[rows[0]]), int(steps[rows[0]])
                per_mwh = tuple(prices.per_mwh[rows].tolist())
                runs.append(PriceRun(start=start, step_s=step_s, per_mwh=per_mwh))
        return cls(runs=tuple(runs), problems=tuple(problems[:MAX_PROBLEMS]))

    def to_prices(self) -> Prices | None:
        if not self.runs:
            return None
        edges = [run.start + run.step_s * np.arange(len(run.per_mwh) + 1) for run in self.runs]
        return Prices(
            "the provider's price data",
            np.concatenate([run_edges[:-1] for run_edges in edges]),
            np.concatenate([run_edges[1:] for run_edges in edges]),
            np.concatenate([run.per_mwh for run in self.runs]),
        )

    def compute_digest(self) -> bytes:
        return hashlib.sha256(self.model_dump_json(include={"runs"}).encode()).digest()


class SiteFileRelay(JsonMessage):
    """The provider's site files for one station, by the name of the station or of its site."""

    kind = SITE_FILES

    sites: dict[str, Site] = Field(default={}, max_length=MAX_PLANNED_SITES)
    errors: dict[str, Problem] = Field(default={}, max_length=MAX_PLANNED_SITES)

    def to_message(self) -> Message:
        # A charger inherits the profile settings that it does not set, so defaults stay unset.
        return Message(self.kind, self.model_dump_json(exclude_unset=True).encode())


class PlanningStatus(JsonMessage):
    """Follows a station's PLAN messages. A stored plan that it does not list is withdrawn."""

    kind = PLANNING_STATUS

    site_ids_by_day: dict[
        DeliveryDay, Annotated[list[str], Field(max_length=MAX_PLANNED_SITES)]
    ] = Field(min_length=1, max_length=2)
    has_several_sites: bool
    problems: tuple[Problem, ...] = Field(max_length=MAX_PROBLEMS)


def compute_site_digest(site: Site) -> bytes:
    return hashlib.sha256(site.model_dump_json().encode()).digest()
