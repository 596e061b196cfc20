"""Group flagged flows into cases for the expert. Complete flows stay on the station."""

import secrets
from collections.abc import Collection, Sequence
from typing import Annotated

import numpy as np
import polars as pl
from pydantic import Field

from chargefed.protocol.detection_rules import MAX_TEXT_LENGTH, UNKNOWN, Signature
from chargefed.protocol.guard_messages import MAX_CASES, Case
from cs_client.guard.detection.alerts import FlaggedFlow
from cs_client.guard.detection.model import ANOMALY, DetectionModel, find_nearest
from cs_client.guard.detection.signature_mining import mine_signature
from cs_client.guard.flows import Flows, Mask
from cs_client.guard.stored_model import StoredModel

MAX_STORED_FLOWS = 20
MAX_KNOWN_CASES = 10  # The slots reserved for cases that name an attack.
IDLE_TIMEOUT_S = 3600


class OpenCase(StoredModel):
    """A reported `case`, with up to MAX_STORED_FLOWS of its flows in `rows`."""

    case: Annotated[Case, Field(alias="case")]
    verdict: Annotated[str, Field(alias="verdict")]
    signature_id: Annotated[str | None, Field(alias="signature")]
    rows: Annotated[list[dict[str, float | str | None]], Field(alias="rows")]
    last_seen_at: Annotated[float, Field(alias="last_seen")]

    def to_frame(self, columns: pl.Schema) -> pl.DataFrame:
        return pl.DataFrame(self.rows, columns)


def update_cases(
    cases: list[OpenCase],
    flows: Flows,
    flagged_flows: Sequence[FlaggedFlow],
    model: DetectionModel | None,
    benign: pl.DataFrame,
    trusted: Sequence[Signature],
    now: float,
) -> None:
    """Assign each of `flagged_flows` to a case, or open a case if a slot is free.

    Each of the `trusted` signatures has one case, which needs no `model`. Any other case holds only
    flows close to its first, because the expert sees only that flow's features.
    """
    rows = flows.features[[flagged_flow.row_index for flagged_flow in flagged_flows]]
    trusted_by_id: dict[str | None, Signature] = {signature.id: signature for signature in trusted}
    verdicts = np.array([flagged_flow.result["verdict"] for flagged_flow in flagged_flows])
    signature_ids = np.array([f.result["signature"] or "" for f in flagged_flows])
    is_trusted = np.isin(signature_ids, [signature.id for signature in trusted])
    times = np.array([flagged_flow.get_time_range(now) for flagged_flow in flagged_flows])
    unassigned = np.ones(len(flagged_flows), bool)
    if model:
        vectors = model.encoder.encode(rows)
        out_of_range = model.bounds.find_out_of_range(vectors)

    def find_members(case: OpenCase) -> Mask:
        if case.signature_id in trusted_by_id or model is None:
            return signature_ids == str(case.signature_id)
        first_vector = model.encoder.encode(case.to_frame(rows.schema).head(1))
        same_bounds = (out_of_range == model.bounds.find_out_of_range(first_vector)).all(axis=1)
        # The case's radius grows with the first flow's distance from benign traffic.
        benign_distance = find_nearest(first_vector, model.discriminators.benign_vectors)[0][0]
        radius = max(benign_distance / 2, model.allowlist_radius)
        is_near = find_nearest(vectors, first_vector)[0] <= radius
        return ~is_trusted & (verdicts == case.verdict) & same_bounds & is_near

    def assign_flows(case: OpenCase, *, is_new: bool) -> None:
        members = np.flatnonzero(unassigned & find_members(case))
        if not len(members) and not is_new:
            return
        unassigned[members] = False
        changes: dict[str, object] = {
            "flow_count": case.case.flow_count + len(members),
            "first_seen_at": int(times[members, 0].min(initial=case.case.time_range[0])),
            "last_seen_at": int(times[members, 1].max(initial=case.case.time_range[1])),
        }
        if free_rows := MAX_STORED_FLOWS - len(case.rows):
            case.rows += rows[members[:free_rows]].to_dicts()
            attack = case.case.likely_attack or f"anomaly-{case.case.id}"
            changes["proposal"] = trusted_by_id.get(case.signature_id) or mine_signature(
                attack, case.to_frame(rows.schema), benign
            )
        case.case, case.last_seen_at = case.case.model_copy(update=changes), now

    for case in cases:
        assign_flows(case, is_new=False)
    for index in np.argsort([-flagged_flow.result["score"] for flagged_flow in flagged_flows]):
        flagged_flow = flagged_flows[index]
        if unassigned[index] and _reserve_slot(cases, flagged_flow, trusted_by_id, now):
            unassigned[index] = False
            row = rows.row(int(index), named=True)
            cases.append(_open_case(flagged_flow, flows.schema, row, is_trusted[index], now))
            assign_flows(cases[-1], is_new=True)


def _reserve_slot(
    cases: list[OpenCase], flow: FlaggedFlow, trusted_ids: Collection[str | None], now: float
) -> bool:
    """Return whether a case can be opened for `flow`, evicting another case if necessary.

    An idle case can be evicted by any flow, and a model's case by a trusted signature's flow.
    """
    is_anomaly = flow.result["detector"] == ANOMALY
    same_group = [case for case in cases if (case.case.detector == ANOMALY) == is_anomaly]
    if len(same_group) < (MAX_CASES - MAX_KNOWN_CASES if is_anomaly else MAX_KNOWN_CASES):
        return True
    evictable = [case for case in same_group if abs(now - case.last_seen_at) > IDLE_TIMEOUT_S]
    if not evictable and flow.result["signature"] in trusted_ids:
        evictable = [case for case in same_group if case.signature_id not in trusted_ids]
    if evictable:
        cases.remove(min(evictable, key=lambda case: (case.case.flow_count, case.case.score)))
    return bool(evictable)


def _open_case(
    flagged_flow: FlaggedFlow, schema: str, row: dict, is_trusted: bool, now: float
) -> OpenCase:
    result = flagged_flow.result
    unusual = {
        name: "".join(filter(str.isprintable, value))[:MAX_TEXT_LENGTH]
        if isinstance(value, str)
        else value
        for name, value in flagged_flow.unusual_features.items()
    }
    first_seen_at, last_seen_at = flagged_flow.get_time_range(now)
    case = Case(
        id=secrets.token_hex(4),
        log=schema,
        detector=result["detector"],
        likely_attack=result["likely"] if result["verdict"] == UNKNOWN else result["verdict"],
        flow_count=1,
        opened_at=int(now),
        score=round(result["score"], 2),
        unusual_features=unusual,
        proposal=None,
        first_seen_at=int(first_seen_at),
        last_seen_at=int(last_seen_at),
        signature_id=result["signature"] if is_trusted else None,
    )
    return OpenCase(
        case=case,
        verdict=result["verdict"],
        signature_id=result["signature"],
        rows=[row],
        last_seen_at=now,
    )
