"""Selection, aliases, exclusion and declared closures."""

from dataclasses import replace
from datetime import date, timedelta

import numpy as np
import pytest

from chargefed.forecasting.dataset import build_dataset
from chargefed.forecasting.first_model import load_first_model
from chargefed.runtime.errors import InputError
from chargefed.runtime.local_time import get_local_timestamp
from chargefed.runtime.market_calendar import MarketCalendar
from cs_client.reporting.site_report import build_site_report
from cs_client.sites.site import Site
from cs_client.sites.station_sites import StationSites
from cs_client.storage.settings import RunOptions
from cs_client.storage.site_settings import Closure
from cs_client.storage.station_store import StationStore
from tests.station.fleets import NOW, TIMEZONE, TODAY, simulate_sites, write_export

TOMORROW = TODAY + timedelta(days=1)


def read_sites(tmp_path, series_by_site, settings="", **options):
    (tmp_path / "settings.toml").write_text(settings)
    (tmp_path / "data").mkdir(exist_ok=True)
    if series_by_site:
        write_export(tmp_path / "data" / "export.csv", series_by_site)
    options = RunOptions(data=(tmp_path / "data",), timezone=TIMEZONE, **options)
    sites = StationSites(StationStore(tmp_path), options, 60)
    sites.refresh()
    return sites


def test_alias_is_merged_and_an_excluded_site_is_not_served(tmp_path):
    fleet = simulate_sites(["Queen Street", "Staff"], 20)
    street, split_index = fleet["Queen Street"], 10 * 24
    fleet["Queen Street"] = replace(street, kwh=street.kwh[:split_index])
    fleet["Queen St"] = replace(
        street, start=street.start + split_index * 3600, kwh=street.kwh[split_index:]
    )
    settings = """
        [sites."Queen Street"]
        aliases = ["queen st"]
        [sites.STAFF]
        exclude = true
        [sites.Stafff]
        exclude = true
    """

    sites = read_sites(tmp_path, fleet, settings)

    assert list(sites.sites) == ["Queen Street"]
    total_kwh = sites.sites["Queen Street"].total_kwh
    assert total_kwh == pytest.approx(np.nansum(street.kwh), abs=0.5)
    (problem,) = sites.problems
    assert "'Stafff', which is not in the data" in problem


def test_site_option_selects_some_and_reports_unknown_names(tmp_path):
    fleet = simulate_sites(["Depot", "Mall", "Park"], 7)

    sites = read_sites(tmp_path, fleet, sites=("park", "Depot", "Harbour"))

    assert list(sites.sites) == ["Depot", "Park"]
    assert "no site 'Harbour'" in sites.problems[0]
    with pytest.raises(InputError, match="its sites are 'Depot', 'Mall', 'Park'"):
        read_sites(tmp_path, None, sites=("Harbour",)).validate()


def test_empty_directory_is_a_site_without_history_until_data_arrives(tmp_path):
    sites = read_sites(tmp_path, None)
    (site,) = sites.sites.values()
    assert site.forecast_day(load_first_model(), TOMORROW, NOW).status == "no-history"

    write_export(tmp_path / "data" / "export.csv", simulate_sites(["Depot"], 7))

    assert sites.refresh()
    assert list(sites.sites) == ["Depot"]
    assert not sites.refresh()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ("a.closures = [{first_day = 2025-02-02, last_day = 2025-02-01}]", "is before first_day"),
        ("a.closures = [{last_day = 2025-02-01}]", "first_day"),
        ("a.closures = [{first_day = 9999-01-01}]", "first_day"),
        ('a.aliases = ["b"]\nB.exclude = true', "belongs to both"),
        ('a.aliases = [" "]', "empty site name"),
        ("a.excluded = true", "unknown setting"),
    ],
)
def test_invalid_site_settings_are_named(tmp_path, settings, cause):
    (tmp_path / "settings.toml").write_text(f"[sites]\n{settings}\n")

    with pytest.raises(InputError, match=cause):
        StationStore(tmp_path).load_settings()


