"""Score the pool's private bid on the public fleets, at meter lags of one and five days.

    python benchmarks/bid.py FLEET_DIRECTORY [--baselines FILE] [--development]

The baselines file maps each fleet to the losses of forecasters that see only the meter total.
With --development, the scored days are cut from the data first: use it to choose settings.
"""

import argparse
import json
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from statistics import geometric_mean

from public_fleets import TIMEZONES, get_scored_day_count, load_fleet, load_weather

from chargefed.demand.day_grid import DAY_S
from csp_server.market.settings import MarketSettings
from csp_server.market.total import MAX_METER_LAG_DAYS
from csp_server.simulation.backtest import Backtest, BacktestSettings, run_backtest
from csp_server.simulation.benefits import PoolOutcome, evaluate_pool
from csp_server.simulation.pool import WARMUP_DAYS, aggregate_days, run_pool
from csp_server.simulation.valuation import Valuation

METER_LAGS = {"1 day": 1, "5 days": 5, "no meter": MAX_METER_LAG_DAYS + 1}


def forecast_fleet(directory: Path, name: str, seed: int, *, development: bool) -> Backtest:
    day_count, weather = get_scored_day_count(name), load_weather(directory, name)
    fleet = [replace(series, weather=weather) for series in load_fleet(directory, name)]
    if development:
        end = max(series.end for series in fleet) - day_count * DAY_S
        fleet = [series.until(end) for series in fleet]
    settings = BacktestSettings(day_count, seed, compare=False, warmup_days=WARMUP_DAYS)
    return run_backtest(fleet, settings)


def format_imbalance(outcome: PoolOutcome) -> str:
    shares = [site.imbalance_kwh for site in outcome.sites.values()]
    in_pool, alone = sum(s.in_pool for s in shares), sum(s.alone for s in shares)
    worst = max(share.in_pool / share.alone for share in shares if share.alone)
    delivered_kwh = outcome.score.delivered_kwh
    return (
        f"imbalance per kWh {alone / delivered_kwh:.3f} alone, {in_pool / delivered_kwh:.3f} in "
        f"the pool, ratio {in_pool / alone:.3f}, worst site {worst:.3f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("directory", type=Path, help="with NAME.csv.gz for each public fleet")
    parser.add_argument("--baselines", type=Path)
    parser.add_argument("--fleets", nargs="+", choices=list(TIMEZONES), default=list(TIMEZONES))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--development", action="store_true")
    arguments = parser.parse_args()
    if arguments.development and arguments.baselines:
        parser.error("--baselines holds losses on the scored days, which --development cuts")
    baselines = json.loads(arguments.baselines.read_text()) if arguments.baselines else {}
    ratios = defaultdict[str, list[float]](list)
    for name in arguments.fleets:
        result = forecast_fleet(
            arguments.directory, name, arguments.seed, development=arguments.development
        )
        estimates = aggregate_days(result)
        for label, lag_days in METER_LAGS.items():
            pool = run_pool(result, estimates, MarketSettings(meter_lag_days=lag_days))
            valuation = Valuation.from_prices(pool.starts, pool.calendar, pool.market)
            outcome = evaluate_pool(result, pool, valuation)
            line = f"{name}, {label}: loss {outcome.score.wql:.4f}"
            if name in baselines:
                ratios[label].append(outcome.score.wql / min(baselines[name].values()))
                line += f", {ratios[label][-1]:.3f} of the best baseline"
            print(
                f"{line}; band {outcome.band_coverage:.1%}; bias {outcome.score.bias:+.1%}; "
                f"{format_imbalance(outcome)}",
                flush=True,
            )
    for label, values in ratios.items():
        print(f"geometric mean, {label}: {geometric_mean(values):.3f}")


if __name__ == "__main__":
    main()
