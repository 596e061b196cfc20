"""Encode flows as vectors whose distances measure deviation from benign traffic."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from cs_client.guard.flows import Floats, apply_signed_log

MAX_BENIGN_CATEGORIES = 24
MAX_ATTACK_CATEGORIES = 8
CATEGORY_WEIGHT = 0.75
RANK_KNOTS = 33
# The scale, in log units, of a feature that is constant in benign traffic.
DEFAULT_SCALE = 0.3


@dataclass(frozen=True)
class CategoricalColumn:
    """A text column. The last of `weights` applies to every value that is not in `values`."""

    name: str
    values: list[str]
    weights: list[float]


@dataclass(frozen=True)
class FlowEncoder:
    """Encode a numeric feature as asinh of its benign z-score, which limits outliers' influence.

    A categorical feature becomes a one-hot vector whose norm grows with the value's rarity in
    benign traffic. `mean`, `scale`, `median` and `infinity_value` are in signed log units; the last
    two replace NaN and infinity.
    """

    numeric_columns: list[str]
    categorical_columns: list[CategoricalColumn]
    mean: Floats
    scale: Floats
    median: Floats
    infinity_value: Floats
    knots: Floats

    @property
    def numeric_by_column(self) -> dict[str, bool]:
        """For each column in encoding order, whether it is numeric."""
        return dict.fromkeys(self.numeric_columns, True) | {
            c.name: False for c in self.categorical_columns
        }

    @property
    def column_offsets(self) -> list[int]:
        """Each column's first index in an encoded vector, followed by the vector's length."""
        widths = [1] * len(self.numeric_columns) + [
            len(c.weights) for c in self.categorical_columns
        ]
        return [0, *np.cumsum(widths).tolist()]

    def encode(self, rows: pl.DataFrame) -> Floats:
        offsets = self.column_offsets[len(self.numeric_columns) :]
        vectors = np.zeros((rows.height, offsets[-1]), np.float32)
        values = _extract_log_values(rows, self.numeric_columns)
        if not np.isfinite(values).all():
            values = np.where(np.isnan(values), self.median, values)
            values = np.where(np.isinf(values), np.copysign(self.infinity_value, values), values)
        vectors[:, : offsets[0]] = np.arcsinh((values - self.mean) / self.scale)
        for category, offset in zip(self.categorical_columns, offsets, strict=False):
            codes = _encode_categories(rows[category.name], category.values)
            vectors[np.arange(rows.height), offset + codes] = np.array(category.weights)[codes]
        return vectors

    def append_ranks(self, vectors: Floats) -> Floats:
        """Append each numeric feature's rank in the training data, to separate dense values."""
        ranks = np.zeros((len(self.numeric_columns), len(vectors)), np.float32)
        for index, (values, levels) in enumerate(self._rank_curves):
            if len(values) > 1:
                ranks[index] = np.interp(vectors[:, index], values, levels)
        return np.hstack([vectors, ranks.T])

    @cached_property
    def _rank_curves(self) -> list[tuple[np.ndarray, np.ndarray]]:
        levels = np.linspace(-1.5, 1.5, RANK_KNOTS)
        curves = [np.unique(knots, return_inverse=True) for knots in self.knots]
        return [
            (values, np.bincount(inverse, levels) / np.bincount(inverse))
            for values, inverse in curves
        ]


def fit_encoder(benign: pl.DataFrame, all_flows: pl.DataFrame) -> FlowEncoder:
    numeric_columns = [name for name, dtype in benign.schema.items() if dtype != pl.String]
    benign_values = np.ma.masked_invalid(
        _extract_log_values(benign, numeric_columns).astype(np.float64)
    )
    mean = benign_values.mean(axis=0).filled(0).astype(np.float32)
    scale = benign_values.std(axis=0).filled(0)
    scale = np.where(scale > 1e-6, scale, DEFAULT_SCALE).astype(np.float32)
    all_values = np.ma.masked_invalid(_extract_log_values(all_flows, numeric_columns))
    knots = np.quantile(
        all_values.filled(0), np.linspace(0, 1, RANK_KNOTS), axis=0, method="nearest"
    )
    return FlowEncoder(
        numeric_columns=numeric_columns,
        categorical_columns=[
            _fit_category(benign[name], all_flows[name])
            for name in benign.columns
            if name not in numeric_columns
        ],
        mean=mean,
        scale=scale,
        median=np.ma.median(benign_values, axis=0).filled(0).astype(np.float32),
        infinity_value=(np.abs(all_values).max(axis=0).filled(0) + 1).astype(np.float32),
        knots=np.ascontiguousarray(np.arcsinh((knots - mean) / scale).T),
    )


def _extract_log_values(rows: pl.DataFrame, names: list[str]) -> Floats:
    if not names:
        return np.zeros((rows.height, 0), np.float32)
    with np.errstate(over="ignore"):
        values = np.array([rows.get_column(name).to_numpy() for name in names], np.float32)
    return apply_signed_log(values).T


def _encode_categories(column: pl.Series, values: list[str]) -> np.ndarray:
    codes = column.fill_null("").cast(pl.Enum(values), strict=False).to_physical()
    return codes.fill_null(len(values)).to_numpy().astype(np.intp)


def sort_by_frequency(column: pl.Series) -> list[str]:
    counts = column.fill_null("").rename("value").value_counts()
    return counts.sort("count", "value", descending=[True, False])["value"].to_list()


def _fit_category(benign: pl.Series, all_flows: pl.Series) -> CategoricalColumn:
    values = sort_by_frequency(benign)[:MAX_BENIGN_CATEGORIES]
    values += [value for value in sort_by_frequency(all_flows) if value not in values][
        :MAX_ATTACK_CATEGORIES
    ]
    counts = np.bincount(_encode_categories(benign, values), minlength=len(values) + 1)
    frequency = (counts + 0.5) / (len(benign) + 1)
    return CategoricalColumn(
        benign.name, values, (CATEGORY_WEIGHT * np.arcsinh(frequency**-0.5)).tolist()
    )
