"""Operator review of guard cases and signatures, used by the CLI and the dashboard.

These functions use only the database, so they do not need a running provider. Repeating an action
changes nothing and raises no error.
"""

import difflib
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import sqlalchemy as sa
from pydantic import Field, TypeAdapter, ValidationError
from sqlalchemy import Connection

from chargefed.protocol.detection_rules import AttackName, Condition, Signature
from chargefed.protocol.guard_messages import MAX_ENDORSED_SIGNATURES, Case, Report
from chargefed.runtime.documents import StrictModel
from chargefed.runtime.errors import InputError, format_validation_error
from chargefed.runtime.files import read_toml
from chargefed.runtime.identifiers import StationId
from csp_server.admin.alert_listings import list_signatures
from csp_server.provider import Provider
from csp_server.storage import guard
from csp_server.storage.audit import AuditEvent
from csp_server.storage.tables import audit

MAX_FILE_BYTES = 1 << 20


class _SignatureFile(StrictModel):
    format: int = Field(default=1, ge=1, le=1)
    signature: list[Signature] = Field(min_length=1, max_length=MAX_ENDORSED_SIGNATURES)


def accept_case(
    provider: Provider,
    reference: str,
    *,
    attack: str | None = None,
    conditions: Sequence[str] | None = None,
    actor: str = "operator",
) -> Signature | None:
    """Confirm the case `reference` as an attack, and endorse its signature for all guards.

    `attack` and `conditions` override the proposed values unless they are None. Return None if
    there are no conditions; the decision then affects only the reporting station.
    """
    with provider.database.begin_admin_write() as db:
        if (found := _find_pending_case(db, reference)) is None:
            _require_repetition(db, "guard-accept", reference, attack and attack.strip())
            origin = f"case {reference}"
            endorsed = guard.list_endorsed_signatures(db).values()
            return next((entry.signature for entry in endorsed if entry.origin == origin), None)
        station_id, report, case = found
        predicates = case.proposal.conditions if case.proposal else ()
        # Parsed from text, a proposed category such as `port=80` could turn into a range.
        if conditions is not None and list(conditions) != list(map(str, predicates)):
            predicates = tuple(_parse_condition(text, report.features, case) for text in conditions)
        if attack is None:
            attack = case.likely_attack or f"anomaly-{case.id}"
        try:
            attack_name = TypeAdapter[str](AttackName).validate_python(attack.strip())
            signature = Signature(attack=attack_name, conditions=predicates) if predicates else None
        except ValidationError as error:
            cause = format_validation_error(error)
            raise InputError(f"not a valid signature for case {reference}: {cause}") from error
        guard.add_decision(db, station_id, case.id, attack_name)
        guard.delete_withdrawn_attack(db, attack_name)
        provider.audit.append(db, AuditEvent(actor, "guard-accept", reference, attack_name))
        if signature:
            _endorse_new_signatures(provider, db, [signature], f"case {reference}", actor)
    return signature


def dismiss_case(
    provider: Provider, reference: str, *, mute: bool = False, actor: str = "operator"
) -> None:
    """Close a case as a false positive. `mute` also disables its signature at its station."""
    action = "guard-mute" if mute else "guard-dismiss"
    with provider.database.begin_admin_write() as db:
        if (found := _find_pending_case(db, reference)) is None:
            _require_repetition(db, action, reference)
            return
        station_id, _, case = found
        if mute:
            if case.signature_id is None:
                raise InputError(
                    f"no built-in or endorsed signature raised case {reference}, so none can be "
                    "muted; dismiss the case instead"
                )
            guard.add_mute_request(db, station_id, case.signature_id, muted=True)
        guard.add_decision(db, station_id, case.id, None)
        attack = case.likely_attack or f"unknown activity ({', '.join(case.unusual_features)})"
        provider.audit.append(db, AuditEvent(actor, action, reference, f"{attack} at {station_id}"))


def unmute_signature(
    provider: Provider, station_id: StationId, signature_id: str, *, actor: str = "operator"
) -> None:
    subject = f"{station_id}:{signature_id}"
    with provider.database.begin_admin_write() as db:
        report = _get_report(db, station_id)
        is_requested = guard.list_mute_requests(db).get(station_id, {}).get(signature_id) is False
        if report and signature_id in report.muted and not is_requested:
            guard.add_mute_request(db, station_id, signature_id, muted=False)
            detail = f"{report.muted[signature_id]} at {station_id}"
            provider.audit.append(db, AuditEvent(actor, "guard-unmute", subject, detail))
        elif not _has_audit_entry(db, "guard-unmute", subject):
            raise InputError(
                f"{signature_id!r} is not muted at {station_id!r}; `csp-server guard mutes` lists "
                "the muted signatures"
            )


def import_signatures(provider: Provider, path: Path, *, actor: str = "operator") -> int:
    """Endorse the signatures in a TOML file in one transaction. Return the number of new ones."""
    if (size_bytes := path.stat().st_size) > MAX_FILE_BYTES:
        raise InputError(
            f"{path} has {size_bytes:,} bytes; a signature file must not be larger than 1 MiB"
        )
    signatures = read_toml(path, _SignatureFile).signature
    with provider.database.begin_admin_write() as db:
        return _endorse_new_signatures(provider, db, signatures, "imported", actor)


