"""The sites that a station serves: those in its data, after `--site` and the `[sites]` settings."""

import asyncio
import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import date
from typing import Self

import numpy as np

from chargefed.api.selection import describe_missing_sites, select_sites
from chargefed.demand.series import DemandSeries
from chargefed.demand.sites import DEFAULT_SITE_ID, normalize_site_name
from chargefed.demand.weather import Weather
from chargefed.runtime.errors import InputError
from chargefed.runtime.identifiers import SiteId
from chargefed.runtime.market_calendar import MarketCalendar
from cs_client.privacy.ledger_location import LedgerLocation
from cs_client.sites.demand_watcher import DemandWatcher
from cs_client.sites.site import Site
from cs_client.sites.weather_source import WeatherSource
from cs_client.storage.privacy_directories import locate_ledgers, migrate_single_site_ledgers
from cs_client.storage.settings import RunOptions
from cs_client.storage.site_settings import SiteSettings
from cs_client.storage.station_store import StationStore


class StationSites:
    """`sites` is replaced, never mutated, so any thread may read it.

    A site keeps its identity until its demand, the site settings or the weather change.
    """

    def __init__(
        self,
        store: StationStore,
        options: RunOptions,
        resolution_minutes: int,
        *,
        poll_feed: bool = False,
    ) -> None:
        settings = store.load_settings()
        self.store, self.calendar = store, MarketCalendar(options.timezone, resolution_minutes)
        self.sites: Mapping[SiteId, Site] = {}
        self.problems: list[str] = []
        self._options, self._site_settings = options, settings.sites
        self._region = settings.region
        self._aliases, self._has_feed = settings.get_site_aliases(), settings.ocpi is not None
        self._watcher = DemandWatcher(
            options.data,
            station_directory=store.path,
            timezone=options.timezone,
            resolution_minutes=resolution_minutes,
            options=options.read_options,
            aliases=self._aliases,
            feed=settings.ocpi if poll_feed else None,
        )
        self._executor = ThreadPoolExecutor(1, "reading")
        self._lock = threading.Lock()  # Guards the attributes below, and writes to `sites`.
        self._selected_series: Mapping[SiteId, DemandSeries] = {}
        self._source_series: Mapping[SiteId, DemandSeries] = {}  # from which `sites` was built
        self._weather: Weather | None = None

    @classmethod
    def load(cls, store: StationStore) -> Self:
        """Read the data of an enrolled station once, with its stored options."""
        options, federation_info = store.load_options(), store.load_credentials().federation_info
        sites = cls(store, options, federation_info.resolution_minutes)
        sites.refresh()
        sites.validate()
        return sites

    @property
    def series_by_site(self) -> Mapping[SiteId, DemandSeries]:
        """The demand without outliers, for plans, declared sizes and cost shares."""
        return {site_id: site.plausible_series for site_id, site in self.sites.items()}

    def refresh(self) -> bool:
        """Read what is new, blocking until done. Return whether `sites` changed."""
        self._watcher.refresh()
        settings_problems = self._reload_site_settings()
        available, problems = self._watcher.series_by_site, list(self._watcher.problems)
        if available:
            selected, selection_problems = self._select_series(available)
            problems += selection_problems
        elif self._may_start_without_data():
            selected = self._selected_series or self._create_empty_series()
        else:
            selected = {}
        self.problems = problems + settings_problems
        with self._lock:
            self._selected_series = selected
            return self._update_sites()

    async def refresh_in_thread(self) -> bool:
        return await asyncio.get_running_loop().run_in_executor(self._executor, self.refresh)

    def validate(self) -> None:
        """Raise InputError if `refresh` found no site to serve."""
        if not self.sites:
            paths = ", ".join(map(str, self._options.data))
            raise InputError("; ".join(self.problems[:3]) or f"no charging data in {paths} yet")

    def set_weather(self, weather: Weather | None) -> None:
        with self._lock:
            if weather != self._weather:
                self._weather = weather
                self.sites = {
                    site_id: replace(site, series=replace(site.series, weather=weather))
                    for site_id, site in self.sites.items()
                }

    def load_weather(self, day: date) -> None:
        """Apply the stored weather for a forecast of `day`, in a command that does not poll."""
        source = WeatherSource(self.store.path, self._options.weather_file, self._options.timezone)
        weather, problems = source.select_weather(day)
        self.set_weather(weather)
        self.problems = [*self.problems, *problems]

    def locate_ledgers(self) -> Mapping[SiteId, LedgerLocation]:
        return locate_ledgers(self.store.path, self._watcher.series_by_site, self._aliases)

    def migrate_ledgers(self) -> None:
        """Call this only while holding the directory's lock, and before the first round."""
        if len(locations := self.locate_ledgers()) == 1:
            migrate_single_site_ledgers(self.store.path, *locations.values())

    def close(self) -> None:
        self._executor.shutdown(wait=False, cancel_futures=True)
        self._watcher.close()

    def _reload_site_settings(self) -> list[str]:
        """Apply edited closures, exclusions and regions, and return the problems."""
        try:
            settings = self.store.load_settings()
        except (InputError, OSError) as error:
            return [f"{error}; the earlier settings stay in use"]
        if settings.get_site_aliases() != self._aliases:
            # Aliases decide which privacy ledgers a site charges.
            return ["the aliases in settings.toml have changed; restart the station to apply it"]
        if (settings.sites, settings.region) != (self._site_settings, self._region):
            with self._lock:
                self._site_settings, self._region = settings.sites, settings.region
                self._source_series = {}
        return []

    def _select_series(
        self, available: Mapping[SiteId, DemandSeries]
    ) -> tuple[Mapping[SiteId, DemandSeries], list[str]]:
        targets = {normalize_site_name(alias): site for alias, site in self._aliases.items()}
        names = [targets.get(normalize_site_name(name), name) for name in self._options.sites]
        site_ids, missing_names = select_sites(available, names)
        problems = [describe_missing_sites(missing_names, available)] if missing_names else []
        included = [site_id for site_id in site_ids if not self._get_settings(site_id).exclude]
        if site_ids and not included:
            problems.append("every site is excluded in settings.toml")
        keys = set(map(normalize_site_name, available))
        problems += [
            f"settings.toml has a table for the site {name!r}, which is not in the data"
            for name in self._site_settings
            if normalize_site_name(name) not in keys
        ]
        return {site_id: available[site_id] for site_id in included}, problems

    def _get_settings(self, site_id: SiteId) -> SiteSettings:
        return self._site_settings.get(site_id) or next(
            (
                settings
                for name, settings in self._site_settings.items()
                if normalize_site_name(name) == normalize_site_name(site_id)
            ),
            SiteSettings(),
        )

    def _may_start_without_data(self) -> bool:
        """A new station may start with an empty data directory, or wait for its feed."""
        has_only_directories = all(path.is_dir() for path in self._options.data)
        return has_only_directories and (self._has_feed or not self._watcher.problems)

    def _create_empty_series(self) -> dict[SiteId, DemandSeries]:
        timezone, resolution_minutes = self.calendar.timezone, self.calendar.resolution_minutes
        return {
            site_id: DemandSeries(site_id, timezone, resolution_minutes, 0, np.empty(0))
            for site_id in map(SiteId, self._options.sites or [DEFAULT_SITE_ID])
        }

    def _build_site(self, series: DemandSeries) -> Site:
        settings = self._get_settings(series.site_id)
        series = replace(series, weather=self._weather, region=settings.region or self._region)
        return Site.from_series(series, settings.closures)

    def _update_sites(self) -> bool:
        sites = {
            site_id: self.sites[site_id]
            if series is self._source_series.get(site_id)
            else self._build_site(series)
            for site_id, series in sorted(self._selected_series.items())
        }
        self._source_series = self._selected_series
        has_changed = sites != self.sites
        if has_changed:
            self.sites = sites
        return has_changed
