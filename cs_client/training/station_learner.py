"""One update from all of a station's sites. Uses no clock or socket.

A campaign trains on a cohort of at most `MAX_COHORT_SIZE` sites, and successive campaigns rotate
through all sites. A round's time and memory are therefore bounded for any number of sites.
"""

from collections.abc import Callable, Mapping

from chargefed.demand.day_grid import DAY_S
from chargefed.demand.series import DemandSeries
from chargefed.forecasting.round_types import SkippedRound, Task, TrainingResult
from chargefed.runtime.identifiers import SiteId
from cs_client.privacy.ledger_location import LedgerLocation
from cs_client.training.learner import Learner

MAX_COHORT_SIZE = 16

_MIN_SPAN_S = 4 * DAY_S  # a shorter series has fewer than MIN_TRAINING_ROWS rows


class StationLearner:
    def __init__(self, create_site_learner: Callable[[LedgerLocation], Learner]) -> None:
        self._create_site_learner = create_site_learner
        self._learners: dict[tuple[SiteId, LedgerLocation], Learner] = {}
        self._series_by_site: Mapping[SiteId, DemandSeries] = {}
        self._skipped_round_count = 0

    def train(
        self,
        task: Task,
        series_by_site: Mapping[SiteId, DemandSeries],
        ledger_locations: Mapping[SiteId, LedgerLocation],
    ) -> TrainingResult:
        """Run one round. Raises `TaskRefusedError` if `task` violates the privacy policy."""
        # Only the span selects a site, because differential privacy treats it as public.
        candidates = sorted(
            site_id
            for site_id, series in series_by_site.items()
            if series.end - series.start >= _MIN_SPAN_S and site_id in ledger_locations
        )
        cohort = select_cohort(candidates, task.campaign + self._skipped_round_count)
        learners = {}
        for site_id in cohort:
            key, series = (site_id, ledger_locations[site_id]), series_by_site[site_id]
            learner = self._learners.get(key) or self._create_site_learner(key[1])
            if key not in self._learners or series is not self._series_by_site[site_id]:
                learner.set_series(series)
            learners[key] = learner
        self._learners = learners
        self._series_by_site = {site_id: series_by_site[site_id] for site_id in cohort}
        if not learners:
            return SkippedRound(task.round)
        first_learner, *other_learners = learners.values()
        result = first_learner.train(task, *other_learners)
        if isinstance(result, SkippedRound):
            self._skipped_round_count += 1  # The next cohort may have data or allowance left.
        return result


def select_cohort(site_ids: list[SiteId], rotation: int) -> list[SiteId]:
    """Return the window of `MAX_COHORT_SIZE` sites with index `rotation`, in their given order."""
    start = rotation * MAX_COHORT_SIZE
    return [
        site_id
        for index, site_id in enumerate(site_ids)
        if (index - start) % len(site_ids) < MAX_COHORT_SIZE
    ]
