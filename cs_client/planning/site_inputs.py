"""Matching the station's own and the provider's site files, and readings, to its sites."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from chargefed.demand.series import DemandSeries
from chargefed.planning.demand_distribution import DemandDistribution
from chargefed.planning.input_directory import ReadResults, list_input_files, read_input_files
from chargefed.planning.plan import DAY_S
from chargefed.planning.site import Site
from chargefed.planning.site_files import SiteDirectory, load_site_directory
from chargefed.planning.site_validation import (
    compute_usual_kw,
    validate_grid_limit,
    validate_same_offsets,
)
from chargefed.protocol.planning_messages import SiteFileRelay, compute_site_digest
from chargefed.runtime.errors import InputError
from chargefed.runtime.identifiers import SiteId, StationId
from cs_client.planning.site_state import (
    ControllerReading,
    compute_month_peak_kw,
    read_controller_reading,
    validate_reading,
)

SITES_DIRECTORY, STATE_DIRECTORY = "sites", "state"
USUAL_DEMAND_WINDOW_S = 28 * DAY_S


@dataclass(frozen=True)
class SiteInput:
    site: Site | None  # None if the site file is invalid
    error: str = ""
    relayed_site_digest: bytes = b""
    reading: ControllerReading | None = None


def prepare_site(
    entry: SiteInput,
    demand: DemandDistribution,
    series: DemandSeries,
    round_kw: Callable[[float], float] = float,
) -> Site:
    """Validate the site file against the site's data, and take the month's peak from that.

    `round_kw` is applied to every value from `series` and the reading.
    """
    if (site := entry.site) is None:
        raise InputError(entry.error)
    validate_same_offsets(site, demand.site_id, demand.starts, series.timezone)
    recent_kw = series.kwh[-USUAL_DEMAND_WINDOW_S // series.step_s :] * 3600 / series.step_s
    validate_grid_limit(site, demand.site_id, demand.mean / demand.step_hours)
    validate_grid_limit(site, demand.site_id, np.array([round_kw(compute_usual_kw(recent_kw))]))
    peak_kw = round_kw(compute_month_peak_kw(series, entry.reading, int(demand.starts[0])))
    return site.model_copy(update={"month_peak_kw": peak_kw if site.demand_charge_per_kw else 0.0})


class SiteInputLoader:
    """Parses a file again only when it has changed."""

    def __init__(self, directory: Path, station_id: StationId) -> None:
        self._directory, self._station_id = directory, station_id
        self._own_files: SiteDirectory | None = None
        self._readings: ReadResults[ControllerReading] | None = None

    def has_site_files(self) -> bool:
        return bool(list_input_files(self._directory / SITES_DIRECTORY))

    def load_inputs(
        self, site_ids: Collection[SiteId], relay: SiteFileRelay, now: float
    ) -> tuple[dict[SiteId, SiteInput], list[str]]:
        """Return the input of each site that has a site file, and the problems with any file.

        The station's own file wins even if it is invalid, so a typo never activates other limits.
        """
        own = load_site_directory(self._directory / SITES_DIRECTORY, self._own_files)
        self._own_files = own
        own_inputs = {
            str(name): SiteInput(None, error) for name, error in own.errors_by_site.items()
        }
        own_inputs |= {name: SiteInput(entry.site) for name, entry in own.site_files.items()}
        relayed_inputs = {
            name: SiteInput(None, f"at the provider, {error}")
            for name, error in relay.errors.items()
        } | {
            name: SiteInput(site, relayed_site_digest=compute_site_digest(site))
            for name, site in relay.sites.items()
        }
        problems = [str(error) for error in own.errors]
        inputs = self._match_names(relayed_inputs, site_ids, "the provider's site file", problems)
        inputs |= self._match_names(own_inputs, site_ids, "the site file", problems)
        problems += [entry.error for entry in inputs.values() if entry.error]

        files = list_input_files(self._directory / STATE_DIRECTORY)
        self._readings = read_input_files(files, read_controller_reading, self._readings)
        problems += [str(error) for error in self._readings.errors.values()]
        readings = {file.path.stem: value for file, value in self._readings.contents.items()}
        for site_id, reading in self._match_names(
            readings, site_ids, "the reading", problems
        ).items():
            if (entry := inputs.get(site_id)) and entry.site:
                try:
                    validate_reading(reading, entry.site.battery, now)
                except InputError as error:
                    problems.append(f"the reading of {site_id} is not used: {error}")
                else:
                    inputs[site_id] = SiteInput(entry.site, "", entry.relayed_site_digest, reading)
        return inputs, problems

    def _match_names[Value](
        self,
        values: Mapping[str, Value],
        site_ids: Collection[SiteId],
        description: str,
        problems: list[str],
    ) -> dict[SiteId, Value]:
        """A name is a site's, or the station's if it has one site. Append others to `problems`."""
        matches = {}
        for name, value in values.items():
            if name in site_ids:
                matches[SiteId(name)] = value
            elif name == self._station_id and len(site_ids) == 1:
                matches.setdefault(next(iter(site_ids)), value)
            else:
                examples = ", ".join(site_id[:60] for site_id in sorted(site_ids)[:5])
                problems.append(
                    f"{description} for {name[:60]} is not used; name it after one of the "
                    f"station's {len(site_ids)} sites ({examples})"
                )
        return matches
