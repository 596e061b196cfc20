"""The provider's market, and what the station submitted for each delivery day."""

import json
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from chargefed.forecasting.day_forecast import QUANTILE_LEVELS
from chargefed.protocol.market_messages import MarketInfo
from chargefed.runtime.documents import Document
from chargefed.runtime.errors import ChargefedError
from chargefed.runtime.files import write_atomically
from chargefed.runtime.identifiers import SiteId
from chargefed.runtime.serialization import Arrays, dump_arrays, load_arrays

MARKET_FILE = "market.json"
SUBMISSIONS_DIRECTORY = "submissions"
SUBMISSION_FORMAT_VERSION = 1
MAX_SUBMISSION_DAYS = 800


class _StoredMarket(Document):
    market: MarketInfo


@dataclass(frozen=True)
class Submission:
    """The total of the station's sites for one delivery day, without noise, in kWh per interval."""

    day: date
    starts: NDArray[np.int64]
    mean: NDArray[np.float64]  # of the demand
    quantiles: NDArray[np.float64]  # of the demand, (intervals, QUANTILE_LEVELS)
    import_kwh: NDArray[np.float64]  # the planned import; equal to `mean` without plans
    site_ids: tuple[SiteId, ...]


def load_market(directory: Path) -> MarketInfo | None:
    """Return None if the station in `directory` has never received its provider's market."""
    path = directory / MARKET_FILE
    return _StoredMarket.load(path).market if path.exists() else None


def save_market(directory: Path, market: MarketInfo) -> None:
    """The provider repeats the market in every session. A repeat is not written."""
    with suppress(ChargefedError):
        if load_market(directory) == market:
            return
    _StoredMarket(market=market).save(directory / MARKET_FILE)


def stage_submission(directory: Path, submission: Submission) -> None:
    """Store `submission` durably. It counts only after `commit_submission`."""
    arrays: Arrays = {
        "starts": submission.starts,
        "mean": submission.mean,
        "quantiles": submission.quantiles,
        "import_kwh": submission.import_kwh,
        "site_ids": np.frombuffer(json.dumps(submission.site_ids).encode(), np.uint8),
    }
    path = directory / SUBMISSIONS_DIRECTORY / f"{submission.day}.staged"
    write_atomically(path, dump_arrays(arrays, SUBMISSION_FORMAT_VERSION), secret=True)
    for abandoned_path in set(path.parent.glob("*.staged")) - {path}:
        abandoned_path.unlink()


def commit_submission(directory: Path, day: date) -> None:
    """Count the staged submission of `day`, if any, and keep the latest MAX_SUBMISSION_DAYS."""
    path = directory / SUBMISSIONS_DIRECTORY / f"{day}.staged"
    if path.exists():
        path.replace(path.with_suffix(".safetensors"))
        for expired_path in _list_submission_files(directory)[:-MAX_SUBMISSION_DAYS]:
            expired_path.unlink()


def load_submissions(directory: Path, first_day: date, last_day: date) -> list[Submission]:
    """Return the submissions from `first_day` to `last_day`, both included, in ascending order."""
    shapes: dict[str, tuple[int, ...]] = {"quantiles": (len(QUANTILE_LEVELS),)}
    shapes |= dict.fromkeys(("starts", "mean", "import_kwh", "site_ids"), ())
    submissions = []
    for path in _list_submission_files(directory):
        if str(first_day) <= path.stem <= str(last_day):
            arrays = load_arrays(path.read_bytes(), str(path), SUBMISSION_FORMAT_VERSION, shapes)
            site_ids = tuple(json.loads(arrays.pop("site_ids").tobytes()))
            day = date.fromisoformat(path.stem)
            submissions.append(Submission(day, site_ids=site_ids, **arrays))
    return submissions


def _list_submission_files(directory: Path) -> list[Path]:
    return sorted((directory / SUBMISSIONS_DIRECTORY).glob("????-??-??.safetensors"))
