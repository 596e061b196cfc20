import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from chargefed.demand.weather import PRECIPITATION, TEMPERATURE, WIND, Weather
from chargefed.demand.weather_file import format_weather_csv, read_optional_weather, read_weather
from chargefed.runtime.errors import InputError

MIDNIGHT = 1_736_121_600  # 2025-01-06 in UTC


@pytest.fixture
def read_text(tmp_path):
    def read(text, timezone="UTC"):
        (tmp_path / "weather.csv").write_text(text)
        return read_weather(tmp_path / "weather.csv", timezone)

    return read


def format_hourly_table(header, values):
    rows = (f"{MIDNIGHT + 3600 * i},{v}\n" for i, v in enumerate(values))
    return f"start,{header}\n" + "".join(rows)


def test_absent_column_and_hour_are_unknown(read_text):
    weather = read_text(
        "start,temperature_c\n2025-01-06 01:00,1.5\n2025-01-06 02:00,2\n"
        "2025-01-06 03:00,3\n2025-01-06 05:00,5\n",
        "Europe/Berlin",
    )

    assert weather.start == MIDNIGHT
    np.testing.assert_equal(weather.values[:, TEMPERATURE], [1.5, 2, 3, np.nan, 5])
    assert np.isnan(weather.values[:, [PRECIPITATION, WIND]]).all()


def test_units_in_the_header_are_converted(read_text):
    weather = read_text(
        "time,temperature_2m (°F),precipitation (inch),wind_speed_10m (km/h),wind_direction\n"
        "2025-01-06T00:00,50,0.1,36,270\n2025-01-06T01:00,32,0,18,90\n"
    )

    assert weather.values == pytest.approx(np.array([[10, 2.54, 10], [0, 0, 5]]))


@pytest.mark.parametrize("step_s", [600, 1800, 3600, 3 * 3600, 86_400])
def test_any_step_keeps_the_mean_temperature_and_total_precipitation(read_text, step_s):
    starts = range(MIDNIGHT, MIDNIGHT + 3 * 86_400, step_s)
    rows = "".join(f"{start},7,{step_s / 600}\n" for start in starts)

    weather = read_text("start,temperature_c,precipitation_mm\n" + rows)

    assert weather.values[:, :2].tolist() == [[7, 6]] * 72


def test_repeated_local_hour_gives_two_hours(read_text):
    rows = "".join(f"2024-10-27 {h:02}:00,{i}\n" for i, h in enumerate([0, 1, 2, 2, 3]))

    weather = read_text("start,wind_ms\n" + rows, "Europe/Berlin")

    assert weather.values[:, WIND].tolist() == [0, 1, 2, 3, 4]


def test_sentinel_value_is_unknown_and_reported(read_text):
    weather = read_text(format_hourly_table("temperature_c", [-999] + [4] * 47))

    np.testing.assert_equal(weather.values[:2, TEMPERATURE], [np.nan, 4])
    assert "1 of 48 values of temperature_c" in weather.problems[0]


def test_column_in_a_wrong_unit_is_dropped_whole(read_text):
    weather = read_text(format_hourly_table("temperature_c,wind_ms", ["55,3", "58,3", "71,3"]))

    assert np.isnan(weather.values[:, TEMPERATURE]).all()
    assert weather.values[:, WIND].tolist() == [3, 3, 3]
    assert "check its unit" in weather.problems[0]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is empty"),
        ("start,kwh\n2025-01-06 00:00,1\n", "no weather column"),
        ("start,temperature_c\n2025-01-06 00:00,280.5\n", "check its unit"),
        ("start,temperature_c\n2025-01-06 00:00,warm\n", "line 2.*not a number"),
        ("start,temperature_c\n2025-01-06 00:00,1\n2025-01-06 00:00,2\n", "one location"),
        ("start,temperature_c\n2025-01-01 00:00,1\n2025-02-01 00:00,2\n", "every 744 hours"),
    ],
)
def test_unusable_file_falls_back_to_none_with_its_cause(read_text, tmp_path, text, cause):
    with pytest.raises(InputError, match=cause) as error:
        read_text(text)

    weather, (problem,) = read_optional_weather(tmp_path / "weather.csv", "UTC")

    assert weather is None
    assert str(error.value) in problem


@given(st.integers(0, 2**32), st.integers(1, 60))
def test_written_table_reads_back_unchanged(tmp_path_factory, seed, hour_count):
    generator = np.random.default_rng(seed)
    values = generator.uniform([-30, 0, 0], [40, 20, 30], (hour_count, 3)).round(2)
    values[1:][generator.random((hour_count - 1, 3)) < 0.2] = np.nan
    weather, path = Weather(MIDNIGHT, values.astype(np.float32)), tmp_path_factory.mktemp("w") / "w"

    path.write_text(format_weather_csv(weather))

    assert read_weather(path, "Asia/Seoul") == weather
