"""A backtest's results as report.json and as a terminal table."""

import json
from collections.abc import Mapping

from rich import box
from rich.table import Table
from rich.text import Text

from chargefed.forecasting.metrics import Score
from csp_server.simulation.backtest import Backtest
from csp_server.simulation.benefits import PoolOutcome
from csp_server.simulation.pool_summary import (
    MAX_TABLE_SITES,
    serialize_benefit,
    serialize_bid_comparison,
    serialize_pool,
)
from csp_server.simulation.replay import Replay
from csp_server.simulation.replay_summary import serialize_replay

_FORMAT_VERSION = 1
_COLUMNS = ("federation", "alone", "pooled", "recent-days", "last-week")


def format_report_json(result: Backtest, outcome: PoolOutcome, replay: Replay | None = None) -> str:
    settings = result.settings
    stations = [
        {
            "name": site.site_id,
            "attacker": site.attacker,
            "dequeued_round": site.dequeued_round,
            "reward_kwh": site.reward_kwh,
            "trust": site.trust,
            "cluster": site.cluster,
            "private_share": site.private_share,
            "delivered_kwh": site.scores["federation"].delivered_kwh,
            "gain_over_alone": site.compute_gain_over("alone"),
            "scores": _serialize_scores(site.scores),
            **serialize_benefit(outcome.sites[site.site_id]),
        }
        for site in result.sites
    ]
    report = {
        "format": _FORMAT_VERSION,
        "first_day": result.days[0].isoformat(),
        "last_day": result.days[-1].isoformat(),
        "seed": settings.seed,
        "private_adaptation": settings.adapt,
        "attack": settings.attack.kind if settings.attack else None,
        "rounds": len(result.reports),
        "scores": _serialize_scores(result.scores),
        "bid": serialize_pool(outcome),
        "stations": stations,
    }
    if replay:
        report["energy"] = serialize_replay(replay) | {"bids": serialize_bid_comparison(outcome)}
    return json.dumps(report, indent=2, allow_nan=False) + "\n"


def build_summary_table(result: Backtest) -> Table:
    """Build a table of the sites with the most demand, and the total of all honest sites."""
    table = Table(
        title=f"Weighted quantile loss, {result.days[0]} to {result.days[-1]} (lower is better)",
        box=box.SIMPLE_HEAD,
        collapse_padding=True,
        pad_edge=False,
    )
    table.add_column("site", overflow="fold")
    for heading in (*_COLUMNS, "gain over alone"):
        table.add_column(heading.replace("-", "\n").replace(" ", "\n"), justify="right")
    sites = sorted(result.sites, key=lambda site: -site.scores["federation"].delivered_kwh)
    for site in sites[:MAX_TABLE_SITES]:
        notes = ["attacker"] * site.attacker
        if site.dequeued_round is not None:
            notes.append(f"dequeued in round {site.dequeued_round}")
        if not site.scores["federation"].delivered_kwh:
            notes.append("no demand" if site.scores["federation"].intervals else "no data")
        label = f"{site.site_id} ({', '.join(notes)})" if notes else site.site_id
        table.add_row(Text(label), *_format_cells(site.scores))
    if len(sites) > MAX_TABLE_SITES:
        table.add_row(f"{len(sites) - MAX_TABLE_SITES} more in the report")
    total = "all honest sites" if result.settings.attack else "all sites"
    table.add_row(total, *_format_cells(result.scores), style="bold")
    return table


def _serialize_scores(scores: Mapping[str, Score]) -> dict[str, dict[str, float | None]]:
    return {
        method: {"wql": score.wql, "bias": score.bias, "miss_80": score.miss_80}
        for method, score in scores.items()
    }


def _format_cells(scores: Mapping[str, Score]) -> list[str]:
    losses = {method: scores.get(method, Score()).wql for method in _COLUMNS}
    federation, alone = losses["federation"], losses["alone"]
    gain = f"{1 - federation / alone:+z.1%}" if alone and federation is not None else "-"
    return [*("-" if loss is None else f"{loss:.3f}" for loss in losses.values()), gain]
