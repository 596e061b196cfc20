"""The models and forecasts of a running station's sites, and the files that hold them.

Until a site's adaptation of a published model is ready, the site keeps its previous model, or uses
the shipped one. So the first forecasts do not wait for hundreds of adaptations, and no published
model is used unchecked. Blocking, and not thread-safe.
"""

from collections.abc import Mapping
from dataclasses import replace
from datetime import date
from typing import NamedTuple

import numpy as np
import structlog
from cachetools import LRUCache

from chargefed.forecasting.day_forecast import DayForecast
from chargefed.forecasting.first_model import load_first_model
from chargefed.forecasting.forecast_table import format_forecast_csv
from chargefed.forecasting.model import SiteModel, compute_issue_time
from chargefed.runtime.errors import ChargefedError
from chargefed.runtime.files import write_atomically
from chargefed.runtime.identifiers import SiteId
from chargefed.runtime.local_time import get_local_day
from chargefed.runtime.market_calendar import MarketCalendar
from cs_client.sites.site import Site
from cs_client.storage.adapted_models import dump_adapted_models
from cs_client.storage.station_store import StationStore

_CACHED_DAY_COUNT = 4  # today and tomorrow, in the sites' and in the market's calendar

log = structlog.get_logger()


class _CachedForecast(NamedTuple):
    forecast: DayForecast
    model: SiteModel
    data_cutoff: int  # the start of the first interval that the forecast could not use


class SiteForecasts:
    def __init__(self, store: StationStore, calendar: MarketCalendar) -> None:
        self._store, self._calendar = store, calendar
        self._sites: Mapping[SiteId, Site] = {}
        self._adapted_models: dict[SiteId, SiteModel] = {}
        self._adapted_data_keys: dict[SiteId, object] = {}
        self._has_unsaved_models = False
        self._cache: LRUCache[tuple[str, date], dict[SiteId, _CachedForecast]] = LRUCache(
            _CACHED_DAY_COUNT
        )
        self._written_forecasts: Mapping[SiteId, DayForecast] = {}
        self.shared_model: SiteModel | None = None
        if store.shared_model_file.exists():
            try:
                self.shared_model = store.load_shared_model()
            except ChargefedError as error:
                log.error("the model will be fetched again", cause=str(error))

    def set_sites(self, sites: Mapping[SiteId, Site]) -> None:
        if sites is self._sites:
            return
        if not self._sites and self.shared_model:
            try:
                self._adapted_models = self._store.load_adapted_models(sites)
            except ChargefedError as error:
                log.error("the sites' models will be adapted again", cause=str(error))
        for entries in self._cache.values():
            for site_id, entry in list(entries.items()):
                if site_id not in sites:
                    del entries[site_id]
                elif sites[site_id] is not self._sites.get(site_id):
                    entries[site_id] = entry._replace(data_cutoff=-1)
        for site_id in self._adapted_models.keys() - sites.keys():
            del self._adapted_models[site_id]
            self._adapted_data_keys.pop(site_id, None)
            self._has_unsaved_models = True
        self._sites = sites

    def set_shared_model(self, model: SiteModel) -> bool:
        """Store `model`. Return False if it is the current one."""
        current = self.shared_model
        if current and current.to_bytes() == model.to_bytes():
            return False
        write_atomically(self._store.shared_model_file, model.to_bytes())
        self.shared_model, self._adapted_data_keys = model, {}
        log.info("model received", version=model.version)
        return True

    def list_unadapted_sites(self) -> list[Site]:
        """Return the sites with a new model or a new day of data, the largest demand first."""
        sites = [
            site
            for site_id, site in self._sites.items()
            if self._adapted_data_keys.get(site_id) != _get_data_key(site)
        ]
        return sorted(sites, key=lambda site: -site.total_kwh)

    def set_adapted_model(self, site: Site, model: SiteModel) -> None:
        self._adapted_models[site.series.site_id] = model
        self._adapted_data_keys[site.series.site_id] = _get_data_key(site)
        self._has_unsaved_models = True

    def compute_forecasts(
        self, calendar: MarketCalendar, day: date, now: float
    ) -> dict[SiteId, DayForecast]:
        """A site's forecast is the same object until its content changes."""
        if self.shared_model is None:
            return {}
        entries = self._cache.setdefault((calendar.timezone, day), {})
        issue_time = None
        for site_id, site in self._sites.items():
            series, previous = site.series, entries.get(site_id)
            issue_time = issue_time or compute_issue_time(
                site.list_local_days(calendar, day)[-1], series.timezone
            )
            model = self._adapted_models.get(site_id) or load_first_model()
            elapsed_s = max(0, min(int(now), issue_time, series.end) - series.start)
            data_cutoff = series.start + elapsed_s - elapsed_s % series.step_s
            if previous and previous.model is model and previous.data_cutoff == data_cutoff:
                continue
            forecast = site.forecast_market_day(model, calendar, day, now)
            if previous and _has_same_content(forecast, previous.forecast):
                forecast = previous.forecast
            entries[site_id] = _CachedForecast(forecast, model, data_cutoff)
        return {site_id: entries[site_id].forecast for site_id in self._sites}

    def write_files(self, now: float) -> bool:
        """Write the files that are outdated or missing. Return whether any forecast changed."""
        store, day = self._store, self._calendar.get_delivery_day(now)
        if self.shared_model is None or not self._sites:
            return False
        if not store.shared_model_file.exists():
            write_atomically(store.shared_model_file, self.shared_model.to_bytes())
        if self._has_unsaved_models or not store.model_file.exists():
            content = dump_adapted_models(self._adapted_models)
            write_atomically(store.model_file, content, secret=True)
            self._has_unsaved_models = False
        forecasts, written = (
            self.compute_forecasts(self._calendar, day, now),
            self._written_forecasts,
        )
        has_changed = forecasts.keys() != written.keys() or any(
            forecast is not written[site_id] for site_id, forecast in forecasts.items()
        )
        if has_changed or not store.forecast_file.exists():
            write_atomically(store.forecast_file, format_forecast_csv(forecasts.values()))
            self._written_forecasts = forecasts
            statuses = ", ".join(sorted({forecast.status for forecast in forecasts.values()}))
            log.info("forecast written", day=str(day), sites=len(forecasts), status=statuses)
        return has_changed


def _get_data_key(site: Site) -> object:
    """Return a value that changes when `site` needs a new adaptation: about once a day."""
    series = site.series
    return series.start, get_local_day(series.end, series.timezone), series.weather is None


def _has_same_content(forecast: DayForecast, other: DayForecast) -> bool:
    """Whether the two are equal apart from `issued_at`."""
    other = replace(other, issued_at=forecast.issued_at)
    return all(np.array_equal(value, vars(other)[name]) for name, value in vars(forecast).items())
