"""Backup and restore of a station, and removal of rows from its history."""

from pathlib import Path

from chargefed.runtime.errors import ChargefedError, InputError
from chargefed.runtime.files import lock_directory
from chargefed.runtime.staging import stage_directory
from cs_client.privacy.ledger_location import RESTORE_MARKER_FILE, RestoreMarker
from cs_client.sites.history.layout import HistoryLayout
from cs_client.sites.history.merging import discard_rows, merge_backup
from cs_client.sites.history.store import HistoryStore, ManifestError
from cs_client.sites.history.updating import OpenHistory, open_history
from cs_client.sites.reader_protocol import ReadRequest
from cs_client.storage.aggregation import load_unmask_ledger, save_unmask_ledger
from cs_client.storage.backup import extract_backup, write_backup
from cs_client.storage.market import load_market
from cs_client.storage.station_store import StationStore

_MAX_DELIVERY_LEAD_S = 49 * 3600  # from a request to the end of its delivery day
_SPENDING_NOTE = (
    "; its privacy spending since the backup is unknown, so it trains only on new days, and "
    "joins no sum for tomorrow"
)


def back_up_station(store: StationStore, output_file: Path, now: float) -> int:
    """Return the number of files written. The station may be running."""
    with open_history(ReadRequest.from_store(store), now) as opened:
        if output_file.exists() and any(s.records is None for s in opened.history.segments):
            raise ChargefedError(f"{output_file} is not overwritten: {opened.list_problems()[-1]}")
        layout = opened.store.layout
        # Without the cursor, a restored station fetches the feed from the beginning.
        excluded = [layout.damaged_directory, layout.feed_cursor_file]
        if token_path := (feed := store.load_settings().ocpi) and feed.token_file:
            excluded.append(store.path / token_path)
        return write_backup(store.path, output_file, excluded)


def restore_station(
    backup_file: Path, store: StationStore, now: float, *, is_final: bool = False
) -> str:
    """Restore a whole station into an empty directory, or else only add its missing history.

    An existing station keeps its other files, since older privacy ledgers would undercount.
    `is_final` states that the station has not run since the backup, so its ledgers are complete.
    """
    has_station = store.options_file.is_file()
    with stage_directory(store.path, store.options_file.name) as staged:
        if not has_station and set(store.path.glob("*")) - {staged.path}:
            raise InputError(f"{store.path} is neither empty nor a station's directory")
        extract_backup(backup_file, staged.content)
        if not has_station:
            if not is_final:
                _mark_spending_unknown(staged.content, now)
            staged.install()
            store.path.chmod(0o700)
            return f"restored the station in {store.path}" + ("" if is_final else _SPENDING_NOTE)
        backup = HistoryStore(HistoryLayout(staged.content)).load()
    with lock_directory(store.path, "station"):
        layout = HistoryLayout(store.path)
        try:
            with layout.create_lock():
                HistoryStore(layout).load()
        except ManifestError:
            layout.directory.rename(store.path / f".history-damaged-{int(now)}")
        with open_history(ReadRequest.from_store(store), now) as opened:
            opened.history = merge_backup(opened.history, backup, now)
            opened.build_dataset(opened.history)  # Raises InputError if the rows conflict.
            return _save_changes(opened)


def discard_file_rows(store: StationStore, file: Path, now: float) -> str:
    request = ReadRequest.from_store(store)
    with lock_directory(store.path, "station"), open_history(request, now) as opened:
        opened.history = discard_rows(opened.history, {str(file), str(file.absolute())}, now)
        return _save_changes(opened)


def _mark_spending_unknown(directory: Path, now: float) -> None:
    """Treat every reading up to `now`, and every delivery day that could be asked for, as used."""
    RestoreMarker(restored_at=int(now)).save(directory / RESTORE_MARKER_FILE)
    until = int(now) + _MAX_DELIVERY_LEAD_S
    if market := load_market(directory):
        until = market.calendar.get_day_bounds(market.calendar.get_delivery_day(now))[1]
    changes = {"pending": None, "unknown_until": until}
    save_unmask_ledger(directory, load_unmask_ledger(directory).model_copy(update=changes))


def _save_changes(opened: OpenHistory) -> str:
    """Return the descriptions of the changes saved."""
    if not opened.save():
        raise ChargefedError(opened.problems[-1])
    return "; ".join(text for at, text in opened.history.changes if at == opened.now)
