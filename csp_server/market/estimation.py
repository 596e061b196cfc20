"""The pool's summed cumulants for one day, with an estimate for each station that is absent.

A station's contribution is the first of these that exists:

1. its group's sum, or its individual forecast, for the day;
2. an individual station's forecast for the most similar earlier day;
3. if its whole group is absent, its share by size of the group's sum on the last same weekday;
4. the shape of the day's contributions, at its accepted size;
5. its share of its group's sum on the most similar earlier day;
6. the shape of all the above, at its accepted size.

A dequeued station always gets the pool's shape.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import date

import numpy as np
from numpy.typing import NDArray

from chargefed.forecasting.day_forecast import DayForecast
from chargefed.runtime.identifiers import StationId
from chargefed.runtime.market_calendar import MarketCalendar
from chargefed.secure_aggregation.cumulants import (
    CUMULANT_COUNT,
    MEAN,
    THIRD_CUMULANT,
    VARIANCE,
    Cumulants,
    scale_cumulants,
)
from csp_server.market.group_sums import SumLoader, SumScreen
from csp_server.market.individual_forecasts import compute_forecast_cumulants, select_forecasts
from csp_server.market.members import CAUSE_TEXTS, Basis, Cause, PoolMember, StationShare
from csp_server.market.plausibility import ForecastLoader
from csp_server.market.similar_days import list_history_days

ESTIMATE_WIDENING = 1.25  # of an estimate's standard deviation
AGGREGATED_NOTE = "the provider knows only the sum of its group"

_STATUS_FLAGS: dict[str, tuple[Basis, Cause]] = {
    "stale": ("stale", "stale-data"),
    "no-history": ("no-history", "no-history"),
}


@dataclass(frozen=True)
class PoolEstimate:
    cumulants: Cumulants  # before any correction
    estimated: NDArray[np.float64]  # the part of the mean that comes from estimates
    shares: tuple[StationShare, ...]
    site_count: int
    weekly_kwh: float
    list_digests: tuple[bytes, ...]  # of the sums that were used, those of earlier days included
    has_usable_forecast: bool  # if False, the values are zero and must not be bid
    has_fresh_input: bool  # whether a sum or a forecast for this very day was used

    @property
    def has_current_forecast(self) -> bool:
        return self.has_fresh_input and not all(share.is_estimated for share in self.shares)


@dataclass(frozen=True)
class _Contribution:
    cumulants: Cumulants
    is_fresh: bool = False  # from a sum or forecast for the day itself
    is_private: bool = False  # a share by size of a fresh sum, which is not the station's forecast
    note: str = ""

    @property
    def kwh(self) -> float:
        return float(self.cumulants[MEAN].sum())


def estimate_pool(
    day: date,
    calendar: MarketCalendar,
    members: Sequence[PoolMember],
    load_forecasts: ForecastLoader = lambda station_ids, days: (),
    load_sums: SumLoader = lambda day: (),
) -> PoolEstimate:
    """Members with mode `none` are not in the bid, and are ignored."""
    return _PoolEstimator(day, calendar, members, load_sums).estimate(load_forecasts)


class _PoolEstimator:
    def __init__(
        self,
        day: date,
        calendar: MarketCalendar,
        members: Sequence[PoolMember],
        load_sums: SumLoader,
    ) -> None:
        self._day, self._calendar = day, calendar
        self._members = {member.station_id: member for member in members if member.mode != "none"}
        self._screen = SumScreen(day, calendar, self._members, load_sums)
        self._contributions: dict[StationId, _Contribution] = {}
        self._forecasts: Mapping[StationId, DayForecast] = {}
        self._rejections: Mapping[StationId, str] = {}
        self._dequeued_kwh: dict[StationId, float] = {}
        self._list_digests: set[bytes] = set()
        self._zeros = np.zeros((CUMULANT_COUNT, len(calendar.list_interval_starts(day))))

    def estimate(self, load_forecasts: ForecastLoader) -> PoolEstimate:
        day, contributions = self._day, self._contributions
        history_days = list_history_days(day)
        self._add_sum_shares(self._members.values(), [day])
        summed_groups = {self._members[station_id].group_id for station_id in contributions}
        self._add_individual_forecasts(load_forecasts)
        self._add_sum_shares(
            [m for m in self._list_absent() if m.group_id not in summed_groups],
            [earlier for earlier in history_days if earlier.weekday() == day.weekday()],
        )
        has_fresh_input = any(contribution.is_fresh for contribution in contributions.values())
        if not has_fresh_input:
            self._add_sum_shares(self._list_absent(), history_days)
        has_usable_forecast = bool(contributions)
        self._add_pool_shape()

        shares = tuple(map(self._build_share, self._members.values()))
        regular, estimated = self._zeros.copy(), self._zeros.copy()
        for share in shares:
            target = estimated if share.is_estimated else regular
            target += contributions[share.name].cumulants
        estimated[VARIANCE] *= ESTIMATE_WIDENING**2
        estimated[THIRD_CUMULANT] *= ESTIMATE_WIDENING**3
        return PoolEstimate(
            cumulants=regular + estimated,
            estimated=estimated[MEAN],
            shares=shares,
            site_count=sum(max(1, member.site_count) for member in self._members.values()),
            weekly_kwh=sum(map(self._get_weekly_kwh, self._members)),
            list_digests=tuple(sorted(self._list_digests)),
            has_usable_forecast=has_usable_forecast,
            has_fresh_input=has_fresh_input,
        )

    def _list_absent(self) -> list[PoolMember]:
        """Return the members without a contribution whose earlier sums may be trusted."""
        return [
            member
            for station_id, member in self._members.items()
            if station_id not in self._contributions and not member.is_dequeued
        ]

    def _add_sum_shares(self, members: Iterable[PoolMember], source_days: Sequence[date]) -> None:
        """Give each of `members` its share of its sum on the first of `source_days` with one."""
        remaining_ids = {member.station_id for member in members}
        for source_day in source_days:
            if not remaining_ids:
                return
            sums, is_fresh = self._screen.get_accepted_sums(source_day), source_day == self._day
            note = "" if is_fresh else f"estimated from its group's sum for {source_day}"
            for station_id in sorted(remaining_ids & sums.keys()):
                accepted = sums[station_id]
                cumulants = scale_cumulants(accepted.cumulants, accepted.shares[station_id])
                self._contributions[station_id] = _Contribution(cumulants, is_fresh, is_fresh, note)
                self._list_digests.add(accepted.source.list_digest)
            remaining_ids -= sums.keys()

    def _add_individual_forecasts(self, load_forecasts: ForecastLoader) -> None:
        """A station that aggregates now may have forecasts from before it changed its setting."""
        unsummed = [m for key, m in self._members.items() if key not in self._contributions]
        self._forecasts, self._rejections = select_forecasts(self._day, unsummed, load_forecasts)
        vectors = compute_forecast_cumulants(
            self._forecasts, self._members, self._day, self._calendar
        )
        for station_id, cumulants in vectors.items():
            source_day = self._forecasts[station_id].day
            is_fresh = source_day == self._day
            note = "" if is_fresh else f"using its forecast for {source_day}"
            contribution = _Contribution(cumulants, is_fresh, note=note)
            if self._members[station_id].is_dequeued:
                self._dequeued_kwh[station_id] = contribution.kwh
            else:
                self._contributions[station_id] = contribution

    def _add_pool_shape(self) -> None:
        """Scale the peers' sum to the size of each member that has no contribution yet."""
        contributions = self._contributions
        absent_ids = [key for key in self._members if key not in contributions]
        peer_ids = [key for key, item in contributions.items() if item.is_fresh] or [*contributions]
        peer_kwh = np.array([contributions[key].kwh for key in peer_ids])
        if peer_kwh.sum() <= 0:
            note = "no other station has a forecast to estimate it from, so it counts as zero"
            contributions |= dict.fromkeys(absent_ids, _Contribution(self._zeros, note=note))
            return
        total = np.sum([contributions[key].cumulants for key in peer_ids], axis=0)
        peer_weekly_kwh = sum(map(self._get_weekly_kwh, peer_ids))
        median_kwh = float(np.median(peer_kwh))
        for station_id in absent_ids:
            if station_id in self._dequeued_kwh:
                kwh = np.clip(self._dequeued_kwh[station_id], peer_kwh.min(), peer_kwh.max())
                factor = kwh / peer_kwh.sum()
            elif (weekly_kwh := self._members[station_id].accepted_kwh) and peer_weekly_kwh > 0:
                factor = weekly_kwh / peer_weekly_kwh
            else:
                factor = median_kwh / peer_kwh.sum()
            contributions[station_id] = _Contribution(
                scale_cumulants(total, factor), note="estimated from the other stations"
            )

    def _get_weekly_kwh(self, station_id: StationId) -> float:
        """Return the accepted size, or seven times the day's energy if none was declared."""
        accepted_kwh = self._members[station_id].accepted_kwh
        return accepted_kwh or 7 * max(0, self._contributions[station_id].kwh)

    def _build_share(self, member: PoolMember) -> StationShare:
        station_id = member.station_id
        contribution = self._contributions[station_id]
        basis: Basis
        cause: Cause | None
        if contribution.is_fresh:
            is_private = contribution.is_private
            status = member.status if is_private else self._forecasts[station_id].status
            basis, cause = _STATUS_FLAGS.get(status, ("forecast", None))
        elif member.is_dequeued:
            basis, cause = "dequeued", "dequeued"
        elif station_id in self._rejections or station_id in self._screen.rejected_ids:
            basis, cause = "rejected", "implausible"
        else:
            basis, cause = "missing", member.absence
        notes = [CAUSE_TEXTS[cause].note if cause else "", contribution.note]
        if cause == "implausible":
            notes[0] = self._rejections.get(station_id, notes[0])
        elif cause == "offline" and member.mode == "individual":
            notes[0] = CAUSE_TEXTS["no-forecast"].note  # It could have sent one at any time.
        if contribution.is_private:
            notes.append(AGGREGATED_NOTE)
        if member.mode == "aggregate" and member.declared_kwh > member.accepted_kwh:
            notes.append(
                f"it declares {member.declared_kwh:,.0f} kWh a week, but counts as "
                f"{member.accepted_kwh:,.0f} kWh until `csp-server accept-size` accepts that"
            )
        kwh = None if contribution.is_private else contribution.kwh
        note = "; ".join(filter(None, notes))
        return StationShare(station_id, basis, kwh, note, cause, member.mode)
