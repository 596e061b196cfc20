"""Entry point of the demand reader: export files to demand series, with a status for each row."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import polars as pl

from chargefed.demand.assembly import build_series
from chargefed.demand.directories import list_files
from chargefed.demand.exports import read_export
from chargefed.demand.options import ReadOptions, validate_read_settings
from chargefed.demand.records import IS_ACCEPTED, Export
from chargefed.demand.screening import screen_records
from chargefed.demand.series import DemandSeries
from chargefed.runtime.clock import load_clock
from chargefed.runtime.errors import InputError
from chargefed.runtime.identifiers import SiteId
from chargefed.tables.table import EmptyTableError
from chargefed.tables.times import AmbiguousDateOrderError

MAX_SITES = 20_000
MAX_INTERVALS = 250_000_000  # of all sites together, at 8 bytes each


@dataclass(frozen=True)
class RowTotals:
    row_count: int
    kwh: float


@dataclass(frozen=True)
class DemandDataset:
    exports: Sequence[Export]
    records: pl.DataFrame  # see `screen_records`
    timezone: str
    resolution_minutes: int
    notes: Sequence[str]  # repairs and inferences to report

    @cached_property
    def site_ids(self) -> list[SiteId]:
        site_ids = pl.col("site").filter(IS_ACCEPTED).unique().sort()
        return self.records.select(site_ids).to_series().to_list()

    @cached_property
    def series(self) -> dict[SiteId, DemandSeries]:
        return {series.site_id: series for series in self.iterate_series()}

    def iterate_series(self, site_id: SiteId | None = None) -> Iterator[DemandSeries]:
        """Yield the series of each site, or only that of `site_id`, without caching them."""
        return build_series(self.records, self.timezone, self.resolution_minutes, site_id)

    @property
    def row_count(self) -> int:
        return self.records.height

    @property
    def accepted(self) -> RowTotals:
        return RowTotals(
            *self.records.select(IS_ACCEPTED.sum(), pl.col("kwh").filter(IS_ACCEPTED).sum()).row(0)
        )

    @property
    def rejected(self) -> dict[str, RowTotals]:
        groups = self.records.group_by("reason").agg(pl.len(), pl.col("kwh").sum()).drop_nulls()
        return {
            reason: RowTotals(rows, kwh) for reason, rows, kwh in groups.sort("reason").iter_rows()
        }


def read_demand(
    paths: Sequence[Path],
    *,
    timezone: str,
    resolution_minutes: int = 15,
    options: ReadOptions = ReadOptions(),  # noqa: B008 (frozen)
    now: float | None = None,
) -> DemandDataset:
    """Read the files and directories in `paths`. Any invalid file raises InputError.

    `now` is the Unix time used to reject future dates, and defaults to the current time.
    """
    validate_read_settings(timezone, resolution_minutes, options)
    files = list_files(paths)
    if not files:
        raise InputError(f"no table files in {', '.join(map(str, paths))}; check the path")
    exports = []
    notes: list[str] = []
    for path, result in read_exports(files, timezone, options):
        if isinstance(result, Export):
            exports.append(result)
        elif isinstance(result, EmptyTableError) and len(files) > len(notes) + 1:
            notes.append(f"{path}: has no rows")
        else:
            raise result
    now = load_clock().now() if now is None else now
    return combine_exports(exports, timezone, resolution_minutes, options, notes, now=now)


def read_exports(
    files: Iterable[Path],
    timezone: str,
    options: ReadOptions,
    cached_exports: Iterable[Export] = (),
) -> Iterator[tuple[Path, Export | InputError]]:
    """Yield each path with its `Export`, or with the error that it raised.

    A file with an ambiguous date order (03/04) uses the order of the files with the same columns,
    among `files` and `cached_exports`, provided that all known orders agree.
    """
    orders = {(frozenset(export.roles.items()), export.date_order) for export in cached_exports}
    ambiguous_files = []
    for path in files:
        try:
            export = read_export(path, timezone, options)
            orders.add((frozenset(export.roles.items()), export.date_order))
            yield path, export
        except AmbiguousDateOrderError as error:
            ambiguous_files.append((path, error))
        except InputError as error:
            yield path, error
    known_orders = {order for _, order in orders if order}
    for path, ambiguity_error in ambiguous_files:
        result: Export | InputError = ambiguity_error
        if len(known_orders) == 1:
            (order,) = known_orders
            try:
                export = read_export(
                    path, timezone, options.model_copy(update={"date_order": order})
                )
                result = (
                    export
                    if (frozenset(export.roles.items()), order) in orders
                    else ambiguity_error
                )
            except InputError as error:
                result = error
        yield path, result


def combine_exports(
    exports: Sequence[Export],
    timezone: str,
    resolution_minutes: int,
    options: ReadOptions,
    notes: Sequence[str] = (),
    *,
    now: float,
) -> DemandDataset:
    """Screen `exports` together. `now` is the Unix time used to reject future dates."""

    def get_sort_key(export: Export) -> tuple[float, str]:
        last_start = export.records.select(pl.col("start").filter(IS_ACCEPTED).max()).item()
        return last_start or 0, export.path

    exports = sorted(exports, key=get_sort_key)
    records, shared_notes = screen_records(exports, options, now)
    file_notes = [f"{export.path}: {note}" for export in exports for note in export.notes]
    dataset = DemandDataset(
        exports, records, timezone, resolution_minutes, [*notes, *file_notes, *shared_notes]
    )
    _check_size(dataset)
    return dataset


def _check_size(dataset: DemandDataset) -> None:
    start, rows = pl.when(IS_ACCEPTED).then("start"), dataset.records.lazy()
    site_ranges = rows.group_by("site").agg(first=start.min(), last=start.max()).collect()
    seconds = site_ranges.select((pl.col("last").max() - pl.col("first")).sum()).item()
    if site_ranges.height > MAX_SITES or seconds / 60 / dataset.resolution_minutes > MAX_INTERVALS:
        raise InputError(
            f"{dataset.exports[-1].path}: {site_ranges.height:,} sites over this period exceed the "
            f"limit of {MAX_SITES:,} sites or {MAX_INTERVALS:,} intervals; read fewer, or check "
            "which column is the site (--column site=HEADER)"
        )
