"""Formatting a replay as text and as JSON."""

from typing import Any

from csp_server.simulation.replay import (
    ASSUMED_BATTERY_SHARE,
    ASSUMED_DEMAND_CHARGE,
    STRATEGIES,
    UNSERVED_PER_KWH,
    Comparison,
    Replay,
)


def list_assumptions(result: Replay) -> list[str]:
    sentences = [
        "What plans shift is traded at the day-ahead price.",
        "Each site's controller follows its plan and holds the plan's import cap with the battery. "
        "Perfect foresight knows each whole month in advance.",
        f"Demand charges are in proportion for part of a month. Unserved energy costs "
        f"{UNSERVED_PER_KWH:g} per kWh. The price and wear of a battery are not counted.",
    ]
    if assumed := sum(site.assumed for site in result.sites):
        sentences.append(
            f"{assumed} of {len(result.sites)} sites have no site file. Each is given an ample "
            f"connection, a demand charge of {ASSUMED_DEMAND_CHARGE:g} per kW and month, "
            f"and a two-hour battery of {ASSUMED_BATTERY_SHARE:.0%} of its recent peak."
        )
    if skipped := result.days_without_prices:
        sentences.append(
            f"Days that lack prices are left out of the plans: {len(skipped)}, "
            f"between {skipped[0]} and {skipped[-1]}."
        )
    return sentences


def format_replay_lines(result: Replay) -> list[str]:
    format_row = "{:<32}{:>12}{:>12}{:>10}{:>14}".format
    lines = [
        format_row(
            f"Energy over {len(result.days)} days", "Cost", "Saving", "Peak kW", "Unserved kWh"
        )
    ]
    for key, outcome in result.fleet.outcomes.items():
        amounts = f"{outcome.cost:,.2f}", f"{result.fleet.compute_saving(key):,.2f}"
        lines.append(
            format_row(
                STRATEGIES[key], *amounts, f"{outcome.peak_kw:,.1f}", f"{outcome.unserved_kwh:,.1f}"
            )
        )
    return lines + list_assumptions(result)


def serialize_replay(result: Replay) -> dict[str, Any]:
    return {
        "days": len(result.days),
        "days_without_prices": [day.isoformat() for day in result.days_without_prices],
        "assumptions": list_assumptions(result),
        "fleet": _serialize_comparison(result.fleet),
        "sites": [
            {"name": site.name, "assumed_equipment": site.assumed, **_serialize_comparison(site)}
            for site in result.sites
        ],
    }


def _serialize_comparison(comparison: Comparison) -> dict[str, Any]:
    return {
        "saving": comparison.compute_saving(),
        "saving_over_last_week": comparison.saving_over_last_week,
        "share_of_foresight": comparison.compute_foresight_share(),
        **{key: outcome.to_dict() for key, outcome in comparison.outcomes.items()},
    }
