"""Forecast accuracy on the public fleets, against the baselines' recorded scores.

    python benchmarks/accuracy.py ../shared/data/fleets [--ablations] [--earlier] [--fleet NAME]...
    python benchmarks/accuracy.py ../shared/data/fleets --fleet jeju-newcomers [--weather MODE]
    python benchmarks/accuracy.py --speed [--sites 500]

A fleet named *-newcomers is scored on its new sites over the last 28 days, jeju on all sites over
the last 112, and any other over the last 56. `--earlier` first removes those days: choose settings
there. The weather is observed; `--weather degraded` imitates a forecast's errors.
"""

import argparse
import json
import os
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import date
from pathlib import Path

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import numpy as np
from baselines import run_fedavg, run_ifca
from public_fleets import FLEET_NAMES, get_scored_day_count, load_fleet, load_weather

from chargefed.demand.series import DemandSeries
from chargefed.demand.weather import HOUR_S, PRECIPITATION, TEMPERATURE, Weather
from chargefed.forecasting.features import Examples
from chargefed.forecasting.first_model import load_shipped_weights
from chargefed.forecasting.fitting import fit_weights
from chargefed.forecasting.metrics import Score, score_forecasts
from chargefed.forecasting.model import ForecastInput, SiteModel, compute_issue_time
from chargefed.forecasting.network import LAYOUT
from chargefed.forecasting.network_gradients import compute_mean_gradient
from chargefed.forecasting.round_types import (
    SkippedRound,
    Task,
    TrainingResult,
    Update,
    Weights,
    quantize_delta,
)
from chargefed.forecasting.simulated import simulate_fleet
from cs_client.privacy.noise import SeededNoise
from cs_client.privacy.policy import UNPROTECTED, PrivacyPolicy
from cs_client.training.learner import Learner
from csp_server.federation.first_model import prepare_first_model
from csp_server.federation.policy import Policy
from csp_server.federation.update_scoring import ReferenceEvaluator
from csp_server.simulation.backtest import (
    METHODS,
    BacktestSettings,
    run_backtest,
    select_scored_days,
)
from csp_server.simulation.campaign import run_campaign

SGD_RATE, ADAM_RATE = 0.05, 1e-3


def degrade_weather(weather: Weather, seed: int) -> Weather:
    """Shift each day by 3 hours and 1.5 °C (standard deviations), and miss 1 wet day in 5."""
    generator, day_count = np.random.default_rng(seed), len(weather.values) // 24 + 1
    days = np.arange(len(weather.values)) // 24
    shifts_s = HOUR_S * generator.normal(0, 3, day_count).round().astype(int)
    values = weather.get_values_at(weather.starts + shifts_s[days])
    values[:, TEMPERATURE] += generator.normal(0, 1.5, day_count)[days]
    values[:, PRECIPITATION] *= (generator.random(day_count) > 0.2)[days]
    return Weather(weather.start, values)


class Fleet:
    def __init__(self, directory: Path, name: str, earlier: bool, weather_mode: str) -> None:
        weather = None if weather_mode == "none" else load_weather(directory, name)
        if weather and weather_mode == "degraded":
            weather = degrade_weather(weather, seed=0)
        self.name, self.days = name, get_scored_day_count(name)
        self.series = [replace(series, weather=weather) for series in load_fleet(directory, name)]
        newcomers = name.endswith("-newcomers")
        self.scored = {s.site_id for s in self.series if not newcomers or len(s.kwh) <= 35 * 24}
        if earlier:
            self.series = [series.until(series.end - self.days * 86_400) for series in self.series]


