"""A station's privacy limits. No message from the provider can relax them."""

from typing import Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, model_validator

from chargefed.forecasting.round_types import Layout, TrainingSettings, Weights
from chargefed.protocol.market_messages import MAX_GROUP_SIZE, MIN_LIST_SIZE, SharingMode
from chargefed.runtime.errors import PeerError


class TaskRefusedError(PeerError):
    """The task violates the station's policy. The message never depends on its readings."""


class DifferentialPrivacy(BaseModel):
    """The [privacy.differential] table. Its presence enables differential privacy."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    epsilon: float = Field(default=8.0, ge=0.01, le=1000)  # lifetime budget of each block of days
    delta: float = Field(default=1e-5, ge=1e-12, le=0.01)
    rounds: int = Field(default=20, ge=1, le=10_000)  # rounds that share a block's budget


class PrivacyPolicy(BaseModel):
    """The [privacy] table of a station's settings."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    min_batch_size: int = Field(default=16, ge=1, le=4096)
    min_batches: int = Field(default=4, ge=1, le=256)
    min_steps: int = Field(default=4, ge=1, le=1000)
    # Examples sampled in a round: steps × batches × batch_size.
    max_draws: int = Field(default=65_536, ge=1)
    # The noise norm per neuron, as a multiple of one example's maximum contribution to the layer.
    noise: float = Field(default=1, ge=0, le=100)
    # The lifetime limit on a row's summed (contribution / noise)², per layer.
    max_exposure: float = Field(default=16, gt=0, le=1e6)
    # Isolating one example from similar ones requires neurons with a large norm.
    max_neuron_norm: float = Field(default=20, gt=0)
    # Forecasts reveal recent readings, and the limits above do not apply to them.
    # None means "aggregate", or false if `differential` is set.
    send_forecasts: bool | Literal["aggregate"] | None = None
    # The shortest participant list that the station contributes to.
    min_group_size: int = Field(default=MIN_LIST_SIZE, ge=MIN_LIST_SIZE, le=MAX_GROUP_SIZE)
    differential: DifferentialPrivacy | None = None

    @property
    def sends_forecasts(self) -> bool:
        """Whether the provider receives this station's individual forecasts and plans."""
        return self.sharing_mode == "individual"

    @property
    def sharing_mode(self) -> SharingMode:
        match self.send_forecasts:
            case True:
                return "individual"
            case False:
                return "none"
            case None if self.differential:
                return "none"
            case _:
                return "aggregate"

    @model_validator(mode="after")
    def _validate_min_draws(self) -> Self:
        if (min_draws := self.min_steps * self.min_batches * self.min_batch_size) > self.max_draws:
            raise ValueError(
                f"min_steps × min_batches × min_batch_size is {min_draws:,}, "
                f"above max_draws ({self.max_draws:,}), so every round would be refused"
            )
        return self

    def enforce_limits(self, requested: TrainingSettings) -> TrainingSettings:
        """Increase `requested` to this policy's minimums, keeping its `neuron_bound`."""
        steps = max(requested.steps, self.min_steps)
        settings = requested.model_copy(
            update={
                "steps": steps,
                "batches": max(requested.batches, self.min_batches),
                "batch_size": max(requested.batch_size, self.min_batch_size),
                "learning_rate": requested.learning_rate * (requested.steps / steps),
            }
        )
        if settings.draw_count > self.max_draws:
            raise TaskRefusedError(
                f"the round would draw {settings.draw_count:,} examples, "
                f"above this station's privacy.max_draws of {self.max_draws:,}"
            )
        return settings

    def validate_model(self, weights: Weights, layout: Layout) -> None:
        if weights.shape != (layout.size,):
            raise TaskRefusedError(
                f"the model has {weights.size:,} parameters where {layout.size:,} were expected; "
                "the provider and the station need the same release of Chargefed"
            )
        if not np.isfinite(weights).all():
            raise TaskRefusedError("the model contains NaN or infinity")
        layers = layout.split_layers(weights.astype(np.float64))
        max_norm = max(np.vecdot(layer, layer).max() for layer in layers) ** 0.5
        if max_norm > self.max_neuron_norm:
            raise TaskRefusedError(
                f"the model has a neuron of norm {max_norm:.3g}, "
                f"above this station's privacy.max_neuron_norm of {self.max_neuron_norm:g}"
            )


# Plain SSGD with the provider's settings: the baseline of the audit and the ablations.
UNPROTECTED = PrivacyPolicy(
    min_batch_size=1,
    min_batches=1,
    min_steps=1,
    max_draws=2**40,
    noise=0,
    max_neuron_norm=1e30,
)
