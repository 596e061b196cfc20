"""Matching of stored rows that left their file with the rows that replace them.

A rewritten export may be a partial write, the next rolling window or a correction. A stored row is
replaced only on evidence, so a row that merely left the window is never matched. The rules run in
order, each on the rows that the earlier ones left unmatched.
"""

import polars as pl

from chargefed.demand.records import HOUR, IS_ACCEPTED, WEEK, Reason

MAX_SHIFT_S = 14 * HOUR  # the largest offset of a time zone
MAX_DELETED_FRACTION = 0.02  # a version that lacks more of its period's rows is a partial export
MIN_PERIOD_OVERLAP = 0.8  # of two versions that share no row

IS_CREDIT = (pl.col("reason") == Reason.CREDIT.value).fill_null(False)
# The rows that state something about demand. Other rejected rows neither replace nor are retained.
IS_SIGNIFICANT = IS_ACCEPTED | IS_CREDIT | (pl.col("reason") == Reason.CANCELLED.value)

_METER = ["kind", "site", "charger", "connector"]
_FILES = ["file", "file_new"]
_IS_SESSION = pl.col("kind") == "sessions"
_HAS_ENERGY = (pl.col("kwh") > 0).fill_null(False)
_FINISH = pl.coalesce("end", "start")
_PAIR_COLUMNS = ["row", "row_new", *_FILES, "site", "site_new", "kwh", "line"]
_OVERLAPS = (pl.col("start") < pl.col("finish_new")) & (pl.col("start_new") < pl.col("finish"))
_IDS_DIFFER = (pl.col("id") != pl.col("id_new")).fill_null(False)


def hash_row_content() -> pl.Expr:
    """A key that is equal for identical rows. It is valid only within one process."""
    site, kwh = pl.col("site").fill_null(""), pl.col("kwh").round(6)
    return pl.struct(
        "kind", site, "charger", "connector", "start", "end", kwh, credit=IS_CREDIT
    ).hash()


def match_versions(old: pl.DataFrame, new: pl.DataFrame) -> pl.DataFrame:
    """Return one row for each row of `old` that `new` repeats, corrects or deletes.

    Both frames have significant records with a non-null `site`, and the columns `row` (unique),
    `file` (one version of a file), `path` and `order` (higher for a later version). The result has
    `row`, `row_new` (null without a counterpart), `site`, `site_new`, `kwh` and `is_identical`.
    """
    matcher = _Matcher(old, new)
    for apply_rule in (
        matcher.match_same_sessions,
        matcher.match_relabelled_rows,
        matcher.match_shifted_rows,
        matcher.match_covered_meter_rows,
        matcher.match_overlapping_sessions,
        matcher.match_edited_sessions,
        matcher.match_deleted_sessions,
    ):
        if matcher.unmatched.is_empty():
            break
        apply_rule()
    return matcher.pairs


def find_renamed_sites(pairs: pl.DataFrame, new: pl.DataFrame) -> dict[str, str]:
    """Map each site that is absent from `new` to the one site that replaces its matched rows."""
    moved = pairs.filter(
        _HAS_ENERGY, pl.col("site_new").is_not_null(), ~pl.col("site").is_in(new["site"].implode())
    )
    counts = moved.group_by("site", "site_new").len()
    return dict(counts.filter(pl.col("len") > 0.9 * pl.col("len").sum().over("site"))[:, :2].rows())


def drop_truncated_row(rows: pl.DataFrame, old_rows: pl.DataFrame) -> pl.DataFrame:
    """Drop the last line of an unterminated file if it is the beginning of one of `old_rows`."""
    is_last = pl.col("line") == pl.col("line").max()

    def format_fields(frame: pl.DataFrame) -> list[tuple[str, ...]]:
        digits = (
            pl.col("kwh").round(6).cast(pl.String).str.strip_suffix(".0").str.replace(r"\.", "")
        )
        fields = "site", "charger", "connector", pl.col("end").cast(pl.String)
        return frame.select(*fields, digits.str.strip_chars_start("0")).fill_null("").rows()

    last_rows = rows.filter(is_last)
    known = format_fields(old_rows.join(last_rows, "start", "semi"))
    is_truncated = any(
        fields not in known and all(map(str.startswith, old_fields, fields, strict=True))
        for fields in format_fields(last_rows)
        for old_fields in known
    )
    return rows.filter(~is_last) if is_truncated else rows


