"""Simulated charging sites, generated session by session.

Each site has casual users and a changing population of regular drivers. Its demand level drifts,
and it has its own weekend and holiday factors. `with_anomalies` adds level shifts, outages, weekly
events and missing records; the first model is trained on thousands of such sites.
"""

from dataclasses import dataclass
from datetime import date, timedelta

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from chargefed.demand.day_grid import DAY_S, get_weekdays, to_day_number, to_wall_clock
from chargefed.demand.holidays import is_holiday, is_year_end
from chargefed.demand.series import DemandSeries
from chargefed.demand.weather import Weather
from chargefed.forecasting.simulated_weather import compute_demand_factors
from chargefed.runtime.identifiers import SiteId
from chargefed.runtime.local_time import get_local_timestamp

type Floats = NDArray[np.float64]
type Range = tuple[float, float]
type Sessions = Floats  # three rows: arrival in hours, kWh, and the fraction of rated power

_MONDAY, _FRIDAY, _SATURDAY, _SUNDAY = 0, 4, 5, 6
_WARMUP_DAYS = 7  # simulated before the series, so that it starts with sessions in progress


@dataclass(frozen=True)
class _SiteType:
    arrival_peaks: tuple[tuple[float, float], ...]  # (hour of day, standard deviation in hours)
    sessions_per_day: Range
    weekend_factor: Range
    regular_fraction: Range
    rated_kw: tuple[float, ...]
    session_kwh: Range
    dwell_hours: Range


# fmt: off
_SITE_TYPES = {
    "workplace": _SiteType(
        ((8.3, 0.8), (13, 1.2), (16, 2)), (1, 60), (0.005, 0.2), (0.4, 1),
        (3.6, 6.6, 7.2, 11, 22), (6, 28), (4, 9)),
    "rapid-hub": _SiteType(
        ((13, 3.5), (18, 3), (9, 2), (23, 3)), (2, 150), (0.7, 1.5), (0, 0.5),
        (22, 40, 50, 120), (7, 35), (0.4, 1)),
    "residential": _SiteType(
        ((18.5, 1.8), (21.5, 1.5), (12, 3)), (0.5, 25), (0.7, 1.3), (0.4, 1),
        (3.6, 7.2, 11), (7, 25), (8, 16)),
    "depot": _SiteType(
        ((16.5, 1.2), (12, 2), (20, 2)), (1, 40), (0.02, 0.9), (0.6, 1),
        (3.6, 7.2, 22, 50), (5, 45), (6, 20)),
    "car-park": _SiteType(
        ((10, 2), (13.5, 2.5), (18, 1.8), (8, 1)), (0.7, 25), (0.4, 1.5), (0, 0.7),
        (3.6, 6.2, 6.6, 7.2, 11), (5, 14), (1.5, 6)),
    "street": _SiteType(
        ((12.5, 3), (9, 1.5), (17.5, 2)), (0.7, 12), (0.5, 1.4), (0, 0.6),
        (6.2, 6.6, 7.2), (6, 13), (1.5, 4)),
}
# fmt: on


