"""Audit the signatures that neighbours offer, and block neighbours that offer false ones.

An audit needs no labelled attacks: it matches a signature against this station's benign flows.
"""

import math
import random
from collections.abc import Mapping, Sequence
from typing import Annotated

import numpy as np
import polars as pl
from pydantic import Field

from chargefed.protocol.detection_rules import Signature
from chargefed.protocol.guard_messages import (
    MAX_NEIGHBOURS,
    MAX_OFFERED_SIGNATURES,
    PeerAuditCounts,
)
from chargefed.runtime.identifiers import StationId
from cs_client.guard.detection.signature_mining import is_applicable, match_signature
from cs_client.guard.flows import sample_rows
from cs_client.guard.peers.game import AuditPayoffs, solve_audit_rates
from cs_client.guard.stored_model import StoredModel

AUDIT_SAMPLE_SIZE = 1000
MAX_BENIGN_MATCH_RATE = 0.01
SHARED_FALSE_ALARM_BUDGET = 0.004  # The total for all admitted signatures.
AUDITS_PER_NEIGHBOUR = 0.15  # The budget for one period.
BLOCK_DURATION_S = 30 * 86_400

# Sequential probability ratio test: a malicious neighbour's signatures fail with probability 0.5,
# and an honest neighbour's with 0.05.
PRIOR_LOG_ODDS, BLOCK_LOG_ODDS = math.log(0.1 / 0.9), math.log(0.999 / 0.001)
FAILURE_LOG_RATIO, PASS_LOG_RATIO = math.log(0.5 / 0.05), math.log(0.5 / 0.95)
# A neighbour's gain is unknown, so audit rates assume this multiple of the nominal gain.
GAIN_MARGIN = 1.5


def is_false_signature(signature: Signature, benign: pl.DataFrame) -> bool:
    """Return whether `signature` matches significantly more than 1% of `benign`."""
    expected = MAX_BENIGN_MATCH_RATE * benign.height
    return bool(match_signature(signature, benign).sum() > expected + 2.5 * math.sqrt(expected))


class Neighbour(StoredModel):
    offered: Annotated[list[Signature], Field(alias="offered")] = Field(default_factory=list)
    # The audit result by signature id, for each offered signature that has been audited.
    audit_passed: Annotated[dict[str, bool], Field(alias="sound")] = Field(default_factory=dict)
    malicious_log_odds: Annotated[float, Field(alias="suspicion")] = PRIOR_LOG_ODDS
    pass_count: Annotated[int, Field(alias="passed")] = 0
    failure_count: Annotated[int, Field(alias="failed")] = 0
    blocked_at: Annotated[float | None, Field(alias="cut_off_at")] = None

    def list_unaudited(self) -> list[Signature]:
        return [signature for signature in self.offered if signature.id not in self.audit_passed]

    def estimate_payoffs(self) -> AuditPayoffs:
        malicious_probability = 1 / (1 + math.exp(-self.malicious_log_odds))
        return AuditPayoffs(
            malicious_probability=malicious_probability,
            rational_probability=0.3 * (1 - malicious_probability),
            gain=GAIN_MARGIN,
        )

    def audit_signatures(
        self, signatures: Sequence[Signature], benign: pl.DataFrame, now: float
    ) -> None:
        results = {
            signature.id: not is_false_signature(signature, benign) for signature in signatures
        }
        self.audit_passed |= results
        failures = sum(not passed for passed in results.values())
        self.failure_count += failures
        self.pass_count += len(results) - failures
        # Count at most two failures, because one difference in traffic can fail several honest
        # signatures. Passes neither offset failures in the same audit nor accumulate below the
        # prior.
        self.malicious_log_odds = max(
            self.malicious_log_odds + (FAILURE_LOG_RATIO * min(failures, 2) or PASS_LOG_RATIO),
            PRIOR_LOG_ODDS,
        )
        if self.malicious_log_odds >= BLOCK_LOG_ODDS:
            self.blocked_at = now


