"""The ledger as the content of reward statements, and its recovery from them."""

from collections.abc import Collection
from typing import NamedTuple

from sqlalchemy import Connection

from chargefed.runtime.identifiers import StationId
from chargefed.security.statement import Award, Awards, Redemption
from csp_server.storage import history, ledger
from csp_server.storage.tables import ledger as award_table


class RecoveredEntries(NamedTuple):
    awards: list[Award]
    redemptions: list[Redemption]


def build_statements(
    db: Connection, federation: str, station_ids: Collection[StationId]
) -> dict[StationId, Awards]:
    awards = history.list_awards(db, station_ids)
    redemptions = ledger.group_by_station(ledger.list_redemption_rows(db, station_ids))
    last_number = ledger.get_last_redemption_number(db)
    return {
        station_id: Awards(
            federation=federation,
            station=station_id,
            awards=awards.get(station_id, []),
            redemptions=[
                Redemption.model_validate(row, from_attributes=True)
                for row in redemptions.get(station_id, [])
            ],
            last_redemption_number=last_number,
        )
        for station_id in station_ids
    }


def merge_statement(db: Connection, statement: Awards) -> RecoveredEntries:
    """Insert and return the entries of a verified `statement` that the ledger lacks.

    Nothing is changed or removed, so an old statement cannot undo a redemption. The caller must
    keep the federation from settling a recovered campaign's number again.
    """
    station_id = StationId(statement.station)
    campaigns = {row.campaign for row in ledger.list_award_rows(db, [station_id])}
    awards = [award for award in statement.awards if award.campaign not in campaigns]
    for award in awards:
        db.execute(award_table.insert(), award.model_dump() | {"station": station_id})
    redemptions = (_add_missing_redemption(db, station_id, one) for one in statement.redemptions)
    return RecoveredEntries(awards, [one for one in redemptions if one])


def _add_missing_redemption(
    db: Connection, station_id: StationId, redemption: Redemption
) -> Redemption | None:
    """A reference that was reused after the restore, for another payout, gets a suffix."""
    while existing := ledger.find_redemption(db, redemption.reference):
        if (existing.station, existing.kwh) == (station_id, redemption.kwh):
            return None
        reference = f"{redemption.reference} (recovered)"
        redemption = redemption.model_copy(update={"reference": reference})
    ledger.add_redemption(db, station_id, **redemption.model_dump())
    return redemption
