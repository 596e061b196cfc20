"""The contributions of groups, whose members' forecasts are known only as sums."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import date, timedelta

from chargefed.runtime.identifiers import StationId
from chargefed.runtime.market_calendar import MarketCalendar
from chargefed.secure_aggregation.cumulants import MEAN, Cumulants, scale_cumulants
from chargefed.secure_aggregation.provider_state import GroupSum
from csp_server.market.members import PoolMember
from csp_server.market.plausibility import is_sum_plausible, limit_spread
from csp_server.market.similar_days import align_intervals

type SumLoader = Callable[[date], Sequence[GroupSum]]

SIZE_TOLERANCE = 1.25  # A declaration can change between the sum and the freeze.


@dataclass(frozen=True)
class AcceptedSum:
    """A plausible sum, reduced to the members that the provider supplies at accepted sizes."""

    source: GroupSum
    cumulants: Cumulants  # aligned to the delivery day
    shares: Mapping[StationId, float]  # by size; they add up to 1


class SumScreen:
    """Accepts or rejects the sums of `day` and of earlier days, and loads each day once."""

    def __init__(
        self,
        day: date,
        calendar: MarketCalendar,
        members: Mapping[StationId, PoolMember],
        load_sums: SumLoader,
    ) -> None:
        self._day, self._calendar = day, calendar
        self._members, self._load_sums = members, load_sums
        self._accepted_by_day: dict[date, dict[StationId, AcceptedSum]] = {}
        self.rejected_ids: set[StationId] = set()  # the members of the rejected sums of `day`

    def get_accepted_sums(self, source_day: date) -> Mapping[StationId, AcceptedSum]:
        """Map each member of an accepted sum of `source_day` to that sum."""
        if source_day not in self._accepted_by_day:
            accepted = self._accepted_by_day[source_day] = {}
            for group_sum in self._load_sums(source_day):
                if result := self._screen_sum(group_sum):
                    accepted |= dict.fromkeys(result.shares, result)
                elif source_day == self._day:
                    self.rejected_ids.update(group_sum.weekly_kwh)
        return self._accepted_by_day[source_day]

    def _screen_sum(self, group_sum: GroupSum) -> AcceptedSum | None:
        advertised_kwh, calendar = group_sum.weekly_kwh, self._calendar
        accepted_kwh = {
            station_id: _limit_size(kwh, self._members[station_id].accepted_kwh)
            for station_id, kwh in advertised_kwh.items()
            if station_id in self._members
        }
        if not accepted_kwh:
            return None
        indices = align_intervals(
            (group_sum.day, group_sum.timezone),
            (self._day, calendar.timezone),
            calendar.resolution_minutes,
        )
        cumulants = group_sum.cumulants[:, indices]
        supplied_kwh = sum(advertised_kwh[station_id] for station_id in accepted_kwh)
        total_kwh, weekly_kwh = sum(advertised_kwh.values()), sum(accepted_kwh.values())
        if supplied_kwh < total_kwh:  # A member has been revoked or has left since.
            cumulants = scale_cumulants(cumulants, supplied_kwh / total_kwh)
        day_kwh = cumulants[MEAN].sum()
        if weekly_kwh < supplied_kwh and day_kwh > weekly_kwh / 7:
            # The lower bound keeps an inflated declaration from shrinking its peers' demand.
            factor = max(weekly_kwh / supplied_kwh, weekly_kwh / 7 / day_kwh)
            if not is_sum_plausible(cumulants, supplied_kwh, len(advertised_kwh)):
                return None
            cumulants = scale_cumulants(cumulants, factor)

        reference_kwh = self._get_reference_kwh(accepted_kwh) if group_sum.day == self._day else 0
        if not is_sum_plausible(cumulants, weekly_kwh, len(advertised_kwh), reference_kwh):
            return None
        cumulants = limit_spread(cumulants, weekly_kwh, len(advertised_kwh))
        shares = {
            station_id: kwh / weekly_kwh if weekly_kwh else 1 / len(accepted_kwh)
            for station_id, kwh in accepted_kwh.items()
        }
        return AcceptedSum(group_sum, cumulants, shares)

    def _get_reference_kwh(self, station_ids: Mapping[StationId, float]) -> float:
        last_week = self.get_accepted_sums(self._day - timedelta(days=7))
        return sum(
            last_week[station_id].shares[station_id] * last_week[station_id].cumulants[MEAN].sum()
            for station_id in station_ids
            if station_id in last_week
        )


def _limit_size(advertised_kwh: float, accepted_kwh: float) -> float:
    return advertised_kwh if advertised_kwh <= SIZE_TOLERANCE * accepted_kwh else accepted_kwh
