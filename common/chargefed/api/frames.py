"""Conversion between polars frames and demand series, forecasts and plans."""

from collections.abc import Iterable, Sequence

import numpy as np
import polars as pl
from numpy.typing import NDArray

from chargefed.demand.series import DemandSeries
from chargefed.forecasting.day_forecast import QUANTILE_COLUMNS, DayForecast
from chargefed.runtime.errors import InputError
from chargefed.runtime.identifiers import SiteId


def convert_timestamps(timestamps: NDArray[np.int64] | list[int | None], zone: str) -> pl.Series:
    milliseconds = pl.Series(values=timestamps, dtype=pl.Int64) * 1000
    return milliseconds.cast(pl.Datetime("ms", "UTC")).dt.convert_time_zone(zone)


def create_interval_frame(
    site_id: SiteId, starts: NDArray[np.int64], zone: str, columns: dict[str, NDArray[np.float64]]
) -> pl.DataFrame:
    """Return the columns `site`, `start` and `columns`, with null in place of NaN."""
    frame = pl.DataFrame({"start": convert_timestamps(starts, zone)} | columns).fill_nan(None)
    return frame.select(pl.lit(site_id, pl.String).alias("site"), pl.all())


def build_demand_frame(all_series: Iterable[DemandSeries]) -> pl.DataFrame:
    frames = (
        create_interval_frame(series.site_id, series.starts, series.timezone, {"kwh": series.kwh})
        for series in all_series
    )
    return pl.concat(frames).cast({"site": pl.Categorical})


def is_demand_frame(source: object, timezone: str) -> bool:
    """Whether `source` has exactly the schema that `build_demand_frame` returns."""
    schema = {"site": pl.Categorical, "start": pl.Datetime("ms", timezone), "kwh": pl.Float64}
    return isinstance(source, pl.DataFrame) and dict(source.schema) == schema


def parse_demand_frame(
    frame: pl.DataFrame, timezone: str, resolution_minutes: int | None
) -> list[DemandSeries]:
    """Invert `build_demand_frame`. Rows may have been removed, reordered or edited.

    The export reader is not used: it would mask the true zeros of a quiet site as meter outages.
    """
    frame = frame.with_columns(pl.col("site").cast(pl.String), pl.col("start").dt.epoch("s"))
    frame = frame.sort("site", "start")
    if frame.is_empty() or frame["site"].has_nulls() or frame["start"].has_nulls():
        raise InputError("the demand frame must have rows, each with a site and a start")
    if frame["kwh"].is_infinite().any():
        raise InputError("the demand frame has an infinite kwh; use null for an unknown value")
    gaps_s = frame.select(pl.col("start").diff().over("site")).to_series().drop_nulls().to_numpy()
    if not gaps_s.all():
        raise InputError("the demand frame has two rows with the same site and start")
    step_s = int(np.gcd.reduce(gaps_s, initial=3600))
    if step_s % 900 or step_s != 60 * (resolution_minutes or step_s // 60):
        raise InputError(
            f"the demand frame has intervals of {step_s / 60:g} minutes, expected "
            f"{resolution_minutes or '15, 30 or 60'}; pass resolution_minutes to read_demand"
        )
    all_series = []
    for (site_id,), rows in frame.group_by("site", maintain_order=True):
        starts = rows["start"].to_numpy()
        kwh = np.full((starts[-1] - starts[0]) // step_s + 1, np.nan)
        kwh[(starts - starts[0]) // step_s] = rows["kwh"].to_numpy()
        all_series.append(DemandSeries(site_id, timezone, step_s // 60, int(starts[0]), kwh))
    return all_series


def build_forecast_frame(forecasts: Sequence[DayForecast]) -> pl.DataFrame:
    """Return the columns of `forecast.csv`."""
    return pl.concat(
        create_interval_frame(
            forecast.site_id,
            forecast.starts,
            forecast.timezone,
            {"mean": forecast.mean}
            | dict(zip(QUANTILE_COLUMNS, forecast.quantiles.T, strict=True)),
        ).with_columns(
            issued_at=pl.lit(convert_timestamps([forecast.issued_at], forecast.timezone)).first(),
            data_until=pl.lit(convert_timestamps([forecast.data_until], forecast.timezone)).first(),
            model_version=pl.lit(forecast.model_version, pl.Int64),
            status=pl.lit(forecast.status),
        )
        for forecast in forecasts
    )
