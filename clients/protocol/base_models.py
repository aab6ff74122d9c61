"""The two kinds of frozen record: messages, and groups of settings."""

from typing import Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, model_validator


class Instruction(BaseModel):
    """The base of every message between server and client: immutable, with no unknown fields."""

    model_config = ConfigDict(frozen=True, extra="forbid", ser_json_inf_nan="constants")


def _as_list(value: Any) -> Any:
    if isinstance(value, str):
        return [item.strip() for item in value.split(",") if item.strip()]
    return value if isinstance(value, list | tuple) else [value]


Listed = BeforeValidator(_as_list)
"""Lets a list be written as ``a,b``, or as its only item."""


class Section(BaseModel):
    """A group of settings, with keys in kebab case."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        alias_generator=lambda name: name.rstrip("_").replace("_", "-"),
        validate_by_name=True,
        serialize_by_alias=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _keep_booleans_from_numbers(cls, values: Any) -> Any:
        # Pydantic would take `rounds = true` for 1. As text, only a boolean field accepts it.
        def as_text(value: Any) -> Any:
            if isinstance(value, list):
                return [as_text(item) for item in value]
            return str(value).lower() if isinstance(value, bool) else value

        return {k: as_text(v) for k, v in values.items()} if isinstance(values, dict) else values
