"""Selecting sites by the names that a user typed."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from chargefed.demand.sites import DEFAULT_SITE_ID, normalize_site_name
from chargefed.runtime.errors import InputError
from chargefed.runtime.identifiers import SiteId

MAX_LISTED_SITES = 30


def select_sites(
    site_ids: Collection[SiteId], names: Sequence[str]
) -> tuple[list[SiteId], list[str]]:
    """Return the sites that `names` select, and the names that select none.

    No names select every site. Case and spacing matter only between sites that differ in them.
    """
    # Data without a site column has no name to compare.
    if not names or (len(names) == 1 and list(site_ids) == [DEFAULT_SITE_ID]):
        return sorted(site_ids), []
    sites_by_key = defaultdict(list)
    for site_id in site_ids:
        sites_by_key[normalize_site_name(site_id)].append(site_id)
    matches = {
        name: [SiteId(name)] if name in site_ids else sites_by_key[normalize_site_name(name)]
        for name in names
    }
    selected = {site_id for matched in matches.values() for site_id in matched}
    return sorted(selected), [name for name, matched in matches.items() if not matched]


def require_sites(site_ids: Collection[SiteId], names: Sequence[str]) -> list[SiteId]:
    """Like `select_sites`, but raise InputError for a name that selects no site."""
    selected, missing_names = select_sites(site_ids, names)
    if missing_names:
        raise InputError(describe_missing_sites(missing_names, site_ids))
    return selected


def describe_missing_sites(names: Sequence[str], site_ids: Collection[SiteId]) -> str:
    choices = ", ".join(map(repr, sorted(site_ids)[:MAX_LISTED_SITES]))
    suffix = " and more" if len(site_ids) > MAX_LISTED_SITES else ""
    return f"the data has no site {', '.join(map(repr, names))}; its sites are {choices}{suffix}"
