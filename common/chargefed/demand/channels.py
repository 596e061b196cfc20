"""Selection of the rows of demand in a series that also has other quantities, parts or totals."""

import shlex
from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

from chargefed.demand.records import Reason, build_record_frame
from chargefed.demand.sampling import is_series
from chargefed.demand.source import SourceTable
from chargefed.demand.vocabulary import (
    AMOUNT_TOKENS,
    ENERGY_UNITS,
    LOCATION_TOKENS,
    UNITS,
    find_unit,
    is_other_quantity,
    is_total_label,
    normalize_header,
    split_component,
    tokenize_header,
)
from chargefed.runtime.errors import InputError

MAX_LABEL_COUNT = 200
OCPP_REGISTER = "energy.active.import.register"
_LABEL_TEXT = r"\pL|\b\d\.\d\d?\.\d\b"  # a word or an OBIS code
_METER_ROLES = ("site", "charger", "connector")

type Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class _Label:
    """The meaning of a cell such as "Offtake Night", "L2" or "Gas"."""

    text: str
    tokens: frozenset[str]  # without those of the component
    component: str | None  # "phase" or "tariff"

    @classmethod
    def parse(cls, text: str) -> _Label:
        base, component = split_component(text)
        return cls(text, tokenize_header(base), component)

    @property
    def names_amount(self) -> bool:
        return bool(self.tokens & AMOUNT_TOKENS)

    @property
    def is_recognized(self) -> bool:
        """Whether the label is a term, unlike the names "British Gas" and "Water Street"."""
        return not self.tokens & LOCATION_TOKENS and ("?" not in self.tokens or self.names_amount)

    @property
    def is_channel(self) -> bool:
        """Whether the label names a measurement and cannot be the name of a site or charger."""
        is_term = self.names_amount or self.component or is_total_label(self.text)
        return bool(is_term) and not self.tokens & {"?", "charger", *LOCATION_TOKENS}


def select_demand_rows(source: SourceTable) -> pl.DataFrame | None:
    """Remove from a series every row that is not demand, and return them as rejected records."""
    labels_by_header = _find_label_columns(source)
    if not _may_be_series(source, list(labels_by_header)):
        return None
    selector = _RowSelector(source)
    selector.select_ocpp_register()
    selector.select_unit()
    for header, labels in labels_by_header.items():
        selector.select_quantity(header, labels)
    for header in labels_by_header:
        selector.select_components(header)
    selector.select_ocpp_connectors()
    return pl.concat(selector.rejected) if selector.rejected else None


def _find_label_columns(source: SourceTable) -> dict[str, list[_Label]]:
    """Return the columns of text in which some cell names a quantity, a component or a total."""
    roles, result = source.roles, {}
    if "id" in roles and source.has_both_ends and "measurand" not in roles:
        return {}
    excluded = {header for role, header in roles.items() if role not in (*_METER_ROLES, "phase")}
    for header in source.table.columns:
        cells = source.table.frame[header]
        is_personal = tokenize_header(header) & {"person", "card"}
        if header in excluded or is_personal or header in source.options.columns.values():
            continue
        if cells.head(5000).n_unique() > MAX_LABEL_COUNT:
            continue
        texts = cells.drop_nulls().unique(maintain_order=True).head(MAX_LABEL_COUNT)
        labels = [_Label.parse(text) for text in texts.filter(texts.str.contains(_LABEL_TEXT))]
        if any(label.is_channel or is_other_quantity(label.tokens) for label in labels):
            result[header] = labels
    return result


def _may_be_series(source: SourceTable, label_headers: list[str]) -> bool:
    if source.options.kind or "measurand" in source.roles:
        return source.options.kind != "sessions"
    if not label_headers and not source.roles.keys() & {"unit", "register"}:
        return False
    if source.columns.amount_role == "register" and not source.has_both_ends:
        return True
    groups = source.compute_meter_groups(source.meter_identifiers)
    for header in {*label_headers, source.roles.get("unit", "")} - {""}:
        groups = groups * np.uint64(31) + source.table.frame[header].hash().to_numpy()
    # Several meters, or a quantity with longer intervals, make the lengths irregular.
    if source.has_both_ends and "id" in source.roles:
        return is_series(source.primary_times.seconds, source.timestamps["end"].seconds, groups)
    return is_series(source.primary_times.seconds, None, groups)


