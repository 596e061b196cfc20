"""`cs-client inspect`: report how export files are parsed, or what a station's history holds."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from chargefed.demand.flags import with_read_flags

if TYPE_CHECKING:
    from chargefed.demand.options import ReadOptions
    from chargefed.demand.summary import DatasetSummary

app = typer.Typer()

BARS = " ▁▂▃▄▅▆▇█"
MAX_LISTED_LINES = 40


@app.command("inspect")
@with_read_flags
def inspect_exports(
    options: ReadOptions,
    files: Annotated[
        list[Path] | None, typer.Argument(metavar="[FILE]...", help="Files or directories.")
    ] = None,
    timezone: Annotated[
        str | None,
        typer.Option("--timezone", metavar="ZONE", help="The sites' zone, such as Europe/London."),
    ] = None,
    station: Annotated[
        Path | None,
        typer.Option("--station", metavar="DIR", help="Show a station's history instead of files."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    rows_file: Annotated[
        Path | None,
        typer.Option("--rows", metavar="FILE", help="Write the status of every row as CSV."),
    ] = None,
) -> None:
    """Show how exports are parsed, or a station's history, with the status of every row."""
    from chargefed.demand.reading import read_demand
    from chargefed.demand.summary import summarize_dataset
    from chargefed.runtime.errors import InputError

    report = None
    if station:
        from chargefed.runtime.clock import load_clock
        from cs_client.sites.history.report import load_history_report
        from cs_client.storage.station_store import StationStore

        if files or timezone or options != type(options)():
            raise InputError(
                "--station uses the station's stored options; give no files or options"
            )
        dataset, report = load_history_report(StationStore(station), load_clock().now())
    elif files and timezone:
        dataset = read_demand(files, timezone=timezone, options=options)
    else:
        raise InputError("give files and --timezone, or --station DIR")
    summary = summarize_dataset(dataset)
    if rows_file:
        _write_rows(summary, rows_file)
    if as_json:
        history = {"history": report.to_json()} if report else {}
        typer.echo(json.dumps(summary.to_json() | history, indent=2))
    else:
        for line in (*_format_report(summary), *(report.format_lines() if report else ())):
            # Names come from input files, so remove terminal control characters.
            typer.echo("".join(c if c.isprintable() else " " for c in line).rstrip())


def _write_rows(summary: DatasetSummary, path: Path) -> None:
    from chargefed.demand.records import Reason
    from chargefed.runtime.files import write_result
    from chargefed.runtime.local_time import format_local_time
    from chargefed.tables.writing import format_csv

    dataset = summary.dataset
    records = dataset.records.select("file", "line", "site", "start", "kwh", "reason")
    rows = (
        (
            dataset.exports[file].path,
            line,
            site,
            format_local_time(start, dataset.timezone)
            if start and reason != Reason.BAD_DATE
            else None,
            kwh,
            reason or "kept",
        )
        for file, line, site, start, kwh, reason in records.sort("file", "line").iter_rows()
    )
    write_result(path, format_csv(["file", "line", "site", "start", "kwh", "fate"], rows))


def _format_report(summary: DatasetSummary) -> Iterator[str]:
    dataset = summary.dataset
    layouts: dict[str, list[str]] = {}
    for export in dataset.exports:
        roles = ", ".join(f"{role}={header!r}" for role, header in export.roles.items())
        layouts.setdefault(f"{export.kind}: {roles}", []).append(export.path)
    for layout, paths in layouts.items():
        yield from _truncate_lines(paths)
        yield f"  {layout}"
    yield from _truncate_lines([f"Note: {note}" for note in dataset.notes])

    yield ""
    yield f"{'':34}{'rows':>11}{'kWh':>16}"
    yield f"{'kept':34}{dataset.accepted.row_count:>11,}{dataset.accepted.kwh:>16,.1f}"
    for reason, totals in dataset.rejected.items():
        example = summary.list_example_locations(reason)[0]
        yield f"{reason:34}{totals.row_count:>11,}{totals.kwh:>16,.1f}  first at {example}"
    yield f"{'all':34}{dataset.row_count:>11,}"
    if summary.masked_kwh >= 0.05:
        yield f"Of the kept energy, {summary.masked_kwh:,.1f} kWh lies in intervals marked unknown."
    if summary.coverage:
        yield from _format_coverage(summary)
        yield from _format_week_plot(summary)


def _truncate_lines(lines: list[str]) -> Iterator[str]:
    yield from lines[:MAX_LISTED_LINES]
    if len(lines) > MAX_LISTED_LINES:
        yield f"and {len(lines) - MAX_LISTED_LINES:,} more, which --json lists"


def _format_coverage(summary: DatasetSummary) -> Iterator[str]:
    sites = sorted(summary.coverage, key=lambda site: -site.kwh)
    width = max(4, *(len(site.site_id) for site in sites[:MAX_LISTED_LINES]))
    yield ""
    yield f"{'site':{width}}  {'from':10}  {'to':10}{'kWh':>14}{'known':>8}"
    yield from _truncate_lines(
        [
            f"{site.site_id:{width}}  {site.first[:10]}  {site.last[:10]}{site.kwh:>14,.1f}"
            f"{site.known_fraction:>8.1%}"
            + (f"  {site.outage_count} outage(s) masked" if site.outage_count else "")
            + (f"  silent for {site.silent_days} days" if site.silent_days else "")
            + (
                f"  {len(site.outliers)} interval(s) with {site.outlier_kwh:,.0f} kWh "
                f"masked as outliers, the last at {site.outliers[-1]}"
                if site.outliers
                else ""
            )
            for site in sites
        ]
    )


def _format_week_plot(summary: DatasetSummary) -> Iterator[str]:
    peak = summary.week_kw.max()
    yield ""
    yield f"Mean week in {summary.dataset.timezone}, all sites; a full bar is {peak:,.1f} kW"
    yield "     " + "".join(f"{hour:<12}" for hour in ("00:00", "06:00", "12:00", "18:00"))
    for name, loads in zip(
        ["Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"], summary.week_kw, strict=True
    ):
        yield f"{name}  " + "".join(2 * BARS[round(8 * kw / (peak or 1))] for kw in loads)