def _index_repeats(*key: str) -> pl.Expr:
    return pl.int_range(pl.len()).over(key).alias("repeat")


def _is_in(values: pl.Series) -> pl.Expr:
    return pl.col(values.name).is_in(values.implode())


def _number_repeats(rows: pl.DataFrame) -> pl.Series:
    """Return each row's content hash, combined with its index among its file's identical rows."""
    keys = rows.select("file", key=hash_row_content())
    is_repeat = keys.select((pl.col("key") ^ pl.col("file").hash()).is_duplicated()).to_series()
    repeats = keys.filter(is_repeat).select(
        pl.col("key") ^ _index_repeats("file", "key").cast(pl.UInt64)
    )
    return keys["key"].clone().scatter(is_repeat.arg_true(), repeats.to_series())


def _compute_periods(rows: pl.DataFrame) -> pl.DataFrame:
    start, end = pl.col("start"), _FINISH
    return rows.group_by("file").agg(
        first_start=start.min(), last_start=start.max(), first_end=end.min(), last_end=end.max()
    )


def _get_bounds(edge: str) -> tuple[pl.Expr, pl.Expr, pl.Expr, pl.Expr]:
    """The first and last `edge` ("start" or "end") of the old version, then of the new one."""
    first, last = f"first_{edge}", f"last_{edge}"
    return pl.col(first), pl.col(last), pl.col(f"{first}_new"), pl.col(f"{last}_new")


def _compute_overlap(edge: str, *, of_union: bool) -> pl.Expr:
    """The overlap of two versions' periods, as a fraction of their union or of the shorter."""
    first, last, first_new, last_new = _get_bounds(edge)
    overlap = pl.min_horizontal(last, last_new) - pl.max_horizontal(first, first_new)
    union = pl.max_horizontal(last, last_new) - pl.min_horizontal(first, first_new)
    shorter = pl.min_horizontal(last - first, last_new - first_new)
    return overlap / (union if of_union else shorter).clip(1)


def _is_before(suffix: str) -> pl.Expr:
    """A window may select by start or by end, so either can put a row outside its period."""
    return (pl.col("start") < pl.col(f"first_start{suffix}")) | (
        pl.col("finish") < pl.col(f"first_end{suffix}")
    )


def _is_after(suffix: str) -> pl.Expr:
    return (pl.col("start") > pl.col(f"last_start{suffix}")) | (
        pl.col("finish") > pl.col(f"last_end{suffix}")
    )


