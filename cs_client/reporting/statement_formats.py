"""A station's statement as text, JSON or one HTML file, and its sent log as CSV."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

from chargefed.forecasting.day_forecast import DayForecast
from chargefed.forecasting.metrics import Score
from chargefed.protocol.codec import sanitize_text
from chargefed.rendering.figures import Figure, build_demand_figure, build_forecast_figure
from chargefed.rendering.render import PageRenderer, format_number, format_percent, format_timestamp
from chargefed.security.statement import Awards
from chargefed.tables.writing import format_csv
from cs_client.reporting.site_report import Accuracy, SiteReport
from cs_client.reporting.statement import Statement, TotalForecast
from cs_client.storage.sent_log import RECORD_KEYS, SentRecord

FORMAT_VERSION = 1
MAX_PLOTTED_SITES = 50  # Each adds about 60 kB to the page.
MAX_NAME_LENGTH = 40  # in the text table

STATUS_NOTES = {
    "masked": "Implausible readings were left out; `cs-client inspect --station` lists them.",
    "silent": "Demand has stopped, so the forecast is lowered until it returns.",
}
IN_SAMPLE_NOTE = (
    "These days were forecast again with the current model, which may have trained on them. "
    "`csp-server backtest` gives an out-of-sample score."
)


def format_text(statement: Statement) -> str:
    timezone = statement.timezone
    created_at = format_timestamp(statement.created_at, timezone)
    lines = [f"Statement for {statement.station_id}, {created_at} in {timezone}", ""]

    def add_section(label: str, *texts: str) -> None:
        lines.extend(f"{'' if i else label:<12}{text}" for i, text in enumerate(texts))

    if departure := statement.departure:
        note = "" if departure.is_confirmed else "; the provider has not confirmed it"
        add_section("Left", f"{format_timestamp(departure.left_at, timezone)}{note}")
    if forecast := statement.forecast:
        data_range = (
            f"data up to {format_timestamp(forecast.data_until, timezone)}"
            if forecast.data_until
            else "no data"
        )
        status_note = "" if forecast.status == "ok" else f" (marked {forecast.status})"
        kwh, version = format_number(forecast.mean.sum(), 1), forecast.model_version
        add_section(
            "Forecast",
            f"{kwh} kWh on {forecast.day}, from model {version} and {data_range}{status_note}",
            *([STATUS_NOTES[forecast.status]] if forecast.status in STATUS_NOTES else []),
        )
    else:
        add_section("Forecast", "none")
    if accuracy := statement.accuracy:
        model_score = accuracy.model_score
        add_section(
            "Accuracy",
            f"{accuracy.first_day} to {accuracy.last_day}: "
            f"{format_number(model_score.forecast_kwh)} kWh forecast, "
            f"{format_number(model_score.delivered_kwh)} kWh delivered",
            f"error {format_number(model_score.wql, 3)} per kWh, against "
            f"{format_number(accuracy.last_week_score.wql, 3)} for last week's profile",
            IN_SAMPLE_NOTE,
        )
    else:
        add_section("Accuracy", "no whole day to score yet")
    if len(statement.sites) > 1:
        add_section("Sites", *_format_site_table(statement.sites))
    planning = statement.planning
    planned_days = (f"{day}: {count} site(s)" for day, count in planning.site_count_by_day.items())
    add_section("Plans", *planned_days, *planning.problems, *planning.warnings)
    if trust_status := statement.trust_status:
        state = ", dequeued" if trust_status.dequeued else ""
        state += f": {trust_status.reason}" if trust_status.reason else ""
        add_section(
            "Trust", f"{format_percent(trust_status.trust)} since round {trust_status.round}{state}"
        )
    else:
        add_section("Trust", "none received from the provider")
    if awards := statement.awards:
        add_section("Awards", *_format_awards(awards, timezone))
    else:
        add_section("Awards", "none verified")
    if cost_share := statement.cost_share:
        add_section("Cost share", *cost_share.format_lines())
    add_section("Peers", *(f"{row.day}: {', '.join(row.peers)}" for row in statement.peers))
    sent = [
        f"{totals.kind}: {totals.record_count:,}, {totals.byte_count:,} bytes; the last, at "
        f"{format_timestamp(totals.last_record.timestamp, timezone)}, "
        f"was {totals.last_record.summary}"
        for totals in statement.sent_totals
    ]
    add_section("Sent", *(sent or ["nothing is recorded"]))
    # Site names and the provider's reasons may contain terminal control characters.
    return "".join(sanitize_text(line, max_length=len(line)).rstrip() + "\n" for line in lines)


def _format_awards(awards: Awards, timezone: str) -> list[str]:
    lines = [f"{format_number(awards.total_kwh, 1)} kWh in all; the provider's signature is valid"]
    for award in awards.awards:
        settled_at, note = format_timestamp(award.settled_at, timezone), ""
        if award.unscaled_kwh not in (None, award.kwh):
            note = f", scaled to the provider's budget from {format_number(award.unscaled_kwh, 1)}"
        lines.append(
            f"campaign {award.campaign}, {settled_at}: {format_number(award.kwh, 1)} kWh{note}"
        )
    lines += [
        f"redeemed {format_timestamp(redemption.redeemed_at, timezone)}: "
        f"{format_number(redemption.kwh, 1)} kWh, reference {redemption.reference}"
        for redemption in awards.redemptions
    ]
    if awards.redemptions:
        lines.append(f"balance: {format_number(awards.balance_kwh, 1)} kWh")
    return lines


def _format_site_table(sites: Sequence[SiteReport]) -> list[str]:
    rows = [("site", "kWh", "error", "last week", "status")]
    for site in sites:
        accuracy = site.accuracy
        rows.append(
            (
                site.series.site_id[:MAX_NAME_LENGTH],
                format_number(site.forecast_kwh, 1),
                format_number(accuracy.model_score.wql if accuracy else None, 3),
                format_number(accuracy.last_week_score.wql if accuracy else None, 3),
                site.state,
            )
        )
    width = max(len(row[0]) for row in rows)
    return [
        f"{name:<{width}}{kwh:>10}{error:>8}{baseline:>11}  {state}"
        for name, kwh, error, baseline, state in rows
    ]


def format_json(statement: Statement) -> str:
    trust_status, awards = statement.trust_status, statement.awards
    content = {
        "format": FORMAT_VERSION,
        "station": statement.station_id,
        "made_at": statement.created_at,
        "forecast": statement.forecast and _serialize_forecast(statement.forecast),
        "accuracy": statement.accuracy and _serialize_accuracy(statement.accuracy),
        "sites": [
            {
                "site": site.series.site_id,
                "closed": site.is_closed,
                "federation_share": site.model.federation_share,
                "private_share": site.model.private_share,
                "forecast": _serialize_forecast(site.forecast),
                "accuracy": site.accuracy and _serialize_accuracy(site.accuracy),
            }
            for site in statement.sites
        ],
        "planning": statement.planning.model_dump(mode="json", exclude={"format"}),
        "left": statement.departure and statement.departure.model_dump(exclude={"format"}),
        "standing": trust_status and trust_status.model_dump(exclude={"format"}),
        "reward_kwh": awards and awards.total_kwh,
        "awards": awards and [award.model_dump() for award in awards.awards],
        "balance_kwh": awards and awards.balance_kwh,
        "redemptions": awards and [redemption.model_dump() for redemption in awards.redemptions],
        "cost_share": statement.cost_share and statement.cost_share.to_dict(),
        "peers": [{"day": row.day.isoformat(), "peers": row.peers} for row in statement.peers],
        "sent": [
            {
                "kind": totals.kind,
                "records": totals.record_count,
                "bytes": totals.byte_count,
                "last": totals.last_record.to_dict(),
            }
            for totals in statement.sent_totals
        ],
        "problems": statement.problems,
    }
    return json.dumps(content, indent=2) + "\n"


def format_html(statement: Statement) -> str:
    site_figures = [
        (
            build_forecast_figure([site.forecast]),
            site.accuracy and build_forecast_figure(site.scored_forecasts, site.series),
        )
        for site in statement.sites[:MAX_PLOTTED_SITES]
    ]
    return PageRenderer("cs_client.reporting").render_single_file(
        "statement.html",
        title=f"Statement for {statement.station_id}",
        **vars(statement),
        total_figure=_build_total_figure(statement),
        site_figures=site_figures,
        status_notes={status: note.replace("`", "") for status, note in STATUS_NOTES.items()},
        in_sample_note=IN_SAMPLE_NOTE.replace("`", ""),
    )


def format_sent_csv(records: Iterable[SentRecord]) -> str:
    return format_csv(RECORD_KEYS, records)


def _build_total_figure(statement: Statement) -> Figure | None:
    if statement.forecast is None:
        return None
    first, mean = statement.sites[0].forecast, statement.forecast.mean
    return build_demand_figure(first.starts, first.timezone, first.resolution_minutes, mean)


def _serialize_forecast(forecast: DayForecast | TotalForecast) -> dict[str, Any]:
    return {
        "day": forecast.day.isoformat(),
        "kwh": float(forecast.mean.sum()),
        "status": forecast.status,
        "data_until": forecast.data_until,
        "model_version": forecast.model_version,
    }


def _serialize_accuracy(accuracy: Accuracy) -> dict[str, Any]:
    return {
        "first_day": accuracy.first_day.isoformat(),
        "last_day": accuracy.last_day.isoformat(),
        "delivered_kwh": accuracy.model_score.delivered_kwh,
        "model": _serialize_score(accuracy.model_score),
        "last_week": _serialize_score(accuracy.last_week_score),
        "note": IN_SAMPLE_NOTE,
    }


def _serialize_score(score: Score) -> dict[str, float | None]:
    return {"wql": score.wql, "bias": score.bias, "miss_80": score.miss_80}
