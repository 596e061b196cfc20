"""The values of the Guard page."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from chargefed.rendering.render import format_timestamp
from chargefed.runtime.errors import InputError
from csp_server.admin.alert_listings import PendingCase, SignatureListing, StationReputation
from csp_server.dashboard.queries import Listing, Query
from csp_server.dashboard.request_context import RequestContext, Values

GUARD_LISTS = ("", "all", "anomalies", "signatures", "muted", "stations")


def build_guard_page(context: RequestContext) -> Values:
    """`show` selects the list. The search covers the texts that each row displays."""
    query, zone = context.query, context.zone
    if query.show not in GUARD_LISTS:
        raise InputError(f"show must be left out or one of {', '.join(GUARD_LISTS[1:])}")
    if (review := context.load_alert_review()) is None:
        return {"guarding": None, "listing": query.paginate([])}
    rows: list[Any]
    describe: Callable[[Any], dict[str, str]]
    if query.show == "signatures":
        rows, describe = review.signatures, _describe_signature
    elif query.show == "muted":
        rows, describe = review.mutes, vars
    elif query.show == "stations":
        rows = sorted(review.guards, key=lambda guard: (not guard.problem, -len(guard.cut_off_by)))
        describe = _describe_guard
    else:
        rows = [c for c in review.cases if query.show != "anomalies" or c.is_anomaly]

        def describe(pending: PendingCase) -> dict[str, str]:
            return _describe_case(pending, zone)

    listing = _paginate_rows(query, rows, describe)
    if query.show == "signatures":
        listing = replace(listing, rows=[row | {"id": row["signature"].id} for row in listing.rows])
    return {
        "guarding": len(review.guards),
        "pending": len(review.cases),
        "muted": len(review.mutes),
        "learning": sum(guard.learning for guard in review.guards),
        "log_problems": sum(guard.problem is not None for guard in review.guards),
        "listing": listing,
    }


def _paginate_rows(
    query: Query, rows: list[Any], describe: Callable[[Any], dict[str, str]]
) -> Listing[Values]:
    matches = [row for row in rows if not query.q or query.matches(*describe(row).values())]
    listing = query.paginate(matches)
    return replace(listing, rows=[vars(row) | {"text": describe(row)} for row in listing.rows])


def _describe_case(pending: PendingCase, zone: str) -> dict[str, str]:
    case = pending.case
    first, last = (format_timestamp(time, zone) for time in case.time_range)
    values = ", ".join(
        f"{name} = {f'{value:g}' if isinstance(value, float) else value or 'blank'}"
        for name, value in case.unusual_features.items()
    )
    return {
        "title": case.likely_attack or "Unknown activity",
        "station": pending.station,
        "detector": case.detector,
        "summary": f"{case.flow_count:,} {case.log} flows from {first} to {last}, with a score of "
        f"{case.score:.2f}. {f'Unusual: {values}. ' if values else ''}Case {pending.reference}.",
        "conditions": "\n".join(map(str, case.proposal.conditions)) if case.proposal else "",
    }


def _describe_signature(listing: SignatureListing) -> dict[str, str]:
    warnings = [
        f"{text} {', '.join(names[:3])}{f' and {len(names) - 3} more' if names[3:] else ''}."
        for text, names in [
            ("It matches benign traffic at", listing.refused_by),
            ("It is muted at", listing.muted_by),
        ]
        if names
    ]
    if listing.is_unusable:
        warnings.append("No station's log has its features, so it cannot match.")
    return {
        "title": listing.signature.attack,
        "state": "endorsed" if listing.endorsed else "offered",
        "origin": f"{listing.origin}, id {listing.signature.id}",
        "rule": listing.signature.rule,
        "warning": " ".join(warnings),
    }


def _describe_guard(guard: StationReputation) -> dict[str, str]:
    return {
        "station": guard.station,
        "state": "learning" if guard.learning else "active",
        "problem": guard.problem or "",
        "passed": f"{guard.passed:,}",
        "failed": f"{guard.failed:,}",
        "cut_off_by": ", ".join(guard.cut_off_by),
    }
