"""Operator queries and actions, for the CLI and the dashboard. They need no running provider."""

from dataclasses import dataclass
from typing import Literal

from sqlalchemy import Connection

from chargefed.runtime.errors import InputError
from chargefed.runtime.identifiers import StationId
from csp_server.federation import round as rounds
from csp_server.federation.state import FederationState, Member
from csp_server.provider import Provider
from csp_server.storage import history, registry
from csp_server.storage.audit import AuditEvent, get_last_actors
from csp_server.storage.registry import Registration

type StationState = Literal["invited", "active", "dequeued", "revoked"]


@dataclass(frozen=True, slots=True)
class StationStatus:
    """The field names are JSON keys of `status --json` and of the dashboard's API."""

    name: StationId
    state: StationState
    trust: float
    reason: str
    reward_kwh: float
    cluster: int
    connected: bool
    last_seen: int | None
    certificate_expires: int | None


@dataclass(frozen=True)
class FederationStatus:
    """The field names are JSON keys of `status --json`."""

    round: int
    campaign: int
    training: bool
    model_version: int
    stations: list[StationStatus]


def get_status(db: Connection) -> FederationStatus:
    state, award_totals = history.read_state(db), history.get_award_totals(db)
    rejection_reasons = history.get_rejection_reasons(db, state.round)
    registrations = registry.list_registrations(db)
    has_revoked = any(registration.revoked for registration in registrations.values())
    revokers = get_last_actors(db, "revoke") if has_revoked else {}
    stations = [
        _build_station_status(
            registration,
            state.members.get(station_id) or Member(),
            award_totals.get(station_id, 0.0),
            rejection_reasons.get(station_id),
            has_left=revokers.get(station_id) == "station",
        )
        for station_id, registration in registrations.items()
    ]
    return FederationStatus(
        state.round, state.campaign, state.training, state.published.version, stations
    )


def revoke_station(provider: Provider, station_id: StationId, actor: str = "operator") -> None:
    with provider.database.begin_admin_write() as db:
        was_revoked = require_registration(db, station_id).revoked
        # A repeat is recorded too, so that a reinstatement recovered later does not cancel it.
        registry.set_revoked(db, station_id, is_revoked=True)
        if not was_revoked:
            provider.audit.append(db, AuditEvent(actor, "revoke", station_id))


def reinstate_station(provider: Provider, station_id: StationId, actor: str = "operator") -> None:
    """Clear the station's revocation and, if it is dequeued, put it on probation."""
    with provider.database.begin_admin_write() as db:
        state, is_revoked = history.read_state(db), require_registration(db, station_id).revoked
        if _is_dequeued(state, station_id):
            policy = provider.settings.federation
            history.write_state(db, rounds.reinstate_station(state, station_id, policy))
        elif not is_revoked:
            raise InputError(f"{station_id} is neither dequeued nor revoked")
        registry.set_revoked(db, station_id, is_revoked=False)
        provider.audit.append(db, AuditEvent(actor, "reinstate", station_id))


def roll_back_model(provider: Provider, version: int, actor: str = "operator") -> int:
    """Republish the stored model `version`, and return its new version number."""
    with provider.database.begin_admin_write() as db:
        state = rounds.roll_back_model(history.read_state(db), history.read_model(db, version))
        history.write_state(db, state)
        origin, max_models = f"rollback to model {version}", provider.settings.schedule.keep_models
        history.add_model(db, state.published, origin, provider.clock.now(), max_models)
        new_version = state.published.version
        provider.audit.append(db, AuditEvent(actor, "rollback", str(new_version), origin))
    return new_version


def require_registration(db: Connection, station_id: StationId) -> Registration:
    if (registration := registry.get_registration(db, station_id)) is None:
        raise InputError(f"there is no station {station_id!r}; `csp-server status` lists them")
    return registration


def _is_dequeued(state: FederationState, station_id: StationId) -> bool:
    return station_id in state.members and state.members[station_id].dequeued


def _build_station_status(
    registration: Registration,
    member: Member,
    reward_kwh: float,
    rejection_reason: str | None,
    *,
    has_left: bool,
) -> StationStatus:
    state: StationState
    if registration.revoked:
        state, reason = "revoked", "left the federation" if has_left else "revoked by the operator"
    elif registration.identity is None:
        state, reason = "invited", "has not enrolled yet"
    elif member.dequeued:
        state, reason = "dequeued", member.reason
    else:
        state, reason = "active", rejection_reason or member.reason
    if registration.refusal and not registration.revoked:
        # The dashboard matches the prefix "refused: ".
        reason = f"refused: {registration.refusal}" + (f"; {reason}" if member.dequeued else "")
    return StationStatus(
        registration.station_id,
        state,
        member.trust,
        reason,
        reward_kwh,
        member.cluster,
        registration.connected,
        registration.last_seen,
        registration.certificate_expires,
    )
