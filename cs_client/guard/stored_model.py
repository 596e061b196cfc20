"""The base class of the objects in the guard's state file."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationInfo, model_validator

_LOADING = "loading"


class StoredModel(BaseModel):
    """Each field's alias is its stored key. Defaults apply to new objects, never to loaded ones."""

    model_config = ConfigDict(
        extra="forbid",
        validate_by_name=True,
        serialize_by_alias=True,
        ser_json_inf_nan="constants",
    )

    @classmethod
    def from_stored(cls, content: dict[str, Any]) -> Self:
        """Raise ValidationError if this or a nested StoredModel has a missing or unknown key."""
        return cls.model_validate(content, by_alias=True, by_name=False, context=_LOADING)

    @model_validator(mode="after")
    def _require_stored_keys(self, info: ValidationInfo) -> Self:
        if info.context == _LOADING:
            for name, field in type(self).model_fields.items():
                if name not in self.model_fields_set:
                    raise ValueError(f"key {field.alias!r} is missing")
        return self
