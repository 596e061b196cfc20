"""Merging verified revocations and reward statements into a database that has lost them."""

from dataclasses import replace

from sqlalchemy import Connection

from chargefed.security.revocations import RevocationSet
from chargefed.security.statement import Awards
from csp_server.federation.state import Progress
from csp_server.storage import history, registry, revocations
from csp_server.storage.audit import AuditEvent
from csp_server.storage.ledger_statements import merge_statement

RECOVERY_ACTOR = "recovery"


def recover_revocations(db: Connection, entries: RevocationSet) -> list[AuditEvent]:
    """Merge `entries`, and apply their effect on each identity that the database knows."""
    revoked_before = revocations.list_revoked_subjects(db)
    revocations.merge_revocations(db, entries)
    revoked = revocations.list_revoked_subjects(db)
    changed, invited_identities = revoked ^ revoked_before, registry.list_invited_identities(db)
    events = []
    for station_id, registration in registry.list_registrations(db).items():
        identity = registration.identity or invited_identities.get(station_id)
        if identity and (subject := revocations.get_subject(identity)) in changed:
            registry.update_registration(db, station_id, revoked=subject in revoked, refusal=None)
            action = "revoke" if subject in revoked else "reinstate"
            events.append(AuditEvent(RECOVERY_ACTOR, action, station_id))
    return events


def recover_statement(db: Connection, statement: Awards) -> list[AuditEvent]:
    awards, redemptions = merge_statement(db, statement)
    if awards:
        _close_settled_campaigns(db, max(award.campaign for award in awards))
    details = [f"{award.kwh:.3f} kWh awarded in campaign {award.campaign}" for award in awards]
    details += [f"{one.kwh:.3f} kWh redeemed, reference {one.reference}" for one in redemptions]
    return [AuditEvent(RECOVERY_ACTOR, "recover", statement.station, text) for text in details]


def _close_settled_campaigns(db: Connection, campaign: int) -> None:
    """Abandon an open campaign up to number `campaign`, which would otherwise be paid twice."""
    state = history.read_state(db)
    if campaign > state.campaign - state.training:
        history.write_state(db, replace(state, campaign=campaign, models=None, progress=Progress()))
        history.set_delivered_campaign(db, campaign)
