"""The sampling and grouping settings of the PointNet++ networks, which their weights do not determine."""

import dataclasses
from collections.abc import Sequence

from keras import KerasTensor

from pointnet_tf.card import XYZ, ModelCard
from pointnet_tf.config.groups import GeometrySettings
from pointnet_tf.errors import UserError
from tf_util import pointnet_sa_module, pointnet_sa_module_msg

PAPER_BLOCK_SIZE = 1.5  # The side, in meters, of the scene blocks for which the paper chose its radii.


@dataclasses.dataclass(frozen=True)
class Level:
    """One set abstraction level, with one radius, group size and MLP per scale."""

    center_count: int
    radii: Sequence[float]
    group_sizes: Sequence[int]
    widths: Sequence[Sequence[int]]


def get_paper_geometry(levels: Sequence[Level]) -> dict[str, list]:
    """Return the values of `center_counts`, `radii` and `group_sizes` that describe `levels`."""
    return {
        "center_counts": [level.center_count for level in levels],
        "radii": [radius for level in levels for radius in level.radii],
        "group_sizes": [group_size for level in levels for group_size in level.group_sizes],
    }


def apply_encoder(
    points: KerasTensor,
    card: ModelCard,
    levels: Sequence[Level],
    *,
    center_counts: Sequence[int] | None = None,
    radii: Sequence[float] | None = None,
    group_sizes: Sequence[int] | None = None,
    xyz_scale: float = 1,
) -> list[tuple[KerasTensor, KerasTensor | None]]:
    """Apply the set abstraction levels `layer1`, `layer2`, ... to `points` [B, N, K].

    An object is normalized to the unit sphere, but a scene block is in the units of its data. So coordinates are
    rescaled to the paper's block size, the default radii with them, and the network is the same in any unit.

    Args:
        points: The network's input. Channels after xyz are the first level's features.
        card: Gives the block size.
        levels: The paper's levels.
        center_counts: Replaces the number of centers of each level.
        radii: Replaces the radius of each scale of each level, in the units of `points`.
        group_sizes: Replaces the number of members per ball, in the same order.
        xyz_scale: A further factor on the coordinates and the radii. It changes the offsets but not the groups.

    Returns:
        The positions [B, R, 3] and features [B, R, C] of the input (whose features may be None) and of each level.
    """
    data_scale = (card.block_size or PAPER_BLOCK_SIZE) / PAPER_BLOCK_SIZE
    factor = xyz_scale / data_scale
    paper_geometry = get_paper_geometry(levels)
    paper_geometry["radii"] = [radius * data_scale for radius in paper_geometry["radii"]]
    settings = GeometrySettings(center_counts=center_counts, radii=radii, group_sizes=group_sizes)
    geometry = {name: iter(_resolve_values(card, settings, name, default)) for name, default in paper_geometry.items()}

    xyz = points[..., : len(XYZ)] if factor == 1 else points[..., : len(XYZ)] * factor
    features = points[..., len(XYZ) :] if len(card.channels) > len(XYZ) else None
    outputs = [(xyz, features)]
    for index, level in enumerate(levels):
        scope = f"layer{index + 1}"
        center_count = next(geometry["center_counts"])
        level_radii = [next(geometry["radii"]) * factor for _ in level.widths]
        level_sizes = [next(geometry["group_sizes"]) for _ in level.widths]
        if len(level.widths) == 1:
            xyz, features, _ = pointnet_sa_module(
                xyz, features, center_count, level_radii[0], level_sizes[0], level.widths[0], scope=scope
            )
        else:
            xyz, features = pointnet_sa_module_msg(
                xyz, features, center_count, level_radii, level_sizes, level.widths, scope=scope
            )
        outputs.append((xyz, features))
    return outputs


def _resolve_values(card: ModelCard, settings: GeometrySettings, name: str, default: list) -> Sequence:
    values = getattr(settings, name)
    if values is None:
        return default
    if len(values) != len(default):
        example = ",".join(f"{value:g}" for value in default)
        raise UserError(f"--{name} of {card.network} takes {len(default)} values, such as {example}, not {len(values)}")
    return values
