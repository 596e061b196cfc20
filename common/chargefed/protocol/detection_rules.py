"""Attack signatures: conditions on flow features. They are validated data, never code.

A signature's JSON is hashed into its id and signed, so its keys (the field aliases), their order
and the number format must not change.
"""

import hashlib
import re
import unicodedata
from functools import cached_property
from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from chargefed.runtime.documents import StrictModel

NORMAL = "normal"
UNKNOWN = "unknown"
MAX_CONDITIONS = 8
MAX_TEXT_LENGTH = 120


def normalize_feature_name(header: str) -> str:
    """Map headers such as `Flow Bytes/s` and `flow_bytes_s` to the same feature name."""
    return re.sub(r"[\W_]+", "_", header.casefold()).strip("_")


def normalize_category(value: str) -> str:
    """Map values such as `TCP` and `tcp` to the same category."""
    lowered = unicodedata.normalize("NFKC", value).lower()
    return unicodedata.normalize("NFKC", lowered).rstrip(".")


def _validate_printable(text: str) -> str:
    # This text comes from other stations and is printed on the operator's terminal.
    if not text.isprintable():
        raise ValueError("must not contain control characters")
    return text


def _validate_normalized_text(text: str) -> str:
    # Normalization can lengthen `text`, and a stored value must pass validation when it is loaded.
    if len(text) > MAX_TEXT_LENGTH:
        raise ValueError(f"must have at most {MAX_TEXT_LENGTH} characters after normalization")
    return _validate_printable(text)


def _validate_attack_name(name: str) -> str:
    if name.strip().casefold() in (NORMAL, UNKNOWN, ""):
        raise ValueError(f"must name an attack, not {name!r}")
    return name


Text = Annotated[str, Field(max_length=MAX_TEXT_LENGTH), AfterValidator(_validate_printable)]
Category = Annotated[
    Text, AfterValidator(normalize_category), AfterValidator(_validate_normalized_text)
]
Feature = Annotated[
    Text, AfterValidator(normalize_feature_name), AfterValidator(_validate_normalized_text)
]
AttackName = Annotated[Text, AfterValidator(_validate_attack_name)]


def _parse_number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise ValueError(f"expected a number such as 1200 or 0.5, got {text.strip()!r}") from None


class Condition(StrictModel):
    """Matches a number in [`min`, `max`], or a category in `one_of`."""

    feature: Annotated[Feature, Field(alias="feature", min_length=1)]
    min: Annotated[float | None, Field(alias="min")] = None
    max: Annotated[float | None, Field(alias="max")] = None
    one_of: Annotated[tuple[Category, ...], Field(alias="one_of", max_length=16)] = ()

    @model_validator(mode="after")
    def _validate_predicate(self) -> Self:
        if bool(self.one_of) == (self.min is not None or self.max is not None):
            raise ValueError("give either min and/or max, or one_of")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError(f"min {self.min:g} is greater than max {self.max:g}")
        return self

    @classmethod
    def from_text(cls, text: str) -> Self:
        """Parse the output of `str`: `calls>=60`, `calls<=9`, `calls=3..9` or `proto=tcp|udp`."""
        parts = re.fullmatch(r"([^<>=]+)(>=|<=|=)(.+)", text)
        if not parts:
            raise ValueError("expected FEATURE>=N, FEATURE<=N, FEATURE=N..N or FEATURE=A|B")
        feature, operator, value = (part.strip() for part in parts.groups())
        if re.search("[<>=]", value) or feature.endswith("!"):
            raise ValueError("the operator must be >=, <= or =, with one condition at a time")
        if operator == ">=":
            return cls(feature=feature, min=_parse_number(value))
        if operator == "<=":
            return cls(feature=feature, max=_parse_number(value))
        low, separator, high = value.partition("..")
        if separator or re.fullmatch(r"-?\d+(\.\d+)?", value):
            return cls(
                feature=feature,
                min=_parse_number(low),
                max=_parse_number(high if separator else low),
            )
        return cls(feature=feature, one_of=tuple(part.strip() for part in value.split("|")))

    def __str__(self) -> str:
        if self.one_of:
            return f"{self.feature}={'|'.join(self.one_of)}"
        if self.max is None:
            return f"{self.feature}>={self.min:.15g}"
        if self.min is None:
            return f"{self.feature}<={self.max:.15g}"
        return f"{self.feature}={self.min:.15g}..{self.max:.15g}"


class Signature(StrictModel):
    """Labels a flow that matches all `conditions` as `attack`. It cannot label a flow benign."""

    attack: Annotated[AttackName, Field(alias="attack")]
    conditions: Annotated[
        tuple[Condition, ...], Field(alias="conditions", min_length=1, max_length=MAX_CONDITIONS)
    ]

    @property
    def canonical_json(self) -> str:
        return self.model_dump_json()

    @cached_property
    def id(self) -> str:
        return hashlib.sha256(self.canonical_json.encode()).hexdigest()[:16]

    @property
    def rule(self) -> str:
        return " and ".join(str(condition) for condition in self.conditions)
