import asyncio
from datetime import date

import numpy as np
import pytest

from chargefed.demand.reading import read_demand
from chargefed.forecasting.model import compute_issue_time
from chargefed.forecasting.simulated import simulate_fleet
from cs_client.handlers.forecaster import StationForecaster
from cs_client.handlers.training import TrainingHandler
from cs_client.privacy.noise import SeededNoise
from cs_client.privacy.policy import PrivacyPolicy
from cs_client.sites.station_sites import StationSites
from cs_client.storage.settings import RunOptions
from cs_client.training.learner import Learner
from cs_client.training.station_learner import StationLearner
from csp_server.federation.policy import Policy
from csp_server.service import load_evaluator, serve_provider
from csp_server.simulation.backtest import BacktestSettings, run_backtest
from csp_server.simulation.demo_fleet import format_series_csv
from csp_server.storage import history
from tests.support.in_process_federation import create_in_process_federation

TIMEZONE = "Europe/Berlin"


@pytest.mark.anyio
async def test_service_and_backtest_produce_the_same_model_from_the_same_seed(tmp_path):
    simulated = simulate_fleet(
        3, 70, end=date(2025, 6, 1), timezone=TIMEZONE, resolution_minutes=15, seed=3
    )
    fleet_path = tmp_path / "all.csv"
    fleet_path.write_text(
        "".join(map(format_series_csv, simulated)).replace("\nsite,start,kwh", "")
    )
    fleet = read_demand([fleet_path], timezone=TIMEZONE).series
    result = run_backtest(
        list(fleet.values()),
        BacktestSettings(days=1, seed=0, compare=False, policy=Policy(max_rounds=4)),
    )
    (day,), privacy = result.days, PrivacyPolicy()

    tables = {"schedule": {"min_stations": 3, "quorum": 1}}
    async with create_in_process_federation(tmp_path, forecaster=True, **tables) as federation:
        provider_task = federation.start_task(
            serve_provider(federation.provider, load_evaluator(federation.provider), rounds=4)
        )
        stores = {}
        for index, name in enumerate(sorted(fleet)):
            data = tmp_path / f"{name}.csv"
            data.write_text(format_series_csv(fleet[name].until(compute_issue_time(day, TIMEZONE))))
            connection = await federation.enrol_station(name)
            options = RunOptions(data=(data,), timezone=TIMEZONE)
            sites = StationSites(connection.store, options, 15)
            sites.refresh()
            learner = Learner(name, noise=SeededNoise((0, index)), policy=privacy)
            handlers = [
                StationForecaster(sites, privacy, connection.clock),
                TrainingHandler(StationLearner(lambda _, learner=learner: learner), sites),
            ]
            federation.start_task(connection.run(handlers))
            stores[name] = connection.store
        await asyncio.wait_for(asyncio.shield(provider_task), 200)
        assert [r.loss for r in federation.run_query(history.list_round_reports)] == [
            r.loss for r in result.reports
        ]

    for site in result.sites:
        model = stores[site.site_id].load_site_models([site.site_id])[site.site_id]
        assert model.version == 1
        forecast = model.forecast_day(site.actual_demand, day, compute_issue_time(day, TIMEZONE))
        np.testing.assert_array_equal(forecast.quantiles, site.forecasts[0].quantiles)
