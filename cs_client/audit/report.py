"""The text output of `cs-client audit`."""

import textwrap
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from typing import TYPE_CHECKING

from cs_client.privacy.policy import DifferentialPrivacy
from cs_client.storage.sent_log import SentRecord

if TYPE_CHECKING:
    from cs_client.audit.trials import AttackScore, Trial

_MAX_LISTED_MESSAGES = 10


def describe_trials(trials: Sequence[Trial], max_recovery_error: float) -> Iterator[str]:
    if not trials:
        yield "This station has too little data to train on, so there is no update to attack."
        return
    yield from _wrap_paragraph(
        "Each attack simulated a malicious provider that tries to reconstruct this station's "
        "training rows from its updates. The attacks ran locally, and nothing was sent. A guess "
        f"within {max_recovery_error:.0%} relative error of a real row counts as a recovery. The "
        "control is the same attack on the updates of a simulated site."
    )
    yield f"{'':20}{'your settings':28}{'control':28}protections off"
    for trial in trials:
        cells = map(_format_score, (trial.protected, trial.control, trial.unprotected))
        yield f"{trial.attack:20}" + "".join(f"{cell:28}" for cell in cells)
    yield ""
    for trial in trials:
        yield from _wrap_paragraph(f"{trial.attack.capitalize()}: {_describe_outcome(trial)}")
    leaks = [trial.protected for trial in trials if trial.leaked]
    if any(leak.hits > leak.routine for leak in leaks):
        yield from _wrap_paragraph(
            "Result: training rows LEAK under these settings. Raise privacy.noise or lower "
            "privacy.max_exposure in settings.toml, or turn differential privacy on."
        )
    elif leaks:
        yield from _wrap_paragraph(
            "Result: the site's routine LEAKS. Every row that was recovered recurs almost "
            "unchanged on many days, as at an idle or very regular site. Only differential privacy "
            "hides what so many rows have in common."
        )
    else:
        yield from _wrap_paragraph(
            "Result: no attack recovered more rows than its control. That is evidence and not "
            "proof, and it covers updates only: with privacy.send_forecasts = true, forecasts show "
            'the provider this site\'s recent demand, and with "aggregate" it sees a noisy sum.'
        )


def describe_budget(settings: DifferentialPrivacy, spent: Mapping[date, float]) -> Iterator[str]:
    yield (
        f"Differential privacy is on: epsilon {settings.epsilon:g} and delta {settings.delta:g} "
        f"for each block of 28 days.{'' if spent else ' Nothing is spent yet.'}"
    )
    for block, epsilon in sorted(spent.items()):
        yield f"  from {block}: epsilon {epsilon:.2f} spent"
    yield ""


def describe_sent(records: Iterable[SentRecord]) -> Iterator[str]:
    """Yield totals per message kind, followed by the latest messages."""
    totals_by_kind: dict[str, _MessageTotals] = {}
    latest_records: deque[SentRecord] = deque(maxlen=_MAX_LISTED_MESSAGES)
    for record in records:
        totals = totals_by_kind.setdefault(record.kind, _MessageTotals(record.at, record))
        totals.message_count += 1
        totals.byte_count += record.bytes
        totals.latest = record
        latest_records.append(record)
    if not totals_by_kind:
        yield "This station has sent nothing yet."
        return
    yield "Everything this station has sent:"
    yield f"{'':22}{'count':>8}{'bytes':>14}  {'from':12}{'to':12}latest summary"
    for kind, totals in totals_by_kind.items():
        yield (
            f"{kind:22}{totals.message_count:>8,}{totals.byte_count:>14,}  "
            f"{totals.first_sent_at[:10]:12}{totals.latest.at[:10]:12}{totals.latest.summary}"
        )
    yield ""
    yield "The latest messages (--sent lists each one):"
    yield from map(describe_message, latest_records)


def describe_message(record: SentRecord) -> str:
    round_label = f"round {record.round}" if record.round else ""
    return (
        f"{record.at}  {record.kind:20}{round_label:12}{record.bytes:>9,} bytes  {record.summary}"
    )


@dataclass
class _MessageTotals:
    first_sent_at: str
    latest: SentRecord
    message_count: int = 0
    byte_count: int = 0


def _format_score(score: AttackScore) -> str:
    return f"{score.hits} of {score.guesses}, best {score.closest:.0%} off"


def _describe_outcome(trial: Trial) -> str:
    protected, control, unprotected = trial.protected, trial.control, trial.unprotected
    if trial.leaked:
        outcome = f"it RECOVERED rows with {protected.hits} of its {protected.guesses} guesses."
    elif protected.hits:
        outcome = "it hit real rows, but no more often than the control."
    elif protected.closest < control.closest / 2:
        outcome = "it recovered no row, but approximated one."
    else:
        outcome = "it recovered nothing."
    baseline = (
        f"With the protections off it came within {unprotected.closest:.1%}, so the attack works."
        if unprotected.hits
        else "It also failed with the protections off, so it is inconclusive on this data."
    )
    return (
        f"{outcome} Its best guess was {protected.closest:.0%} off, "
        f"and the control's {control.closest:.0%}. {baseline}"
    )


def _wrap_paragraph(text: str) -> list[str]:
    return [*textwrap.wrap(text, 100), ""]
