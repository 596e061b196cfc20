"""Totals of awards by month, and their redemption."""

import math
import unicodedata
from collections import defaultdict
from dataclasses import dataclass

from sqlalchemy import Connection

from chargefed.runtime.errors import InputError
from chargefed.runtime.identifiers import StationId
from chargefed.runtime.local_time import format_local_time
from csp_server.admin.operations import require_registration
from csp_server.provider import Provider
from csp_server.storage import ledger, recovery
from csp_server.storage.audit import AuditEvent

MAX_REFERENCE_LENGTH = 100
MIN_REDEMPTION_KWH = 0.001


@dataclass
class MonthTotal:
    """The field names are JSON keys."""

    month: str
    awarded_kwh: float = 0.0
    unscaled_kwh: float = 0.0
    redeemed_kwh: float = 0.0


@dataclass(frozen=True)
class RedemptionResult:
    is_new: bool  # False if the reference was already recorded, with the same station and amount
    balance_kwh: float


def list_month_totals(db: Connection, timezone: str) -> list[MonthTotal]:
    sums: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0, 0.0])
    for settled_at, kwh, unscaled_kwh in ledger.list_campaign_totals(db):
        month_sums = sums[format_local_time(settled_at, timezone)[:7]]
        month_sums[0] += kwh
        month_sums[1] += unscaled_kwh
    for row in ledger.list_redemption_rows(db):
        sums[format_local_time(row.redeemed_at, timezone)[:7]][2] += row.kwh
    return [MonthTotal(month, *(round(kwh, 3) for kwh in sums[month])) for month in sorted(sums)]


def redeem_award(
    provider: Provider,
    station_id: StationId,
    kwh: float,
    reference: str,
    actor: str = "operator",
    *,
    is_reconciled: bool = False,
) -> RedemptionResult:
    """Record that `kwh` were paid out. Repeating the call with the same values changes nothing.

    `is_reconciled` states that the caller has checked a balance that a restore left uncertain.
    """
    reference = _validate_reference(reference)
    if not (math.isfinite(kwh) and kwh >= MIN_REDEMPTION_KWH) or round(kwh, 3) != kwh:
        raise InputError(f"the amount must be positive, with at most 3 decimals, got {kwh:g} kWh")
    # The transaction locks the control row, so concurrent redemptions see each other's rows.
    with provider.database.begin_admin_write() as db:
        require_registration(db, station_id)
        balance_kwh = ledger.get_balance(db, station_id).balance_kwh
        if existing := ledger.find_redemption(db, reference):
            if (existing.station, existing.kwh) != (station_id, kwh):
                raise InputError(
                    f"the reference {existing.reference!r} was already used to redeem "
                    f"{existing.kwh:,.3f} kWh for {existing.station}; nothing was changed"
                )
            return RedemptionResult(is_new=False, balance_kwh=balance_kwh)
        if not is_reconciled and (cause := recovery.explain_uncertain_balance(db, station_id)):
            raise InputError(
                f"{cause}, so this balance may be too high; compare `csp-server rewards` with your "
                "own records, and use `redeem --reconciled`, first for each payment that it "
                "lacks; nothing was changed"
            )
        missing_numbers = recovery.list_missing_redemptions(db)
        if kwh > balance_kwh:
            raise InputError(
                f"the balance of {station_id} is {balance_kwh:,.3f} kWh, which is less than "
                f"{kwh:,.3f} kWh; nothing was changed"
            )
        ledger.add_redemption(
            db,
            station_id,
            reference=reference,
            number=min(missing_numbers, default=ledger.get_last_redemption_number(db) + 1),
            redeemed_at=int(provider.clock.now()),
            kwh=kwh,
        )
        detail = f"{kwh:.3f} kWh, reference {reference}"
        provider.audit.append(db, AuditEvent(actor, "redeem", station_id, detail))
    return RedemptionResult(is_new=True, balance_kwh=round(balance_kwh - kwh, 3))


def parse_amount(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise InputError(
            f"the amount must be a number of kWh like 1250.5, without a unit or comma, got {text!r}"
        ) from None


def _validate_reference(reference: str) -> str:
    reference = unicodedata.normalize("NFKC", reference).strip()
    if not 0 < len(reference) <= MAX_REFERENCE_LENGTH or not reference.isprintable():
        raise InputError(
            f"the reference must be 1 to {MAX_REFERENCE_LENGTH} printable characters, such as the "
            "number of a credit note"
        )
    return reference
