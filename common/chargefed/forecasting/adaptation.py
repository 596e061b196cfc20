"""A site's own model: `selection` checks the published one, and `fine_tuning` adapts the result.

If nothing of the published model is selected, this is exactly the site's model without joining.
"""

from collections.abc import Iterator, Sequence

from chargefed.demand.series import DemandSeries
from chargefed.forecasting.dataset import build_dataset
from chargefed.forecasting.features import Examples
from chargefed.forecasting.fine_tuning import fine_tune_weights
from chargefed.forecasting.first_model import load_first_model
from chargefed.forecasting.model import ForecastInput, SiteModel
from chargefed.forecasting.round_types import Weights
from chargefed.forecasting.selection import ModelSelector, Selection

_LABEL_LAG_DAYS = 2  # A forecast is issued on the day before, when only earlier days are whole.


class SiteAdapter:
    def __init__(
        self, published: Weights, version: int, history: Examples, *, fine_tune: bool = True
    ) -> None:
        self._version, self._history, self._fine_tune = version, history, fine_tune
        self._selector = ModelSelector(published, load_first_model().weights)
        self._selector.add_examples(history)
        self._models: dict[Selection, SiteModel] = {}

    def select_model(self) -> SiteModel:
        return self.get_model(*self._selector.select())

    def get_model(self, federation_share: float, uses_weather_neuron: bool = False) -> SiteModel:
        selection = Selection(federation_share, uses_weather_neuron)
        if selection not in self._models:
            weights, private_share = self._selector.build_weights(selection), 0.0
            if self._fine_tune:
                weights, private_share = fine_tune_weights(weights, self._history)
            self._models[selection] = SiteModel(
                weights, self._version, private_share, federation_share
            )
        return self._models[selection]

    def iterate_daily_models(self, inputs: Sequence[ForecastInput]) -> Iterator[SiteModel]:
        """Yield a model for each of `inputs`, which are the consecutive days after the history.

        Like a running station, this repeats the selection with each new day. Unlike one, it always
        fine-tunes on the initial history, which makes a backtest many times faster.
        """
        for index, forecast_input in enumerate(inputs):
            if index >= _LABEL_LAG_DAYS:
                earlier_input = inputs[index - _LABEL_LAG_DAYS]
                self._selector.add_examples(earlier_input.build_examples(forecast_input.history))
            yield self.select_model()


def adapt_model(weights: Weights, version: int, history: Examples) -> SiteModel:
    return SiteAdapter(weights, version, history).select_model()


def adapt_to_series(model: SiteModel, series: DemandSeries) -> SiteModel:
    return adapt_model(model.weights, model.version, build_dataset(series).history)
