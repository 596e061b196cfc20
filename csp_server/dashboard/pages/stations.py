"""The values of the station list and of one station's page."""

from itertools import groupby
from operator import attrgetter

import numpy as np

from chargefed.forecasting.day_forecast import QUANTILE_COLUMNS
from chargefed.planning.files import list_plan_warnings
from chargefed.planning.plan import Plan
from chargefed.rendering.figures import (
    build_forecast_figure,
    build_trust_figure,
)
from chargefed.rendering.plan_page import build_plan_periods
from chargefed.runtime.errors import InputError
from chargefed.runtime.identifiers import StationId
from csp_server.admin import operations
from csp_server.admin.planning import list_planning_problems, load_current_plans
from csp_server.dashboard import attention
from csp_server.dashboard.request_context import NotFoundError, RequestContext, Values
from csp_server.storage import declarations, forecasts, history, ledger
from csp_server.storage.declarations import StoredDeclaration
from csp_server.storage.forecasts import ReceivedForecast

HISTORY_ROUNDS = 200

STATES = ("active", "dequeued", "invited", "revoked")

FORECAST_NOTES = {
    "individual": "None yet. A station sends one once it is connected and has a model.",
    "aggregate": "The provider does not have it. This station shares its forecast only in a sum "
    'with other stations (send_forecasts = "aggregate").',
    "none": "The provider does not have it. This station shares no forecast, and is not in the bid "
    "(send_forecasts = false).",
}
MISSING_PLAN_NOTE = (
    "No plan. The station makes one for each site that has a site file, and sends it here."
)
PRIVATE_PLAN_NOTE = (
    "The provider does not have it. A plan reveals the forecast, so it stays at the station."
)
DATA_LABELS = {
    "ok": "current",
    "stale": "stale",
    "no-history": "none",
    "no-forecast": "no forecast",
}


def build_stations_page(context: RequestContext) -> Values:
    query, checks = (
        context.query,
        attention.build_station_checks(context.provider.settings, context.now),
    )
    filters = {state: state.capitalize() for state in STATES}
    filters |= {kind: check.title for kind, check in checks.items()}
    matching = [
        s for s in operations.get_status(context.db).stations if query.matches(s.name, s.reason)
    ]
    if query.show in checks:
        matching = list(filter(checks[query.show].applies, matching))
    elif query.show in STATES:
        matching = [station for station in matching if station.state == query.show]
    elif query.show:
        raise InputError(f"show must be one of {', '.join(filters)}")
    matching.sort(key=attrgetter(query.sort), reverse=query.sort == "reward_kwh")
    listing = query.paginate(matching)
    names = [station.name for station in listing.rows]
    declared = declarations.list_declarations(context.db)
    sharing = {name: _summarise_sharing(declared[name]) for name in names if name in declared}
    newest = forecasts.get_latest_forecasts(
        context.db, [name for name in names if _sends_forecasts(declared.get(name))]
    )
    return {
        "stations": listing,
        "forecasts": {name: _summarise_forecast(received) for name, received in newest.items()},
        "sharing": sharing,
        "market_zone": context.provider.find_timezone(context.db),
        "filters": filters,
    }


def build_station_page(context: RequestContext, name: StationId) -> Values:
    db, policy = context.db, context.provider.settings.federation
    status = operations.get_status(db)
    station_status = next((station for station in status.stations if station.name == name), None)
    if station_status is None:
        raise NotFoundError(f"there is no station {name!r}; the Stations page lists them")
    last = status.round - (context.query.page - 1) * HISTORY_ROUNDS
    numbers = range(max(1, last - HISTORY_ROUNDS + 1), last + 1)
    results = history.list_station_results(db, name, numbers)
    trust = {str(name): np.array([result.trust for result in results])}
    figures: Values = {
        "trust": build_trust_figure([v.round for v in results], trust, policy.min_trust, None)
    }
    stored = declarations.get_declaration(db, name)
    mode = stored.declaration.mode if stored else "individual"
    values: Values = {
        "sharing": stored and _summarise_sharing(stored),
        "forecast": None,
        "forecast_note": FORECAST_NOTES[mode],
        "plan": None,
        "plan_note": MISSING_PLAN_NOTE if mode == "individual" else PRIVATE_PLAN_NOTE,
        "planning_problems": list_planning_problems(context.provider, db, name),
    }
    if _sends_forecasts(stored) and (
        received := forecasts.get_latest_forecasts(db, [name]).get(name)
    ):
        values["forecast_note"] = None
        forecast = received.forecast
        figures["forecast"] = build_forecast_figure([forecast])
        columns = zip(
            ("mean", *QUANTILE_COLUMNS), (forecast.mean, *forecast.quantiles.T), strict=True
        )
        intervals = {"start": forecast.starts.tolist()} | {
            k: v.round(4).tolist() for k, v in columns
        }
        values["forecast"] = _summarise_forecast(received) | {"intervals": intervals}
    plans = load_current_plans(context.provider, db, name) if _sends_forecasts(stored) else []
    figures["plan_periods"] = build_plan_periods(plans)
    if plans:
        values |= {"plan": _summarise_plan(plans[-1]), "plan_note": None}
    runs = [list(run) for _, run in groupby(results, attrgetter("accepted", "dequeued", "reason"))]
    return values | {
        "station": station_status,
        "min_trust": policy.min_trust,
        "history": [run[-1]._asdict() | {"first_round": run[0].round} for run in reversed(runs)],
        "older_history": numbers.start > 1,
        "awards": history.list_awards(db, [name]).get(name, [])[::-1],
        "redemptions": [
            {"reference": row.reference, "redeemed_at": row.redeemed_at, "kwh": row.kwh}
            for row in reversed(ledger.list_redemption_rows(db, [name]))
        ],
        "balance_kwh": ledger.get_balance(db, name).balance_kwh,
        "market_zone": context.provider.find_timezone(db),
        "figures": figures,
    }


def _sends_forecasts(stored: StoredDeclaration | None) -> bool:
    """The forecasts that a station sent before it changed its mode are outdated, and not shown."""
    return stored is None or stored.declaration.mode == "individual"


def _summarise_sharing(stored: StoredDeclaration) -> Values:
    declaration = stored.declaration
    return {
        "mode": declaration.mode,
        "site_count": declaration.site_count,
        "weekly_kwh": declaration.weekly_kwh,
        "accepted_kwh": stored.size.accepted_kwh,
        "status": declaration.status,
        "data": DATA_LABELS[declaration.status],
    }


def _summarise_plan(plan: Plan) -> Values:
    schedule = {key: column.round(4).tolist() for key, column in plan.schedule.to_dict().items()}
    return {
        "summary": plan.summary,
        "warnings": list_plan_warnings(plan),
        "intervals": {"start": plan.starts.tolist(), **schedule},
    }


def _summarise_forecast(received: ReceivedForecast) -> Values:
    forecast = received.forecast
    return {
        "day": forecast.day,
        "timezone": forecast.timezone,
        "status": forecast.status,
        "kwh": float(forecast.mean.sum()),
        "data_until": forecast.data_until,
        "model_version": forecast.model_version,
        "received_at": received.received_at,
        "late": received.late,
    }
