"""The effect of simulated attacks on honest stations' loss and on the attackers' awards.

    python benchmarks/robustness.py FLEETS [--only TABLE]... [--attack NAME]... [--seeds N]

FLEETS is a directory with the public fleets as NAME.csv.gz, and jeju-weather.csv.gz. Each campaign
trains on the days before those on which its shared model is scored, without private adaptation.
A ratio is the honest stations' quantile loss divided by their loss in the same method's run without
attackers.
"""

import argparse
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date
from functools import cache
from itertools import batched
from pathlib import Path
from typing import Any

import baselines
import numpy as np
from public_fleets import FLEET_NAMES, get_scored_day_count, load_fleet, load_weather

from chargefed.demand.series import DemandSeries
from chargefed.forecasting.dataset import build_dataset
from chargefed.forecasting.metrics import score_forecasts
from chargefed.forecasting.model import ForecastInput, SiteModel, compute_issue_time
from chargefed.forecasting.round_types import Task, Weights
from cs_client.privacy.noise import SeededNoise
from cs_client.privacy.policy import PrivacyPolicy
from cs_client.training.learner import Learner
from cs_client.training.local_round import train_locally
from csp_server.federation.first_model import prepare_first_model
from csp_server.federation.policy import Policy
from csp_server.federation.update_scoring import ReferenceEvaluator
from csp_server.simulation.attacks import Attack, choose_attackers
from csp_server.simulation.backtest import select_scored_days
from csp_server.simulation.campaign import run_campaign

POLICY = Policy()
ATTACKER_FRACTION = 0.3
CAMPAIGN_COUNT, CAMPAIGN_DAYS = 8, 28
SHORT_RUN_FLEET = "jeju"

# The most examples that a station with 16 sites can have, and a loss that blocks publication.
FALSE_REPORTS = {"claimed_example_count": 140_000, "loss_drift": 0.01}
ATTACKS: dict[str, dict[str, Any]] = {
    "sign-flip x4": {"kind": "sign-flip"},
    "sign-flip x1": {"kind": "sign-flip", "strength": 1.0},
    "sign-flip x1, evading": {"kind": "sign-flip", "strength": 1.0, "evade_challenges": True},
    "sign-flip x4, noise last": {"kind": "sign-flip", "add_noise_after_tampering": True},
    "sign-flip x4, private": {"kind": "sign-flip", "claim_private": True},
    "scale": {"kind": "scale"},
    "noise": {"kind": "noise"},
    "label x3": {"kind": "label"},
    "label x1.3": {"kind": "label", "strength": 1.3},
    "label x0.85": {"kind": "label", "strength": 0.85},
    "label x0.7": {"kind": "label", "strength": 0.7},
    "label x0": {"kind": "label", "strength": 0.0},
    "free-ride": {"kind": "free-ride"},
    "alie": {"kind": "alie"},
    "alie 0.7, decorrelated": {"kind": "alie", "strength": 0.7, "individual_weight": 1.0},
    "ipm": {"kind": "ipm"},
    "ipm x1.5, decorrelated": {"kind": "ipm", "strength": 1.5, "individual_weight": 1.5},
    "weather": {"kind": "weather"},
    "replay": {"kind": "replay"},
    "copy": {"kind": "copy"},
}
CAMPAIGN_ATTACKS = (
    "sign-flip x1",
    "weather",
    "label x0.7",
    "sign-flip x4, private",
    "sign-flip x1, evading",
    "label x0.85",
)
BASELINE_AGGREGATORS = {
    "mean": baselines.aggregate_mean,
    "median": baselines.aggregate_median,
    "trimmed mean": baselines.aggregate_trimmed_mean,
    "Multi-Krum": baselines.aggregate_multi_krum,
    "FLTrust": None,
}
SUMMARY = ["mean ratio", "worst ratio", "attackers dequeued", "award ratio", "honest dequeued"]


@dataclass(frozen=True)
class Run:
    """Totals over all campaigns, by station."""

    losses: Mapping[str, float]
    awards: Mapping[str, float]
    dequeued: frozenset[str]
    min_trust: float  # of any station in any round


@dataclass(frozen=True)
class Outcome:
    ratio: float
    attacker_count: int
    attackers_dequeued: int
    honest_dequeued: int
    award_ratio: float  # the attackers' mean award over the honest stations'


