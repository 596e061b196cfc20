"""The demo: provider and station processes on loopback, scored on held-out days."""

import os
import signal
import tempfile
import time
import webbrowser
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from datetime import date
from pathlib import Path

import numpy as np
from rich.console import Console
from rich.status import Status

from chargefed.demand.day_grid import DAY_S
from chargefed.demand.options import ReadOptions
from chargefed.demand.series import DemandSeries
from chargefed.demand.weather_file import format_weather_csv
from chargefed.forecasting.forecast_table import format_forecast_csv
from chargefed.forecasting.model import compute_issue_time
from chargefed.protocol.network import DASHBOARD_PORT_OFFSET
from chargefed.runtime.clock import Clock
from chargefed.runtime.errors import ChargefedError, InputError
from chargefed.runtime.files import write_atomically, write_result
from chargefed.runtime.identifiers import StationId
from csp_server.admin import provision
from csp_server.data_sources.weather import WEATHER_DIRECTORY
from csp_server.federation.policy import DEFAULT_BUDGET_SHARE, Policy
from csp_server.market.settlement import BASELINE_DAY_COUNT
from csp_server.paths import TOKEN_FILE
from csp_server.provider import Provider, open_provider
from csp_server.settings import Settings
from csp_server.simulation.backtest import (
    MIN_HISTORY_DAYS,
    select_scored_days,
)
from csp_server.simulation.benefits import evaluate_pool
from csp_server.simulation.demo_fleet import (
    POISONER,
    RESOLUTION_MINUTES,
    choose_fleet,
    format_series_csv,
)
from csp_server.simulation.demo_results import build_day_table, build_station_table, score_stations
from csp_server.simulation.pool import PoolBacktest, aggregate_days, run_pool
from csp_server.simulation.pool_summary import format_bid_summary, format_bids_csv
from csp_server.simulation.processes import ChildProcesses, find_free_ports
from csp_server.simulation.report import render_report_html
from csp_server.simulation.valuation import Valuation
from csp_server.storage import bids, history

HELD_OUT_DAYS = 14
MIN_TRAINING_DAYS = 14
TIMEOUT_S = 600

type Fleet = Mapping[StationId, DemandSeries]


def run_demo(
    data: Sequence[Path],
    timezone: str,
    options: ReadOptions,
    output_directory: Path,
    clock: Clock,
    *,
    exit_after: bool,
) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    console = Console(highlight=False)
    with ExitStack() as stack:
        with console.status("Preparing the sites") as progress:
            fleet = choose_fleet(data, timezone, options, clock.now())
            days = _select_held_out_days(fleet)
            console.print(
                f"Starting a provider and {len(fleet)} stations on "
                f"{'the busiest of your' if data else 'simulated'} sites. "
                f"The poisoner has the data of {fleet[POISONER].site_id}, with false labels.",
                markup=False,
            )
            work_directory = Path(
                stack.enter_context(tempfile.TemporaryDirectory(prefix="chargefed-demo-"))
            )
            provider = stack.enter_context(
                open_provider(_create_provider(work_directory, timezone), clock)
            )
            if weather := fleet[POISONER].weather:
                console.print(
                    "The simulated sites share a response to simulated weather, "
                    "which the first model does not know."
                )
                _write_input(provider, WEATHER_DIRECTORY, format_weather_csv(weather))
            children = stack.enter_context(ChildProcesses(output_directory / "logs"))
            _start_processes(
                children,
                provider,
                work_directory,
                fleet,
                until=compute_issue_time(days[0], timezone),
            )
            _wait_for_campaign(children, provider, progress)
            progress.update("Bidding for the held-out days")
            result = score_stations(provider, work_directory / "stations", fleet, days)
            pool = run_pool(result, aggregate_days(result), provider.settings.market)
        valuation = Valuation.from_prices(pool.starts, pool.calendar, pool.market)
        outcome = evaluate_pool(result, pool, valuation)
        forecasts = [forecast for site in result.sites for forecast in site.forecasts]
        write_result(output_directory / "forecasts.csv", format_forecast_csv(forecasts))
        write_result(output_directory / "bids.csv", format_bids_csv(pool))
        report = render_report_html(result, outcome, title="Demo", simulated=not data)
        write_result(output_directory / "report.html", report)
        console.print(build_station_table(result, simulated=not data), build_day_table(outcome))
        console.print(format_bid_summary(outcome), markup=False)
        console.print(f"Report: {output_directory / 'report.html'}", markup=False, soft_wrap=True)
        if not exit_after:
            _store_settled_days(provider, pool)
            for station_id, series in fleet.items():  # add the held-out days to each station's data
                write_atomically(work_directory / f"{station_id}.csv", format_series_csv(series))
            _show_dashboard(console, children, provider)


