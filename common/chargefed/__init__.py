"""Chargefed's public API. Each name is imported on first use, so that commands start quickly."""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = [
    "SSGD",
    "ChargefedError",
    "DataWarning",
    "InputError",
    "forecast_demand",
    "plan_site",
    "read_demand",
]

_MODULES = {
    "SSGD": "chargefed.forecasting.ssgd",
    "ChargefedError": "chargefed.runtime.errors",
    "DataWarning": "chargefed.api.demand",
    "InputError": "chargefed.runtime.errors",
    "forecast_demand": "chargefed.api.demand",
    "plan_site": "chargefed.api.planning",
    "read_demand": "chargefed.api.demand",
}

if TYPE_CHECKING:
    from chargefed.api.demand import DataWarning, forecast_demand, read_demand
    from chargefed.api.planning import plan_site
    from chargefed.forecasting.ssgd import SSGD
    from chargefed.runtime.errors import ChargefedError, InputError
else:
    # Hidden from type checkers, so that they report a misspelt name.
    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return __all__
