"""The interface between the model-independent round and the forecaster's update checks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from chargefed.forecasting.round_types import TrainingSettings
from chargefed.runtime.identifiers import StationId
from csp_server.federation.screening import Uploads
from csp_server.federation.state import Challenge, Models
from csp_server.federation.trust import PASSED_EVALUATION, UpdateEvaluation


@dataclass(frozen=True)
class EvaluationInput:
    """A round's well-formed updates, with the models and settings that were issued for it."""

    uploads: Uploads
    clusters: Sequence[int]  # the row of `models` that each update was trained from
    models: Models
    settings: TrainingSettings
    campaign_round: int = 1  # counted from 1 in each campaign
    challenges: Mapping[StationId, Challenge] = field(default_factory=dict)  # in this round's tasks
    fingerprints: bytes = b""  # of earlier rounds' updates

    def select_rows(self, rows: list[int]) -> EvaluationInput:
        clusters = [self.clusters[row] for row in rows]
        return replace(self, uploads=self.uploads.select_rows(rows), clusters=clusters)


class Evaluator(Protocol):
    def evaluate_updates(self, inputs: EvaluationInput) -> Sequence[UpdateEvaluation]:
        """Return one evaluation per update, in the order of `inputs.uploads.updates`."""


class AcceptAllEvaluator:
    """Pass every update. For other models than the forecaster, which only screening covers."""

    def evaluate_updates(self, inputs: EvaluationInput) -> Sequence[UpdateEvaluation]:
        return [PASSED_EVALUATION] * len(inputs.uploads.updates)
