"""The detector's persistent state, apart from its models and training examples."""

import json
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, ValidationError

from chargefed.protocol.detection_rules import Signature
from chargefed.runtime.errors import ChargefedError, format_validation_error
from chargefed.runtime.formats import migrate_format
from cs_client.guard.cases import OpenCase
from cs_client.guard.parsers.log_follower import LogPosition
from cs_client.guard.parsers.ocpp import BUILT_IN_SIGNATURES, OcppCheckpoint
from cs_client.guard.peers.neighbours import NeighbourRegistry
from cs_client.guard.stored_model import StoredModel

FORMAT_VERSION = 2


class GuardState(StoredModel):
    format_version: Annotated[int, Field(alias="format")] = FORMAT_VERSION
    log_schema: Annotated[str | None, Field(alias="log_kind")] = None
    position: Annotated[LogPosition, Field(alias="position")] = LogPosition()
    checkpoint: Annotated[OcppCheckpoint | None, Field(alias="checkpoint")] = None
    learning_started_at: Annotated[float | None, Field(alias="learning_since")] = None
    learning_flow_count: Annotated[int, Field(alias="learnt_flows")] = 0
    endorsed: Annotated[list[Signature], Field(alias="endorsed")] = Field(default_factory=list)
    # Endorsed signatures that failed the audit on this station's benign flows.
    rejected_ids: Annotated[list[str], Field(alias="refused")] = Field(default_factory=list)
    # Signatures that the expert has muted at this station.
    muted_ids: Annotated[list[str], Field(alias="muted")] = Field(default_factory=list)
    neighbours: Annotated[NeighbourRegistry, Field(alias="neighbours")] = NeighbourRegistry()
    cases: Annotated[list[OpenCase], Field(alias="cases")] = Field(default_factory=list)
    needs_retraining: Annotated[bool, Field(alias="must_retrain")] = False

    @property
    def disabled_ids(self) -> set[str]:
        return {*self.rejected_ids, *self.muted_ids}

    def list_trusted_signatures(self, schema: str) -> list[Signature]:
        """Return the endorsed and built-in signatures that are neither rejected nor muted."""
        disabled_ids = self.disabled_ids
        signatures = [*self.endorsed, *(BUILT_IN_SIGNATURES if schema == "ocpp" else ())]
        return [signature for signature in signatures if signature.id not in disabled_ids]


def _migrate_version_1(content: dict[str, Any]) -> dict[str, Any]:
    return content | {"format": 2, "checkpoint": None}


def load_state(path: Path) -> GuardState:
    if not path.exists():
        return GuardState()
    try:
        content = json.loads(path.read_bytes())
        content = migrate_format(
            str(path), content, content["format"], FORMAT_VERSION, {1: _migrate_version_1}
        )
        return GuardState.from_stored(content)
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        cause = (
            format_validation_error(error)
            if isinstance(error, ValidationError)
            else "expected a JSON object with the key 'format'"
        )
        raise ChargefedError(
            f"{path} is damaged ({cause}); delete it to read the log from the start"
        ) from error
