"""Measure what later forecasts reveal about one site's demand in a past hour.

    python benchmarks/forecast_privacy.py FLEET_DIRECTORY

The attacker sees the noisy sum of a participant list's cumulants on every day. It regresses a
site's forecast error in one hour on all three cumulants from a week before to three weeks after,
and is trained on the other fleets. The result is the share of that error's variance which it
explains, less the share that a control explains without the later forecasts. The attacker is given
each site's best scale factor, and the better of two training targets.

A crafted model is sent to the attacked site alone. It adds that site's latest errors to its mean
and to its spread, each until the loss has risen by the tolerance of the station's model selection.
It is applied to the first model's outputs, so it does not even cost the network a neuron.

The days are those before the fleet's scored days. The exit status is 1 if a target is missed.
"""

import argparse
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from public_fleets import TIMEZONES, get_scored_day_count, load_fleet

from chargefed.demand.day_grid import DayGrid, get_day_slots, to_day_number
from chargefed.demand.series import DemandSeries
from chargefed.forecasting.day_forecast import QUANTILE_LEVELS
from chargefed.forecasting.first_model import load_shipped_weights
from chargefed.forecasting.history_window import ISSUE_HOUR
from chargefed.forecasting.model import SiteModel
from chargefed.forecasting.selection import TOLERANCE
from chargefed.runtime.local_time import get_local_day
from chargefed.secure_aggregation.cumulants import Array, Cumulants, compute_site_cumulants
from chargefed.secure_aggregation.noise import add_noise, compute_noise_ratio
from cs_client.privacy.noise import SeededNoise
from csp_server.market.correction_statistics import smooth_profiles

MAX_RECOVERED, MIN_RECOVERED_INDIVIDUALLY = 0.02, 0.1
LIST_SIZES = (2, 3, 4, 5, 6, 8, 10, 12, 16)
DAY_COUNT, DAYS_BEFORE, DAYS_AFTER = 220, 7, 21
DOMINANT_SHARE = 2 / 3

_MAX_UNKNOWN_FRACTION = 0.05
_RIDGE_PENALTY = 1e-4
_AMPLITUDES = np.linspace(0, 0.5, 101)
_HALF_DAYS = (slice(0, ISSUE_HOUR), slice(ISSUE_HOUR, 24))  # they enter forecasts a day apart


@dataclass(frozen=True)
class Site:
    """Arrays by day and hour."""

    errors: Array  # of the first model's mean
    cumulants: Cumulants
    crafted_cumulants: Cumulants
    size_kwh: float


@dataclass(frozen=True)
class Observation:
    """What the provider sees of one list, and what it tries to recover."""

    features: Array  # (days, hours, channels, DAYS_BEFORE + 1 + DAYS_AFTER)
    errors: Array  # (days, hours, 2): the attacked site's, and the whole list's
    size_share: float


def forecast_sites(fleet: Sequence[DemandSeries], skipped_days: int, day_count: int) -> list[Site]:
    """Forecast `day_count` days of each site that has data, ending `skipped_days` early."""
    model = SiteModel.from_shared_weights(load_shipped_weights(), 0)
    end = get_local_day(max(series.end for series in fleet), fleet[0].timezone)
    days = [end - timedelta(days=skipped_days + age) for age in range(day_count, 0, -1)]
    sites = []
    for series in fleet:
        kwh = DayGrid.from_series(series).get_rows(np.array([to_day_number(d) for d in days]))
        if np.isnan(kwh).mean() > _MAX_UNKNOWN_FRACTION:
            continue
        mean, deciles = np.zeros(kwh.shape), np.zeros((*kwh.shape, len(QUANTILE_LEVELS)))
        for row, day in enumerate(days):
            forecast, slots = (
                model.forecast_day(series, day, series.end),
                get_day_slots(day, series),
            )
            mean[row, slots], deciles[row, slots] = forecast.mean, forecast.quantiles
        errors = np.nan_to_num(kwh - mean)
        crafted = compute_site_cumulants(*craft_forecasts(mean, deciles, errors))
        sites.append(Site(errors, compute_site_cumulants(mean, deciles), crafted, mean.sum()))
    return sites