def print_accuracy_table(fleets: Sequence[Fleet], baseline_scores: dict | None, seed: int) -> None:
    print(
        format_row(
            "Fleet",
            *METHODS,
            "best baseline",
            "ratio",
            "against alone",
            "miss_80",
            "bias",
            "CPU s",
            "wall s",
        )
    )
    ratios = []
    for fleet in fleets:
        cpu, wall = time.process_time(), time.perf_counter()
        result = run_backtest(fleet.series, BacktestSettings(fleet.days, seed))
        sites = [site for site in result.sites if site.site_id in fleet.scored]
        totals = {method: sum((s.scores[method] for s in sites), Score()) for method in METHODS}
        federation_score = totals["federation"]
        best_baseline_wql = totals["recent-days"].wql
        if baseline_scores and fleet.name in baseline_scores:
            best_baseline_wql = min(
                scores["wql"] for scores in baseline_scores[fleet.name].values()
            )
        ratio = federation_score.wql / best_baseline_wql
        if fleet.name in FLEET_NAMES:  # jeju has no recorded baselines
            ratios.append(ratio)
        cells = [f"{total.wql:.4f}" for total in totals.values()]
        cells += [
            f"{best_baseline_wql:.4f}",
            f"{ratio:.3f}",
            f"{federation_score.wql / totals['alone'].wql - 1:+.2%}",
            f"{federation_score.miss_80:.3f}",
            f"{federation_score.bias:+.1%}",
        ]
        cells += [f"{time.process_time() - cpu:.0f}", f"{time.perf_counter() - wall:.0f}"]
        print(format_row(fleet.name, *cells), flush=True)
        for site in result.sites:
            if site.dequeued_round is not None:
                print(f"honest {site.site_id} was dequeued in round {site.dequeued_round}")
    if ratios:
        print(
            f"geometric mean of the ratios, without jeju: {statistics.geometric_mean(ratios):.4f}"
        )


def train_with_sgd(task: Task, examples: Examples, seed: int) -> Weights:
    random, weights, settings = np.random.default_rng(seed), task.weights.copy(), task.settings
    for _ in range(settings.steps):
        rows = random.integers(len(examples), size=settings.batches * settings.batch_size)
        batch = examples.take(rows)
        weights -= SGD_RATE * compute_mean_gradient(weights, batch.inputs, batch.targets)
    return weights


def train_with_adam(task: Task, examples: Examples, seed: int) -> Weights:
    steps, size = task.settings.steps, task.settings.batches * task.settings.batch_size
    return fit_weights(
        task.weights, examples, steps=steps, learning_rate=ADAM_RATE, batch_size=size, seed=seed
    )


class UnprotectedLearner:
    """A learner that uploads another optimiser's delta, without clipping or noise."""

    def __init__(
        self, learner: Learner, optimise: Callable[[Task, Examples, int], Weights]
    ) -> None:
        self.station_id, self.examples = learner.station_id, learner.examples
        self._optimise = optimise

    def train(self, task: Task) -> TrainingResult:
        if not len(self.examples):
            return SkippedRound(task.round, "no training examples")
        delta = self._optimise(task, self.examples, task.round) - task.weights
        return Update(
            self.station_id, task.round, *quantize_delta(delta, LAYOUT), len(self.examples), None
        )


