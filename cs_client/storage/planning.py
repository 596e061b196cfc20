"""A station's `planning/` directory: relayed inputs, submitted schedules and the status."""

from collections.abc import Mapping
from datetime import date
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from chargefed.protocol.market_messages import JsonMessage
from chargefed.protocol.service_pb2 import Kind
from chargefed.runtime.documents import Document
from chargefed.runtime.errors import ChargefedError
from chargefed.runtime.files import write_atomically
from chargefed.runtime.identifiers import SiteId
from chargefed.runtime.serialization import dump_arrays, load_arrays

PLANNING_DIRECTORY = "planning"
SUBMISSION_FORMAT_VERSION = 1
MAX_SUBMISSION_COUNT = 7
_SITE_PREFIX = "site:"


class PlanningReport(Document):
    """`status.json`: the result of the latest planning pass."""

    site_count_by_day: dict[date, int] = Field(default_factory=dict)
    problems: tuple[str, ...] = ()  # with the inputs
    warnings: tuple[str, ...] = ()  # of the plans


def load_planning_report(directory: Path) -> PlanningReport:
    path = directory / PLANNING_DIRECTORY / "status.json"
    return PlanningReport.load(path) if path.exists() else PlanningReport()


def save_planning_report(directory: Path, report: PlanningReport) -> None:
    report.save(directory / PLANNING_DIRECTORY / "status.json")


def save_relay(directory: Path, relay: JsonMessage) -> None:
    write_atomically(_get_relay_path(directory, relay.kind), relay.to_message().payload)


def load_relay[Relay: JsonMessage](directory: Path, relay_type: type[Relay]) -> Relay | None:
    """Return None if the file is absent or damaged. The provider sends it again in each session."""
    try:
        return relay_type.from_payload(_get_relay_path(directory, relay_type.kind).read_bytes())
    except OSError, ChargefedError:
        return None


def _get_relay_path(directory: Path, kind: Kind) -> Path:
    """The name carries the format version."""
    return directory / PLANNING_DIRECTORY / f"{Kind.Name(kind).lower()}.v1.json"


def save_submitted_import(
    directory: Path,
    day: date,
    starts: NDArray[np.int64],
    import_kwh: Mapping[SiteId, NDArray[np.float64]],
) -> None:
    arrays = {_SITE_PREFIX + site_id: kwh for site_id, kwh in import_kwh.items()}
    path = directory / PLANNING_DIRECTORY / f"submitted-{day}.safetensors"
    content = dump_arrays({"starts": starts, **arrays}, SUBMISSION_FORMAT_VERSION)
    write_atomically(path, content, secret=True)
    for expired_path in _list_submission_files(directory)[:-MAX_SUBMISSION_COUNT]:
        expired_path.unlink()


def load_submitted_import(
    directory: Path, starts: NDArray[np.int64]
) -> dict[SiteId, NDArray[np.float64]]:
    """Return each site's submitted kWh at `starts`, with NaN where it submitted nothing."""
    import_kwh: dict[SiteId, NDArray[np.float64]] = {}
    for path in _list_submission_files(directory):
        arrays = load_arrays(
            path.read_bytes(), str(path), SUBMISSION_FORMAT_VERSION, {"starts": ()}
        )
        _, rows, source_rows = np.intersect1d(starts, arrays.pop("starts"), return_indices=True)
        for key, kwh in arrays.items() if len(rows) else ():
            site_id = SiteId(key.removeprefix(_SITE_PREFIX))
            import_kwh.setdefault(site_id, np.full(len(starts), np.nan))[rows] = kwh[source_rows]
    return import_kwh


def _list_submission_files(directory: Path) -> list[Path]:
    """In the order of writing, so that a clock jump cannot displace the current days."""
    paths = (directory / PLANNING_DIRECTORY).glob("submitted-*.safetensors")
    return sorted(paths, key=lambda path: (path.stat().st_mtime_ns, path.name))
