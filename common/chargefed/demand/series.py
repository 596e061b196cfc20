"""One site's demand on a regular grid."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from chargefed.demand.weather import Weather
from chargefed.runtime.identifiers import SiteId


class Outage(NamedTuple):
    """A run of zeros masked as a meter outage. It was not detectable before `detected_at`."""

    start: int
    end: int
    detected_at: int


@dataclass(frozen=True)
class DemandSeries:
    """Energy per interval. NaN means unknown, not zero.

    The grid is regular in UTC and aligned to local midnight.
    """

    site_id: SiteId
    timezone: str
    resolution_minutes: int
    start: int  # seconds since 1970, UTC
    kwh: NDArray[np.float64]
    outages: tuple[Outage, ...] = ()
    weather: Weather | None = None  # past and forecast hours, so `until` does not truncate it
    region: str | None = None  # whose holidays apply; see `chargefed.demand.holidays`

    @property
    def step_s(self) -> int:
        return self.resolution_minutes * 60

    @property
    def end(self) -> int:
        return self.start + len(self.kwh) * self.step_s

    @property
    def starts(self) -> NDArray[np.int64]:
        return np.arange(self.start, self.end, self.step_s, dtype=np.int64)

    def until(self, instant: float) -> DemandSeries:
        """Return the intervals that end by `instant`, masking only outages detected by then."""
        kwh = self.kwh[: max(0, int(instant - self.start) // self.step_s)]
        for outage in self.outages:
            if outage.start < instant < outage.detected_at:
                kwh = kwh.copy()
                kwh[max(0, outage.start - self.start) // self.step_s :] = 0
        detected = tuple(outage for outage in self.outages if outage.detected_at <= instant)
        return replace(self, kwh=kwh, outages=detected)

    def get_kwh_at(self, starts: NDArray[np.int64]) -> NDArray[np.float64]:
        """Return the energy of the intervals that begin at `starts`; NaN outside the series."""
        index = (starts - self.start) // self.step_s
        inside = (index >= 0) & (index < len(self.kwh))
        values = np.full(starts.shape, np.nan)
        values[inside] = self.kwh[index[inside]]
        return values
