"""The values of the Audit page."""

import re
from contextlib import closing
from itertools import islice

import sqlalchemy as sa

from chargefed.rendering.render import format_timestamp
from csp_server.dashboard.request_context import RequestContext, Values
from csp_server.storage import views

_NUMBER_OR_TIME_PATTERN = re.compile(r"[\d:-]+")


def build_audit_page(context: RequestContext) -> Values:
    query = context.query
    words = query.q.split()
    # The database cannot match a formatted time, and SQLite ignores only ASCII case.
    text_words = [w for w in words if w.isascii() and not _NUMBER_OR_TIME_PATTERN.fullmatch(w)]

    def matches_query(row: sa.Row) -> bool:
        time = format_timestamp(row.at, context.zone)
        return query.matches(str(row.number), time, row.actor, row.action, row.subject, row.detail)

    with closing(views.search_audit_entries(context.db, text_words)) as entries:
        matches = entries if text_words == words else filter(matches_query, entries)
        rows = list(islice(matches, query.offset, query.offset + query.rows + 1))
    return {"entries": query.paginate_prefetched([row._asdict() for row in rows])}