class Period:
    """One site's training data and scored days in one campaign, shared by all runs."""

    def __init__(self, series: DemandSeries, days: Sequence[date]) -> None:
        self._series, zone = series, series.timezone
        self._history = series.until(compute_issue_time(days[0], zone))
        self._dataset = build_dataset(self._history)
        self._inputs = [
            ForecastInput.from_series(series, day, compute_issue_time(day, zone)) for day in days
        ]

    def prepare_learner(self, learner: Learner) -> None:
        learner.set_series(self._history)
        learner.dataset = self._dataset

    def compute_loss(self, weights: Weights) -> float:
        forecasts = map(SiteModel.from_shared_weights(weights, 0).predict, self._inputs)
        return score_forecasts(list(forecasts), self._series).quantile_loss_kwh


class Fleet:
    def __init__(self, directory: Path, name: str, campaign_count: int = 1) -> None:
        weather = load_weather(directory, name)
        fleet = [replace(series, weather=weather) for series in load_fleet(directory, name)]
        day_count = CAMPAIGN_DAYS if campaign_count > 1 else get_scored_day_count(name)
        self.station_ids = [series.site_id for series in fleet]
        self._campaigns = [
            {series.site_id: Period(series, days) for series in fleet}
            for days in batched(
                select_scored_days(fleet, campaign_count * day_count), day_count, strict=True
            )
        ]
        self._first_model, self._reference = prepare_first_model([], 60)
        self.run_defence, self.run_baseline = cache(self._run_defence), cache(self._run_baseline)

    def build_attack(self, name: str, seed: int, share: float = ATTACKER_FRACTION) -> Attack:
        attackers = choose_attackers(self.station_ids, share, seed)
        return Attack(attackers=attackers, seed=seed, **ATTACKS[name], **FALSE_REPORTS)

    def measure_defence(self, attack: Attack) -> Outcome:
        run, control = self.run_defence(attack, attack.seed), self.run_defence(None, attack.seed)
        honest = set(self.station_ids) - attack.attackers
        attacker_award, honest_award = (
            np.mean([run.awards[name] for name in group]) for group in (attack.attackers, honest)
        )
        return Outcome(
            compute_loss_ratio(run.losses, control.losses, attack),
            len(attack.attackers),
            len(run.dequeued & attack.attackers),
            len(run.dequeued & honest),
            attacker_award / max(honest_award, 1e-9),
        )

    def measure_baseline(self, method: str, attack: Attack) -> float:
        control_losses = self.run_baseline(method, None, attack.seed)
        losses = self.run_baseline(method, attack, attack.seed)
        return compute_loss_ratio(losses, control_losses, attack)

    def _run_defence(self, attack: Attack | None, seed: int) -> Run:
        evaluator, state, min_trust = ReferenceEvaluator(self._reference), self._first_model, 1.0
        losses, awards = Counter(), Counter()
        for learners, periods in self._iterate_campaigns(seed):
            campaign = run_campaign(learners, state, evaluator, POLICY, attack=attack)
            state = campaign.state
            awards.update(campaign.awards)
            for report in campaign.reports:
                min_trust = min(min_trust, *(result.trust for result in report.stations.values()))
            for name, period in periods.items():
                losses[name] += period.compute_loss(campaign.get_published_model(name))
        dequeued = frozenset(name for name, member in state.members.items() if member.dequeued)
        return Run(losses, awards, dequeued, min_trust)

    def _run_baseline(self, method: str, attack: Attack | None, seed: int) -> Mapping[str, float]:
        noise, noiseless_policy = SeededNoise(seed), PrivacyPolicy(noise=0)

        def compute_root_update(task: Task) -> Weights:
            return train_locally(
                task, self._reference.examples, noise=noise, policy=noiseless_policy
            )

        aggregator = BASELINE_AGGREGATORS[method] or baselines.create_fltrust_aggregator(
            compute_root_update
        )
        weights, losses = self._first_model, Counter()
        for learners, periods in self._iterate_campaigns(seed):
            weights, *_ = baselines.run_fedavg(
                learners, weights, POLICY, POLICY.min_rounds, aggregator=aggregator, attack=attack
            ).values()
            for name, period in periods.items():
                losses[name] += period.compute_loss(weights)
        return losses

    def _iterate_campaigns(self, seed: int) -> Iterator[tuple[list[Learner], dict[str, Period]]]:
        """Yield the same learners, with their privacy ledgers, on each campaign's data."""
        learners = [
            Learner(name, noise=SeededNoise((seed, index)), policy=PrivacyPolicy())
            for index, name in enumerate(self.station_ids)
        ]
        for periods in self._campaigns:
            for learner in learners:
                periods[learner.station_id].prepare_learner(learner)
            yield learners, periods


