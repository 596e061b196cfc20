"""Normalisation of site names, and default site ids for rows without one."""

import unicodedata

import polars as pl

from chargefed.runtime.identifiers import SiteId

DEFAULT_SITE_ID, UNNAMED_SITE_ID = SiteId("site"), SiteId("unnamed")


def normalize_site_name(name: str) -> str:
    """Return a key that ignores case, spacing, Unicode normalisation and trailing dots."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split()).rstrip(".")


def assign_site_ids(records: pl.DataFrame) -> tuple[pl.DataFrame, list[str]]:
    records, notes = _merge_spellings(records)
    if not records["site"].has_nulls():
        return records, notes
    names = records["site"].drop_nulls().unique()
    site = pl.col("site")
    if len(names) > 1:
        by_charger = pl.when(
            pl.col("charger").is_not_null() & (site.drop_nulls().n_unique().over("charger") == 1)
        ).then(site.max().over("charger"))
        site = pl.coalesce(site, by_charger, pl.lit(UNNAMED_SITE_ID))
    elif len(names) == 1:
        # A file without site names may describe a different site than the other files.
        named = site.is_not_null().any().over("file")
        site = site.fill_null(
            pl.when(named).then(pl.lit(names[0])).otherwise(pl.lit(UNNAMED_SITE_ID))
        )
    return records.with_columns(site=site.fill_null(DEFAULT_SITE_ID)), notes


def _merge_spellings(records: pl.DataFrame) -> tuple[pl.DataFrame, list[str]]:
    counts = records.lazy().group_by("site").len().drop_nulls().collect()
    counts = counts.sort("len", "site", descending=[True, False])
    spellings: dict[str, list[str]] = {}
    for name in counts["site"]:
        spellings.setdefault(normalize_site_name(name), []).append(name)
    renamed = {other: names[0] for names in spellings.values() for other in names[1:]}
    if not renamed:
        return records, []
    # Series with values at the same times are distinct sites, even if their names match.
    series = records.filter(pl.col("kind") != "sessions").select("site", "start").unique()
    series = series.with_columns(main=pl.col("site").replace(renamed))
    distinct_sites = set(series.filter(pl.len().over("main", "start") > 1)["site"].unique())
    renamed = {other: main for other, main in renamed.items() if other not in distinct_sites}
    notes = [f"site {other!r} is read as {main!r}" for other, main in sorted(renamed.items())[:10]]
    return records.with_columns(pl.col("site").replace(renamed)), notes
