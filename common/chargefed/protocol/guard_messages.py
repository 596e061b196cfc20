"""The JSON messages between stations' guards and the provider. Field aliases are the JSON keys.

Each message holds the sender's complete state, so loss and repetition are harmless.
"""

from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationError

from chargefed.protocol.detection_rules import AttackName, Signature, Text
from chargefed.protocol.network import NAME_PATTERN
from chargefed.runtime.documents import StrictModel
from chargefed.runtime.errors import PeerError, format_validation_error

MAX_OFFERED_SIGNATURES = 16
MAX_NEIGHBOURS = 32
MAX_CASES = 40
MAX_ENDORSED_SIGNATURES = 500
MAX_WITHDRAWN_ATTACKS = 200
MAX_MUTED_SIGNATURES = 600
MAX_FEATURES = 500

CaseId = Annotated[str, Field(pattern=r"^[0-9a-f]{8}$")]
SignatureId = Annotated[str, Field(pattern=r"^[0-9a-f]{16}$")]
StationName = Annotated[str, Field(pattern=f"^{NAME_PATTERN.pattern}$")]
Count = Annotated[int, Field(ge=0, le=2**53)]
Timestamp = Annotated[int, Field(ge=0, le=10**11)]
LogProblem = Literal["missing", "unreadable", "unrecognised", "unparseable"]


class Offer(StrictModel):
    """A station's attack signatures. `proof` is its identity signature over them."""

    identity: Annotated[bytes, Field(alias="identity", max_length=256)]
    signatures: Annotated[
        tuple[Signature, ...], Field(alias="signatures", max_length=MAX_OFFERED_SIGNATURES)
    ]
    proof: Annotated[bytes, Field(alias="proof", max_length=96)]


class Case(StrictModel):
    """A group of similar flagged flows for operator review. It has no address or complete flow."""

    id: Annotated[CaseId, Field(alias="id")]
    log: Annotated[Text, Field(alias="log")]
    detector: Annotated[
        Literal["anomaly", "classifier", "signature", "neighbour"], Field(alias="detector")
    ]
    likely_attack: Annotated[AttackName | None, Field(alias="likely")]
    flow_count: Annotated[Count, Field(alias="flows")]
    opened_at: Annotated[Timestamp, Field(alias="opened")]
    score: Annotated[float, Field(alias="score")]
    unusual_features: Annotated[
        dict[Text, float | Text | None], Field(alias="unusual", max_length=8)
    ]
    proposal: Annotated[Signature | None, Field(alias="proposal")]
    first_seen_at: Annotated[Timestamp | None, Field(alias="first")] = None
    last_seen_at: Annotated[Timestamp | None, Field(alias="last")] = None
    # The built-in or endorsed signature that raised the case.
    signature_id: Annotated[SignatureId | None, Field(alias="signature")] = None

    @property
    def time_range(self) -> tuple[int, int]:
        """The traffic's first and last time. A case of format 1 has only the time of reading."""
        return self.first_seen_at or self.opened_at, self.last_seen_at or self.opened_at


class PeerAuditCounts(StrictModel):
    """The results of one station's audits of one peer."""

    passed: Annotated[Count, Field(alias="passed")]
    failed: Annotated[Count, Field(alias="failed")]
    blocked: Annotated[bool, Field(alias="cut_off")]


class _GuardMessage(StrictModel):
    """Format 2 only adds keys with defaults, so stored reports of format 1 are valid."""

    format: Literal[1, 2] = 2

    def to_bytes(self) -> bytes:
        return self.model_dump_json().encode()

    @classmethod
    def from_bytes(cls, payload: bytes) -> Self:
        try:
            return cls.model_validate_json(payload)
        except ValidationError as error:
            raise PeerError(
                f"malformed guard {cls.__name__}: {format_validation_error(error)[:200]!r}"
            ) from error


class Report(_GuardMessage):
    """From a station. `refused` lists endorsed signatures that match its benign traffic."""

    learning: Annotated[bool, Field(alias="learning")] = False
    cases: Annotated[tuple[Case, ...], Field(alias="cases", max_length=MAX_CASES)] = ()
    offer: Annotated[Offer | None, Field(alias="offer")] = None
    peer_audits: Annotated[
        dict[StationName, PeerAuditCounts], Field(alias="standings", max_length=2 * MAX_NEIGHBOURS)
    ] = Field(default_factory=dict)
    refused: Annotated[
        tuple[SignatureId, ...], Field(alias="refused", max_length=MAX_ENDORSED_SIGNATURES)
    ] = ()
    # The attack's name by signature id, for the signatures that the expert has muted here.
    muted: Annotated[
        dict[SignatureId, AttackName], Field(alias="muted", max_length=MAX_MUTED_SIGNATURES)
    ] = Field(default_factory=dict)
    # For each feature of the station's log, whether it is numeric.
    features: Annotated[dict[Text, bool], Field(alias="features", max_length=MAX_FEATURES)] = Field(
        default_factory=dict
    )
    problem: Annotated[LogProblem | None, Field(alias="problem")] = None


class Notice(_GuardMessage):
    """From the provider. A decision is the attack's name, or None for a false positive."""

    endorsed: Annotated[
        tuple[Signature, ...], Field(alias="endorsed", max_length=MAX_ENDORSED_SIGNATURES)
    ] = ()
    offers: Annotated[tuple[Offer, ...], Field(alias="offers", max_length=MAX_NEIGHBOURS)] = ()
    decisions: Annotated[
        dict[CaseId, AttackName | None], Field(alias="decisions", max_length=MAX_CASES)
    ] = Field(default_factory=dict)
    # Whether to mute or unmute each signature at this station.
    mutes: Annotated[
        dict[SignatureId, bool], Field(alias="mutes", max_length=MAX_MUTED_SIGNATURES)
    ] = Field(default_factory=dict)
    # The attacks whose last endorsed signature the expert has withdrawn.
    withdrawn: Annotated[
        tuple[AttackName, ...], Field(alias="withdrawn", max_length=MAX_WITHDRAWN_ATTACKS)
    ] = ()

    @classmethod
    def encode_parts(cls, endorsed: Iterable[str], offers: Iterable[str], **fields: Any) -> bytes:
        """Encode from serialized `endorsed` and `offers`, which many notices have in common."""
        other_fields = cls.model_construct(**fields).model_dump_json(exclude={"endorsed", "offers"})
        lists = f'"endorsed":[{",".join(endorsed)}],"offers":[{",".join(offers)}]'
        return f"{{{lists},{other_fields[1:]}".encode()