class _RowSelector:
    def __init__(self, source: SourceTable) -> None:
        self.source = source
        self.rejected: list[pl.DataFrame] = []

    def reject_rows(self, rows: Mask, reason: Reason, header: str) -> None:
        table = self.source.table
        if not rows.any():
            return
        labels = table.frame[header].filter(rows).drop_nulls().unique().sort()
        listed = ", ".join(repr(label[:80]) for label in labels.head(6)) or "blank"
        if rows.all():
            raise InputError(
                f"{table.path} has no electricity demand: column {header!r} is {listed} in every "
                "remaining row; export the active energy drawn from the grid"
            )
        table.notes.append(f"rows in which {header!r} is {listed} are set aside: {reason}")
        self.rejected.append(build_record_frame(line=table.lines[rows], reason=reason.value))
        self.source.keep_rows(~rows)

    def has_label(self, header: str, texts: list[str]) -> Mask:
        return self.source.table.frame[header].is_in(texts).fill_null(False).to_numpy()

    def release_role(self, header: str) -> None:
        """Stop using the column `header` as a site, charger or connector."""
        for role in _METER_ROLES:
            if self.source.roles.get(role) == header:
                del self.source.roles[role]
        self.source.channel_headers.add(header)

    def build_keys(self, without: str) -> pl.DataFrame:
        """Return each row's time and meter, ignoring the column `without`."""
        source = self.source
        names = {
            role: cells
            for role, cells in source.meter_identifiers.items()
            if source.roles.get(role) != without
        }
        return pl.DataFrame(
            {"meter": source.compute_meter_groups(names), "at": source.primary_times.seconds}
        )

    def find_simultaneous_rows(self, header: str) -> Mask:
        """Return the rows whose meter has another label in the column `header` at that time."""
        keys = self.build_keys(header).with_columns(label=self.source.table.frame[header])
        return keys.select(pl.col("label").n_unique().over("meter", "at") > 1)[:, 0].to_numpy()

    def select_ocpp_register(self) -> None:
        source = self.source
        if (measurand := source.get_cells("measurand")) is not None:
            is_other = (measurand.str.to_lowercase() != OCPP_REGISTER).fill_null(False)
            self.reject_rows(is_other.to_numpy(), Reason.OTHER_MEASURAND, measurand.name)
        locations = ["inlet", "outlet", "body", "cable", "ev"]
        for header in source.table.columns:
            if not normalize_header(header).endswith("location"):
                continue
            cells = source.table.frame[header].str.to_lowercase()
            if cells.count() and cells.drop_nulls().is_in(locations).all():
                # The outlet is the default location, and its register is the energy delivered.
                self.release_role(header)
                rank = cells.fill_null("outlet").replace_strict(
                    {"outlet": 0, "inlet": 1}, default=2
                )
                keys = self.build_keys(header).with_columns(rank=rank)
                is_outranked = keys.select(pl.col("rank") > pl.col("rank").min().over("meter"))
                self.reject_rows(is_outranked[:, 0].to_numpy(), Reason.NOT_DEMAND, header)

    def select_unit(self) -> None:
        """Keep the rows in a unit of energy, or else of power."""
        if (cells := self.source.get_cells("unit")) is None:
            return
        units = {text: find_unit(text) for text in cells.drop_nulls().unique()}
        family = ENERGY_UNITS if ENERGY_UNITS.keys() & set(units.values()) else UNITS
        others = [
            text
            for text, unit in units.items()
            if unit not in family
            and (any(units.values()) or is_other_quantity(tokenize_header(text)))
        ]
        self.reject_rows(self.has_label(cells.name, others), Reason.NOT_DEMAND, cells.name)

    def select_quantity(self, header: str, labels: list[_Label]) -> None:
        others = [label for label in labels if is_other_quantity(label.tokens)]
        names_quantities = any(label.names_amount for label in labels)
        if len(others) == len(labels) and not self.source.table.frame[header].has_nulls():
            others = [o for o in others if o.is_recognized and o.tokens != {"solar", "other"}]
        elif header in self.source.roles.values():
            others = [label for label in others if label.is_recognized]
        rows = self.has_label(header, [label.text for label in others])
        # A label that alternates with others, such as the charging mode "solar", is no quantity.
        if rows.any() and (
            rows.all() or names_quantities or self.find_simultaneous_rows(header)[rows].mean() > 0.5
        ):
            self.reject_rows(rows, Reason.NOT_DEMAND, header)

    def select_components(self, header: str) -> None:
        """Keep a meter's total or its components, and identify the components that add up."""
        source = self.source
        texts = source.table.frame[header].drop_nulls().unique().sort().head(MAX_LABEL_COUNT)
        labels = [_Label.parse(text) for text in texts]
        if len(units := {find_unit(text) for text in texts} - {None}) == 1:
            source.columns.stated_unit = units.pop()
        is_site = source.roles.get("site") == header
        if not all(label.is_channel and (label.names_amount or not is_site) for label in labels):
            self.check_single_quantity(header, labels)
            return
        self.release_role(header)
        if (
            not self.find_simultaneous_rows(header).any()
            and source.columns.amount_role != "register"
        ):
            return  # The tariffs alternate.
        wholes = [label for label in labels if not label.component]
        self.check_single_quantity(header, wholes)
        is_part = self.has_label(header, [label.text for label in labels if label.component])
        self.select_total_or_parts(header, ~is_part)
        cells = source.table.frame[header]
        parts = cells.set(
            ~cells.is_in([x.text for x in labels if x.component]).fill_null(False), None
        )
        if parts.count():
            source.add_components(parts)
            source.table.notes.append(f"the rows of each {header!r} are added up")

    def check_single_quantity(self, header: str, labels: list[_Label]) -> None:
        """Raise InputError if simultaneous rows may measure the same energy in different ways."""
        quantities = [label.text for label in labels if label.is_channel and label.names_amount]
        if quantities and len(labels) > 1 and self.find_simultaneous_rows(header).mean() > 0.5:
            flags = (f"--select {shlex.quote(f'{header}={text}')}" for text in quantities[:6])
            raise InputError(
                f"{self.source.table.path} has several series in column {header!r} that may "
                f"overlap; add {' or '.join(flags)} for the one that is the demand"
            )

    def select_total_or_parts(self, header: str, is_total: Mask) -> None:
        """Keep each meter's total, unless it is constant or far sparser than its parts."""
        if is_total.all() or not is_total.any():
            return
        source = self.source
        amounts = source.get_cells(source.columns.amount_role or "")
        keys = self.build_keys(header).with_columns(total=is_total, amount=amounts)
        total, at = pl.col("total"), pl.col("at")
        is_usable = (2 * at.filter(total).n_unique() >= at.n_unique()) & (
            (pl.col("amount").filter(total).n_unique() > 1)
            | (pl.col("amount").filter(~total).n_unique() <= 3)
        )
        rows = keys.select(total != (is_usable | total.all()).over("meter"))[:, 0].to_numpy()
        self.reject_rows(rows, Reason.OVERLAPPING_TOTAL, header)

    def select_ocpp_connectors(self) -> None:
        """In OCPP, connector 0 is the main meter of the whole charger."""
        source = self.source
        is_ocpp = "measurand" in source.roles or source.columns.amount_role == "register"
        role = "connector" if "connector" in source.roles else "charger"
        header = source.roles.get(role, "")
        if is_ocpp and normalize_header(header).endswith(("connectorid", "evseid")):
            self.select_total_or_parts(header, self.has_label(header, ["0", "0.0"]))