@pytest.mark.parametrize("seed", range(3))
def test_declared_closure_is_zero_and_changes_neither_profile_nor_training(seed):
    (series,) = simulate_sites(["Depot"], 90, seed=seed).values()
    closure = Closure(first_day=TODAY - timedelta(days=21), last_day=TODAY)
    closed_at = get_local_timestamp(closure.first_day, TIMEZONE)
    metered = replace(series, kwh=np.where(series.starts < closed_at, series.kwh, 0))
    site, model = Site.from_series(metered, [closure]), load_first_model()

    closed, reopened = (site.forecast_day(model, day, NOW) for day in (TODAY, TOMORROW))

    assert not closed.mean.any()
    assert not closed.quantiles.any()
    assert (closed.status, reopened.status) == ("ok", "ok")
    expected = model.forecast_day(series.until(closed_at), TOMORROW, NOW)
    assert expected.mean.sum() > 0
    np.testing.assert_allclose(reopened.mean, expected.mean)
    last_training_day = build_dataset(site.series).history.days.max()
    assert last_training_day < (closure.first_day - date(1970, 1, 1)).days
    assert site.forecast_day(model, TODAY + timedelta(days=6), NOW).status == "stale"


def test_closure_without_last_day_has_no_end():
    (series,) = simulate_sites(["Depot"]).values()
    site = Site.from_series(series, [Closure(first_day=TOMORROW)])

    assert site.forecast_day(load_first_model(), TODAY, NOW).mean.any()
    assert not site.forecast_day(load_first_model(), date(2030, 1, 1), NOW).mean.any()


@pytest.mark.parametrize("zone", [TIMEZONE, "Europe/London", "Europe/Helsinki", "America/Denver"])
@pytest.mark.parametrize("day", [date(2025, 3, 30), date(2025, 4, 2)])
def test_market_day_in_another_zone_is_matched_by_instant(zone, day):
    site, model = Site(simulate_sites(["Depot"], 100)["Depot"]), load_first_model()
    calendar = MarketCalendar(zone, 60)

    forecast = site.forecast_market_day(model, calendar, day, NOW)

    own = [site.forecast_day(model, day + timedelta(days=offset), NOW) for offset in (-1, 0, 1)]
    expected = {start: kwh for f in own for start, kwh in zip(f.starts, f.mean, strict=True)}
    assert forecast.mean.tolist() == [expected[s] for s in calendar.list_interval_starts(day)]
    assert (forecast.day, forecast.timezone) == (day, zone)


def test_edited_closure_applies_without_a_restart(tmp_path):
    sites = read_sites(tmp_path, simulate_sites(["Depot"], 7))
    settings_file = tmp_path / "settings.toml"

    settings_file.write_text(f"[sites.Depot]\nclosures = [{{ first_day = {TOMORROW} }}]")
    assert (sites.refresh(), sites.refresh(), sites.problems) == (True, False, [])

    for text, cause in [("[sites", "not valid TOML"), ("sites.Depot.aliases = ['D']", "restart")]:
        settings_file.write_text(text)
        assert not sites.refresh()
        assert cause in sites.problems[0]
        assert sites.sites["Depot"].is_closed(TOMORROW)


def test_outlier_is_left_out_of_the_demand_and_the_accuracy(tmp_path):
    fleet = simulate_sites(["Depot"], 30)
    expected_kwh = np.nansum(fleet["Depot"].kwh) - fleet["Depot"].kwh[-100]
    fleet["Depot"].kwh[-100] = 65_535

    sites = read_sites(tmp_path, fleet)

    report = build_site_report(sites.sites["Depot"], load_first_model(), TOMORROW, NOW)
    assert np.nansum(sites.series_by_site["Depot"].kwh) == pytest.approx(expected_kwh, abs=0.5)
    assert report.accuracy.model_score.delivered_kwh < expected_kwh
    assert report.forecast.status == "masked"
