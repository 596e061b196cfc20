"""The operator's acceptance of a station's declared size."""

from chargefed.runtime.errors import InputError
from chargefed.runtime.identifiers import StationId
from csp_server.provider import Provider
from csp_server.storage import declarations
from csp_server.storage.audit import AuditEvent


def accept_size(provider: Provider, station_id: StationId, actor: str) -> float:
    """Buy for the weekly kWh that the station declares now, and return that size."""
    with provider.database.begin_admin_write() as db:
        stored = declarations.get_declaration(db, station_id)
        if stored is None or not stored.declaration.weekly_kwh:
            raise InputError(f"no station named {station_id!r} has declared a size")
        weekly_kwh = stored.declaration.weekly_kwh
        declarations.set_accepted_size(db, station_id, weekly_kwh)
        detail = f"{stored.size.accepted_kwh:.0f} to {weekly_kwh:.0f} kWh a week"
        provider.audit.append(db, AuditEvent(actor, "accept-size", station_id, detail))
    return weekly_kwh