class NeighbourRegistry(StoredModel):
    by_station: Annotated[dict[StationId, Neighbour], Field(alias="known")] = Field(
        default_factory=dict
    )
    # The audited signatures that may raise an alert independently of the model.
    admitted_ids: Annotated[list[str], Field(alias="admitted")] = Field(default_factory=list)

    def update_offers(self, offers: Mapping[StationId, Sequence[Signature]]) -> None:
        """Replace every neighbour's offered signatures with its entry in `offers`."""
        for station_id in list(offers)[:MAX_NEIGHBOURS]:
            self.by_station.setdefault(station_id, Neighbour())
        for station_id, neighbour in self.by_station.items():
            neighbour.offered = list(offers.get(station_id, ()))[:MAX_OFFERED_SIGNATURES]
            ids = {signature.id for signature in neighbour.offered}
            neighbour.audit_passed = {
                key: passed for key, passed in neighbour.audit_passed.items() if key in ids
            }
        # Of the neighbours without an offer, retain those with the highest malicious log-odds.
        order = sorted(
            self.by_station, key=lambda n: (n not in offers, -self.by_station[n].malicious_log_odds)
        )
        self.by_station = {
            station_id: self.by_station[station_id] for station_id in order[: 2 * MAX_NEIGHBOURS]
        }

    def run_audits(self, benign: pl.DataFrame, rng: random.Random, now: float) -> None:
        """Run one audit period. `rng` must be unpredictable, or a neighbour could evade audits."""
        due = []
        for neighbour in self.by_station.values():
            if neighbour.blocked_at is not None and now - neighbour.blocked_at > BLOCK_DURATION_S:
                neighbour.blocked_at, neighbour.malicious_log_odds = (
                    None,
                    BLOCK_LOG_ODDS - FAILURE_LOG_RATIO,
                )
            signatures = [s for s in neighbour.list_unaudited() if is_applicable(s, benign.schema)]
            if signatures and neighbour.blocked_at is None:
                due.append((neighbour, signatures))
        if not due:
            return
        budget = max(1.0, AUDITS_PER_NEIGHBOUR * len(due))
        rates = solve_audit_rates([neighbour.estimate_payoffs() for neighbour, _ in due], budget)
        sample = sample_rows(benign, AUDIT_SAMPLE_SIZE, rng.getrandbits(64))
        for (neighbour, signatures), rate in zip(due, rates, strict=True):
            if rng.random() < rate:
                neighbour.audit_signatures(signatures, sample, now)
        self.update_admitted(benign)

    def update_admitted(self, benign: pl.DataFrame) -> None:
        """Admit passed signatures, fewest benign matches first, within SHARED_FALSE_ALARM_BUDGET.

        Each signature is charged one extra match, because among hundreds of false signatures some
        match no row of `benign` by chance.
        """
        hits = {
            signature.id: int(match_signature(signature, benign).sum()) + 1
            for neighbour in self._list_unblocked()
            for signature in neighbour.offered
            if neighbour.audit_passed.get(signature.id)
        }
        order = sorted(hits, key=hits.__getitem__)
        cumulative_hits = np.cumsum([hits[key] for key in order])
        self.admitted_ids = order[
            : int(np.sum(cumulative_hits <= SHARED_FALSE_ALARM_BUDGET * benign.height))
        ]

    def list_active_signatures(self) -> tuple[list[Signature], list[Signature]]:
        """Return the `admitted` and `provisional` signatures for `DetectionModel.scan_flows`."""
        admitted, unblocked = set(self.admitted_ids), self._list_unblocked()
        passed = [s for n in unblocked for s in n.offered if n.audit_passed.get(s.id)]
        return (
            [s for s in passed if s.id in admitted],
            [s for s in passed if s.id not in admitted]
            + [s for n in unblocked for s in n.list_unaudited()],
        )

    def get_audit_counts(self) -> dict[str, PeerAuditCounts]:
        return {
            station_id: PeerAuditCounts(
                passed=n.pass_count, failed=n.failure_count, blocked=n.blocked_at is not None
            )
            for station_id, n in self.by_station.items()
            if n.pass_count or n.failure_count
        }

    def _list_unblocked(self) -> list[Neighbour]:
        """Return the unblocked neighbours in ascending order of malicious log-odds."""
        unblocked = [
            neighbour for neighbour in self.by_station.values() if neighbour.blocked_at is None
        ]
        return sorted(unblocked, key=lambda neighbour: neighbour.malicious_log_odds)
