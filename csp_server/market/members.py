"""What the provider knows about a station in the pool, and why one is estimated."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from chargefed.protocol.market_messages import DataStatus, PlannedShift, SharingMode
from chargefed.runtime.identifiers import StationId
from chargefed.secure_aggregation.provider_state import Absence

type Basis = Literal["forecast", "stale", "no-history", "missing", "dequeued", "rejected"]
type Cause = (
    Absence | Literal["not-collected", "stale-data", "no-history", "implausible", "dequeued"]
)


class CauseText(NamedTuple):
    note: str
    advice: str  # empty if the operator has nothing to do


_CHECK_LOG = "Ask the owner to check the station's log and its connection."
CAUSE_TEXTS: dict[Cause, CauseText] = {
    "not-collected": CauseText("its forecast for this day has not been collected", ""),
    "offline": CauseText(
        "it was not connected", "Ask the owner whether cs-client runs and can reach this provider."
    ),
    "no-forecast": CauseText(
        "it has sent no forecast for this day",
        "Ask the owner to check the station's log for why it cannot forecast.",
    ),
    "stale-data": CauseText(
        "its forecast is based on stale data", "Ask the owner to check the data that they export."
    ),
    "no-history": CauseText(
        "it has no data yet", "Ask the owner to check the data that they export."
    ),
    "dequeued": CauseText(
        "its forecasts are not trusted", "Reinstate the station once the cause is fixed."
    ),
    "implausible": CauseText(
        "its group's sum is far from the members' sizes",
        "Check the declared sizes with `csp-server sizes`, and the station's site file.",
    ),
    "no-peers": CauseText(
        "no other member of its group took part",
        "A sum needs two stations. A single one needs `send_forecasts = true` under [privacy] in "
        "its settings.toml.",
    ),
    "list-too-short": CauseText(
        "its participant list was shorter than its privacy.min_group_size",
        "Enrol more stations, or ask the owner to lower privacy.min_group_size.",
    ),
    "no-reply": CauseText("it stopped answering during the aggregation", _CHECK_LOG),
    "invalid-reply": CauseText("it sent an invalid reply during the aggregation", _CHECK_LOG),
    "invalid-list": CauseText("it refused a valid participant list", _CHECK_LOG),
    "unknown-list": CauseText("it did not recognise its participant list", _CHECK_LOG),
    "not-aggregating": CauseText("it no longer takes part in aggregation", ""),
    "wrong-day": CauseText(
        "its clock was on another day", "Ask the owner to check the station's clock."
    ),
    "already-unmasked": CauseText("it had already contributed to another sum for this day", ""),
    "other-prices": CauseText("it planned on other prices than its group", _CHECK_LOG),
    "group-failed": CauseText("another member kept its group from completing the sum", ""),
}


@dataclass(frozen=True)
class PoolMember:
    """An enrolled station. The defaults describe one that has never sent a declaration."""

    station_id: StationId
    mode: SharingMode = "individual"
    site_count: int = 1
    declared_kwh: float = 0  # per week
    accepted_kwh: float = 0  # per week
    status: DataStatus = "ok"
    group_id: int | None = None
    is_dequeued: bool = False
    absence: Cause = "no-forecast"  # the cause if the day has neither its forecast nor its sum
    limit_kw: float | None = None  # the maximum supply in its site file
    planned_shift: PlannedShift | None = None


@dataclass(frozen=True)
class StationShare:
    """One station's part in the total. Any `basis` but `forecast` is an estimate."""

    name: StationId
    basis: Basis
    kwh: float | None  # None for a station in a group's sum
    note: str
    cause: Cause | None = None
    mode: SharingMode = "individual"
    is_resolved: bool = False  # whether `cause` has ceased to apply since the bid was frozen

    @property
    def is_estimated(self) -> bool:
        return self.basis != "forecast"

    @property
    def advice(self) -> str:
        return CAUSE_TEXTS[self.cause].advice if self.cause and not self.is_resolved else ""

    def to_dict(self) -> dict[str, str | float | bool | None]:
        """The keys are those of `stations` in the portfolio's JSON."""
        return {
            "name": self.name,
            "basis": self.basis,
            "kwh": self.kwh,
            "note": self.note,
            "cause": self.cause,
            "mode": self.mode,
            "resolved": self.is_resolved,
        }
