"""The `[profiles]` table of a site file: what the chargers and their back office accept."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from chargefed.runtime.documents import StrictModel

MAX_STACK_LEVEL = 1000
DEFAULT_LEVEL_COUNT = 5

type Purpose = Literal["ChargePointMaxProfile", "TxDefaultProfile"]
type Unit = Literal["W", "A"]
type StackLevel = Annotated[int, Field(ge=0, le=MAX_STACK_LEVEL)]

PRESETS: dict[str, dict[str, Any]] = {
    "level-0": {"stack_levels": (0,)},
    "level-1": {"stack_levels": (0, 1)},
    "tx-default": {"purpose": "TxDefaultProfile"},
    "amperes": {"unit": "A"},
}


class OperatorLimit(StrictModel):
    """A profile that the operator has installed on the charger."""

    kw: float = Field(gt=0)
    stack_level: StackLevel = 0
    purpose: Purpose = "ChargePointMaxProfile"


class ProfileSettings(StrictModel):
    purpose: Purpose = "ChargePointMaxProfile"
    stack_levels: tuple[StackLevel, ...] | None = Field(
        default=None, min_length=1, max_length=DEFAULT_LEVEL_COUNT
    )
    unit: Unit = "W"
    base_id: int = Field(default=7100, ge=1, le=2**31 - 1 - 2 * MAX_STACK_LEVEL)
    operator_limit: OperatorLimit | None = None

    @model_validator(mode="before")
    @classmethod
    def _expand_presets(cls, values: Any) -> Any:
        """Replace `preset`, a name or a list of names, by its settings. Explicit settings win."""
        if not isinstance(values, dict) or "preset" not in values:
            return values
        names = values["preset"]
        expanded: dict[str, Any] = {}
        for name in names if isinstance(names, list) else [names]:
            if not isinstance(name, str) or name not in PRESETS:
                raise ValueError(f"preset must be one or more of {', '.join(PRESETS)}")
            expanded |= PRESETS[name]
        return expanded | {key: value for key, value in values.items() if key != "preset"}

    @model_validator(mode="after")
    def _validate_stack_levels(self) -> Self:
        if list(self.levels) != sorted(set(self.levels)):
            raise ValueError(f"stack_levels {list(self.levels)} must be distinct and ascending")
        if self.levels[0] < self._min_level:
            raise ValueError(
                f"stack level {self.levels[0]} would replace or be overridden by operator_limit at "
                f"level {self._min_level - 1}; use higher stack_levels, or the other purpose"
            )
        return self

    @property
    def _min_level(self) -> int:
        """Levels compete only within one purpose. Across purposes, the lowest limit applies."""
        limit = self.operator_limit
        return limit.stack_level + 1 if limit and limit.purpose == self.purpose else 0

    @property
    def levels(self) -> tuple[int, ...]:
        default_levels = range(self._min_level, self._min_level + DEFAULT_LEVEL_COUNT)
        return self.stack_levels or tuple(default_levels)

    def override(self, other: ProfileSettings | None) -> ProfileSettings:
        """Return these settings with those that `other` sets explicitly."""
        if other is None:
            return self
        return ProfileSettings(
            **self.model_dump(exclude_unset=True) | other.model_dump(exclude_unset=True)
        )
