"""For any input, a decoder returns a value or raises PeerError."""

from contextlib import suppress
from dataclasses import replace
from datetime import date

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from chargefed.forecasting.day_forecast import DayForecast
from chargefed.forecasting.round_types import Task, TrainingSettings, Update
from chargefed.protocol import codec
from chargefed.runtime.errors import PeerError
from chargefed.security import tls
from chargefed.security.identity import Identity

TASK = Task(2, 7, np.array([0.5, -2], np.float32), TrainingSettings(steps=3))
UPDATE = Update("depot", 7, np.array([1, -127], np.int8), np.ones(1, np.float32), 40, 0.0, True)
QUANTILES = np.tile(np.arange(9.0), (23, 1))
FORECAST = DayForecast(
    "depot", date(2026, 3, 29), "Europe/Amsterdam", 60, np.ones(23), QUANTILES, 5, None, 1, "ok"
)
DECODERS = {
    "task": (codec.encode_task(TASK), lambda data: codec.decode_task(data, 7)),
    "update": (codec.encode_update(UPDATE), lambda data: codec.decode_update(data, "depot", 7)),
    "model": (codec.encode_model(1, TASK.weights), codec.decode_model),
    "forecast": (
        codec.encode_forecast(FORECAST),
        lambda data: codec.validate_forecast(codec.decode_forecast(data, "depot")),
    ),
    "identity": (Identity.generate("fed", "station", "depot", 5).encoded, Identity.from_bytes),
    "request": (tls.create_certificate_request(tls.generate_key()), tls.extract_requested_key),
}


@pytest.mark.parametrize(
    ("name", "value"), [("task", TASK), ("update", UPDATE), ("forecast", FORECAST)]
)
def test_decoding_inverts_encoding(name, value):
    encoded, decode = DECODERS[name]
    np.testing.assert_equal(vars(decode(encoded)), vars(value))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", DECODERS)
@settings(max_examples=200)
@given(st.integers(-60, 400), st.integers(0, 4), st.binary(max_size=6))
def test_corrupt_input_raises_only_peer_error(name, index, removed_count, inserted):
    encoded, decode = DECODERS[name]
    index %= len(encoded)
    with suppress(PeerError):
        assert decode(encoded[:index] + inserted + encoded[index + removed_count :]) is not None


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"mean": np.full(23, np.nan)}, "23 values .* are NaN"),
        ({"mean": np.full(23, -1.0)}, r"23 values .* outside \[0, "),
        ({"quantiles": QUANTILES[:, ::-1]}, "not in ascending order"),
        ({"day": date(2026, 3, 30)}, "24 intervals"),
        ({"timezone": "../../etc/passwd"}, "unknown time zone"),
        ({"timezone": "Europe"}, "unknown time zone"),
        ({"day": date.max}, "the year must be"),
        ({"resolution_minutes": 7}, "resolution_minutes must be"),
        ({"issued_at": -1}, "issued_at"),
        ({"status": "<b>"}, "unknown status"),
    ],
)
def test_invalid_forecast_is_rejected_with_the_cause(changes, cause):
    with pytest.raises(PeerError, match=cause):
        codec.validate_forecast(replace(FORECAST, **changes))
