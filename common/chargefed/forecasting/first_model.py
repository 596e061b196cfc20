"""The first model: the weights that ship with the package, trained on simulated sites only."""

from functools import cache
from importlib.resources import files

from chargefed.forecasting.model import SiteModel
from chargefed.forecasting.round_types import Weights


@cache
def load_first_model() -> SiteModel:
    """Return one shared instance, whose weights are read-only."""
    content = files(__package__).joinpath("first_model.safetensors").read_bytes()
    model = SiteModel.from_bytes(content)
    model.weights.flags.writeable = False
    return model


def load_shipped_weights() -> Weights:
    """Return a writable copy of the first model's weights."""
    return load_first_model().weights.copy()
