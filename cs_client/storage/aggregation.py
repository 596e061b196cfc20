"""The record of the participant lists for which the station has masked and unmasked."""

from dataclasses import dataclass
from datetime import date
from pathlib import Path

from chargefed.secure_aggregation.station_state import UnmaskLedger

LEDGER_FILE = "aggregation.json"


@dataclass(frozen=True)
class DayPeers:
    day: date
    peers: tuple[str, ...]


def load_unmask_ledger(directory: Path) -> UnmaskLedger:
    path = directory / LEDGER_FILE
    return UnmaskLedger.load(path) if path.exists() else UnmaskLedger()


def save_unmask_ledger(directory: Path, ledger: UnmaskLedger) -> None:
    ledger.save(directory / LEDGER_FILE, secret=True)


def load_peers(directory: Path, first_day: date, last_day: date) -> list[DayPeers]:
    """Return the other members of each sum from `first_day` to `last_day`, both included."""
    unmasked = sorted(load_unmask_ledger(directory).unmasked, key=lambda item: item.day)
    return [
        DayPeers(item.day, item.peers) for item in unmasked if first_day <= item.day <= last_day
    ]