def endorse_signature(
    provider: Provider, signature_id: str, *, actor: str = "operator"
) -> Signature:
    """Endorse a signature that a station offers, so that every guard trains on it."""
    # A separate read transaction, because decoding the reports would block the leader's writes.
    with provider.database.begin_read() as db:
        listings = list_signatures(db, guard.list_reports(db))
    listing = next((item for item in listings if item.signature.id == signature_id), None)
    if listing is None:
        raise _build_not_found_error("signature", signature_id)
    with provider.database.begin_admin_write() as db:
        _endorse_new_signatures(provider, db, [listing.signature], listing.origin, actor)
    return listing.signature


def withdraw_signature(provider: Provider, signature_id: str, *, actor: str = "operator") -> None:
    """With an attack's last signature, the stations also remove what they learnt from its cases."""
    with provider.database.begin_admin_write() as db:
        endorsed = guard.list_endorsed_signatures(db)
        if (entry := endorsed.pop(signature_id, None)) is None:
            if _has_audit_entry(db, "guard-withdraw", signature_id):
                return
            raise _build_not_found_error("endorsed signature", signature_id)
        attack = entry.signature.attack
        guard.delete_endorsed_signature(db, signature_id)
        if all(other.signature.attack != attack for other in endorsed.values()):
            guard.add_withdrawn_attack(db, attack, int(provider.clock.now()))
        detail = f"{attack}: {entry.signature.rule} ({entry.origin})"
        provider.audit.append(db, AuditEvent(actor, "guard-withdraw", signature_id, detail))


def _get_report(db: Connection, station_id: StationId) -> Report | None:
    # Database drivers reject NUL and surrogate characters in parameters.
    return guard.list_reports(db, station_id).get(station_id) if station_id.isprintable() else None


def _find_pending_case(db: Connection, reference: str) -> tuple[StationId, Report, Case] | None:
    """`reference` has the form STATION:CASE_ID."""
    prefix, _, case_id = reference.partition(":")
    station_id = StationId(prefix)
    report = _get_report(db, station_id)
    if report is None or case_id in guard.list_decisions(db).get(station_id, {}):
        return None
    return next(((station_id, report, case) for case in report.cases if case.id == case_id), None)


def _has_audit_entry(db: Connection, action: str, subject: str, detail: str | None = None) -> bool:
    """Return whether an entry has these values. Any detail matches if `detail` is None."""
    query = sa.select(audit.c.detail).where(audit.c.action == action, audit.c.subject == subject)
    return subject.isprintable() and any(detail in (None, text) for text in db.scalars(query))


def _require_repetition(
    db: Connection, action: str, reference: str, detail: str | None = None
) -> None:
    """Raise InputError unless `action` has already closed the case `reference`."""
    if not _has_audit_entry(db, action, reference, detail):
        raise InputError(f"no case {reference!r} is pending; `csp-server guard queue` lists them")


def _parse_condition(text: str, features: Mapping[str, bool], case: Case) -> Condition:
    """Parse `text`, and check it against the `features` of the station, if it has reported any."""
    try:
        condition = Condition.from_text(text)
        if features:
            if features.get(condition.feature) is False and re.fullmatch(r"[^<>]+=[\d.-]+", text):
                condition = Condition(feature=condition.feature, one_of=(text.partition("=")[2],))
            _validate_condition(condition, features, case)
    except ValueError as error:
        cause = format_validation_error(error) if isinstance(error, ValidationError) else error
        raise InputError(f"cannot use the condition {text!r}: {cause}") from error
    return condition


def _validate_condition(condition: Condition, features: Mapping[str, bool], case: Case) -> None:
    name = condition.feature
    if name not in features:
        closest = difflib.get_close_matches(name, features, n=3, cutoff=0.4) or list(features)[:3]
        raise ValueError(
            f"the {case.log} log has no feature {name!r}; the closest are {', '.join(closest)}"
        )
    if features[name] and condition.one_of:
        raise ValueError(f"{name} is a number; write {name}>=N, {name}<=N or {name}=N..N")
    if not features[name] and not condition.one_of:
        raise ValueError(f"{name} is a category; write {name}=A or {name}=A|B")
    value = case.unusual_features.get(name)
    if condition.one_of and value is not None and value not in condition.one_of:
        raise ValueError(f"it does not match the case, whose {name} is {value!r}")


def _endorse_new_signatures(
    provider: Provider, db: Connection, signatures: Sequence[Signature], origin: str, actor: str
) -> int:
    """Store the `signatures` that are not yet endorsed, and return their count."""
    existing = guard.list_endorsed_signatures(db)
    new = {signature.id: signature for signature in signatures if signature.id not in existing}
    if len(existing) + len(new) > MAX_ENDORSED_SIGNATURES:
        raise InputError(
            f"cannot add {len(new)} signatures to {len(existing)}: "
            f"at most {MAX_ENDORSED_SIGNATURES} signatures can be endorsed; withdraw some"
        )
    for signature_id, signature in new.items():
        guard.add_endorsed_signature(db, signature, origin, int(provider.clock.now()))
        guard.delete_withdrawn_attack(db, signature.attack)
        detail = f"{signature.attack}: {signature.rule}"
        provider.audit.append(db, AuditEvent(actor, "guard-endorse", signature_id, detail))
    return len(new)


def _build_not_found_error(description: str, signature_id: str) -> InputError:
    return InputError(
        f"there is no {description} {signature_id!r}; `csp-server guard signatures` lists them"
    )
