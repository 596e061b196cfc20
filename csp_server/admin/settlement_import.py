"""Import of the settlement files in the provider's directory into the database.

A file is parsed once per content. Its values stay when it is deleted, until it is withdrawn.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory

import numpy as np
from sqlalchemy import Connection

from chargefed.runtime.errors import InputError
from chargefed.runtime.files import write_atomically
from chargefed.runtime.market_calendar import MarketCalendar
from csp_server.data_sources import input_mirror
from csp_server.provider import Provider
from csp_server.storage import input_files, settlement
from csp_server.storage.audit import AuditEvent
from csp_server.storage.meter import load_meter_total
from csp_server.storage.settlement import GridValues, ImportedFile, SeriesName

UPLOAD_DIRECTORIES = ("meter", "imbalance", "positions", "prices")
OPTIONS_FILE = "options.toml"
MAX_NAME_LENGTH = 100
REVISION_TOLERANCE_KWH = 1e-6


@dataclass(frozen=True)
class ParsedFile:
    series: Mapping[SeriesName, GridValues]
    warning: str | None = None


def import_settlement_files(provider: Provider) -> list[str]:
    """Import each new or changed file, oldest first, and return the problems with present files."""
    with input_mirror.lock_inputs(provider.directory):
        mirror = input_mirror.sync_input_files(
            provider.directory, provider.database, UPLOAD_DIRECTORIES
        )
        with provider.database.begin_read() as db:
            imported, calendar = (
                settlement.list_imported_files(db),
                provider.get_market_calendar(db),
            )
        deleted_paths = imported.keys() - mirror.files.keys() - mirror.problems.keys()
        if refused_paths := [path for path in deleted_paths if imported[path].error]:
            with provider.database.begin_write() as db:
                settlement.delete_files_without_values(db, refused_paths)
        problems = list(mirror.problems.values())
        for path in sorted(mirror.files, key=lambda path: (mirror.files[path].modified_ns, path)):
            if path.endswith(f"/{OPTIONS_FILE}"):
                continue
            options_file = mirror.files.get(f"{path.partition('/')[0]}/{OPTIONS_FILE}")
            options_digest = options_file.digest if options_file else ""
            options = f"{calendar.timezone} {provider.settings.prices.area} {options_digest}"
            file, digest = imported.get(path), mirror.files[path].digest
            if file is None or (file.digest, file.options) != (digest, options):
                file = _import_file(provider, calendar, path, digest, options)
            if file.error:
                problems.append(file.error)
        return problems


def list_refused_files(db: Connection) -> list[str]:
    """Return the reason for each refused file that has not been deleted since."""
    stored = input_files.list_stored_files(db, UPLOAD_DIRECTORIES)
    return [
        file.error
        for path, file in settlement.list_imported_files(db).items()
        if file.error and path in stored and not stored[path].is_deleted
    ]


def upload_file(provider: Provider, kind: str, name: str, content: bytes, actor: str) -> str:
    """Store `content` in the directory `kind`, import it and return its path.

    A file that would be refused raises InputError, and is not stored.
    """
    if kind not in UPLOAD_DIRECTORIES:
        raise InputError(f"kind must be one of {', '.join(UPLOAD_DIRECTORIES)}, got {kind!r}")
    path = PurePosixPath(kind, _sanitize_file_name(name))
    with provider.database.begin_read() as db:
        calendar = provider.get_market_calendar(db)
    with TemporaryDirectory() as staging:
        write_atomically(Path(staging, path), content)
        _parse_file(provider, calendar, Path(staging), str(path))
    with input_mirror.lock_inputs(provider.directory):
        import_settlement_files(provider)
        with provider.database.begin_admin_write() as db:
            # Browsers give every download of a portal one name, so an upload replaces no file.
            used_paths, stem, number = settlement.list_imported_files(db), path.stem, 1
            while str(path) in used_paths or (provider.directory / path).exists():
                number += 1
                path = path.with_stem(f"{stem}-{number}")
            provider.audit.append(db, AuditEvent(actor, "upload", str(path)))
        write_atomically(provider.directory / path, content)
        import_settlement_files(provider)
    return str(path)


def withdraw_file(provider: Provider, path: str, actor: str = "operator") -> None:
    """Delete the file `path` and every value imported from it, so that earlier values hold."""
    with input_mirror.lock_inputs(provider.directory):
        import_settlement_files(provider)
        with provider.database.begin_read() as db:
            if settlement.get_imported_file(db, path) is None:
                raise InputError(
                    f"{path!r} was not imported; `csp-server imports` lists the files that were"
                )
        input_mirror.delete_input_file(provider.directory, provider.database, path)
        with provider.database.begin_admin_write() as db:
            settlement.delete_imported_file(db, path)
            provider.audit.append(db, AuditEvent(actor, "withdraw-file", path))


def _sanitize_file_name(name: str) -> str:
    name = re.sub(r"[^\w.()-]+", "_", re.split(r"[/\\]", name)[-1], flags=re.ASCII)
    name = name[-MAX_NAME_LENGTH:].lstrip("._-") or "upload"
    is_ignored = name == OPTIONS_FILE or name.endswith((".part", ".tmp", ".crdownload"))
    return f"{name}.csv" if is_ignored else name


def _parse_file(provider: Provider, calendar: MarketCalendar, root: Path, path: str) -> ParsedFile:
    # Deferred, because the readers import polars, and most calls find no new file.
    from csp_server.admin.settlement_parsing import parse_settlement_file

    try:
        return ParsedFile(*parse_settlement_file(provider, calendar, root / path, path))
    except InputError as error:
        raise InputError(str(error).replace(str(root / path), path)) from error


def _import_file(
    provider: Provider, calendar: MarketCalendar, path: str, digest: str, options: str
) -> ImportedFile:
    parsed, error = ParsedFile({}), None
    try:
        parsed = _parse_file(provider, calendar, provider.directory, path)
    except InputError as refusal:
        error = str(refusal)
    now = int(provider.clock.now())
    with provider.database.begin_admin_write() as db:
        previous = settlement.get_imported_file(db, path)
        if previous and (previous.digest, previous.options) == (digest, options):
            return previous  # Another provider of this federation has imported it meanwhile.
        file = ImportedFile(
            path=path,
            digest=digest,
            options=options,
            sequence=settlement.get_next_sequence(db),
            imported_at=now,
            first_start=min((grid.start for grid in parsed.series.values()), default=None),
            last_end=max((grid.end for grid in parsed.series.values()), default=None),
            error=error,
            warning=parsed.warning,
        )
        if previous and previous.digest == digest and previous.first_start and previous.last_end:
            # Only the options have changed, which can move every value to another time.
            if error:
                file = replace(file, first_start=previous.first_start, last_end=previous.last_end)
            else:
                settlement.clear_values(db, path, previous.first_start, previous.last_end)
        settlement.add_imported_file(db, file)
        if not error:
            detail = _store_series(db, calendar, file, parsed.series)
            provider.audit.append(db, AuditEvent("provider", "import", path, detail))
    return file


def _store_series(
    db: Connection,
    calendar: MarketCalendar,
    file: ImportedFile,
    series: Mapping[SeriesName, GridValues],
) -> str:
    """Store `series`, record which days of the meter total it revises, and describe the change."""
    first_day = calendar.get_day(min(grid.start for grid in series.values()))
    last_day = calendar.get_day(max(grid.end for grid in series.values()) - 1)
    revised = _find_revised_days(db, calendar, series["meter"]) if "meter" in series else {}
    for name, grid in series.items():
        settlement.add_values(db, name, file.path, file.sequence, grid)
    settlement.add_meter_revisions(db, revised, file.sequence, file.imported_at)
    revision_note = f"; revises {len(revised)} of these days" if revised else ""
    return f"{first_day} to {last_day}{revision_note}; SHA-256 {file.digest}"


def _find_revised_days(
    db: Connection, calendar: MarketCalendar, meter: GridValues
) -> dict[date, float]:
    """Return the former total of each complete day in which `meter` changes a value."""
    former = settlement.load_values(db, "meter", meter.start, meter.end).values
    changed = np.flatnonzero(np.abs(former - meter.values) > REVISION_TOLERANCE_KWH)
    days = {calendar.get_day(meter.start + settlement.STEP_S * index) for index in changed.tolist()}
    totals = {
        day: float(load_meter_total(db, calendar, day, day).kwh.sum()) for day in sorted(days)
    }
    return {day: kwh for day, kwh in totals.items() if not np.isnan(kwh)}