def _select_held_out_days(fleet: Fleet) -> list[date]:
    required_days = HELD_OUT_DAYS + MIN_TRAINING_DAYS
    try:
        return select_scored_days(list(fleet.values()), required_days)[-HELD_OUT_DAYS:]
    except InputError as error:
        raise InputError(
            f"the demo needs at least a month of data ({required_days + MIN_HISTORY_DAYS} days)"
        ) from error


def _create_provider(work_directory: Path, timezone: str) -> Path:
    # Clear CHARGEFED_* variables, which could point to a production database.
    for key in [key for key in os.environ if key.upper().startswith("CHARGEFED_")]:
        del os.environ[key]
    directory = work_directory / "provider"
    settings = Settings(
        host="127.0.0.1",
        port=find_free_ports(),
        timezone=timezone,
        federation=Policy(budget_share=DEFAULT_BUDGET_SHARE),
    )
    provision.create_federation_from_history(
        directory, work_directory / "authority", settings, RESOLUTION_MINUTES, []
    )
    return directory


def _start_processes(
    children: ChildProcesses, provider: Provider, work_directory: Path, fleet: Fleet, until: int
) -> None:
    invitations = provision.invite_stations(
        provider, work_directory / "authority", list(fleet), work_directory
    )
    children.start(
        "provider", "csp_server", "run", provider.directory, "--min-stations", len(fleet)
    )
    for (station_id, series), invitation in zip(fleet.items(), invitations, strict=True):
        directory = work_directory / "stations" / station_id
        data, zone = work_directory / f"{station_id}.csv", series.timezone
        write_atomically(data, format_series_csv(series.until(until)))
        if station_id == POISONER:
            children.start(station_id, "poisoner", directory, data, zone, invitation)
        else:
            flags = "--data", data, "--timezone", zone, "--invitation", invitation
            children.start(station_id, "cs_client", "run", directory, *flags)


def _wait_for_campaign(children: ChildProcesses, provider: Provider, progress: Status) -> None:
    deadline = time.monotonic() + TIMEOUT_S
    while time.monotonic() < deadline:
        children.require_running()
        with provider.database.begin_read() as db:
            if history.get_delivered_campaign(db):
                return
            last_round = history.get_last_round(db)
        progress.update(
            f"Training, round {last_round.round}" if last_round else "Starting the stations"
        )
        time.sleep(0.2)
    raise ChargefedError(
        f"training did not finish within {TIMEOUT_S} s; see {children.get_log_path('provider')}"
    )


def _store_settled_days(provider: Provider, pool: PoolBacktest) -> None:
    """Freeze the held-out days' bids and deliver their meter total, for the provider to settle."""
    first_day, last_day = pool.portfolios[0].day, pool.portfolios[-1].day
    with provider.database.begin_admin_write() as db:
        stored_days = bids.list_stored_days(db, first_day, last_day)
        for portfolio in pool.portfolios:
            if portfolio.day not in stored_days:
                gate = pool.calendar.get_gate_timestamp(portfolio.day)
                bids.add_bid(db, provider.audit, replace(portfolio, state="frozen"), gate)
    meter = pool.meter.until(pool.starts[-1] + pool.meter.step_s)
    # Earlier days give the settlement its baseline.
    skipped_count = np.searchsorted(meter.starts, pool.starts[0] - BASELINE_DAY_COUNT * DAY_S)
    meter = replace(meter, start=int(meter.starts[skipped_count]), kwh=meter.kwh[skipped_count:])
    _write_input(provider, "meter", format_series_csv(meter))


def _write_input(provider: Provider, directory_name: str, content: str) -> None:
    (provider.directory / directory_name).mkdir(exist_ok=True)
    write_atomically(provider.directory / directory_name / "demo.csv", content)


def _show_dashboard(console: Console, children: ChildProcesses, provider: Provider) -> None:
    token = (provider.directory / TOKEN_FILE).read_text()
    url = f"http://127.0.0.1:{provider.settings.port + DASHBOARD_PORT_OFFSET}/login#{token}"
    console.print(f"Dashboard: {url}\nPress Ctrl-C to stop.", markup=False, soft_wrap=True)
    with suppress(KeyboardInterrupt):
        webbrowser.open(url)
        while True:
            children.require_running()
            time.sleep(1)
