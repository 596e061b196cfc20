"""Conversion of one settlement file into series, which are checked against the frozen bids."""

import re
from pathlib import Path

import numpy as np

from chargefed.demand.day_grid import to_wall_clock
from chargefed.demand.options import ReadOptions
from chargefed.planning.cost_share import Array
from chargefed.planning.price_file import read_prices
from chargefed.runtime.errors import InputError
from chargefed.runtime.files import read_toml
from chargefed.runtime.market_calendar import MarketCalendar
from csp_server.admin.settlement_bids import load_expected_energy
from csp_server.data_sources import settlement_files
from csp_server.market import settlement_checks as checks
from csp_server.provider import Provider
from csp_server.storage.settlement import DAY_S, STEP_S, GridValues, SeriesName

type ParseResult = tuple[dict[SeriesName, GridValues], str | None]  # the series, and a warning


class FileOptions(ReadOptions):
    """The schema of `options.toml`, which applies to all files of its directory."""

    accept_implausible: bool = False


def parse_settlement_file(
    provider: Provider, calendar: MarketCalendar, source: Path, path: str
) -> ParseResult:
    """Parse the file `source`, whose path in the provider's directory is `path`."""
    kind = path.partition("/")[0]
    options_path = provider.directory / kind / "options.toml"
    try:
        # Day-ahead prices are read exactly as planning reads them.
        has_options = kind != "prices" and options_path.exists()
        options = read_toml(options_path, FileOptions) if has_options else FileOptions()
        if kind in ("meter", "positions"):
            name: SeriesName = "meter" if kind == "meter" else "position"
            return _parse_energy(provider, calendar, source, name, options)
        area = provider.settings.prices.area
        return _parse_prices(
            source, kind, options.data_timezone or calendar.timezone, options, area
        ), None
    except InputError as error:
        if kind == "prices":
            raise
        raise InputError(_replace_flags(str(error), f"{kind}/options.toml")) from error
    except (OSError, ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise InputError(f"{source} cannot be read ({type(error).__name__})") from error


def _replace_flags(message: str, options_path: str) -> str:
    """Rewrite the command-line flags that the shared readers suggest as keys of `FileOptions`."""

    def format_key(match: re.Match[str]) -> str:
        key, value = match[1].replace("-", "_"), match[2]
        if key == "column":
            role, _, header = value.strip("'").partition("=")
            return f'columns.{role} = "{header}"'
        return f'{key} = "{value.lower() if key == "unit" else value}"'

    flags = r"--(unit|data-timezone|date-order|kind|column) ('[^']*'|[\w/=+-]+)"
    message, count = re.subn(flags, format_key, message)
    if count or "accept_implausible" in message:
        message += f" (these keys belong in {options_path})"
    return message


def _parse_prices(
    source: Path, kind: str, timezone: str, options: FileOptions, area: str | None
) -> dict[SeriesName, GridValues]:
    resample = settlement_files.resample_prices
    if kind == "prices":
        prices = read_prices(source, timezone, options.date_order, area=area)
        return {"day_ahead": resample(prices)}
    file = settlement_files.read_imbalance_prices(source, timezone, options.date_order, area=area)
    series: dict[SeriesName, GridValues] = {
        "shortage_price": resample(file.shortage),
        "surplus_price": resample(file.surplus),
    }
    if file.day_ahead:
        series["day_ahead"] = resample(file.day_ahead)
    return series


def _parse_energy(
    provider: Provider,
    calendar: MarketCalendar,
    source: Path,
    name: SeriesName,
    options: FileOptions,
) -> ParseResult:
    now = provider.clock.now()
    file = settlement_files.read_energy_file(source, calendar.timezone, options, now)
    kwh, warnings = file.kwh, []
    if lines := file.unreadable_lines:
        warnings.append(
            f"rows without a readable time or value count as missing: {len(lines):,}, the first "
            f"on line {min(lines)}"
        )
    if name == "meter" and not options.accept_implausible:
        is_placeholder = _find_placeholders(kwh, calendar.timezone, now)
        if is_placeholder.any():
            kwh = GridValues(kwh.start, np.where(is_placeholder, np.nan, kwh.values))
            warnings.append(
                f"{is_placeholder.sum() * STEP_S / 3600:,.0f} h of zeros fill whole days or lie in "
                "the future, and count as missing"
            )
        if np.isnan(kwh.values).all() and is_placeholder.any():
            raise InputError(
                f"{source} holds only zeros, which is how a missing meter total is often written; "
                "if they are real, set accept_implausible = true"
            )
    if np.isnan(kwh.values).all():
        raise InputError(f"{source} covers no quarter of an hour completely")
    if name == "meter" and file.step_s > 60 * calendar.resolution_minutes:
        warnings.append(
            f"its rows of {file.step_s // 60} minutes are spread evenly over intervals of "
            f"{calendar.resolution_minutes}, which understates the imbalance"
        )
    if not options.accept_implausible:
        with provider.database.begin_read() as db:
            expected, mean_kwh = load_expected_energy(db, calendar, kwh.start, kwh.end)
        warnings += _check_plausibility(source, kwh.values, expected, mean_kwh, calendar.timezone)
    return {name: kwh}, "; ".join(warnings) or None


def _find_placeholders(kwh: GridValues, timezone: str, now: float) -> np.ndarray:
    """Return a mask of the zeros that pad a file: whole days, and an end after `now`."""
    starts = np.arange(kwh.start, kwh.end, STEP_S)
    day_numbers = to_wall_clock(starts, timezone) // DAY_S
    day_numbers -= day_numbers[0]
    is_zero, is_nonzero = kwh.values == 0, np.abs(kwh.values) > 0
    is_zero_day = (np.bincount(day_numbers, is_nonzero) == 0) & (
        np.bincount(day_numbers, is_zero) * STEP_S > DAY_S / 2
    )
    last_nonzero = int(starts[is_nonzero].max(initial=kwh.start))
    is_padding = (starts > last_nonzero) & (last_nonzero < now < kwh.end)
    return is_zero & (is_zero_day[day_numbers] | is_padding)


def _check_plausibility(
    source: Path, kwh: Array, expected: Array, mean_kwh: float | None, timezone: str
) -> list[str]:
    """Raise InputError for a wrong unit or zone, and return warnings for doubtful ones."""
    override = "; if it is right, set accept_implausible = true"
    ratio = checks.compute_size_ratio(kwh, expected)
    usual_ratio = checks.compute_size_ratio(kwh, np.full(len(kwh), mean_kwh or np.nan))
    if size := checks.describe_size_error(ratio or usual_ratio, checks.REFUSED_FACTOR):
        raise InputError(
            f"{source}: wrong unit? Its energy is {size} the pool's expected energy. Name the unit "
            f"in the header, like start,mwh{override}"
        )
    warnings = []
    if shift := checks.find_time_shift(kwh, expected, STEP_S):
        hours, is_certain = shift
        problem = (
            f"wrong time zone? Compared by instant, {checks.describe_time_shift(hours)}. Times "
            f"without an offset are read as {timezone} and as the start of their interval"
        )
        if is_certain:
            raise InputError(
                f"{source}: {problem}. Add the offset to each time, or "
                f"--data-timezone ZONE{override}"
            )
        warnings.append(problem)
    return warnings
