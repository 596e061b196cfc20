"""Stable assignment of stations to aggregation groups.

Sums over changing subsets reveal more than sums over one set, so a station changes its group only
when that group is split or dissolved.
"""

from collections import defaultdict
from collections.abc import Mapping
from itertools import count

from chargefed.protocol.market_messages import MAX_GROUP_SIZE
from chargefed.runtime.identifiers import StationId

MIN_GROUP_SIZE = 4
TARGET_GROUP_SIZE = 8


def assign_groups(previous: Mapping[StationId, int | None]) -> dict[StationId, int]:
    """Return a group id for each station of `previous`, in which a new station has None.

    Groups have MIN_GROUP_SIZE to MAX_GROUP_SIZE members. Fewer than TARGET_GROUP_SIZE stations
    form one group.
    """
    groups = defaultdict[int | None, list[StationId]](list)
    for station_id in sorted(previous):
        groups[previous[station_id]].append(station_id)
    unassigned = groups.pop(None, [])
    members = {group_id: group for group_id, group in groups.items() if group_id is not None}
    new_ids = count(max(members, default=-1) + 1)
    if len(previous) < TARGET_GROUP_SIZE:
        return dict.fromkeys(previous, min(members, default=0))

    for group_id in [key for key, group in members.items() if len(group) < MIN_GROUP_SIZE]:
        unassigned += members.pop(group_id)
    if new_group_count := len(unassigned) // TARGET_GROUP_SIZE:
        for index in range(new_group_count):
            members[next(new_ids)] = unassigned[index::new_group_count]
    else:
        for station_id in unassigned:
            smallest = min(members.values(), key=len)
            smallest.append(station_id)
            if len(smallest) > MAX_GROUP_SIZE:
                members[next(new_ids)] = smallest[TARGET_GROUP_SIZE:]
                del smallest[TARGET_GROUP_SIZE:]
    return {station_id: group_id for group_id, group in members.items() for station_id in group}
