"""The public Python API, and the examples in its manual page."""

import io
import re
import subprocess
import sys
from datetime import date, datetime, timedelta
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import chargefed
from tests.support.subprocess_federation import run_command

TIMEZONE, DAY = "Europe/Berlin", date(2025, 6, 2)
MANUAL = Path(__file__).resolve().parents[2] / "docs" / "api.md"


@pytest.fixture
def sessions(tmp_path, monkeypatch):
    """Simulated: 20 kWh every day at Depot, and on each day of alternate fortnights at Mall."""
    monkeypatch.chdir(tmp_path)
    rows = [
        (site, start, start + timedelta(hours=2), 20.0)
        for age in range(1, 71)
        for site in ("Depot", "Mall")
        if site == "Depot" or age // 14 % 2 == 0
        for start in [datetime.fromisoformat(f"{DAY - timedelta(days=age)} 08:{age % 50:02}")]
    ]
    frame = pl.DataFrame(rows, schema=["site", "start", "end", "kwh"], orient="row")
    frame.write_csv("sessions.csv")
    prices = "".join(f"{DAY} {hour:02}:00,{20 if hour < 6 else 100}\n" for hour in range(24))
    Path("prices.csv").write_text("start,price\n" + prices)
    return frame


def test_manual_examples_run_and_give_the_stated_results(sessions):
    blocks = re.findall(r"^```python\n(.*?)^```", MANUAL.read_text(), re.MULTILINE | re.DOTALL)
    names = {}

    exec("\n".join(blocks), names)

    assert names["daily"]["kwh"].sum() == pytest.approx(sessions["kwh"].sum())
    assert_frame_equal(names["depot"], names["forecast"].filter(site="Depot"))
    assert names["depot"]["mean"].sum() == pytest.approx(20, rel=0.25)
    assert names["plan"]["demand_kw"].sum() / 4 == pytest.approx(names["depot"]["mean"].sum())
    assert 0 < names["peak_kw"] <= 500
    np.testing.assert_allclose(names["module"].weight.detach(), 1, atol=0.2)
    assert f"# {names['message']}" in blocks[-1]


@pytest.mark.parametrize("kind", ["list", "polars", "lazy", "pandas", "pandas-index", "demand"])
def test_every_kind_of_input_gives_the_forecast_of_the_file(sessions, kind):
    match kind:
        case "list":
            data = [Path("sessions.csv")]
        case "polars" | "lazy":
            data = sessions.lazy() if kind == "lazy" else sessions
        case "demand":
            data = chargefed.read_demand("sessions.csv", timezone=TIMEZONE).reverse()
        case _:
            data = pytest.importorskip("pandas").read_csv("sessions.csv", parse_dates=[1, 2])
            data = data.set_index("start") if kind == "pandas-index" else data

    forecast = chargefed.forecast_demand(data, timezone=TIMEZONE, day=DAY)

    expected = chargefed.forecast_demand("sessions.csv", timezone=TIMEZONE, day=DAY)
    assert_frame_equal(forecast, expected)


def test_forecast_equals_that_of_the_command(sessions):
    flags = "--data", "sessions.csv", "--timezone", TIMEZONE, "--day", DAY
    expected = pl.read_csv(io.StringIO(run_command("cs_client", "forecast", *flags).stdout))

    forecast = chargefed.forecast_demand(sessions, timezone=TIMEZONE, day=DAY)

    as_text = forecast.with_columns(pl.col(pl.Datetime).dt.to_string("%FT%T%:z"))
    assert_frame_equal(as_text, expected, abs_tol=1e-4, check_dtypes=False)


def test_cold_day_raises_the_forecast_of_a_site_that_responds_to_cold():
    generator = np.random.default_rng(0)
    starts = pl.datetime_range(date(2025, 1, 1), date(2025, 6, 3), "1h", eager=True, closed="left")
    starts = starts.dt.replace_time_zone("UTC")
    temperatures = np.repeat(generator.normal(8, 5, len(starts) // 24), 24)
    kwh = 20 * np.exp(-0.04 * temperatures) * generator.uniform(0.9, 1.1, len(starts))
    demand = pl.DataFrame({"start": starts, "kwh": kwh})

    def forecast_kwh(temperature_c):
        temperatures[-24:] = temperature_c
        weather = pl.DataFrame({"start": starts, "temperature_c": temperatures})
        return chargefed.forecast_demand(demand, day=DAY, weather=weather)["mean"].sum()

    assert forecast_kwh(0) > 1.05 * forecast_kwh(16)


def test_plan_accepts_a_price_frame_and_charges_the_battery_when_cheap(sessions):
    forecast = chargefed.forecast_demand(sessions, timezone=TIMEZONE, day=DAY)
    battery = {"capacity_kwh": 40, "power_kw": 20}
    site = {"timezone": TIMEZONE, "grid_limit_kw": 100, "battery": battery}

    plan = chargefed.plan_site(forecast, pl.read_csv("prices.csv", try_parse_dates=True), site)

    assert plan["site"].unique().sort().to_list() == ["Depot", "Mall"]
    assert plan.filter(price_per_mwh=20)["battery_kw"].sum() > 0
    assert plan.filter(price_per_mwh=100)["battery_kw"].sum() < 0


def test_unreadable_file_is_a_warning_beside_readable_ones(sessions):
    with pytest.warns(chargefed.DataWarning, match="prices.csv") as caught:
        demand = chargefed.read_demand(["sessions.csv", "prices.csv"], timezone=TIMEZONE)

    assert demand["kwh"].sum() == pytest.approx(sessions["kwh"].sum())
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("edit", "keywords", "cause"),
    [
        (lambda frame: frame.drop("kwh"), {}, "the DataFrame `data`"),
        (lambda frame: frame.clear(), {}, "must have rows"),
        (lambda frame: pl.concat([frame, frame]), {}, "same site and start"),
        (lambda frame: frame.with_columns(kwh=np.inf), {}, "infinite"),
        (lambda frame: frame, {"resolution_minutes": 60}, "intervals of 15 minutes"),
        (lambda frame: frame, {"day": "02/06/2025"}, "day must be a date"),
        (lambda frame: frame, {"colums": {}}, "colums: unknown setting"),
        (lambda _: "sessions.csv", {}, "timezone is required"),
        (lambda _: "missing.csv", {"timezone": TIMEZONE}, "missing.csv"),
    ],
)
def test_invalid_input_is_named(sessions, edit, keywords, cause):
    data = edit(chargefed.read_demand(sessions, timezone=TIMEZONE))

    with pytest.raises(chargefed.InputError, match=cause):
        chargefed.forecast_demand(data, **keywords)


def test_names_are_imported_on_first_use():
    script = (
        "import sys, chargefed; print('polars' in sys.modules);"
        "chargefed.forecast_demand, chargefed.plan_site;"
        "print('polars' in sys.modules, 'torch' in sys.modules)"
    )

    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)

    assert result.stdout.split() == ["False", "True", "False"]