def craft_forecasts(mean: Array, deciles: Array, errors: Array) -> tuple[Array, Array]:
    """Add the latest errors at the largest amplitudes within `TOLERANCE`."""
    latest = np.zeros_like(errors)
    for age, hours in enumerate(_HALF_DAYS, 1):
        latest[age:, hours] = errors[:-age, hours]
    latest = smooth_profiles(latest, 0.8)  # as the network's input is
    kwh = mean + errors

    def compute_pinball_loss(quantiles: Array) -> float:
        residuals = kwh[..., None] - quantiles
        return (np.abs(residuals) + (2 * QUANTILE_LEVELS - 1) * residuals).mean()

    def select_strongest(candidates: list[Array], losses: list[float]) -> Array:
        passing = np.flatnonzero(np.array(losses) <= (1 + TOLERANCE) * losses[0])
        return candidates[passing[-1]]

    means = [(mean + amplitude * latest).clip(min=0) for amplitude in _AMPLITUDES]
    tilt = latest[..., None] * (QUANTILE_LEVELS > 0.7) * (QUANTILE_LEVELS - 0.7) / 0.2
    spreads = [np.sort((deciles + amplitude * tilt).clip(min=0)) for amplitude in _AMPLITUDES]
    return (
        select_strongest(means, [((kwh - candidate) ** 2).mean() for candidate in means]),
        select_strongest(spreads, list(map(compute_pinball_loss, spreads))),
    )


def observe_list(
    members: Sequence[Site], *, crafted: bool, noise: SeededNoise | None
) -> Observation:
    """Sum the cumulants of `members`, whose first is the attacked site."""
    sizes = np.array([site.size_kwh for site in members])
    total = np.zeros_like(members[0].cumulants)
    for index, (site, share) in enumerate(zip(members, sizes / sizes.sum(), strict=True)):
        cumulants = site.crafted_cumulants if crafted and not index else site.cumulants
        if noise:
            cumulants = add_noise(
                cumulants, list_size=len(members), size_share=share, noise_source=noise
            )
        total += cumulants
    variance = total[1].clip(min=0)
    scale = np.sqrt(variance.mean(axis=0))
    scale += 0.2 * scale.mean()
    mean, deviation, skew = (
        row / scale for row in (total[0], np.sqrt(variance), np.cbrt(total[2]))
    )
    for channel in (mean, deviation, skew):
        for weekday in range(7):
            channel[weekday::7] -= channel[weekday::7].mean(axis=0)
    # The smoothed channels let the attacker average the noise over adjacent hours.
    smoothed = smooth_profiles(mean, 1), smooth_profiles(mean, 3), smooth_profiles(deviation, 1.5)
    channels = np.stack([mean, deviation, skew, *smoothed], axis=-1, dtype=np.float32)
    errors = np.stack([members[0].errors, sum(site.errors for site in members)], axis=-1)
    return Observation(
        sliding_window_view(channels, DAYS_BEFORE + 1 + DAYS_AFTER, axis=0),
        (errors / scale[:, None])[DAYS_BEFORE:-DAYS_AFTER].astype(np.float32),
        sizes[0] / sizes.sum(),
    )


def compute_explained_shares(
    observations: Mapping[str, Sequence[Observation]], day_count: int
) -> dict[str, Array]:
    """Return, by fleet, (lists, targets) shares explained from the window's first `day_count`."""

    def get_design(observation: Observation, hours: slice) -> tuple[Array, Array]:
        errors = observation.errors[:, hours].reshape(-1, 2)
        return observation.features[:, hours, :, :day_count].reshape(len(errors), -1), errors

    def compute_moments(fleet: Sequence[Observation], hours: slice) -> Array:
        """Return the Gram matrix of the features, followed by their products with the errors."""
        designs = (get_design(observation, hours) for observation in fleet)
        return sum(np.hstack([x.T @ x, x.T @ y]) / len(x) for x, y in designs) / len(fleet)

    moments = {
        name: np.array([compute_moments(fleet, hours) for hours in _HALF_DAYS], np.float64)
        for name, fleet in observations.items()
    }
    shares = {}
    for name, fleet in observations.items():
        training = sum(values for other, values in moments.items() if other != name)
        penalty = _RIDGE_PENALTY * np.eye(training.shape[1])
        weights = np.linalg.solve(training[..., :-2] + penalty, training[..., -2:])
        correlations = []
        for observation in fleet:
            designs = [get_design(observation, hours) for hours in _HALF_DAYS]
            predictions = np.vstack(
                [x @ w.astype(np.float32) for (x, _), w in zip(designs, weights, strict=True)]
            )
            errors = np.concatenate([y[:, 0] for _, y in designs])
            correlations.append(np.corrcoef(errors, predictions.T)[0, 1:])
        shares[name] = np.nan_to_num(correlations).clip(min=0) ** 2
    return shares


