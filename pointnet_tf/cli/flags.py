"""Derives absl flags and help text from a settings class."""

import textwrap
import types
import typing
from collections.abc import Sequence
from typing import Any, Literal

from absl import flags
from pydantic.fields import FieldInfo

from pointnet_tf.config.base import FlagAliases, Settings
from pointnet_tf.errors import UserError

_HELP_WIDTH = 110
_NAME_WIDTH = 26


def _get_flag_fields(settings_class: type[Settings]) -> dict[str, FieldInfo]:
    """Return the settings that have help text, by flag name."""
    return {field.alias or name: field for name, field in settings_class.model_fields.items() if field.description}


def _get_value_type(field: FieldInfo) -> Any:
    """Return a field's type without `| None`."""
    is_optional = isinstance(field.annotation, types.UnionType)
    return typing.get_args(field.annotation)[0] if is_optional else field.annotation


def _get_aliases(field: FieldInfo) -> list[str]:
    return [name for item in field.metadata if isinstance(item, FlagAliases) for name in item.names]


def parse_flags(settings_class: type[Settings], arguments: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
    """Return the flags in `arguments` by name, and the positional arguments. `settings_class` converts the values."""
    flag_values = flags.FlagValues()  # Not absl's global flags, which already include --log_dir.
    fields = _get_flag_fields(settings_class)
    for name, field in fields.items():
        define_flag: Any = flags.DEFINE_bool if _get_value_type(field) is bool else flags.DEFINE_string
        define_flag(name, None, field.description, flag_values=flag_values)
        for alias in _get_aliases(field):
            flags.DEFINE_alias(alias, name, flag_values=flag_values)
    try:
        positional_arguments = flag_values(["pointnet", *arguments])[1:]
    except flags.Error as error:
        raise UserError(f"{error}; see --help") from error
    options = {name: flag_values[name].value for name in fields if flag_values[name].value is not None}
    return options, positional_arguments


def format_help(settings_class: type[Settings]) -> str:
    """Return the description of a command and of each of its flags."""
    lines = [str(settings_class.__doc__), ""]
    for name, field in _get_flag_fields(settings_class).items():
        value_type = _get_value_type(field)
        spellings = [f"--[no]{name}" if value_type is bool else f"--{name}"]
        spellings += [f"--{alias}" for alias in _get_aliases(field)]
        description = str(field.description)
        if typing.get_origin(value_type) is Literal:
            description += f" One of: {', '.join(typing.get_args(value_type))}."
        if value_type is not bool and isinstance(field.default, str | int | float):
            description += f" Default: {field.default}."
        prefix = f"  {', '.join(spellings):<{_NAME_WIDTH}} "
        indent = " " * (_NAME_WIDTH + 3)
        lines.append(textwrap.fill(description, _HELP_WIDTH, initial_indent=prefix, subsequent_indent=indent))
    return "\n".join(lines)
