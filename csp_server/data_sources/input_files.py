"""The operator's input files in the provider's directory: `sites/` and `prices/`."""

from functools import partial
from pathlib import Path

from chargefed.planning.input_directory import ReadResults, list_input_files, read_input_files
from chargefed.planning.prices import Prices
from chargefed.planning.site_files import SiteDirectory, load_site_directory
from chargefed.runtime.identifiers import StationId

SITES_DIRECTORY, PRICES_DIRECTORY = "sites", "prices"


class InputFileCache:
    """Parses a file again only when it has changed, or could not be opened."""

    def __init__(self, provider_directory: Path) -> None:
        self.sites_directory = provider_directory / SITES_DIRECTORY
        self.prices_directory = provider_directory / PRICES_DIRECTORY
        self._sites: SiteDirectory | None = None
        self._sites_by_station: dict[StationId, SiteDirectory] = {}
        self._prices: dict[tuple[str, str | None], ReadResults[Prices]] = {}

    def load_sites(self) -> SiteDirectory:
        """Load `sites/NAME.toml`, for stations with one site."""
        self._sites = sites = load_site_directory(self.sites_directory, self._sites)
        return sites

    def load_sites_by_station(self) -> dict[StationId, SiteDirectory]:
        """Load `sites/NAME/SITE.toml`, for stations with several sites."""
        self._sites_by_station = sites = {
            StationId(path.name): load_site_directory(
                path, self._sites_by_station.get(StationId(path.name))
            )
            for path in sorted(self.sites_directory.glob("[!.]*/"))
        }
        return sites

    def load_prices(self, timezone: str, area: str | None = None) -> ReadResults[Prices]:
        """Load all price files, newest first. `timezone` applies to timestamps without one."""
        if not (files := list_input_files(self.prices_directory)):
            return ReadResults()
        # Deferred so that a provider without price files never imports polars.
        from chargefed.planning.price_file import read_prices

        read_file = partial(read_prices, timezone=timezone, area=area)
        results = read_input_files(files, read_file, self._prices.get((timezone, area)))
        self._prices = {(timezone, area): results}
        return results
