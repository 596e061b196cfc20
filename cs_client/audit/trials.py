"""Run each attack in memory on the station's updates, and score it against the real rows."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice

import numpy as np

from chargefed.demand.day_grid import DAY_S
from chargefed.demand.series import DemandSeries
from chargefed.forecasting.features import TRAINING_DAYS, Examples, build_examples
from chargefed.forecasting.network import LAYOUT, PERCEPTRON_INPUT_COUNT
from chargefed.forecasting.round_types import (
    Task,
    TrainingSettings,
    Update,
    Weights,
    round_to_float16,
)
from chargefed.forecasting.simulated import simulate_fleet
from chargefed.runtime.executor import Executor
from chargefed.runtime.identifiers import StationId
from chargefed.runtime.local_time import get_local_day
from cs_client.audit.attacks import (
    AttackContext,
    Rows,
    run_crafted_model_attack,
    run_first_layer_ratio_attack,
    run_gradient_matching_attack,
)
from cs_client.privacy.noise import SeededNoise
from cs_client.privacy.policy import UNPROTECTED, PrivacyPolicy, TaskRefusedError
from cs_client.training.learner import MIN_TRAINING_ROWS, Learner
from cs_client.training.learner_factory import create_learner
from cs_client.training.private_learner import PrivateLearner

MAX_RECOVERY_ERROR = 0.1  # a guess within this relative error of a real row is a hit

ATTACKS: dict[str, Callable[[AttackContext], Rows]] = {
    "first-layer ratio": run_first_layer_ratio_attack,
    "gradient matching": run_gradient_matching_attack,
    "crafted model": run_crafted_model_attack,
}

_MIN_ROUTINE_DAYS = 5
_GUESS_BATCH_SIZE = 128
_SIMULATED_SEED = 3_000_000  # distinct from the demo's seeds, so the control is never the station


@dataclass(frozen=True)
class AttackScore:
    """The field names, like those of `Trial`, are keys of `cs-client audit --json`."""

    guesses: int
    hits: int
    routine: int  # hits that match rows on at least `_MIN_ROUTINE_DAYS` days
    closest: float  # the minimum relative error between any guess and any real row


@dataclass(frozen=True)
class Trial:
    attack: str
    protected: AttackScore  # under the station's policy
    control: AttackScore  # under the station's policy, on a simulated site's updates
    unprotected: AttackScore  # under plain SSGD

    @property
    def leaked(self) -> bool:
        return self.protected.hits > self.control.hits


def run_trials(
    series: DemandSeries,
    weights: Weights,
    policy: PrivacyPolicy,
    *,
    rounds: int,
    seed: int = 0,
    attacks: Iterable[str] = ATTACKS,
    executor: Executor | None = None,
) -> Iterator[Trial]:
    """Yield one trial per attack, or none if `series` has too few rows to train on.

    The learners are in memory, so the station's ledger and budget are not charged. Seeded noise is
    safe here because the updates never leave the process.
    """

    def simulate_sites(site_count: int, day_count: int) -> list[DemandSeries]:
        return simulate_fleet(
            site_count,
            day_count,
            end=get_local_day(series.end, series.timezone),
            timezone=series.timezone,
            resolution_minutes=series.resolution_minutes,
            seed=_SIMULATED_SEED + 100 * seed + site_count,
            with_anomalies=site_count > 1,
        )

    if len(_get_training_rows(_build_learner(series, policy, seed))) < MIN_TRAINING_ROWS:
        return
    executor, attacks = executor or Executor(), list(attacks)
    day_count = min(TRAINING_DAYS, -(-(series.end - series.start) // DAY_S))
    (control_site,) = simulate_sites(1, day_count)
    reference_sites = [(site,) for site in simulate_sites(24, min(day_count, 120))]
    reference = Examples.concatenate(list(executor.map_tasks(build_examples, reference_sites)))
    reference_rows = np.random.default_rng(seed).choice(_get_private_inputs(reference), 8192)
    run_attack = partial(_run_attack, series, weights, reference_rows, rounds, seed)
    variants = (series, policy), (control_site, policy), (series, UNPROTECTED)
    scores = executor.map_tasks(
        run_attack, [(name, *variant) for name in attacks for variant in variants]
    )
    for name in attacks:
        yield Trial(name, *islice(scores, len(variants)))


def _run_attack(
    series: DemandSeries,
    weights: Weights,
    reference_rows: Rows,
    rounds: int,
    seed: int,
    name: str,
    attacked_site: DemandSeries,
    policy: PrivacyPolicy,
) -> AttackScore:
    """Attack the updates of `attacked_site`, and score the guesses against `series`."""
    learner = _build_learner(attacked_site, policy, seed)

    def request_update(task_weights: Weights, settings: TrainingSettings) -> Weights:
        with suppress(TaskRefusedError):
            result = learner.train(Task(0, 0, round_to_float16(task_weights), settings))
            if isinstance(result, Update):
                return result.dequantize(LAYOUT)
        return np.zeros(LAYOUT.size, np.float32)

    context = AttackContext(
        request_update,
        weights,
        policy,
        example_count=max(1, len(_get_training_rows(learner))),
        reference_rows=reference_rows,
        max_rounds=rounds,
        generator=np.random.default_rng(seed),
    )
    real_learner = learner if attacked_site is series else _build_learner(series, policy, seed)
    return score_guesses(ATTACKS[name](context), _get_training_rows(real_learner))


def _build_learner(series: DemandSeries, policy: PrivacyPolicy, seed: int) -> Learner:
    learner = create_learner(StationId("audit"), noise=SeededNoise(seed), policy=policy)
    learner.set_series(series)
    return learner


def _get_training_rows(learner: Learner) -> Examples:
    if isinstance(learner, PrivateLearner):
        return Examples.concatenate(list(learner.blocks.values()))
    return learner.examples


def _get_private_inputs(examples: Examples) -> Rows:
    """Return the inputs that derive from demand. The provider already knows the weather."""
    return examples.inputs[:, :PERCEPTRON_INPUT_COUNT].astype(np.float64)


def score_guesses(guesses: Rows, real_rows: Examples) -> AttackScore:
    """Score each of `guesses` by its relative error to the nearest of `real_rows`."""
    rows = _get_private_inputs(real_rows)
    squared_norms = np.vecdot(rows, rows)
    min_error, matched_day_counts = np.inf, []
    for batch in np.array_split(guesses.astype(np.float64), -(-len(guesses) // _GUESS_BATCH_SIZE)):
        squared_distances = np.vecdot(batch, batch)[:, None] - 2 * batch @ rows.T + squared_norms
        errors = np.sqrt(squared_distances.clip(min=0) / squared_norms)
        min_error = min(min_error, errors.min())
        matched_day_counts += [
            len(np.unique(real_rows.days[is_match])) for is_match in errors <= MAX_RECOVERY_ERROR
        ]
    return AttackScore(
        guesses=len(guesses),
        hits=sum(count > 0 for count in matched_day_counts),
        routine=sum(count >= _MIN_ROUTINE_DAYS for count in matched_day_counts),
        closest=float(min_error),
    )
