"""The directories of each site's privacy accounting.

Invariant: renaming, merging or splitting sites never lowers the spending recorded for a reading.
A site therefore writes to the directories of its aliases too, and inherits the spending in every
directory that belongs to no current site, because those readings may now be its own.
"""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path

from chargefed.demand.sites import normalize_site_name
from chargefed.runtime.files import sync_to_disk
from chargefed.runtime.identifiers import SiteId
from cs_client.privacy.ledger_location import BUDGET_FILE, ROW_LEDGER_FILE, LedgerLocation

_SUBDIRECTORY = "privacy"


def hash_site_name(name: str) -> str:
    """Return a fixed-length key that is safe as a file name. It is part of the stored format."""
    return hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:20]


def locate_ledgers(
    station_directory: Path, site_ids: Collection[SiteId], aliases: Mapping[str, SiteId]
) -> dict[SiteId, LedgerLocation]:
    """`site_ids` are all sites in the data, including those that the station does not serve."""
    root = station_directory / _SUBDIRECTORY
    alias_keys = defaultdict(list)
    for alias, site_id in aliases.items():
        alias_keys[normalize_site_name(site_id)].append(normalize_site_name(alias))
    site_counts = Counter(map(normalize_site_name, site_ids))
    directories = {}
    for site_id in site_ids:
        key = normalize_site_name(site_id)
        # Distinct sites whose names differ only in case must not overwrite each other's ledger.
        keys = [key, *alias_keys[key]] if site_counts[key] == 1 else [f"\n{site_id}"]
        directories[site_id] = tuple(root / hash_site_name(name) for name in dict.fromkeys(keys))
    in_use = {directory for group in directories.values() for directory in group}
    # Format version 1 kept the accounting of its only site in `station_directory`.
    inherited = (station_directory, *sorted(set(root.glob("*/")) - in_use))
    return {site_id: LedgerLocation(group, inherited) for site_id, group in directories.items()}


def migrate_single_site_ledgers(station_directory: Path, location: LedgerLocation) -> None:
    """Move version 1's files to the data's only site, so that later sites do not inherit them."""
    for name in (ROW_LEDGER_FILE, BUDGET_FILE):
        source, target = station_directory / name, location.directories[0] / name
        if source.exists() and not target.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            source.rename(target)
            for directory in target.parents[:3]:
                sync_to_disk(directory)
