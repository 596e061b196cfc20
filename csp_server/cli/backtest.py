"""`csp-server backtest`."""

import tempfile
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from chargefed.demand.flags import RegionFlag, TimezoneFlag, with_read_flags
from csp_server.cli.portfolio_options import ShortagePrice, SurplusPrice, override_market_prices

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from chargefed.demand.options import ReadOptions
    from chargefed.demand.weather import Weather
    from chargefed.runtime.executor import Executor

app = typer.Typer()

_DEFAULT_ATTACKER_FRACTION = 0.3


@app.command("backtest")
@with_read_flags
def run_backtest_command(
    context: typer.Context,
    files: Annotated[
        list[Path], typer.Argument(metavar="FILE...", description="Sessions or series.")
    ],
    timezone: TimezoneFlag,
    days: Annotated[
        int,
        typer.Option("--days", ge=1, metavar="N", description="Forecast the last N whole days."),
    ],
    output_directory: Annotated[
        Path,
        typer.Option("--out", metavar="DIR", description="For the forecasts, bids and reports."),
    ],
    options: ReadOptions,
    resolution: Annotated[
        int, typer.Option("--resolution", metavar="MINUTES", description="15, 30 or 60.")
    ] = 15,
    seed: Annotated[
        int, typer.Option("--seed", ge=0, metavar="N", description="Seed of all random draws.")
    ] = 0,
    federated_only: Annotated[
        bool,
        typer.Option("--federated-only", description="Turn off the stations' private adaptation."),
    ] = False,
    attack: Annotated[
        str | None,
        typer.Option(
            "--attack",
            metavar="KIND",
            description="sign-flip, scale, noise, label, free-ride, alie or ipm.",
        ),
    ] = None,
    attackers: Annotated[
        float | None,
        typer.Option(
            "--attackers",
            metavar="SHARE",
            description=f"Fraction of stations that attack; {_DEFAULT_ATTACKER_FRACTION} if unset.",
        ),
    ] = None,
    attack_from: Annotated[
        int | None,
        typer.Option(
            "--attack-from", ge=1, metavar="ROUND", description="The first round of the attack."
        ),
    ] = None,
    prices: Annotated[
        Path | None,
        typer.Option(
            "--prices", metavar="FILE", description="Day-ahead prices; also replay plans."
        ),
    ] = None,
    sites: Annotated[
        Path | None,
        typer.Option(
            "--sites", metavar="FILE", description="A site file, or a directory of SITE.toml."
        ),
    ] = None,
    area: Annotated[
        str | None,
        typer.Option(
            "--area", metavar="AREA", description="The price area, if a file has several."
        ),
    ] = None,
    region: RegionFlag = None,
    weather_path: Annotated[
        Path | None,
        typer.Option(
            "--weather", metavar="FILE", description="Observed weather, used as its forecast."
        ),
    ] = None,
    imbalance_prices: Annotated[
        Path | None,
        typer.Option(
            "--imbalance-prices", metavar="FILE", description="Settle the bids at these prices."
        ),
    ] = None,
    meter_lag_days: Annotated[
        int,
        typer.Option(
            "--meter-lag-days",
            ge=0,
            le=30,
            metavar="N",
            description="The meter total ends N days before the delivery day begins.",
        ),
    ] = 1,
    shortage_price: ShortagePrice = None,
    surplus_price: SurplusPrice = None,
    workers: Annotated[
        int | None,
        typer.Option(
            "--workers",
            ge=1,
            le=256,
            metavar="N",
            description="Local processes; one per core if unset.",
        ),
    ] = None,
    scheduler: Annotated[
        str | None,
        typer.Option(
            "--scheduler",
            metavar="ADDRESS",
            description="Run on this Dask cluster, which then sees the raw data.",
        ),
    ] = None,
) -> None:
    """Forecast past days as the federation would have, and compare it with the alternatives."""
    # Opened first, so that the workers' imports run in parallel with those below.
    executor = context.with_resource(_open_executor(workers, scheduler))

    import numpy as np
    from rich.console import Console

    from chargefed.demand.holidays import validate_region
    from chargefed.demand.reading import read_demand
    from chargefed.forecasting.forecast_table import format_forecast_csv
    from chargefed.runtime.errors import InputError
    from chargefed.runtime.files import write_result
    from chargefed.runtime.identifiers import StationId
    from chargefed.runtime.local_time import RESOLUTIONS_MINUTES
    from chargefed.runtime.market_calendar import MarketCalendar
    from csp_server.market.settings import MarketSettings
    from csp_server.simulation.attacks import Attack, choose_attackers

    if resolution not in RESOLUTIONS_MINUTES:
        raise InputError(f"--resolution is 15, 30 or 60 minutes, got {resolution}")
    if attack is None and (attackers or attack_from is not None):
        raise InputError("--attackers and --attack-from need --attack KIND")
    region = region and validate_region(region)
    if prices is None and sites:
        raise InputError("--sites needs --prices FILE")
    imbalance = None
    if imbalance_prices:
        from csp_server.data_sources.settlement_files import read_imbalance_prices

        imbalance = read_imbalance_prices(imbalance_prices, timezone, options.date_order, area=area)
    pricing = imbalance.pricing if imbalance else "dual"
    market = MarketSettings(meter_lag_days=meter_lag_days, imbalance_pricing=pricing)
    market = override_market_prices(market, shortage_price, surplus_price)
    dataset = read_demand(files, timezone=timezone, resolution_minutes=resolution, options=options)
    for note in dataset.notes:
        typer.echo(f"note: {note}", err=True)
    attack_settings = None
    if attack is not None:
        fraction = _DEFAULT_ATTACKER_FRACTION if attackers is None else attackers
        attack_settings = Attack(
            attack,
            choose_attackers([StationId(site_id) for site_id in dataset.series], fraction, seed),
            attack_from or 1,
            seed,
        )

    from csp_server.simulation.backtest import BacktestSettings, run_backtest, select_scored_days
    from csp_server.simulation.backtest_summary import build_summary_table, format_report_json
    from csp_server.simulation.benefits import evaluate_pool
    from csp_server.simulation.pool import WARMUP_DAYS, aggregate_days, run_pool
    from csp_server.simulation.pool_summary import (
        build_benefit_table,
        format_bid_summary,
        format_bids_csv,
        list_pool_assumptions,
    )
    from csp_server.simulation.replay import ReplayInputs, run_replay
    from csp_server.simulation.replay_summary import format_replay_lines
    from csp_server.simulation.report import render_report_html
    from csp_server.simulation.valuation import Valuation

    fleet = [replace(series, region=region) for series in dataset.series.values()]
    scored_days = select_scored_days(fleet, days)
    calendar = MarketCalendar(fleet[0].timezone, resolution)
    starts = np.concatenate([calendar.list_interval_starts(day) for day in scored_days])
    if weather_path:
        weather = _read_weather(weather_path, calendar.timezone, starts)
        fleet = [replace(series, weather=weather) for series in fleet]
    replay_inputs = (
        ReplayInputs.from_files(prices, sites, fleet, scored_days, options.date_order, area)
        if prices
        else None
    )
    day_ahead = replay_inputs.prices if replay_inputs else None
    valuation = Valuation.from_prices(starts, calendar, market, day_ahead, imbalance)
    _check_writable(output_directory)
    settings = BacktestSettings(
        days, seed, adapt=not federated_only, warmup_days=WARMUP_DAYS, attack=attack_settings
    )
    with Console(stderr=True).status("Preparing") as status:
        result = run_backtest(fleet, settings, status.update, executor)
        estimates = aggregate_days(result, status.update, executor)
        status.update("Bidding and settling")
        outcome = evaluate_pool(result, run_pool(result, estimates, market, executor), valuation)
        forecasts = [forecast for site in result.sites for forecast in site.forecasts]
        replay = (
            run_replay(forecasts, fleet, replay_inputs, on_progress=status.update)
            if replay_inputs
            else None
        )
        status.update("Writing the reports")
        write_result(output_directory / "forecasts.csv", format_forecast_csv(forecasts))
        write_result(output_directory / "bids.csv", format_bids_csv(outcome.pool))
        write_result(output_directory / "report.json", format_report_json(result, outcome, replay))
        page = render_report_html(result, outcome, title="Backtest", simulated=False, replay=replay)
        write_result(output_directory / "report.html", page)
    Console().print(build_summary_table(result), build_benefit_table(outcome))
    typer.echo("\n".join([format_bid_summary(outcome), *list_pool_assumptions(outcome)]))
    if replay:
        typer.echo("\n".join(format_replay_lines(replay)))
    typer.echo(f"Wrote forecasts.csv, bids.csv, report.json and report.html to {output_directory}")


