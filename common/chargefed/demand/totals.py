"""Rejection of a series that is the total of the other sites or chargers in its file."""

import polars as pl

from chargefed.demand.records import IS_ACCEPTED, Reason, reject_rows
from chargefed.demand.vocabulary import is_total_label

TOLERANCE = 0.05
MIN_MATCHING_INTERVALS = 12  # for a total that only its values identify


def reject_total_series(records: pl.DataFrame, notes: list[str]) -> pl.DataFrame:
    for role in ("site", "charger"):
        if (name := _find_total(records.filter(IS_ACCEPTED), role)) is not None:
            notes.append(f"{name!r} is the total of the other {role}s, and is set aside")
            records = reject_rows(records, {Reason.OVERLAPPING_TOTAL: pl.col(role) == name})
    return records


def _find_total(records: pl.DataFrame, role: str) -> str | None:
    if records[role].n_unique() < 2:
        return None
    kwh = pl.col("kwh")
    if records["kind"][0] == "register":
        increase = kwh.diff().over("site", "charger", "connector").clip(lower_bound=0)
        records = records.sort("start").with_columns(increase)
    energies = records.group_by(role).agg(kwh.sum()).drop_nulls().sort("kwh", descending=True)
    other_kwh = float(energies["kwh"].sum())
    for name, energy in energies.head(2).iter_rows():
        if is_total_label(name) and energy >= (1 - TOLERANCE) * (other_kwh - energy):
            return str(name)
    name, energy = energies.row(0)
    if (energies["kwh"] > 0).sum() < 3 or abs(other_kwh - 2 * energy) > TOLERANCE * energy:
        return None
    sums = records.group_by("start").agg(
        total=kwh.filter(pl.col(role) == name).sum(), all=kwh.sum()
    )
    total = pl.col("total")
    sums = sums.filter(pl.col("all") > 0)
    matches = sums.select((pl.col("all") - 2 * total).abs() <= 0.01 * total + 0.002).to_series()
    # Constant loads can add up by coincidence.
    is_varied = sums["total"].n_unique() > 2 and len(matches) >= MIN_MATCHING_INTERVALS
    return str(name) if is_varied and matches.sum() >= (1 - TOLERANCE) * len(matches) else None
