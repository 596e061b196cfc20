"""Protobuf encoding of a plan. The decoder raises only PeerError."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from pydantic import ValidationError

from chargefed.planning.plan import (
    DAY_S,
    MAX_CHARGERS,
    ChargerLimits,
    Periods,
    Plan,
    Schedule,
    Summary,
)
from chargefed.planning.profile_settings import ProfileSettings
from chargefed.protocol import energy_pb2 as pb
from chargefed.protocol.codec import MAX_TIMESTAMP, parse_protobuf, sanitize_text
from chargefed.runtime.errors import InputError, PeerError
from chargefed.runtime.identifiers import SiteId
from chargefed.runtime.local_time import RESOLUTIONS_MINUTES, find_zone

MAX_DAY_S = 26 * 3600
MAX_MAGNITUDE = 1e18
MAX_NOTE_COUNT, MAX_TEXT_LENGTH = 10, 600


def encode_plan(plan: Plan) -> bytes:
    return convert_to_protobuf(plan).SerializeToString(deterministic=True)


def decode_plan(payload: bytes) -> Plan:
    return convert_from_protobuf(parse_protobuf(pb.Plan, payload))


def convert_to_protobuf(plan: Plan) -> pb.Plan:
    chargers = [
        pb.ChargerLimits(
            charger=entry.charger_id,
            unit=entry.unit,
            phases=entry.phases,
            seconds=[second for second, _ in entry.periods],
            limits=[limit for _, limit in entry.periods],
            fallback_seconds=[second for second, _ in entry.fallback],
            fallback_limits=[limit for _, limit in entry.fallback],
            fallback_cycle_s=entry.fallback_cycle_s,
            purpose=entry.purpose,
            stack_levels=entry.stack_levels,
            base_id=entry.base_id,
        )
        for entry in plan.chargers
    ]
    return pb.Plan(
        timezone=plan.timezone,
        start=plan.start,
        step_s=plan.step_s,
        schedule={k: pb.PlanColumn(values=v.tolist()) for k, v in plan.schedule.to_dict().items()},
        summary=plan.summary.to_dict(),
        chargers=chargers,
        site=plan.site_id,
        notes=plan.notes,
        price_estimated_from=plan.price_estimated_from,
        outdated_reason=plan.outdated_reason,
        relayed_site_digest=plan.relayed_site_digest,
    )


def convert_from_protobuf(message: pb.Plan) -> Plan:
    if not 0 < len(message.site) <= MAX_TEXT_LENGTH:
        raise PeerError(f"plan has a site name of {len(message.site)} characters")
    try:
        find_zone(message.timezone)
    except InputError as error:
        raise PeerError(f"plan has the unknown timezone {message.timezone[:60]!r}") from error
    try:
        schedule = Schedule.from_dict(
            {key: np.array(column.values) for key, column in message.schedule.items()}
        )
        summary = Summary.from_dict(dict(message.summary))
    except KeyError as error:
        raise PeerError(f"plan lacks the required key {error}") from error

    columns = list(schedule.to_dict().values())
    if len(lengths := {len(column) for column in columns}) > 1:
        raise PeerError(f"plan has schedule columns of different lengths: {sorted(lengths)}")
    if message.step_s / 60 not in RESOLUTIONS_MINUTES:
        raise PeerError(f"plan has step_s={message.step_s}, which is not a supported resolution")
    duration_s = len(schedule.grid_kw) * message.step_s
    if not (0 < duration_s <= MAX_DAY_S and 0 < message.start < MAX_TIMESTAMP):
        raise PeerError(
            f"plan has start={message.start} and lasts {duration_s} s; expected a start in "
            f"(0, {MAX_TIMESTAMP}) and 1 to {MAX_DAY_S} s"
        )
    if message.price_estimated_from and not (
        0 < message.price_estimated_from - message.start < duration_s
    ):
        raise PeerError(f"plan has price_estimated_from={message.price_estimated_from} outside it")
    values = np.concatenate([*columns, list(summary.to_dict().values())])
    if invalid_count := np.count_nonzero(~(np.abs(values) < MAX_MAGNITUDE)):
        raise PeerError(f"plan has {invalid_count} values that are NaN or over {MAX_MAGNITUDE:g}")
    charger_ids = {entry.charger for entry in message.chargers}
    if not 0 < len(charger_ids) == len(message.chargers) <= MAX_CHARGERS:
        raise PeerError(
            f"plan has {len(message.chargers)} chargers with {len(charger_ids)} distinct ids; "
            f"expected 1 to {MAX_CHARGERS}, all distinct"
        )
    return Plan(
        site_id=SiteId(message.site),
        timezone=message.timezone,
        start=message.start,
        step_s=message.step_s,
        schedule=schedule,
        summary=summary,
        chargers=tuple(_decode_charger_limits(entry, duration_s) for entry in message.chargers),
        notes=tuple(
            sanitize_text(note, MAX_TEXT_LENGTH) for note in message.notes[:MAX_NOTE_COUNT] if note
        ),
        price_estimated_from=message.price_estimated_from or None,
        outdated_reason=sanitize_text(message.outdated_reason, MAX_TEXT_LENGTH),
        relayed_site_digest=message.relayed_site_digest,
    )


def _decode_charger_limits(entry: pb.ChargerLimits, duration_s: int) -> ChargerLimits:
    try:
        settings = ProfileSettings.model_validate(
            {
                "unit": entry.unit,
                "purpose": entry.purpose,
                "stack_levels": tuple(entry.stack_levels),
                "base_id": entry.base_id,
            }
        )
    except ValidationError as error:
        raise PeerError(f"plan has invalid profile settings for {entry.charger[:48]!r}") from error
    if not (
        entry.phases in (1, 2, 3) and entry.seconds and entry.fallback_cycle_s in (DAY_S, 7 * DAY_S)
    ):
        raise PeerError(f"plan has invalid phases, periods or cycle for {entry.charger[:48]!r}")
    return ChargerLimits(
        charger_id=entry.charger,
        unit=settings.unit,
        phases=entry.phases,
        periods=_decode_periods(entry.seconds, entry.limits, duration_s),
        fallback=_decode_periods(
            entry.fallback_seconds, entry.fallback_limits, entry.fallback_cycle_s
        ),
        fallback_cycle_s=entry.fallback_cycle_s,
        purpose=settings.purpose,
        stack_levels=settings.levels,
        base_id=settings.base_id,
    )


def _decode_periods(seconds: Sequence[int], limits: Sequence[float], duration_s: int) -> Periods:
    if not (
        len(seconds) == len(limits)
        and not any(seconds[:1])
        and all(first < second for first, second in pairwise([*seconds, duration_s]))
        and all(0 <= limit < MAX_MAGNITUDE for limit in limits)
    ):
        raise PeerError(
            f"plan has periods that do not ascend from 0 to under {duration_s} s, or a limit "
            f"outside [0, {MAX_MAGNITUDE:g})"
        )
    return tuple(zip(seconds, limits, strict=True))
