"""The signature generator: match signatures, mine them, and generate examples from them."""

from collections.abc import Iterator, Sequence

import numpy as np
import polars as pl

from chargefed.protocol.detection_rules import MAX_TEXT_LENGTH, Condition, Signature
from cs_client.guard.detection.encoding import sort_by_frequency
from cs_client.guard.flows import Mask, apply_signed_log, invert_signed_log, sample_rows

MAX_MINED_CONDITIONS = 4
# Padding of a mined range around its examples, in log units, widest first.
MARGINS = (0.7, 0.25, 0.05)


def is_applicable(signature: Signature, columns: pl.Schema) -> bool:
    """Return whether `columns` has every feature of `signature`, with a matching type."""
    return all(
        condition.feature in columns
        and (columns[condition.feature] == pl.String) == bool(condition.one_of)
        for condition in signature.conditions
    )


def match_signature(signature: Signature, rows: pl.DataFrame) -> Mask:
    if not is_applicable(signature, rows.schema):
        return np.zeros(rows.height, bool)
    return np.logical_and.reduce(
        [_match_condition(condition, rows) for condition in signature.conditions]
    )


def find_first_match(signatures: Sequence[Signature], rows: pl.DataFrame) -> np.ndarray:
    """Return for each row the index of the first matching signature, or -1."""
    indices = np.full(rows.height, -1)
    for index in reversed(range(len(signatures))):
        indices[match_signature(signatures[index], rows)] = index
    return indices


def _match_condition(condition: Condition, rows: pl.DataFrame) -> Mask:
    column = rows[condition.feature]
    if condition.one_of:
        return column.is_in(condition.one_of).fill_null(False).to_numpy()
    values = column.to_numpy()
    low = -np.inf if condition.min is None else condition.min
    high = np.inf if condition.max is None else condition.max
    return (values >= low) & (values <= high)


def mine_signature(
    attack: str, examples: pl.DataFrame, negatives: pl.DataFrame
) -> Signature | None:
    """Return a signature for nearly all `examples` and at most 0.1% of `negatives`, or None.

    Ranges are bounded on both sides, because open ranges start to match benign traffic as it
    drifts.
    """
    negatives = sample_rows(negatives, 5000)
    candidates = [
        (c, _match_condition(c, negatives))
        for c in _generate_conditions(sample_rows(examples, 2000))
    ]
    conditions: list[Condition] = []
    still_matching = np.ones(negatives.height, bool)
    while candidates and len(conditions) < MAX_MINED_CONDITIONS:
        best, hits = min(
            candidates,
            key=lambda pair: (
                (pair[1] & still_matching).sum(),
                pair[1].sum(),
                -_compute_tie_breaker(pair[0], negatives),
            ),
        )
        # Keep a redundant second condition if it alone matches under 5% of the negatives.
        is_selective = len(conditions) == 1 and hits.mean() < 0.05
        if (hits & still_matching).sum() == still_matching.sum() and not is_selective:
            break
        conditions.append(best)
        still_matching &= hits
        candidates = [pair for pair in candidates if pair[0].feature != best.feature]
    if not conditions or still_matching.mean() > 0.001:
        return None
    return Signature(attack=attack, conditions=tuple(conditions))


def _compute_tie_breaker(condition: Condition, negatives: pl.DataFrame) -> float:
    """Return a key that prefers features with a low variance in `negatives`."""
    column = negatives[condition.feature]
    return (
        0.0
        if condition.one_of
        else -float(np.std(apply_signed_log(np.nan_to_num(column.to_numpy()))))
    )


def _generate_conditions(examples: pl.DataFrame) -> Iterator[Condition]:
    for column in examples.iter_columns():
        if column.dtype == pl.String:
            names = sort_by_frequency(column)
            if len(names) <= 4 and all(
                n and n.isprintable() and len(n) <= MAX_TEXT_LENGTH for n in names
            ):
                yield Condition(feature=column.name, one_of=tuple(sorted(names)))
            continue
        values = column.to_numpy()
        if not (np.abs(values) < 1e300).all():
            continue
        low, high = np.quantile(apply_signed_log(values), [0.01, 0.99], method="nearest")
        for margin in MARGINS:
            padding = margin * max(1.0, (high - low) / 2)
            lowest, highest = invert_signed_log(
                np.array([low - padding, high + padding]).clip(-700, 700)
            )
            yield Condition(
                feature=column.name,
                min=float(f"{max(lowest, 0) if low >= 0 else lowest:.3g}"),
                max=float(f"{highest:.3g}"),
            )


def generate_examples(
    signature: Signature, benign: pl.DataFrame, count: int, rng: np.random.Generator
) -> pl.DataFrame:
    """Return `count` benign flows whose tested features are resampled to match `signature`."""
    rows = benign[rng.integers(benign.height, size=count)]
    for condition in signature.conditions:
        if condition.one_of:
            values = rng.choice(condition.one_of, count)
        else:
            limits = [limit for limit in (condition.min, condition.max) if limit is not None]
            low, high = apply_signed_log(np.array([limits[0], limits[-1]]).clip(-1e30, 1e30))
            if condition.max is None:
                high += 2
            if condition.min is None:
                low = max(low - 2, 0) if high >= 0 else low - 2
            values = invert_signed_log(rng.uniform(low, high, count))
        rows = rows.with_columns(pl.Series(condition.feature, values))
    return rows
