"""Assignment of roles to columns, based on the headers and a sample of the cells."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from chargefed.demand.identifiers import is_session_id_header
from chargefed.demand.options import ReadOptions
from chargefed.demand.vocabulary import (
    AMOUNT_TOKENS,
    BIDDING_ZONE,
    CONVENTIONS,
    ENERGY_UNITS,
    LOCATION_TOKENS,
    METER_NUMBER,
    ROLE_BY_EXACT_HEADER,
    RULES,
    UNITS,
    FormatConvention,
    find_unit,
    is_other_quantity,
    is_unrelated,
    normalize_header,
    split_words,
    tokenize_header,
)
from chargefed.runtime.errors import InputError
from chargefed.tables.numbers import parse_durations, parse_numbers
from chargefed.tables.table import Table, is_blank
from chargefed.tables.times import classify_time_column, infer_ordinal_step

AMOUNT_ROLES = ("energy", "register", "power", "value")
DURATION_ROLES = ("idle_time", "charging_time", "duration")
_NUMERIC_ROLES = (*AMOUNT_ROLES, "meter_start", "meter_stop")
_LABEL_ROLES = ("zone", "end_zone", "unit", "multiplier", "site", "charger", "connector", "id")
_UNIT_ROLES = {"kwh": "energy", "wh": "energy", "kw": "power"}
SAMPLE_SIZE = 60
_AMOUNT_CELL = r"(?i)^[-+−(€$£]?[\d.,'’\s]*\d(e[-+]?\d+)?[-)]?\s*([km]?wh?|[€$£])?$"
_NOT_A_SITE = re.compile(
    r"(?i)(total|totaal|sum|summe|gesamt|all)( ?\(?[km]?wh?\)?)?|column \d+|unnamed.*|index|"
    r"(.*[ _])?id|year|month|day|weekday|hour|minute"
)


@dataclass
class ColumnMapping:
    roles: dict[str, str] = field(default_factory=dict)  # role -> header
    site_columns: list[str] = field(default_factory=list)  # of a table with one column per site
    unit: str | None = None  # set by `ReadOptions`
    stated_unit: str | None = None  # by a label that all rows of demand have
    convention: FormatConvention = field(default_factory=lambda: FormatConvention(frozenset(), {}))

    @property
    def amount_role(self) -> str | None:
        """The role of the column that contains the energy or power values."""
        return next((role for role in AMOUNT_ROLES if role in self.roles), None)


def is_demand_header(headers: Sequence[str]) -> bool:
    """Return whether `headers` include a time column and an amount column."""
    header_tokens = [tokenize_header(header) for header in headers[:200]]
    matching_indices = [
        {
            i
            for i, tokens in enumerate(header_tokens)
            for r in rules
            if r.compute_match_penalty(tokens) is not None
        }
        for rules in (
            [rule for rule in RULES if rule.role in ("start", "end")],
            [rule for rule in RULES if rule.role in _NUMERIC_ROLES],
        )
    ]
    return all(matching_indices)


def find_columns(table: Table, options: ReadOptions) -> ColumnMapping:
    assigner = _RoleAssigner(table)
    assigner.assign_explicit_roles(options)
    assigner.assign_time_roles()
    assigner.assign_amount_role()
    for role in (*DURATION_ROLES, *_LABEL_ROLES):
        assigner.assign_role(role)
    assigner.assign_unit_by_content()
    return assigner.build_mapping()


class _RoleAssigner:
    def __init__(self, table: Table) -> None:
        self.table = table
        self.columns = ColumnMapping()
        self.roles = self.columns.roles
        self.absent: set[str] = set()
        self.ambiguous_amount_columns: list[str] = []  # candidates with equal scores
        # A cache of bound methods would be a reference cycle, which keeps `table` in memory.
        self._column_types: dict[str, str] = {}
        self._samples: dict[str, pl.Series] = {}

    def assign_explicit_roles(self, options: ReadOptions) -> None:
        """Assign the roles fixed by `options` or by a known export format."""
        headers = {normalize_header(header): header for header in self.table.columns}
        self.roles |= {
            role: headers[name] for name, role in ROLE_BY_EXACT_HEADER.items() if name in headers
        }
        for convention in CONVENTIONS:
            if convention.required_headers <= headers.keys():
                self.columns.convention = convention
                self.roles |= {r: headers[n] for r, n in convention.columns.items() if n in headers}
        if self.table.value_column:
            self.roles["value"] = self.table.value_column
        self.columns.unit = options.unit
        for option_role, name in options.columns.items():
            role = _UNIT_ROLES.get(option_role, option_role)
            if not name:
                self.absent.add(role)
                continue
            header = name if name in self.table.columns else headers.get(normalize_header(name))
            if header is None:
                raise self.build_error(f"has no column {name!r} for --column {option_role}", None)
            if role in AMOUNT_ROLES:
                self.absent |= {*AMOUNT_ROLES, "meter_start", "meter_stop"} - {role}
            self.roles[role] = header
            if option_role in _UNIT_ROLES:
                self.columns.unit = options.unit or option_role
        for role in self.absent - options.columns.keys():
            self.roles.pop(role, None)

    def assign_time_roles(self) -> None:
        for role in ("end", "charge_start", "charge_end", "start"):
            self.assign_role(role)
        if "start" not in self.roles:
            # Accept an unrecognised header if it is the only datetime column.
            candidates = [
                h for h in self.list_unassigned_headers() if self.get_column_type(h) == "datetime"
            ]
            if len(candidates) == 1 and not is_unrelated(candidates[0]) and "end" not in self.roles:
                self.roles["start"] = candidates[0]
        for role in ("end", "start"):
            clock = f"{role}_time"
            if clock not in self.roles and (
                role not in self.roles
                or self.get_column_type(self.roles[role]) in ("date", "clock")
            ):
                self.assign_role(clock, role)
        roles = self.roles
        is_dated = "start" in roles and self.get_column_type(roles["start"]) == "date"
        if is_dated and "end_time" in roles and not roles.keys() & {"start_time", "end"}:
            roles["end"] = roles.pop("start")  # A date and an "Hour Ending".
        if "end" in roles and "charge" in tokenize_header(roles["end"]):
            # Beside the end of the connection, "Charging end" states the charging time.
            for header in self.list_unassigned_headers():
                is_departure = tokenize_header(header) & {"depart", "session"} and tokenize_header(
                    header
                ) & {"depart", "end"}
                if (
                    is_departure
                    and "end_time" not in roles
                    and self.get_column_type(header) == "datetime"
                ):
                    roles.setdefault("charge_end", roles["end"])

    def assign_unit_by_content(self) -> None:
        for header in self.list_unassigned_headers():
            cells = self.table.frame[header].head(SAMPLE_SIZE).drop_nulls().str.to_lowercase()
            if len(cells) and cells.is_in([*ENERGY_UNITS, "kw"]).sum() >= len(cells) / 3:
                self.roles.setdefault("unit", header)

    def assign_amount_role(self) -> None:
        for role in ("meter_start", "meter_stop"):
            self.assign_role(role)
        metered = {"meter_start", "meter_stop"} <= self.roles.keys()
        if not metered:
            for role in ("meter_start", "meter_stop"):
                self.roles.pop(role, None)
        for role in AMOUNT_ROLES[:1] if metered else AMOUNT_ROLES:
            if self.columns.amount_role or self.ambiguous_amount_columns:
                return
            self.assign_role(role)

    def assign_role(self, role: str, rule_role: str | None = None) -> None:
        if role in self.roles or role in self.absent:
            return
        scores: dict[str, tuple[bool, int, int]] = {}
        headers = self.list_unassigned_headers(
            also=self.roles.get("site") if role == "charger" else None
        )
        for rank, rule in enumerate(r for r in RULES if r.role == (rule_role or role)):
            for header in headers:
                penalty = rule.compute_match_penalty(tokenize_header(header))
                if (
                    penalty is not None
                    and header not in scores
                    and self.is_compatible(role, header)
                ):
                    # For time roles, rule rank precedes the penalty: "start" outranks "date".
                    order = (
                        (penalty, rank)
                        if role in (*_LABEL_ROLES, *AMOUNT_ROLES)
                        else (rank, penalty)
                    )
                    scores[header] = (self.table.frame[header].count() == 0, *order)
        best = sorted(header for header in scores if scores[header] == min(scores.values()))
        if role in AMOUNT_ROLES and best:
            # "L1 (kW)" has the lower penalty, but next to "L2 (kW)" it is only one component.
            masked_headers = {_mask_digits(header) for header in best}
            best = (
                sorted(h for h in scores if _mask_digits(h) in masked_headers and not scores[h][0])
                or best
            )
        if role in AMOUNT_ROLES and len(best) > 1 and not self.are_equivalent(best):
            self.ambiguous_amount_columns = best
        elif role == "start" and len(best) > 1:
            self.roles[role] = self.select_start_column(best)
        elif len(best) > 1 and role == "end":
            self.roles[role] = max(best, key=self.rank_time_column)
        elif best:
            self.roles[role] = best[0]

    def select_start_column(self, headers: list[str]) -> str:
        top = max(map(self.rank_time_column, headers))
        best = [header for header in headers if self.rank_time_column(header) == top]
        if len(best) > 1 and not self.are_equivalent(best):
            raise self.build_error("has several columns that could be the start", "start", best)
        return best[0]

    def rank_time_column(self, header: str) -> tuple[bool, bool, bool]:
        """Return a sort key that prefers a datetime to a date, and a zoned time to a local one."""
        tokens = tokenize_header(header)
        zoned = (
            "utc" in tokens or self.sample_cells(header).str.contains(r":.*(Z|[-+][\d:]+)$").all()
        )
        return self.get_column_type(header) == "datetime", "charge" in tokens, zoned

    def are_equivalent(self, headers: list[str]) -> bool:
        """Return whether the columns `headers` have equal values, allowing for Wh versus kWh."""
        first, *others = (self.table.frame[header] for header in headers)
        if all(first.equals(other) for other in others):
            return True
        if self.get_column_type(headers[0]) != "number":
            return False
        totals = [np.nansum(parse_numbers(self.table, h, strict=False)) for h in headers]
        scaled = [
            t / 1000 if "wh" in tokenize_header(h) else t
            for h, t in zip(headers, totals, strict=True)
        ]
        units = {tokenize_header(header) & {"wh", "kwh"} for header in headers}
        return len(units) > 1 and bool(np.allclose(scaled, scaled[0], rtol=0.01))

    def is_compatible(self, role: str, header: str) -> bool:
        if role == "id":
            top = self.table.frame[header].head(5000).drop_nulls()
            # Redacted ids or a session count would make distinct sessions duplicates.
            return is_session_id_header(header) and top.n_unique() >= len(top) / 10
        if role in _LABEL_ROLES and role != "site":
            return role != "unit" or self.get_column_type(header) != "number"
        column_type = self.get_column_type(header)
        if role in ("start", "end", "charge_start", "charge_end"):
            return column_type in ("datetime", "date") or (column_type == "empty" and role == "end")
        if role in ("start_time", "end_time"):
            return column_type == "clock" or (
                column_type == "number"
                and (
                    classify_time_column(self.sample_cells(header)) == "clock"
                    or infer_ordinal_step(self.table.frame[header]) is not None
                )
            )
        if role in DURATION_ROLES:
            name = normalize_header(header)
            of_day = name == "hour" or (tokenize_header(header) == {"time"} and "tot" not in name)
            return column_type in ("number", "clock", "duration") and not of_day
        if role in _NUMERIC_ROLES:
            return column_type in ("number", "empty") and not self.is_identifier(header)
        # In a wide table, a column named "Depot" contains kWh, not site names.
        amounts = (
            column_type == "number"
            and self.sample_cells(header).str.contains(r"[.,]\d*[1-9]").any()
        )
        return column_type != "empty" and not amounts

    def is_identifier(self, header: str) -> bool:
        """Return whether the numbers in the column `header` name something, such as a meter."""
        tokens, cells = tokenize_header(header), self.sample_cells(header)
        if tokens & {*AMOUNT_TOKENS, "w", "start", "end", "value"} or cells.is_empty():
            return False
        if not cells.str.contains(r"^\d+$").all():
            return False
        is_repeated = cells.n_unique() <= max(1, len(cells) // 4)
        if METER_NUMBER.search(split_words(header)) and is_repeated:
            return True
        return is_repeated and bool(cells.str.contains(r"^(0\d{3,}|\d{7,})$").all())

    def list_unassigned_headers(self, also: str | None = None) -> list[str]:
        assigned = set(self.roles.values()) - {also}
        return [header for header in self.table.columns if header not in assigned]

    def get_column_type(self, header: str) -> str:
        if header not in self._column_types:
            self._column_types[header] = self._infer_column_type(header)
        return self._column_types[header]

    def sample_cells(self, header: str) -> pl.Series:
        if header not in self._samples:
            self._samples[header] = self._draw_sample(header)
        return self._samples[header]

    def _draw_sample(self, header: str) -> pl.Series:
        cells = self.table.frame[header]
        cells = cells.drop_nulls() if cells.null_count() > len(cells) / 2 else cells
        # A stride coprime to 210 avoids sampling periodic rows at one time of day.
        stride = next(s for s in range(len(cells) // SAMPLE_SIZE + 1, 2**62) if np.gcd(s, 210) == 1)
        cells = cells.gather_every(stride)
        return cells.filter(~pl.Series(is_blank(cells)))

    def _infer_column_type(self, header: str) -> str:
        cells = self.sample_cells(header)
        if cells.is_empty():
            return "empty"
        tokens = tokenize_header(header)
        dotted_date = cells.str.contains(r"\d\.\s?\d\d?\.\s?\d")
        numeric = (cells.str.contains(_AMOUNT_CELL) & ~dotted_date).sum() / len(cells)
        names_time = tokens & {
            "time",
            "start",
            "end",
            "arrive",
            "depart",
            "done",
            "interval",
            "created",
        }
        if numeric >= 0.5 and (
            not names_time or tokens & {"meter", "value", "kwh", "wh", "energy"}
        ):
            return "number"
        if not cells.str.contains(r"\d").any():
            return "text"
        shape = classify_time_column(cells)
        if numeric >= 0.5 and shape in (None, "clock"):
            return "number"
        return shape or ("duration" if (parse_durations(cells) >= 0).mean() > 0.5 else "text")

    def build_mapping(self) -> ColumnMapping:
        roles = self.roles
        if "start" not in roles and "end" not in roles:
            timed = [
                h for h in self.table.columns if self.get_column_type(h) in ("datetime", "date")
            ]
            raise self.build_error("has no column that is clearly the start time", "start", timed)
        if self.is_wide():
            self.columns.site_columns = self.list_site_columns()
            if ignored := [h for h in self.table.columns if is_other_quantity(tokenize_header(h))]:
                self.table.notes.append(f"not demand, and ignored: {', '.join(map(repr, ignored))}")
            retained_roles = ("start", "start_time", "end", "end_time", "zone", "end_zone", "unit")
            self.columns.roles = {role: roles[role] for role in retained_roles if role in roles}
        elif self.ambiguous_amount_columns:
            raise self.build_error(
                "has several columns that could be the energy", "kwh", self.ambiguous_amount_columns
            )
        elif not self.columns.amount_role and "meter_stop" not in roles:
            numbers = [
                h for h in self.list_unassigned_headers() if self.get_column_type(h) == "number"
            ]
            likely = [h for h in numbers if not is_unrelated(h) and not self.is_identifier(h)]
            raise self.build_error("has no column that is clearly the energy", "kwh", likely)
        return self.columns

    def list_site_columns(self) -> list[str]:
        times = {self.roles.get(role) for role in ("start", "start_time", "end", "end_time")}
        return [
            header
            for header in self.table.columns
            if header not in times
            and self.get_column_type(header) == "number"
            and not _NOT_A_SITE.fullmatch(header)
            and not self.is_identifier(header)
            and not is_other_quantity(tokenize_header(header))
            # "Price" is a term, but "City Hall" is a name.
            and (not is_unrelated(header) or tokenize_header(header) & {"?", *LOCATION_TOKENS})
        ]

    def is_wide(self) -> bool:
        """Return whether the table has one column per site. The caller checks the time spacing."""
        if {"meter_stop", "measurand", "duration"} & self.roles.keys() or "value" in self.absent:
            return False
        names = [self.roles[role] for role in ("site", "charger") if role in self.roles]
        if any(self.get_column_type(header) not in ("number", "empty") for header in names):
            return False
        sites = self.list_site_columns()
        tokens_by_header = {header: tokenize_header(header) for header in self.table.columns}
        is_meter_export = any(
            is_other_quantity(tokens) and tokens & {"export", "commodity"}
            for tokens in tokens_by_header.values()
        )
        # Beside feed-in or gas, a column is demand only if its header says so.
        has_evidence = all(tokens_by_header[header] & AMOUNT_TOKENS for header in sites)
        if is_meter_export and not has_evidence and not self.columns.unit:
            return False
        if self.ambiguous_amount_columns and not any(
            tokens_by_header[header] & {"?", "charger", "connector", *LOCATION_TOKENS}
            for header in self.ambiguous_amount_columns
        ):
            return False  # Several terms for energy, which may overlap.
        if amount := self.columns.amount_role:
            # "Energy Centre" next to "Mall" is a site name; a plain "Energy" never is.
            tokens = tokenize_header(self.roles[amount])
            units = {tokenize_header(header).intersection(UNITS) for header in sites}
            if not tokens & {"?", "site", "station"} or len(units) > 1:
                return False
        unrelated_count = sum(
            is_unrelated(h) and not tokens_by_header[h] & LOCATION_TOKENS for h in sites
        )
        if not self.columns.unit and all(map(BIDDING_ZONE.fullmatch, sites)):
            return False  # A price table without units.
        return len(sites) >= 2 and unrelated_count < len(sites) / 2 and self.table.frame.height > 1

    def build_error(
        self, problem: str, role: str | None, options: Sequence[str] = ()
    ) -> InputError:
        return build_column_error(self.table, problem, role, options)


def _mask_digits(header: str) -> str:
    return re.sub(r"\d+", "0", header)


def _format_column_flag(role: str, header: str) -> str:
    if role == "kwh":
        # The role "energy" asserts no unit, so the stated one is used and checked.
        unit = find_unit(header)
        role = unit if unit and unit in _UNIT_ROLES else "energy"
    return f"--column {shlex.quote(f'{role}={header[:200]}')}"


def build_column_error(
    table: Table, problem: str, role: str | None, candidates: Sequence[str] = ()
) -> InputError:
    text = f"{table.path} {problem}"
    if role:
        flags = [_format_column_flag(role, name) for name in candidates[:6]]
        text += f"; add {' or '.join(flags) or f'--column {role}=HEADER'}"
        text += " (wh= for watt-hours)" if role == "kwh" and not flags else ""
    listed = ", ".join(repr(name[:60]) for name in table.columns[:40])
    return InputError(f"{text}. Its columns are {listed}")