def _open_executor(workers: int | None, scheduler: str | None) -> AbstractContextManager[Executor]:
    from chargefed.runtime.errors import InputError
    from chargefed.runtime.executor import open_local_executor
    from csp_server.simulation.dask_executor import open_dask_executor

    if scheduler is None:
        return open_local_executor(workers, ["csp_server.simulation.pool"])
    if workers is not None:
        raise InputError("--workers counts local processes, so it cannot be used with --scheduler")
    return open_dask_executor(scheduler)


def _read_weather(path: Path, timezone: str, starts: NDArray[np.int64]) -> Weather | None:
    """Return the weather if it covers any of `starts`, and print what is wrong with it."""
    import numpy as np

    from chargefed.demand.weather_file import read_optional_weather

    weather, problems = read_optional_weather(path, timezone)
    if weather is not None:
        is_missing = np.isnan(weather.get_values_at(starts)).all(axis=1)
        if is_missing.any():
            problems.append(
                f"{path} has no weather for {is_missing.sum():,} of {len(starts):,} scored "
                "intervals, which are forecast without it"
            )
        if is_missing.all():
            weather = None
    for problem in problems:
        typer.echo(f"note: {problem}", err=True)
    return weather


def _check_writable(directory: Path) -> None:
    """Raise OSError before training if `directory` is not writable."""
    directory.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=directory).close()
