"""Strict pydantic models, and small versioned JSON files."""

import json
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from chargefed.runtime.errors import InputError, format_validation_error
from chargefed.runtime.files import write_atomically
from chargefed.runtime.formats import Migrations, migrate_format

MAX_BYTES = 1 << 20


class StrictModel(BaseModel):
    """Immutable, with no unknown keys and no NaN. `Field(alias=...)` fixes an external key."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        validate_by_name=True,
        serialize_by_alias=True,
        ser_json_bytes="base64",
        val_json_bytes="base64",
    )


class _VersionHeader(BaseModel, extra="allow"):
    format: int


class Document(StrictModel):
    """A JSON file. To change its schema, raise the default of `format` and add a migration."""

    migrations: ClassVar[Migrations[dict[str, Any]]] = {}

    format: int = 1

    def save(self, path: Path, *, secret: bool = False) -> None:
        write_atomically(path, self.model_dump_json(indent=1) + "\n", secret=secret)

    @classmethod
    def load(cls, path: Path) -> Self:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            text = file.read(MAX_BYTES)
        version = cls.model_fields["format"].default
        try:
            stored = _VersionHeader.model_validate_json(text).model_dump()
            fields = migrate_format(str(path), stored, stored["format"], version, cls.migrations)
            return cls.model_validate_json(json.dumps(fields | {"format": version}))
        except ValidationError as error:
            raise InputError(
                f"{path} is damaged or of the wrong kind: {format_validation_error(error)}"
            ) from error
