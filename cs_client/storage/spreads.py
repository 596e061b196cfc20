"""The spreads that the provider has published, in one file per delivery day."""

from contextlib import suppress
from datetime import date
from pathlib import Path

from chargefed.protocol.settlement_messages import DaySpreads
from chargefed.runtime.documents import Document
from chargefed.runtime.errors import ChargefedError

SPREADS_DIRECTORY = "spreads"
MAX_STORED_DAYS = 800


class _StoredSpreads(Document):
    spreads: DaySpreads


def save_spreads(directory: Path, spreads: DaySpreads) -> None:
    """Store `spreads`, and delete all but the latest MAX_STORED_DAYS."""
    _StoredSpreads(spreads=spreads).save(_get_path(directory, spreads.day))
    for path in _list_files(directory)[:-MAX_STORED_DAYS]:
        path.unlink()


def delete_spreads(directory: Path, day: date) -> None:
    _get_path(directory, day).unlink(missing_ok=True)


def load_spreads(directory: Path, first_day: date = date.min) -> dict[date, DaySpreads]:
    """Return the days from `first_day` on. A damaged file is left out, and so fetched again."""
    days = {}
    for path in _list_files(directory):
        if path.stem >= first_day.isoformat():
            with suppress(ChargefedError):
                spreads = _StoredSpreads.load(path).spreads
                days[spreads.day] = spreads
    return days


def _get_path(directory: Path, day: date) -> Path:
    return directory / SPREADS_DIRECTORY / f"{day}.json"


def _list_files(directory: Path) -> list[Path]:
    return sorted((directory / SPREADS_DIRECTORY).glob("????-??-??.json"))