class _Matcher:
    """`unmatched` holds the old rows without a pair, and `added` the new rows without one."""

    def __init__(self, old: pl.DataFrame, new: pl.DataFrame) -> None:
        self.periods, self.new_periods = map(_compute_periods, (old, new))
        first, last = (pl.lit(t, pl.Float64) for t in (new["start"].min(), new["start"].max()))
        old = old.filter(pl.col("start").is_between(first - WEEK, last + WEEK))
        self.old, self.new = (
            rows.with_columns(
                pl.col("charger", "connector").fill_null(""),
                pl.col("kwh").round(6),
                finish=_FINISH,
                key=_number_repeats(rows),
            )
            for rows in (old, new)
        )
        counterparts = self.new.select("key", "path", "row", "file", "site")
        originals = self.old.select("key", "path", "row", "file", "site", "kwh", "line")
        in_same_file = originals.join(counterparts, ["key", "path"], suffix="_new")
        elsewhere = originals.filter(~_is_in(in_same_file["row"]))
        elsewhere = elsewhere.join(
            counterparts.filter(_is_in(elsewhere["key"])).unique("key", keep="last"),
            "key",
            suffix="_new",
        )
        self.pairs = pl.concat(
            pairs.select(*_PAIR_COLUMNS, is_identical=True) for pairs in (in_same_file, elsewhere)
        )
        self.unmatched = self.old.filter(~_is_in(self.pairs["row"]), ~IS_CREDIT)
        self.added = self.new.filter(~_is_in(self.old["key"]), ~IS_CREDIT)

    def match_same_sessions(self) -> None:
        """Pair sessions that agree in two of start, end and energy, or in one and their id."""
        distance = (pl.col("start") - pl.col("start_new")).abs()
        is_near = _OVERLAPS | (distance <= HOUR)
        has_same_energy = _HAS_ENERGY & (pl.col("kwh") == pl.col("kwh_new"))
        # Chargers reuse ids, and some exports number their rows from 1.
        is_shifted = has_same_energy & (distance <= MAX_SHIFT_S)
        by_id = self.unmatched.filter(_IS_SESSION).sort("start").join_asof(
            self.added.filter(_IS_SESSION).sort("start"),
            on="start", by=[*_METER, "id"], strategy="nearest", suffix="_new", coalesce=False,
            check_sortedness=False,
        )  # fmt: skip
        self._accept(by_id.filter(pl.col("id").is_not_null(), is_near | is_shifted))
        for key in (["start", "end"], ["start", "kwh"], ["end", "kwh"]):
            pairs = self._join_rows([*_METER, *key], _IS_SESSION)
            self._accept(pairs.filter(~_IDS_DIFFER, _HAS_ENERGY | pl.lit("kwh" not in key)))
        pairs = self._join_rows([*_METER, "start"], _IS_SESSION).filter(~_IDS_DIFFER)
        pairs = self._add_counts(self._add_periods(pairs), _IS_SESSION)
        # Two vehicles can arrive in the same minute, and leave in consecutive windows.
        self._accept(
            pairs.filter(
                pl.col("open")
                | (pl.col("charger") != "")
                | ~_is_before("_new")
                | (2 * pl.len().over(_FILES) > pl.min_horizontal("count", "count_new"))
            )
        )

    def match_relabelled_rows(self) -> None:
        """Pair rows that differ only in site, charger or connector, if most of a site's rows do."""
        pairs = self._join_rows(["kind", "start", "finish", "kwh"], pl.lit(True))
        pairs = self._add_counts(pairs, _HAS_ENERGY, "site")
        pair_count = _HAS_ENERGY.sum().over(*_FILES, "site", "site_new")
        self._accept(pairs.filter(2 * pair_count > pl.min_horizontal("count", "count_new")))

    def match_shifted_rows(self) -> None:
        """Pair rows of equal energy and duration at other times, if most unmatched rows pair."""
        is_candidate = _HAS_ENERGY & (pl.col("kind") != "register")
        if self.added.filter(is_candidate).is_empty():
            return
        # A site that only one side has may have been renamed as well.
        shared_sites = self.old.select("site").unique().join(self.new, "site", "semi")["site"]
        signature = pl.struct(
            pl.when(pl.col("site").is_in(shared_sites.implode())).then("site"),
            "kind", "charger", "connector", "kwh", duration=pl.col("finish") - pl.col("start"),
        ).hash()  # fmt: skip
        old, new = (
            all_rows.with_columns(signature=signature)
            .with_columns(is_distinct=pl.struct("file", "signature").is_unique() & _IS_SESSION)
            .join(rows.filter(is_candidate), "row", "semi")
            .sort("start")
            for all_rows, rows in ((self.old, self.unmatched), (self.new, self.added))
        )
        pairs = old.join_asof(
            new, on="start", by="signature", strategy="nearest", tolerance=MAX_SHIFT_S,
            suffix="_new", coalesce=False, check_sortedness=False,
        )  # fmt: skip
        pairs = pairs.filter(pl.col("row_new").is_not_null(), ~_IDS_DIFFER)
        pairs = pairs.sort((pl.col("start") - pl.col("start_new")).abs(), "row")
        pairs = pairs.unique(["file", "row_new"], keep="first")
        repeated = self.pairs.filter(_HAS_ENERGY).group_by("file").len("repeated_count")
        pairs = self._add_counts(self._add_periods(pairs), is_candidate).join(
            repeated, "file", "left"
        )
        pair_count = pl.len().over(_FILES)
        is_distinct = pl.col("is_distinct") & pl.col("is_distinct_new")
        # The next window of a regular load also looks shifted, but it is later as a whole.
        in_same_period = (
            (_compute_overlap("start", of_union=False) > 0.5)
            & (2 * pair_count > pl.min_horizontal("count", "count_new"))
            & (is_distinct | (pair_count > pl.col("repeated_count").fill_null(0)))
        )
        as_a_whole = is_distinct & (2 * pair_count > pl.max_horizontal("count", "count_new"))
        self._accept(pairs.filter(in_same_period | as_a_whole))

    def match_covered_meter_rows(self) -> None:
        """Pair an interval or reading with the new one of its meter that covers its start."""
        new = self.new.filter(~_IS_SESSION).sort("start")
        next_start = pl.col("start").shift(-1).over(*_METER, "file")
        next_reading = pl.when(next_start - pl.col("start") <= 2 * HOUR).then(next_start)
        pairs = self.unmatched.filter(~_IS_SESSION).sort("start").join_asof(
            new.with_columns(covered_until=pl.coalesce("end", next_reading, pl.col("start") + 1)),
            on="start", by=_METER, suffix="_new", check_sortedness=False,
        )  # fmt: skip
        pairs = pairs.filter(pl.col("start") < pl.col("covered_until"))
        self._accept(pairs.with_columns(site_new="site"))

    def match_overlapping_sessions(self) -> None:
        """Pair a session with an overlapping one that the old version would have had to contain."""
        old, new = self._select_successor_rows()
        new = new.filter(pl.col("shared_count") > 0, ~_is_after(""))
        pairs = old.join_asof(
            new.select(*_FILES, *_METER, "start", "finish", "id", "row", "order", "open"),
            on="start", by=[*_FILES, *_METER], strategy="nearest", suffix="_new", coalesce=False,
            check_sortedness=False,
        )  # fmt: skip
        pairs = pairs.filter(_OVERLAPS, ~_IDS_DIFFER).with_columns(site_new="site")
        distance = (pl.col("start") - pl.col("start_new")).abs()
        self._accept(pairs.sort(distance, "row").unique("row_new", keep="first"))

    def match_edited_sessions(self) -> None:
        """Replace a charger's remaining sessions by equally many, unless the period has moved."""
        old, new = self._select_successor_rows()
        key = [*_FILES, "site", "charger"]
        old = old.with_columns(_index_repeats(*key), count=pl.len().over(key))
        new = new.select(
            *key,
            "order",
            "row",
            "open",
            _index_repeats(*key),
            count=pl.len().over(key),
            has_later_row=_is_after("").any().over(_FILES),
            has_earlier_row=_is_before("").any().over(_FILES),
        )
        pairs = old.join(new, [*key, "repeat", "count"], suffix="_new")
        has_moved = (_is_before("_new") & pl.col("has_later_row")) | (
            _is_after("_new") & pl.col("has_earlier_row")
        )
        has_same_period = pl.all_horizontal(
            _compute_overlap(edge, of_union=True) >= MIN_PERIOD_OVERLAP for edge in ("start", "end")
        )
        is_edit = (pl.when(pl.col("shared_count") > 0).then(~has_moved.any().over(key))).otherwise(
            has_same_period
        )
        self._accept(pairs.filter(is_edit).with_columns(site_new="site"))

    def match_deleted_sessions(self) -> None:
        """Drop a few sessions that are missing from the middle of a version, by time and line."""
        old, new = self._select_successor_rows()
        inserted = new.filter(~_is_before(""), ~_is_after("")).group_by("file").len("inserted")
        missing = (
            old.filter(
                ~_is_before("_new"),
                ~_is_after("_new"),
                pl.col("line").is_between("first_line", "last_line", "none"),
            )
            .join(
                self.new.select("site", "charger", file_new="file").unique(),
                ["file_new", "site", "charger"],
            )
            .join(inserted, "file", "left")
        )
        deficit = pl.len().over("file").cast(pl.Int64) - pl.col("inserted").fill_null(0)
        self._accept(
            missing.filter(
                deficit <= (MAX_DELETED_FRACTION * pl.col("shared_count")).clip(1)
            ).with_columns(
                row_new=pl.lit(None, pl.UInt32),
                site_new=pl.lit(None, pl.String),
                open_new=False,
                order_new="successor_order",
            )
        )

    def _select_successor_rows(self) -> tuple[pl.DataFrame, pl.DataFrame]:
        """Return the sessions in `unmatched` and `added`, with the two versions they belong to.

        A version's successor shares the most rows with it, or else has its path.
        """
        files, new_files = (
            rows.select("file", "path", "order").unique() for rows in (self.old, self.new)
        )
        line = pl.col("line")
        shared = self.pairs.group_by(_FILES).agg(
            shared_count=pl.len(), first_line=line.min(), last_line=line.max()
        )
        by_path = files.join(new_files, "path", suffix="_new").select(
            *_FILES, shared_count=pl.lit(0, pl.UInt32)
        )
        successors = (
            pl.concat([shared, by_path], how="diagonal")
            .sort("shared_count", *_FILES, descending=True)
            .unique("file", keep="first", maintain_order=True)
            .unique("file_new", keep="first")
            .join(new_files.select(file_new="file", successor_order="order"), "file_new")
        )
        successors = self._add_periods(successors)
        return (
            self.unmatched.filter(_IS_SESSION).join(successors, "file").sort("start", "row"),
            self.added.filter(_IS_SESSION)
            .rename({"file": "file_new"})
            .join(successors, "file_new")
            .sort("start", "row"),
        )

    def _join_rows(self, key: list[str], among: pl.Expr) -> pl.DataFrame:
        """Pair the unmatched rows of each old version one to one with added rows."""
        old, new = (
            rows.filter(among).with_columns(key=pl.struct(key).hash())
            for rows in (self.unmatched, self.added)
        )
        old, new = old.filter(_is_in(new["key"])), new.filter(_is_in(old["key"]))
        return old.with_columns(_index_repeats("file", "key")).join(
            new.with_columns(_index_repeats("key")), ["key", "repeat"], suffix="_new"
        )

    def _add_periods(self, pairs: pl.DataFrame) -> pl.DataFrame:
        return pairs.join(self.periods, "file").join(
            self.new_periods.rename(lambda name: f"{name}_new"), "file_new"
        )

    def _add_counts(self, pairs: pl.DataFrame, among: pl.Expr, *key: str) -> pl.DataFrame:
        """Add `count` and `count_new`: the unmatched and the added rows per version and `key`."""
        for rows, suffix in ((self.unmatched, ""), (self.added, "_new")):
            names = {name: name + suffix for name in ("file", *key, "count")}
            counts = rows.filter(among).group_by("file", *key).len("count").rename(names)
            pairs = pairs.join(counts, counts.columns[:-1])
        return pairs

    def _accept(self, pairs: pl.DataFrame) -> None:
        """Record `pairs`, except where the new row is older or reopens a finished session."""
        pairs = pairs.filter(
            pl.col("order_new") > pl.col("order"), pl.col("open") | ~pl.col("open_new")
        )
        if pairs.is_empty():
            return
        self.pairs = pl.concat([self.pairs, pairs.select(*_PAIR_COLUMNS, is_identical=False)])
        self.unmatched = self.unmatched.filter(~pl.col("row").is_in(pairs["row"].implode()))
        self.added = self.added.filter(~pl.col("row").is_in(pairs["row_new"].implode()))