def simulate_fleet(
    sites: int,
    days: int,
    *,
    end: date,
    timezone: str,
    resolution_minutes: int,
    seed: int,
    with_anomalies: bool = False,
    weather: Weather | None = None,
) -> list[DemandSeries]:
    """Simulate `sites` series, each over the `days` whole local days before `end`.

    All sites respond alike to `weather`, which the first model was trained without.
    """
    first_day, step_s = end - timedelta(days=days), 60 * resolution_minutes
    start = get_local_timestamp(first_day, timezone)
    starts = np.arange(start, get_local_timestamp(end, timezone), step_s)
    day_numbers = np.arange(to_day_number(first_day) - _WARMUP_DAYS, to_day_number(end) + 1)
    cells = (to_wall_clock(starts, timezone) - day_numbers[0] * DAY_S) // step_s
    holidays = is_holiday(day_numbers, timezone)
    weather_factors = compute_demand_factors(weather, starts) if weather else 1.0

    def simulate_site(rng: Generator, site_type: _SiteType) -> Floats:
        simulator = _SiteSimulator(rng, site_type, day_numbers, holidays, with_anomalies)
        return simulator.simulate_demand(resolution_minutes / 60)

    fleet = []
    for index in range(sites):
        type_name, site_type = list(_SITE_TYPES.items())[index % len(_SITE_TYPES)]
        rng = np.random.default_rng([seed, index])
        kwh = simulate_site(rng, site_type)
        if with_anomalies and rng.random() < 0.3:  # A second site type behind the same meter.
            extra = simulate_site(rng, list(_SITE_TYPES.values())[rng.integers(len(_SITE_TYPES))])
            kwh += extra * rng.uniform(0.1, 1) * (kwh.mean() + 0.01) / (extra.mean() + 0.01)
        if with_anomalies:  # Days whose records are missing and read as zero.
            is_missing = rng.random(len(day_numbers)) < rng.uniform(-0.01, 0.01)
            kwh *= np.repeat(~is_missing, DAY_S // step_s)
        site_id = SiteId(f"{type_name}-{index + 1}")
        kwh = kwh[cells] * weather_factors
        fleet.append(
            DemandSeries(site_id, timezone, resolution_minutes, start, kwh, weather=weather)
        )
    return fleet


class _SiteSimulator:
    def __init__(
        self,
        rng: Generator,
        site_type: _SiteType,
        days: NDArray[np.int64],
        holidays: NDArray[np.bool_],
        with_anomalies: bool,
    ) -> None:
        self.rng, self.site_type, self.with_anomalies = rng, site_type, with_anomalies
        self.days, self.holidays, self.weekdays = days, holidays, get_weekdays(days)
        min_sessions, max_sessions = site_type.sessions_per_day
        self.sessions_per_day = self._sample_log_uniform(
            (min_sessions if with_anomalies else max_sessions / 5, max_sessions)
        )
        self.session_kwh = self._sample_log_uniform(site_type.session_kwh)
        hours, stds = np.array(site_type.arrival_peaks).T
        self.peak_hours = hours + rng.normal(0, 0.9, len(hours))
        if with_anomalies and rng.random() < 0.08:  # shift work, or a wrong time zone
            self.peak_hours += rng.uniform(-8, 8)
        self.peak_stds = stds * rng.lognormal(0, 0.3, len(hours))
        self.peak_probabilities = rng.dirichlet(5 / np.arange(1, len(hours) + 1) ** 1.3)
        self.uniform_arrival_fraction = self._sample_log_uniform((0.003, 0.15))

    def simulate_demand(self, step_hours: float) -> Floats:
        """Return kWh per interval in wall-clock time, with 24 hours in every day."""
        rng, site_type = self.rng, self.site_type
        daily_rates = self.sessions_per_day * self._sample_level() * self._sample_calendar_factors()
        regular_fraction = rng.uniform(*site_type.regular_fraction)
        sessions = [
            self._sample_regular_sessions(daily_rates * regular_fraction),
            self._sample_casual_sessions(daily_rates * (1 - regular_fraction)),
        ]
        for _ in range(rng.poisson(0.8) if self.with_anomalies else 0):
            sessions.append(self._sample_event_sessions(daily_rates))
        arrivals, kwh, power_fractions = all_sessions = np.hstack(sessions)
        if self.with_anomalies:
            arrival_days = (arrivals // 24).astype(int).clip(0, len(self.days) - 1)
            arrivals, kwh, power_fractions = all_sessions[:, ~self._sample_outages()[arrival_days]]
        rated_kw = rng.choice(site_type.rated_kw)
        durations = kwh / (rated_kw * power_fractions)
        if rng.random() < 0.3:  # The export has only dwell times, over which energy is spread.
            median_dwell = self._sample_log_uniform(site_type.dwell_hours)
            dwell_hours = median_dwell * rng.lognormal(0, rng.uniform(0.3, 1.3), len(kwh))
            if median_dwell > 6:  # Some Friday arrivals stay connected until Monday.
                is_friday = (self.weekdays[0] + arrivals // 24) % 7 == _FRIDAY
                dwell_hours += 48 * is_friday * (rng.random(len(kwh)) < rng.uniform(-0.5, 1))
            durations = np.maximum(durations, dwell_hours.clip(max=120))
        interval_count = round(24 * len(self.days) / step_hours)
        power_kw = _compute_power(arrivals, durations, kwh, step_hours, interval_count)
        if rng.random() < 0.6:  # The number of connectors limits the power.
            peak_kw = np.quantile(power_kw, rng.uniform(0.93, 1))
            power_kw = power_kw.clip(max=rated_kw * max(np.ceil(peak_kw / rated_kw), 1))
        return np.abs(np.round(power_kw * step_hours, 3))

    def _sample_log_uniform(self, bounds: Range) -> float:
        return float(np.exp(self.rng.uniform(*np.log(bounds))))

    def _sample_drift(self, correlation_days: float, std: float) -> Floats:
        """Sample daily Gaussian noise whose autocorrelation decays over `correlation_days`."""
        kernel = np.exp(-np.arange(int(4 * correlation_days) + 1) / correlation_days)
        noise = self.rng.normal(size=len(self.days) + len(kernel) - 1)
        return std * np.convolve(noise, kernel / np.linalg.norm(kernel), "valid")

    def _sample_level(self) -> Floats:
        rng, day_count = self.rng, len(self.days)
        log_level = self._sample_drift(
            self._sample_log_uniform((1, 6)), self._sample_log_uniform((0.02, 0.18))
        )
        max_slow_std = 0.4 if self.with_anomalies else 0.1
        log_level += self._sample_drift(60, self._sample_log_uniform((0.04, max_slow_std)))
        log_level += np.linspace(-0.5, 0.5, day_count) * day_count / 365 * rng.normal(0.25, 0.3)
        if self.with_anomalies:
            is_shift = rng.random(day_count) < self._sample_log_uniform((1 / 3000, 1 / 100))
            log_level += np.cumsum(is_shift * rng.normal(0, 0.6, day_count))
            for day in np.flatnonzero(rng.random(day_count) < 1 / 200):  # e.g. school holidays
                log_level[day : day + rng.integers(5, 28)] -= rng.uniform(0, 0.4)
        return np.exp((log_level - log_level.mean()).clip(-4, 1.5))

    def _sample_calendar_factors(self) -> Floats:
        rng = self.rng
        weekend = self._sample_log_uniform(self.site_type.weekend_factor)
        by_weekday = rng.lognormal(0, self._sample_log_uniform((0.03, 0.25)), 7)
        by_weekday[_FRIDAY] *= rng.uniform(0.75, 1.05) if weekend < 0.5 else rng.uniform(0.95, 1.15)
        by_weekday[_SATURDAY:] *= weekend * np.array([1.1, rng.uniform(0.6, 1.05)])
        factors = by_weekday[self.weekdays]
        # A site observes only some of the holidays.
        is_day_off = self.holidays & (rng.random(len(factors)) < rng.choice([0.5, 0.9, 1, 1]))
        factors[is_day_off] = by_weekday[_SUNDAY] * rng.uniform(0.6, 1.1)
        is_bridge_day = (np.roll(is_day_off, 1) & (self.weekdays == _FRIDAY)) | (
            np.roll(is_day_off, -1) & (self.weekdays == _MONDAY)
        )
        reduction = min(1, 0.3 + 0.6 * weekend) * rng.uniform(0.7, 1.2)
        return factors * np.where(is_year_end(self.days) | is_bridge_day, reduction, 1)

    def _sample_outages(self) -> NDArray[np.bool_]:
        rng, is_outage = self.rng, np.zeros(len(self.days), bool)
        is_start = rng.random(len(is_outage)) < self._sample_log_uniform((1 / 5000, 1 / 90))
        for day in np.flatnonzero(is_start):
            is_outage[day : day + int(rng.lognormal(1.5, 1.2)) + 1] = True
        return is_outage

    def _sample_arrival_hours(self, count: int) -> Floats:
        rng = self.rng
        peaks = rng.choice(len(self.peak_probabilities), count, p=self.peak_probabilities)
        hours = rng.normal(self.peak_hours[peaks], self.peak_stds[peaks])
        is_uniform = rng.random(count) < self.uniform_arrival_fraction
        return np.where(is_uniform, rng.uniform(0, 24, count), hours)

    def _sample_power_fractions(self, count: int) -> Floats:
        """Sample the fraction of the rated power that each of `count` vehicles draws."""
        is_slow = self.rng.random(count) < self.rng.uniform(0.1, 0.6)
        return np.where(is_slow, 0.52, 1) * self.rng.uniform(0.88, 1, count)

    def _sample_casual_sessions(self, daily_rates: Floats) -> Sessions:
        rng = self.rng
        days = np.repeat(np.arange(len(daily_rates)), rng.poisson(daily_rates))
        hours = self._sample_arrival_hours(len(days))
        # Morning arrivals are later on days off.
        is_day_off = (self.weekdays[days] >= _SATURDAY) | self.holidays[days]
        hours += is_day_off * rng.uniform(0, 0.5) * (14 - hours).clip(0, 7) * (hours > 4)
        shape = rng.uniform(1.5, 4)
        kwh = rng.gamma(shape, self.session_kwh / shape, len(days)) + 0.1
        return np.stack([24 * days + hours, kwh, self._sample_power_fractions(len(days))])

    def _sample_event_sessions(self, daily_rates: Floats) -> Sessions:
        """Sample a weekly event: on one to three weekdays, or on Friday and Saturday nights."""
        rng = self.rng
        at_night = rng.random() < 0.4
        event_weekdays = [_FRIDAY, _SATURDAY] if at_night else rng.choice(7, rng.integers(1, 4))
        event_rates = np.isin(self.weekdays, event_weekdays) * daily_rates * rng.uniform(0.05, 0.3)
        days = np.repeat(np.arange(len(event_rates)), rng.poisson(event_rates))
        mean_hour = rng.uniform(22, 27) if at_night else rng.uniform(6, 21)
        std_hours = self._sample_log_uniform((1.2, 2.5) if at_night else (0.3, 2))
        hours = rng.normal(mean_hour, std_hours, len(days))
        kwh = rng.gamma(3, self.session_kwh / 3, len(days)) + 0.1
        return np.stack([24 * days + hours, kwh, self._sample_power_fractions(len(days))])

    def _sample_regular_sessions(self, daily_rates: Floats) -> Sessions:
        rng, day_count = self.rng, len(daily_rates)
        visit_probability = rng.uniform(0.25, 0.8)
        mean_tenure_days = self._sample_log_uniform((25, 500))
        active_count = max(1, np.quantile(daily_rates, 0.8) / visit_probability)
        driver_count = int(active_count * (1 + day_count / mean_tenure_days)) + 1
        first_days = rng.uniform(-mean_tenure_days, day_count, (driver_count, 1))
        last_days = first_days + rng.uniform(0.3, 1.7, (driver_count, 1)) * mean_tenure_days
        weekday_factors = rng.gamma(self._sample_log_uniform((0.7, 10)), 1, (driver_count, 7))
        weekday_factors *= rng.gamma(3, 1 / 3, (driver_count, 1)) / weekday_factors.mean()
        is_active = (np.arange(day_count) >= first_days) & (np.arange(day_count) < last_days)
        probabilities = is_active * weekday_factors[:, self.weekdays] * daily_rates / active_count
        drivers, days = np.nonzero(rng.random(probabilities.shape) < probabilities)
        arrival_stds = self._sample_log_uniform((0.3, 2)) * rng.lognormal(0, 0.5, driver_count)
        hours = rng.normal(self._sample_arrival_hours(driver_count)[drivers], arrival_stds[drivers])
        mean_kwh = self.session_kwh * rng.lognormal(-0.1, 0.45, driver_count)
        kwh = mean_kwh[drivers] * rng.gamma(7, 1 / 7, len(days)) + 0.1
        power_fractions = self._sample_power_fractions(driver_count)[drivers]
        return np.stack([24 * days + hours, kwh, power_fractions])


def _compute_power(
    arrivals: Floats, durations: Floats, kwh: Floats, step_hours: float, interval_count: int
) -> Floats:
    """Return mean kW per interval, with each session's `kwh` spread evenly over its duration."""
    edges = (np.concatenate([arrivals, arrivals + durations]) / step_hours).clip(0, interval_count)
    changes_kw = np.concatenate([kwh / durations, -kwh / durations])
    indices, fractions = edges.astype(int), edges % 1
    increments = np.bincount(indices, changes_kw * (1 - fractions), interval_count + 2)
    increments = increments + np.bincount(indices + 1, changes_kw * fractions, interval_count + 2)
    return np.cumsum(increments)[:interval_count]
