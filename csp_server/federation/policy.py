"""The [federation] settings table: training, trust and reward parameters."""

from typing import Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from chargefed.forecasting.round_types import TrainingSettings

DEFAULT_BUDGET_SHARE = 0.02  # what `init`, the demo and the backtest set


class Policy(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    training: TrainingSettings = TrainingSettings()

    min_rounds: int = Field(default=20, ge=1)
    max_rounds: int = Field(default=40, ge=1)
    patience: int = Field(default=5, ge=1)  # rounds without improvement that end a campaign
    min_improvement: float = Field(default=0.001, ge=0, lt=1)  # as a fraction of the held-out loss
    promotion_tolerance: float = Field(default=0.005, ge=0, lt=1)  # over the first model only

    server_learning_rate: float = Field(default=0.1, gt=0, le=10)
    server_momentum: float = Field(default=0.5, ge=0, lt=1)
    averaging: float = Field(default=0.8, ge=0, lt=1)  # decay of the published moving average

    max_clusters: int = Field(default=4, ge=1, le=16)
    min_cluster_size: int = Field(default=4, ge=3)  # with 2, each could recover the other's update

    min_trust: float = Field(default=0.6, ge=0, le=0.9)
    probation_rounds: int = Field(default=5, ge=0)

    reward_kwh: float = Field(default=1000.0, ge=0)  # per campaign, at full trust
    budget_kwh: float | None = Field(default=None, ge=0)  # per campaign, for all stations
    budget_share: float | None = Field(default=None, ge=0, le=1)  # of the pool's energy
    reward_private: bool = False  # pay for unverifiable updates, which an attacker can imitate

    @model_validator(mode="after")
    def _validate_round_range(self) -> Self:
        # An explicit value overrides the other's default, so only two explicit values conflict.
        both_set = {"min_rounds", "max_rounds"} <= self.model_fields_set
        if both_set and self.min_rounds > self.max_rounds:
            raise ValueError(
                f"min_rounds ({self.min_rounds}) is above max_rounds ({self.max_rounds})"
            )
        return self

    @property
    def round_limit(self) -> int:
        """The number of rounds in a campaign that does not stop early."""
        if "max_rounds" in self.model_fields_set:
            return self.max_rounds
        return max(self.min_rounds, self.max_rounds)
