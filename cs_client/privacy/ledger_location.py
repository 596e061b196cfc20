"""The files in which one site's privacy spending is recorded."""

from dataclasses import dataclass
from datetime import UTC, date, datetime
from pathlib import Path

from chargefed.runtime.documents import Document

BUDGET_FILE = "privacy-budget.json"
ROW_LEDGER_FILE = "privacy-exposure.safetensors"
RESTORE_MARKER_FILE = "privacy-restored.json"

_MAX_UTC_OFFSET_S = 14 * 3600


class RestoreMarker(Document):
    """The station may have trained on any earlier reading after its backup, so all are spent."""

    restored_at: int


@dataclass(frozen=True)
class LedgerLocation:
    """Spending is the maximum over all directories. Without any, it is kept in memory."""

    directories: tuple[Path, ...] = ()  # read and written
    inherited_directories: tuple[Path, ...] = ()  # only read

    def list_existing_files(self, name: str) -> list[Path]:
        directories = *self.directories, *self.inherited_directories
        return [path for directory in directories if (path := directory / name).exists()]

    def find_last_spent_day(self) -> date:
        """Return the last local day, in any time zone, whose spending is unknown, or `date.min`."""
        markers = map(RestoreMarker.load, self.list_existing_files(RESTORE_MARKER_FILE))
        timestamps = (marker.restored_at + _MAX_UTC_OFFSET_S for marker in markers)
        return max((datetime.fromtimestamp(t, UTC).date() for t in timestamps), default=date.min)

    def list_output_files(self, name: str) -> list[Path]:
        return [directory / name for directory in self.directories]


IN_MEMORY = LedgerLocation()