def run_attack(
    fleets: Mapping[str, Sequence[Site]],
    list_size: int,
    *,
    crafted: bool = False,
    noisy: bool = True,
    seed: int = 0,
) -> dict[str, tuple[Array, Array]]:
    """Attack each site in a random list. Return its recovered share and size share, by fleet.

    A fleet smaller than `list_size` only trains the attacker.
    """
    generator, noise = np.random.default_rng(seed), SeededNoise(seed) if noisy else None
    observations = {}
    for name, sites in fleets.items():
        observations[name] = []
        for index, site in enumerate(sites):
            peers = generator.permutation(np.delete(np.arange(len(sites)), index))[: list_size - 1]
            members = [site, *(sites[peer] for peer in peers)]
            observations[name].append(observe_list(members, crafted=crafted, noise=noise))
    attack = compute_explained_shares(observations, DAYS_BEFORE + 1 + DAYS_AFTER)
    control = compute_explained_shares(observations, DAYS_BEFORE + 1)
    results = {}
    for name, sites in fleets.items():
        if len(sites) >= list_size:
            recovered = attack[name] - control[name]
            best = recovered[:, np.median(recovered, axis=0).argmax()]
            results[name] = best, np.array([each.size_share for each in observations[name]])
    return results


def report_attacks(fleets: Mapping[str, Sequence[Site]], seeds: Sequence[int]) -> bool:
    """Print a Markdown table of medians over sites and `seeds`; return whether the targets hold."""
    print("| List | Noise | No noise | Honest | Crafted | Worst fleet | Dominant | Worst site |")
    print("|---" * 8 + "|")
    holds = True
    for list_size in (1, *LIST_SIZES):
        noisy = list_size > 1
        clean = [run_attack(fleets, list_size, noisy=False, seed=seeds[0])]
        honest, crafted = (
            [run_attack(fleets, list_size, crafted=crafted, noisy=noisy, seed=s) for s in seeds]
            for crafted in (False, True)
        )
        medians = [np.median(_select(runs)[0]) for runs in (clean, honest, crafted)]
        worst_fleet = max(
            np.median(_select(runs, name)[0]) for runs in (honest, crafted) for name in runs[0]
        )
        recovered, size_shares = _select(crafted)
        dominant = recovered[size_shares > DOMINANT_SHARE]
        cells = [
            f"{compute_noise_ratio(list_size, 0):.2f}" if noisy else "none",
            *(f"{value:.3f}" for value in (*medians, worst_fleet)),
            f"{np.median(dominant):.3f}" if noisy and len(dominant) else "",
            f"{max(recovered.max(), _select(honest)[0].max()):.3f}",
        ]
        print(f"| {list_size} | {' | '.join(cells)} |", flush=True)
        holds &= worst_fleet <= MAX_RECOVERED if noisy else medians[0] >= MIN_RECOVERED_INDIVIDUALLY
    return holds


def _select(runs: Sequence[Mapping[str, tuple[Array, Array]]], fleet: str | None = None) -> Array:
    """Concatenate the results of `runs` for `fleet`, or for all fleets."""
    return np.hstack([run[name] for run in runs for name in run if fleet in (None, name)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("directory", type=Path, help="with NAME.csv.gz for each public fleet")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments = parser.parse_args()
    fleets = {
        name: forecast_sites(
            load_fleet(arguments.directory, name), get_scored_day_count(name), DAY_COUNT
        )
        for name in TIMEZONES
    }
    raise SystemExit(0 if report_attacks(fleets, arguments.seeds) else 1)


if __name__ == "__main__":
    main()
