"""Attack success and accuracy cost of the privacy protections, on the public fleets.

`audit` runs the attacks of `cs-client audit` on each fleet's sites of highest and lowest demand,
with the whole history and with the last ten days. `accuracy` runs a backtest under each policy.
"""

import argparse
import time
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np

from chargefed.demand.reading import read_demand
from chargefed.forecasting.first_model import load_shipped_weights
from cs_client.audit.trials import ATTACKS, run_trials
from cs_client.privacy.policy import UNPROTECTED, PrivacyPolicy
from csp_server.simulation.backtest import BacktestSettings, run_backtest

ZONES = {"dundee": "Europe/London", "boulder": "America/Denver", "sap": "Europe/Paris"}
POLICIES = {
    "off": UNPROTECTED,
    "default": PrivacyPolicy(),
    "epsilon-8": PrivacyPolicy(differential={"epsilon": 8}),
}


def load_fleet(directory, fleet):
    zone = ZONES[fleet.split("-")[0]]
    dataset = read_demand([directory / f"{fleet}.csv.gz"], timezone=zone, resolution_minutes=60)
    return list(dataset.series.values())


def run_audit(fleets, options):
    scores = defaultdict(list)
    for fleet in fleets.values():
        ranked = sorted(fleet, key=lambda site: np.nanmean(site.kwh))
        for site in (ranked[-1], ranked[0]):
            last_ten_days = replace(site, start=site.end - 240 * site.step_s, kwh=site.kwh[-240:])
            for series in (site, last_ten_days):
                for trial in run_trials(
                    series,
                    load_shipped_weights(),
                    PrivacyPolicy(),
                    rounds=options.rounds,
                    seed=options.seed,
                    attacks=options.attacks,
                ):
                    scores[trial.attack].append((trial.protected, trial.control, trial.unprotected))
    print("| Attack | Defaults | Control | Protections off |\n|---|---|---|---|")
    for attack, rows in scores.items():
        cells = [
            f"{sum(s.hits for s in column)} of {sum(s.guesses for s in column):,}, "
            f"best {min(s.closest for s in column):.1%}"
            for column in zip(*rows, strict=True)
        ]
        print(f"| {attack} | {' | '.join(cells)} |")


def measure_accuracy(fleets, options):
    print("| Fleet | Policy | Loss | Bias of the mean | Dequeued |\n" + "|---" * 5 + "|")
    for name, fleet in fleets.items():
        for label in options.policies:
            settings = BacktestSettings(
                days=28 if name.endswith("newcomers") else 56,
                seed=options.seed,
                adapt=False,
                compare=False,
                retrain_days=56,
                privacy=POLICIES[label],
            )
            result = run_backtest(fleet, settings)
            score = result.scores["federation"]
            dequeued = sum(site.dequeued_round is not None for site in result.sites)
            print(
                f"| {name} | {label} | {score.wql:.4f} | {score.bias:+.1%} | {dequeued} |",
                flush=True,
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["audit", "accuracy"])
    parser.add_argument("--data", type=Path, default=Path("../shared/data/fleets"))
    parser.add_argument("--fleets", nargs="+", default=["dundee", "boulder"])
    parser.add_argument("--attacks", nargs="+", choices=ATTACKS, default=list(ATTACKS))
    parser.add_argument("--policies", nargs="+", choices=POLICIES, default=list(POLICIES))
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    start_time = time.perf_counter()
    fleets = {name: load_fleet(options.data, name) for name in options.fleets}
    (run_audit if options.part == "audit" else measure_accuracy)(fleets, options)
    print(
        f"{time.process_time():.0f} s of CPU, {time.perf_counter() - start_time:.0f} s of wall time"
    )


if __name__ == "__main__":
    main()
