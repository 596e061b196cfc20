"""Queries for the dashboard. Each reads only the rows that its page displays or aggregates."""

from collections.abc import Generator, Iterable

import sqlalchemy as sa
from sqlalchemy import Connection

from csp_server.storage.tables import audit, rounds


def list_campaign_rounds(db: Connection, limit: int) -> list[sa.Row]:
    """Return up to `limit` of the latest rounds, all from one campaign, in ascending order."""
    latest = db.execute(sa.select(rounds).order_by(rounds.c.round.desc()).limit(limit)).all()
    return [row for row in reversed(latest) if row.campaign == latest[0].campaign]


def search_audit_entries(db: Connection, words: Iterable[str]) -> Generator[sa.Row]:
    """Yield the entries whose text contains all `words`, ignoring ASCII case, newest first."""
    text_columns = audit.c.actor, audit.c.action, audit.c.subject, audit.c.detail
    query = sa.select(audit.c.number, audit.c.at, *text_columns).order_by(audit.c.number.desc())
    for word in words:
        query = query.where(sa.or_(*(c.icontains(word, autoescape=True) for c in text_columns)))
    with db.execute(query.execution_options(yield_per=1000)) as rows:
        yield from rows
