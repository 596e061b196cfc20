"""Erasure of a former station's data."""

import shutil
from dataclasses import dataclass

from chargefed.planning.files import encode_file_name
from chargefed.protocol.plan_store import PLANS_DIRECTORY
from chargefed.runtime.errors import InputError
from chargefed.runtime.identifiers import StationId
from csp_server.admin.operations import require_registration
from csp_server.federation.round import remove_station
from csp_server.provider import Provider
from csp_server.storage import erasure, history, registry
from csp_server.storage.audit import AuditEvent


@dataclass(frozen=True)
class ErasureResult:
    row_counts: dict[str, int]  # by table
    plan_count: int
    audit_entry_count: int  # in the chain, which was verified after the erasure


def erase_station(
    provider: Provider, station_id: StationId, actor: str = "operator"
) -> ErasureResult:
    """Keep the ledger, the audit chain and the registration, which keeps the station revoked."""
    with provider.database.begin_admin_write() as db:
        if not require_registration(db, station_id).revoked:
            raise InputError(
                f"{station_id} is still a member; its owner must run `cs-client leave`, or you "
                "`csp-server revoke`, before it is erased"
            )
        row_counts = erasure.delete_station_rows(db, station_id)
        registry.update_registration(db, station_id, last_seen=None, refusal=None)
        history.write_state(db, remove_station(history.read_state(db), station_id))
        provider.audit.append(db, AuditEvent(actor, "erase", station_id))
    plan_directories = [
        path
        for day_directory in (provider.directory / PLANS_DIRECTORY).glob("*/")
        if (path := day_directory / encode_file_name(station_id)).is_dir()
    ]
    for path in plan_directories:
        shutil.rmtree(path)
    erasure.compact_database(provider.database)
    with provider.database.begin_read() as db:
        return ErasureResult(row_counts, len(plan_directories), provider.audit.verify(db))
