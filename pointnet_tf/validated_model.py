"""The base class of the settings and the model card: immutable, validated by pydantic, raising `UserError`."""

import difflib
from typing import Any, ClassVar, Self

import pydantic

from pointnet_tf.errors import UserError


class ValidatedModel(pydantic.BaseModel):
    """An immutable pydantic model whose constructor reports the first invalid value as a `UserError`."""

    model_config = pydantic.ConfigDict(
        frozen=True,
        extra="forbid",
        validate_by_name=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        defer_build=True,
    )
    field_prefix: ClassVar[str] = ""  # Precedes a field's name in error messages.

    def __init__(self, **values: Any) -> None:
        try:
            super().__init__(**values)
        except pydantic.ValidationError as error:
            raise UserError(self._describe_error(error)) from None

    @classmethod
    def _describe_error(cls, error: pydantic.ValidationError) -> str:
        details = error.errors()[0]
        cause = details.get("ctx", {}).get("error")
        if isinstance(cause, UserError):
            return str(cause)
        name = str(details["loc"][0])
        if details["type"] == "extra_forbidden":
            matches = difflib.get_close_matches(name, cls.model_fields, n=1)
            suggestion = f"; did you mean {matches[0]}?" if matches else ""
            return f"there is no setting {name}{suggestion}"
        requirement = details["msg"].replace("Input should", "must")
        return f"{cls.field_prefix}{name} {requirement}, not {details['input']!r:.80}"

    def replace(self, **changes: Any) -> Self:
        """Return a validated copy in which the fields named in `changes` have those values."""
        return type(self)(**self.get_explicit_values() | changes)

    def get_explicit_values(self) -> dict[str, Any]:
        """Return the fields that were passed to the constructor, in declaration order."""
        return {name: getattr(self, name) for name in type(self).model_fields if name in self.model_fields_set}