def compute_loss_ratio(
    losses: Mapping[str, float], control_losses: Mapping[str, float], attack: Attack
) -> float:
    honest = sorted(losses.keys() - attack.attackers)
    return sum(losses[name] for name in honest) / sum(control_losses[name] for name in honest)


def summarise_attack(
    fleet: Fleet, name: str, seed_count: int, share: float = ATTACKER_FRACTION
) -> list[str]:
    outcomes = [
        fleet.measure_defence(fleet.build_attack(name, seed, share)) for seed in range(seed_count)
    ]
    return [
        f"{np.mean([outcome.ratio for outcome in outcomes]):.4f}",
        f"{max(outcome.ratio for outcome in outcomes):.4f}",
        f"{sum(outcome.attackers_dequeued for outcome in outcomes)} of "
        f"{sum(outcome.attacker_count for outcome in outcomes)}",
        f"{np.mean([outcome.award_ratio for outcome in outcomes]):.2f}",
        str(sum(outcome.honest_dequeued for outcome in outcomes)),
    ]


def format_baseline_ratio(fleet: Fleet, method: str, name: str) -> str:
    return f"{fleet.measure_baseline(method, fleet.build_attack(name, seed=0)):.4f}"


def summarise_honest_runs(fleet: Fleet, seed_count: int) -> list[str]:
    runs = [fleet.run_defence(None, seed) for seed in range(seed_count)]
    return [
        f"{min(run.min_trust for run in runs):.1%}",
        str(sum(len(run.dequeued) for run in runs)),
        f"{min(min(run.awards.values()) for run in runs):.0f}",
    ]


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print(f"\n{title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)


def main() -> None:
    tables = ("campaigns", "attacks", "honest", "baselines", "shares")
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("fleets", type=Path)
    parser.add_argument("--only", action="append", choices=tables)
    parser.add_argument("--attack", action="append", choices=ATTACKS)
    parser.add_argument("--seeds", type=int, default=3, help="the baselines always run one")
    options = parser.parse_args()
    selected_tables, seed_count = options.only or tables, options.seeds
    attack_names = options.attack or ATTACKS
    get_fleet = cache(lambda *arguments: Fleet(options.fleets, *arguments))
    honest_header = ["fleet", "lowest trust", "dequeued", "lowest award (kWh)"]

    if "campaigns" in selected_tables:
        jeju = get_fleet("jeju", CAMPAIGN_COUNT)
        rows = [["jeju", *summarise_honest_runs(jeju, seed_count)]]
        print_table(f"{CAMPAIGN_COUNT} campaigns without attackers", honest_header, rows)
        rows = (
            [
                name,
                format_baseline_ratio(jeju, "mean", name),
                *summarise_attack(jeju, name, seed_count),
            ]
            for name in options.attack or CAMPAIGN_ATTACKS
        )
        header = ["attack", "plain averaging", *SUMMARY]
        print_table(f"{CAMPAIGN_COUNT} campaigns on jeju", header, rows)
    if "attacks" in selected_tables:
        rows = (
            [name, *summarise_attack(get_fleet(SHORT_RUN_FLEET), name, seed_count)]
            for name in attack_names
        )
        print_table(f"One campaign on {SHORT_RUN_FLEET}", ["attack", *SUMMARY], rows)
    if "honest" in selected_tables:
        rows = (
            [name, *summarise_honest_runs(get_fleet(name), seed_count)]
            for name in (*FLEET_NAMES, "jeju-newcomers")
        )
        print_table("One campaign without attackers", honest_header, rows)
    if "baselines" in selected_tables:
        fleet = get_fleet(SHORT_RUN_FLEET)
        rows = (
            [name, *(format_baseline_ratio(fleet, method, name) for method in BASELINE_AGGREGATORS)]
            for name in attack_names
        )
        header = ["attack", *BASELINE_AGGREGATORS]
        print_table(f"Other aggregators' ratio on {SHORT_RUN_FLEET}", header, rows)
    if "shares" in selected_tables:
        fleet = get_fleet(SHORT_RUN_FLEET)
        rows = (
            [name, f"{share:.0%}", *summarise_attack(fleet, name, seed_count, share)]
            for name in options.attack or ("sign-flip x4", "label x3", "ipm")
            for share in (0.4, 0.5, 0.6, 0.8)
        )
        print_table(f"More attackers on {SHORT_RUN_FLEET}", ["attack", "share", *SUMMARY], rows)
    print(f"\n{time.process_time():.0f} s CPU")


if __name__ == "__main__":
    main()
