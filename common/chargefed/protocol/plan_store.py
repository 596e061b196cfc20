"""One station's plans for one day, stored so that they can be read back."""

from collections.abc import Sequence
from pathlib import Path

from chargefed.planning.files import write_plans
from chargefed.planning.plan import DAY_S, Plan
from chargefed.planning.profile_settings import ProfileSettings
from chargefed.protocol import energy_pb2 as pb
from chargefed.protocol.codec import parse_protobuf
from chargefed.protocol.plan_codec import convert_from_protobuf, convert_to_protobuf
from chargefed.runtime.errors import PeerError
from chargefed.runtime.files import write_atomically

# The names carry the format version.
PLANS_FILE, VERSION_1_FILE = "plans.v2.pb", "plan.v1.pb"
PLANS_DIRECTORY = "plans"


def save_day_plans(directory: Path, plans: Sequence[Plan], *, by_site: bool) -> None:
    """Write the table, summary and profiles too. Empty `plans` withdraw the stored ones."""
    if plans:
        plan_set = pb.PlanSet(plans=map(convert_to_protobuf, plans))
        write_atomically(directory / PLANS_FILE, plan_set.SerializeToString(deterministic=True))
    write_plans(directory, plans, by_site=by_site)
    if not plans:
        (directory / PLANS_FILE).unlink(missing_ok=True)
    (directory / VERSION_1_FILE).unlink(missing_ok=True)


def load_day_plans(directory: Path) -> list[Plan]:
    """Return no plans if the file is absent or damaged, since plans can be computed again."""
    try:
        if (path := directory / PLANS_FILE).exists():
            messages = list(parse_protobuf(pb.PlanSet, path.read_bytes()).plans)
        else:
            messages = [_migrate_version_1(directory)]
        return [convert_from_protobuf(message) for message in messages]
    except OSError, PeerError:
        return []


def _migrate_version_1(directory: Path) -> pb.Plan:
    message = parse_protobuf(pb.Plan, (directory / VERSION_1_FILE).read_bytes())
    message.site = directory.name
    message.summary["imbalance_cost"] = 0
    settings = ProfileSettings(stack_levels=(0, 1, 2))
    for charger in message.chargers:
        charger.fallback_seconds[:] = [0] * len(charger.fallback_limits)
        charger.fallback_cycle_s, charger.base_id = DAY_S, settings.base_id
        charger.purpose, charger.stack_levels[:] = settings.purpose, settings.levels
    return message
