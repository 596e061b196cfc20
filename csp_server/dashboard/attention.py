"""What needs the operator's attention, and what to do about it."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import date

from chargefed.runtime.identifiers import StationId
from csp_server.admin.operations import StationStatus
from csp_server.dashboard.request_context import AlertReviewData, EnergyData
from csp_server.settings import Settings
from csp_server.storage.declarations import StoredDeclaration

MAX_EXAMPLES = 3


@dataclass(frozen=True)
class StationCheck:
    title: str
    advice: str
    applies: Callable[[StationStatus], bool]


@dataclass(frozen=True)
class Example:
    station: str | None
    note: str


@dataclass(frozen=True)
class AttentionItem:
    kind: str
    title: str
    count: int
    advice: str
    link: str | None
    examples: Sequence[Example] = ()


def build_station_checks(settings: Settings, now: float) -> dict[str, StationCheck]:
    """The checks in descending urgency. The station list uses them as filters."""
    # A connected station renews its certificate well before this threshold.
    expiry_threshold = now + settings.limits.certificate_days * 86_400 / 5
    return {
        "dequeued": StationCheck(
            "Dequeued",
            "Their updates are not used. Reinstate a station once the cause is fixed.",
            lambda s: s.state == "dequeued",
        ),
        "refused": StationCheck(
            "Connection refused",
            "They tried to connect and were refused.",
            lambda s: s.reason.startswith("refused: "),
        ),
        "offline": StationCheck(
            "Offline",
            "Ask their owners whether cs-client runs and can reach this provider.",
            lambda s: s.state in ("active", "dequeued") and not s.connected,
        ),
        "expiring": StationCheck(
            "Certificate expiring",
            "A station renews its certificate by itself when it next connects.",
            lambda s: (
                s.state != "revoked"
                and (s.certificate_expires or expiry_threshold) < expiry_threshold
            ),
        ),
        "invited": StationCheck(
            "Not enrolled yet",
            "Each owner needs the invitation file, and then starts cs-client run.",
            lambda s: s.state == "invited",
        ),
    }


def list_station_items(
    stations: Sequence[StationStatus], settings: Settings, now: float
) -> Iterator[AttentionItem]:
    for kind, check in build_station_checks(settings, now).items():
        if matching := list(filter(check.applies, stations)):
            has_reason = kind in ("dequeued", "refused")
            examples = [
                Example(s.name, s.reason if has_reason else "") for s in matching[:MAX_EXAMPLES]
            ]
            link = f"/stations?show={kind}"
            yield AttentionItem(kind, check.title, len(matching), check.advice, link, examples)


def list_guard_items(review: AlertReviewData) -> Iterator[AttentionItem]:
    if cases := review.cases:
        advice = "Accept each as an attack, or dismiss it as a false alarm."
        examples = [
            Example(pending.station, pending.case.likely_attack or "unknown activity")
            for pending in sorted(cases, key=lambda pending: pending.is_anomaly)[:MAX_EXAMPLES]
        ]
        yield AttentionItem(
            "alerts", "Guard alerts waiting", len(cases), advice, "/guard", examples
        )
    if examples := [Example(g.station, g.problem) for g in review.guards if g.problem]:
        yield AttentionItem(
            "traffic-logs",
            "Traffic logs that cannot be read",
            len(examples),
            "Attacks there can go unseen. Each station's own log has the cause.",
            "/guard?show=stations",
            examples[:MAX_EXAMPLES],
        )


def list_energy_items(energy: EnergyData) -> Iterator[AttentionItem]:
    """List the estimated stations by cause, unless that has ceased or needs no action.

    Dequeued stations are estimated too, but have their own entry.
    """
    shares_by_advice = defaultdict(list)
    for share in sorted(energy.portfolio.shares, key=lambda share: -(share.kwh or 0)):
        if share.advice and share.cause != "dequeued":
            shares_by_advice[share.advice].append(share)
    day = energy.portfolio.day
    for advice, shares in shares_by_advice.items():
        examples = [Example(share.name, share.note) for share in shares[:MAX_EXAMPLES]]
        title, link = f"Estimated in the bid for {day}", f"/portfolio?day={day}"
        yield AttentionItem("estimated", title, len(shares), advice, link, examples)
    yield from _list_size_items(energy.pending_sizes)
    yield from _list_settlement_items(energy.overdue_days, energy.refused_files)
    if problems := energy.problems:
        examples = [Example(None, problem) for problem in problems[:MAX_EXAMPLES]]
        advice = "Correct them in the provider's directory, and they are read again."
        yield AttentionItem(
            "files", "Site, price or weather files", len(problems), advice, None, examples
        )


def _list_size_items(
    pending_sizes: Mapping[StationId, StoredDeclaration],
) -> Iterator[AttentionItem]:
    examples = [
        Example(
            station_id,
            f"declares {stored.declaration.weekly_kwh:,.0f} kWh a week, and is bought for as "
            f"{stored.size.accepted_kwh:,.0f}",
        )
        for station_id, stored in pending_sizes.items()
    ]
    if examples:
        advice = "Confirm the growth with the owner, and accept it on the station's page."
        title = "Sizes waiting for acceptance"
        yield AttentionItem("sizes", title, len(examples), advice, None, examples[:MAX_EXAMPLES])


def _list_settlement_items(
    overdue_days: Sequence[date], refused_files: Sequence[str]
) -> Iterator[AttentionItem]:
    if overdue_days:
        yield AttentionItem(
            "meter",
            "Days without a complete meter total",
            len(overdue_days),
            "They cannot be settled. Get the meter total from the grid operator, and upload it.",
            f"/settlement?day={overdue_days[0]}",
            [Example(None, ", ".join(map(str, overdue_days[:MAX_EXAMPLES])))],
        )
    # `EnergyData.problems` has the problems with day-ahead price files.
    if problems := [problem for problem in refused_files if not problem.startswith("prices/")]:
        yield AttentionItem(
            "settlement-files",
            "Settlement files refused",
            len(problems),
            "Correct or withdraw them. None of their values is used.",
            "/settlement",
            [Example(None, problem) for problem in problems[:MAX_EXAMPLES]],
        )
