"""How a setting is declared and validated."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self, TypeIs

import pydantic

from pointnet_tf.validated_model import ValidatedModel

type PathLike = str | os.PathLike[str]


def is_path(value: Any) -> TypeIs[PathLike]:
    """Return whether `value` names a file or directory."""
    return isinstance(value, str | os.PathLike)


def expand_path(*parts: PathLike) -> Path:
    """Join `parts` and expand a leading `~`, which no shell does in `--flag=~/x` or in Python."""
    return Path(os.path.expanduser(Path(*parts)))  # `Path.expanduser` would raise on a file called ~draft.ply.


@dataclasses.dataclass(frozen=True)
class FlagAliases:
    """An annotation with the reference implementation's other names for a flag."""

    names: tuple[str, ...]


def declare(default: Any, description: str, **bounds: Any) -> Any:
    """Declare a setting that is also a flag, with its `default`, help text and pydantic `bounds` such as `ge`."""
    return pydantic.Field(default, description=description, **bounds)


def _split_list(value: Any) -> Any:
    if isinstance(value, str | int | float | os.PathLike):
        return [item.strip() for item in str(value).split(",")]
    return [_convert_numpy_value(item) for item in value]


def _convert_numpy_value(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


# A sequence, or one string `a,b,c`.
NameList = Annotated[tuple[str, ...], pydantic.BeforeValidator(_split_list)]
CountList = Annotated[tuple[pydantic.PositiveInt, ...], pydantic.BeforeValidator(_split_list)]
LengthList = Annotated[tuple[pydantic.PositiveFloat, ...], pydantic.BeforeValidator(_split_list)]


class Settings(ValidatedModel):
    """A group of settings. None is the same as omitting a setting, and NumPy values count as Python's."""

    field_prefix = "--"

    @pydantic.model_validator(mode="before")
    @classmethod
    def _normalize_values(cls, values: dict[str, Any]) -> dict[str, Any]:
        opaque_names = {name for name, field in cls.model_fields.items() if field.annotation is Any}
        return {
            name: value if name in opaque_names else _convert_numpy_value(value)
            for name, value in values.items()
            if value is not None
        }

    def apply_defaults(self, defaults: Mapping[str, Any]) -> Self:
        """Return a copy in which `defaults`, such as a recipe's, fill the settings that were not passed."""
        return type(self)(**{**defaults, **self.get_explicit_values()})

    def select_group[Group: Settings](self, group: type[Group]) -> Group:
        """Return the settings of one `group` on their own."""
        values = self.get_explicit_values()
        return group(**{name: value for name, value in values.items() if name in group.model_fields})
