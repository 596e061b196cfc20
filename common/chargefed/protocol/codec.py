"""Protobuf encoding and decoding of a round's values. Decoders raise only PeerError."""

from datetime import date
from typing import cast, get_args

import numpy as np
from google.protobuf.message import DecodeError
from google.protobuf.message import Message as Protobuf
from numpy.typing import NDArray
from pydantic import ValidationError

from chargefed.forecasting.day_forecast import QUANTILE_LEVELS, DayForecast, ForecastStatus
from chargefed.forecasting.round_types import Task, TrainingSettings, Update, Weights
from chargefed.protocol import rounds_pb2 as pb
from chargefed.runtime.errors import InputError, PeerError, format_validation_error
from chargefed.runtime.identifiers import SiteId, StationId
from chargefed.runtime.local_time import RESOLUTIONS_MINUTES, list_interval_starts

MAX_TIMESTAMP = 2**33  # in the year 2242
MIN_YEAR, MAX_YEAR = 1971, 2241
MAX_INTERVAL_KWH = 1e6


def parse_protobuf[Parsed: Protobuf](message_class: type[Parsed], payload: bytes) -> Parsed:
    try:
        return message_class.FromString(payload)
    except DecodeError as error:
        raise PeerError(f"malformed {message_class.__name__} message") from error


def sanitize_text(text: str, max_length: int = 300) -> str:
    """Truncate `text` to `max_length`, and replace non-printable characters with spaces."""
    return "".join(character if character.isprintable() else " " for character in text[:max_length])


def encode_task(task: Task) -> bytes:
    weights = task.weights.astype("<f2").tobytes()
    message = pb.Task(campaign=task.campaign, weights=weights, **task.settings.model_dump())
    return message.SerializeToString()


def decode_task(payload: bytes, round_number: int) -> Task:
    message = parse_protobuf(pb.Task, payload)
    try:
        settings = TrainingSettings(
            **{name: getattr(message, name) for name in TrainingSettings.model_fields}
        )
    except ValidationError as error:
        raise PeerError(f"invalid training settings: {format_validation_error(error)}") from error
    weights = _decode_array(message.weights, "<f2").astype(np.float32)
    return Task(message.campaign, round_number, weights, settings)


def encode_update(update: Update) -> bytes:
    return pb.Update(
        codes=update.codes.tobytes(),
        scales=update.scales.astype("<f4").tobytes(),
        examples=update.example_count,
        held_out_loss=update.held_out_loss,
        private=update.private,
    ).SerializeToString()


def decode_update(payload: bytes, station_id: StationId, round_number: int) -> Update:
    """Shapes and values are not validated here; screening rejects invalid ones with a reason."""
    message = parse_protobuf(pb.Update, payload)
    return Update(
        station_id=station_id,
        round=round_number,
        codes=_decode_array(message.codes, "i1"),
        scales=_decode_array(message.scales, "<f4"),
        example_count=message.examples,
        held_out_loss=message.held_out_loss if message.HasField("held_out_loss") else None,
        private=message.private,
    )


def encode_model(version: int, weights: Weights) -> bytes:
    return pb.Model(version=version, weights=weights.astype("<f4").tobytes()).SerializeToString()


def decode_model(payload: bytes) -> tuple[int, Weights]:
    message = parse_protobuf(pb.Model, payload)
    return message.version, _decode_array(message.weights, "<f4").copy()


def encode_forecast(forecast: DayForecast) -> bytes:
    return pb.Forecast(
        day=forecast.day.isoformat(),
        timezone=forecast.timezone,
        resolution_minutes=forecast.resolution_minutes,
        mean=forecast.mean.astype("<f4").tobytes(),
        quantiles=forecast.quantiles.astype("<f4").tobytes(),
        issued_at=forecast.issued_at,
        data_until=forecast.data_until,
        model_version=forecast.model_version,
        status=forecast.status,
    ).SerializeToString()


def decode_forecast(payload: bytes, station_id: StationId) -> DayForecast:
    """Values are not validated here; call `validate_forecast` before storing the result."""
    message = parse_protobuf(pb.Forecast, payload)
    try:
        return DayForecast(
            site_id=SiteId(station_id),
            day=date.fromisoformat(message.day),
            timezone=message.timezone,
            resolution_minutes=message.resolution_minutes,
            mean=_decode_array(message.mean, "<f4").astype(np.float64),
            quantiles=_decode_array(message.quantiles, "<f4")
            .astype(np.float64)
            .reshape(-1, len(QUANTILE_LEVELS)),
            issued_at=message.issued_at,
            data_until=message.data_until if message.HasField("data_until") else None,
            model_version=message.model_version,
            status=cast(ForecastStatus, message.status),
        )
    except ValueError as error:
        raise PeerError(
            f"malformed forecast: day must be an ISO 8601 date, and quantiles must have "
            f"{len(QUANTILE_LEVELS)} values per interval"
        ) from error


def validate_forecast(forecast: DayForecast) -> DayForecast:
    prefix = f"forecast for {forecast.day}"
    if forecast.status not in get_args(ForecastStatus):
        raise PeerError(f"{prefix}: unknown status {forecast.status[:40]!r}")
    if forecast.resolution_minutes not in RESOLUTIONS_MINUTES:
        raise PeerError(
            f"{prefix}: resolution_minutes must be one of {RESOLUTIONS_MINUTES}, "
            f"got {forecast.resolution_minutes}"
        )
    if not MIN_YEAR <= forecast.day.year <= MAX_YEAR:
        raise PeerError(f"{prefix}: the year must be between {MIN_YEAR} and {MAX_YEAR}")
    counters = forecast.issued_at, forecast.data_until or 0, forecast.model_version
    if not all(0 <= counter < MAX_TIMESTAMP for counter in counters):
        raise PeerError(
            f"{prefix}: issued_at, data_until and model_version must be in "
            f"[0, {MAX_TIMESTAMP}), got {counters}"
        )
    try:
        starts = list_interval_starts(forecast.day, forecast.timezone, forecast.resolution_minutes)
    except InputError as error:
        raise PeerError(f"{prefix}: unknown time zone {forecast.timezone[:40]!r}") from error
    if not len(forecast.mean) == len(forecast.quantiles) == len(starts):
        raise PeerError(
            f"{prefix}: expected {len(starts)} intervals, got {len(forecast.mean)} in mean and "
            f"{len(forecast.quantiles)} in quantiles"
        )
    values = np.column_stack([forecast.mean, forecast.quantiles])
    if invalid_count := np.count_nonzero(~((values >= 0) & (values <= MAX_INTERVAL_KWH))):
        raise PeerError(
            f"{prefix}: {invalid_count} values of mean and quantiles are NaN or outside "
            f"[0, {MAX_INTERVAL_KWH:g}] kWh"
        )
    if (np.diff(forecast.quantiles) < 0).any():
        raise PeerError(f"{prefix}: quantiles are not in ascending order")
    return forecast


def _decode_array(data: bytes, dtype: str) -> NDArray:
    try:
        return np.frombuffer(data, dtype)
    except ValueError as error:
        raise PeerError(
            f"truncated array: {len(data)} bytes are not a whole number of {dtype} values"
        ) from error
