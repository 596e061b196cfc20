"""Command-line flags for `ReadOptions`. Heavy imports are deferred to keep `--help` fast."""

import functools
import inspect
from annotationlib import Format
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from chargefed.demand.options import ReadOptions


def _build_option(name: str, metavar: str, text: str) -> Any:
    return typer.Option(name, metavar=metavar, help=text)


TimezoneFlag = Annotated[
    str, _build_option("--timezone", "ZONE", "The sites' time zone, such as Europe/London.")
]
RegionFlag = Annotated[
    str | None, _build_option("--region", "CODE", "Whose holidays apply, such as GB-SCT.")
]
ColumnFlag = Annotated[
    list[str] | None,
    _build_option(
        "--column",
        "ROLE=HEADER",
        "Name a column: site, start, end, duration, kwh, wh, kw and others. Repeatable.",
    ),
]
DateOrderFlag = Annotated[
    str | None,
    _build_option("--date-order", "ORDER", "day-first, month-first or year-first, for 01/02/03."),
]
_SwappedFlag = Annotated[
    bool | None,
    typer.Option(
        "--swapped-dates/--no-swapped-dates",
        help="Whether a spreadsheet swapped day and month on days 1 to 12.",
    ),
]


def parse_read_options(
    column: ColumnFlag = None,
    date_order: DateOrderFlag = None,
    swapped_dates: _SwappedFlag = None,
    data_timezone: Annotated[
        str | None,
        _build_option(
            "--data-timezone", "ZONE", "Zone of timestamps without one, if not the sites' own."
        ),
    ] = None,
    kind: Annotated[
        str | None, _build_option("--kind", "KIND", "sessions, intervals or register.")
    ] = None,
    unit: Annotated[
        str | None,
        _build_option("--unit", "UNIT", "Unit of the values: kWh, Wh, MWh, kW, W or MW."),
    ] = None,
    duration_unit: Annotated[
        str | None,
        _build_option("--duration-unit", "UNIT", "Default unit of durations: h, min, s or ms."),
    ] = None,
    site_per_file: Annotated[
        bool, typer.Option("--site-per-file", help="Name a site after each file or sheet.")
    ] = False,
    max_session_kwh: Annotated[
        float | None, _build_option("--max-session-kwh", "KWH", "Reject larger sessions.")
    ] = None,
    stamps: Annotated[
        str | None,
        _build_option("--stamps", "BOUND", "start or end: what an interval's timestamp marks."),
    ] = None,
    select: Annotated[
        list[str] | None,
        _build_option("--select", "HEADER=VALUE", "Read only the rows with this cell. Repeatable."),
    ] = None,
) -> ReadOptions:
    from pydantic import ValidationError

    from chargefed.demand.options import ReadOptions
    from chargefed.runtime.errors import InputError, format_validation_error

    def parse_pairs(pairs: list[str] | None, usage: str) -> dict[str, str]:
        for pair in pairs or []:
            if "=" not in pair:
                raise InputError(f"{usage}; got {pair!r}")
        return {key.strip(): text.strip() for key, text in (p.split("=", 1) for p in pairs or [])}

    headers = parse_pairs(column, "--column takes ROLE=HEADER, such as kwh=Energy")
    columns = {role.lower(): header for role, header in headers.items()}
    selection = parse_pairs(select, "--select takes HEADER=VALUE, such as Type=Electricity")
    choices = {
        "date_order": date_order,
        "kind": kind,
        "unit": unit,
        "duration_unit": duration_unit,
        "stamps": stamps,
    }
    try:
        return ReadOptions.model_validate(
            {name: choice and choice.lower() for name, choice in choices.items()}
            | {
                "columns": columns,
                "select": selection,
                "swapped_dates": swapped_dates,
                "data_timezone": data_timezone,
                "site_per_file": site_per_file,
                "max_session_kwh": max_session_kwh,
            }
        )
    except ValidationError as error:
        raise InputError(f"invalid reading option: {format_validation_error(error)}") from error


def with_read_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Add the reading flags to `command`, and pass them as its `options` parameter.

    Apply it below `@app.command(...)`. Without flags, `options == ReadOptions()`.
    """
    # `ReadOptions` is imported only for type checking, so its annotations cannot be evaluated.
    flags, declared = (
        inspect.signature(function, annotation_format=Format.FORWARDREF).parameters
        for function in (parse_read_options, command)
    )
    command_parameters = [p for p in declared.values() if p.name != "options"]
    parameters = [p.replace(kind=p.KEYWORD_ONLY) for p in (*command_parameters, *flags.values())]

    @functools.wraps(command, assigned=("__module__", "__name__", "__qualname__", "__doc__"))
    def wrapper(**arguments: Any) -> None:
        options = parse_read_options(**{name: arguments.pop(name) for name in flags})
        command(**arguments, options=options)

    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {p.name: p.annotation for p in parameters}
    return wrapper