def run_ablations(fleet: Fleet, seed: int) -> dict[str, float]:
    """Return each variant's wql after one fixed-length campaign before the first scored day."""
    days, policy = select_scored_days(fleet.series, fleet.days), Policy()
    first_model, reference = prepare_first_model([], 60, seed=seed)
    rounds = policy.min_rounds
    cached_learners: dict[str, Learner] = {}

    def create_learners(privacy: PrivacyPolicy) -> list[Learner]:
        """Create learners with unspent privacy ledgers, reusing the cached examples."""
        learners = []
        for index, series in enumerate(fleet.series):
            learner = Learner(series.site_id, noise=SeededNoise((seed, index)), policy=privacy)
            learner.set_series(series.until(compute_issue_time(days[0], series.timezone)))
            cached = cached_learners.setdefault(series.site_id, learner)
            learner.dataset = cached.dataset
            learners.append(learner)
        return learners

    def train_with_fedavg(stations: Sequence) -> dict[str, Weights]:
        return run_fedavg(stations, first_model, policy, rounds)

    private = PrivacyPolicy()
    lrfl = run_campaign(
        create_learners(private), first_model, ReferenceEvaluator(reference), policy, rounds=rounds
    )
    variants = {
        "First model": dict.fromkeys(cached_learners, first_model),
        "FedAvg, SGD": train_with_fedavg(
            [UnprotectedLearner(learner, train_with_sgd) for learner in cached_learners.values()]
        ),
        "FedAvg, Adam": train_with_fedavg(
            [UnprotectedLearner(learner, train_with_adam) for learner in cached_learners.values()]
        ),
        "FedAvg, SSGD": train_with_fedavg(create_learners(UNPROTECTED)),
        "FedAvg, SSGD, noise": train_with_fedavg(create_learners(private)),
        "IFCA, SSGD, noise": run_ifca(
            create_learners(private), first_model, policy, rounds, seed=seed
        ),
        "LRFL, SSGD, noise": {name: lrfl.get_published_model(name) for name in cached_learners},
        "The same, checked and adapted": {
            site_id: cached_learners[site_id]
            .adapt_model(lrfl.get_published_model(site_id), 1)
            .weights
            for site_id in fleet.scored
        },
        "First model, adapted": {
            site_id: cached_learners[site_id].adapt_model(first_model, 0).weights
            for site_id in fleet.scored
        },
    }
    totals = dict.fromkeys(variants, Score())
    for series in (series for series in fleet.series if series.site_id in fleet.scored):
        forecast_inputs = [ForecastInput.from_series(series, day, series.end) for day in days]
        for label, models in variants.items():
            model = SiteModel.from_shared_weights(models[series.site_id], 0)
            totals[label] += score_forecasts(
                [model.predict(forecast_input) for forecast_input in forecast_inputs], series
            )
    return {label: total.wql for label, total in totals.items()}


def print_ablation_table(fleets: Sequence[Fleet], seed: int) -> None:
    results = [run_ablations(fleet, seed) for fleet in fleets]
    print(format_row("Variant", *(fleet.name for fleet in fleets), "against first model"))
    for label in results[0]:
        ratio = statistics.geometric_mean(r[label] / r["First model"] for r in results)
        print(format_row(label, *(f"{r[label]:.4f}" for r in results), f"{ratio:.3f}"))


def measure_speed(seed: int) -> None:
    def simulate_sites(count: int, days: int) -> list[DemandSeries]:
        return simulate_fleet(
            count,
            days,
            end=date(2025, 6, 2),
            timezone="Europe/Berlin",
            resolution_minutes=15,
            seed=seed,
        )

    model = SiteModel.from_shared_weights(load_shipped_weights(), 0)
    (series,), times = simulate_sites(1, 1100), []
    for day in select_scored_days([series], 200):
        start_time = time.process_time()
        model.forecast_day(series, day, series.end)
        times.append(time.process_time() - start_time)
    print(
        f"one forecast, 96 intervals, 3 years of data: {1000 * statistics.median(times):.1f} ms CPU"
    )


def format_row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("directory", type=Path, nargs="?", default=Path("../shared/data/fleets"))
    parser.add_argument(
        "--fleet", action="append", choices=(*FLEET_NAMES, "jeju", "jeju-newcomers")
    )
    parser.add_argument("--weather", choices=("observed", "degraded", "none"), default="observed")
    parser.add_argument("--seed", type=int, default=0)
    for flag in ("--ablations", "--earlier", "--speed"):
        parser.add_argument(flag, action="store_true")
    arguments = parser.parse_args()
    if arguments.speed:
        measure_speed(arguments.seed)
        return
    names = arguments.fleet or FLEET_NAMES
    if arguments.earlier:  # the newcomer fleets have no data before the scored days
        names = [name for name in names if not name.endswith("-newcomers")]
    if not names:
        parser.error("the newcomer fleets have no earlier days")
    fleets = [
        Fleet(arguments.directory, name, arguments.earlier, arguments.weather) for name in names
    ]
    if arguments.ablations:
        print_ablation_table(fleets, arguments.seed)
    else:
        baseline_scores = json.loads((arguments.directory / "rivals.json").read_text())
        print_accuracy_table(fleets, None if arguments.earlier else baseline_scores, arguments.seed)


if __name__ == "__main__":
    main()
