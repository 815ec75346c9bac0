"""The names of per-point fields."""

import functools
import re
from collections.abc import Sequence

from pointnet_tf.card import COLORS, XYZ
from pointnet_tf.errors import UserError
from pointnet_tf.io.text import resolve_names

INTENSITY = "intensity"
LABEL = "label"
# The fields that are taken for the label without `--label_field`, in order of preference.
LABEL_FIELD_NAMES = tuple(
    "label labels class classification class_id seg segment semantic sem_class semantic_label part pid".split()
)

_ALIASES = {
    "x": "easting east pos_x position_x point_x x_coord px",
    "y": "northing north pos_y position_y point_y y_coord py",
    "z": "elevation altitude pos_z position_z point_z z_coord pz",
    "nx": "normal_x normalx n_x normal_0",
    "ny": "normal_y normaly n_y normal_1",
    "nz": "normal_z normalz n_z normal_2",
    "red": "r rf diffuse_red",
    "green": "g gf diffuse_green",
    "blue": "b bf diffuse_blue",
    INTENSITY: "i reflectance remission strength",
}
_CANONICAL_NAMES = {alias: name for name, aliases in _ALIASES.items() for alias in aliases.split()}


@functools.lru_cache(maxsize=4096)
def normalize_field_name(name: str) -> str:
    """Return `name` in lower case, without its unit, punctuation or CloudCompare's prefix `scalar_`."""
    name = re.sub(r"\([^()]*\)|\[[^\[\]]*\]", "", name.lower())
    return re.sub(r"\W+", "_", name).strip("_").removeprefix("scalar_")


def get_canonical_field_name(name: str) -> str:
    """Return the one name of a field that programs spell differently: `//X`, `Normal X`, `scalar_Intensity`."""
    name = normalize_field_name(name)
    return _CANONICAL_NAMES.get(name, name)


def assign_canonical_names(source: str, names: Sequence[str]) -> list[str]:
    """Return a distinct field name for each of a file's own `names`: the canonical one, where that is unambiguous."""
    normalized_names = [normalize_field_name(name) for name in names]
    canonical_names = [_CANONICAL_NAMES.get(name, name) for name in normalized_names]
    for axis in XYZ:
        if canonical_names.count(axis) > 1 and normalized_names.count(axis) != 1:
            candidates = [name for name in names if get_canonical_field_name(name) == axis]
            raise UserError(f"{source}: {' and '.join(candidates)} could each be {axis}; rename one, or pass --columns")
    # Beside a field that is called `intensity`, `reflectance` keeps its name. So does `r` without `g` and `b`.
    reserved_names = set(normalized_names)
    if not set(COLORS) <= set(canonical_names):
        reserved_names.update(COLORS)

    assigned_names: dict[str, None] = {}
    for number, (normalized, canonical) in enumerate(zip(normalized_names, canonical_names, strict=True), 1):
        name = normalized if canonical in reserved_names or canonical in assigned_names else canonical
        name = name or f"unnamed{number}"
        while name in assigned_names:
            name = f"{name}_{number}"
        assigned_names[name] = None
    return list(assigned_names)


def resolve_channel_names(names: Sequence[str]) -> tuple[str, ...]:
    """Return the canonical names of `--channels`, which may also be the path of a list file."""
    return tuple(map(get_canonical_field_name, resolve_names(names)))
