"""The functions of the PointNet++ reference's `pointnet_util`, with the same names and arguments.

They apply to a `keras.Input` and tensors derived from it. As in the reference, `xyz` are positions and `points` are
features. By default they create the fused layers. In `mode(plain=True)`, and with options that the fused layers
lack, they create one unfused layer per operation of the reference. The weights are the same.
"""

from collections.abc import Sequence
from typing import Any

from keras import KerasTensor, ops

from tf_util import modes
from tf_util.ball_query import query_ball_point
from tf_util.feature_propagation import FeaturePropagation
from tf_util.functions import conv2d
from tf_util.gather import gather_points
from tf_util.interpolation import interpolate, interpolation_weights
from tf_util.neighbors import nearest_neighbours
from tf_util.sampling import farthest_point_sample
from tf_util.scopes import layer_name
from tf_util.set_abstraction import POINTNET2_BN_OPTIONS, GlobalSetAbstraction, MultiScaleSetAbstraction, SetAbstraction

POOLING_FUNCTIONS = {"max": ops.max, "avg": ops.mean}


def sample_and_group(
    npoint: int,
    radius: float,
    nsample: int,
    xyz: KerasTensor,
    points: KerasTensor | None,
    knn: bool = False,
    use_xyz: bool = True,
) -> tuple[KerasTensor, KerasTensor, KerasTensor, KerasTensor]:
    """Sample centers and group the points around them.

    Args:
        npoint: R, the number of centers.
        radius: The balls' radius.
        nsample: k, the members per group.
        xyz: [B, N, 3].
        points: Features [B, N, K], or None.
        knn: Group the k nearest neighbors instead of a ball.
        use_xyz: Prepend the offsets to the members' features. Without `points`, the offsets are always used.

    Returns:
        The centers [B, R, 3], the members [B, R, k, 3 + K], their indices [B, R, k] and their offsets [B, R, k, 3].
    """
    centers = gather_points(xyz, farthest_point_sample(xyz, npoint))
    indices = nearest_neighbours(centers, xyz, nsample) if knn else query_ball_point(radius, nsample, xyz, centers)[0]
    members, offsets = _group(xyz, points, centers, indices, use_xyz, is_offset_first=True)
    return centers, members, indices, offsets


def pointnet_sa_module(
    xyz: KerasTensor,
    points: KerasTensor | None,
    npoint: Any,
    radius: Any,
    nsample: Any,
    mlp: Sequence[int],
    mlp2: Sequence[int] | None = None,
    group_all: bool = False,
    is_training: Any = None,
    bn_decay: float | None = 0.5,
    scope: str = "set_abstraction",
    bn: bool = True,
    pooling: str = "max",
    knn: bool = False,
    use_xyz: bool = True,
    use_nchw: bool = False,
) -> tuple[KerasTensor, KerasTensor, KerasTensor | None]:
    """Apply single-scale set abstraction. See `sample_and_group` for the arguments not listed here.

    Args:
        mlp: The widths of the MLP before the pooling.
        mlp2: The widths of an MLP after the pooling, or None.
        group_all: Pool one group of all points, not centered. R is then 1, the center is the origin, and `npoint`,
            `radius` and `nsample` are ignored.
        is_training: Ignored: a Keras model receives it as `model(x, training=...)`.
        bn_decay: See `BatchNorm`.
        scope: The layer's name within the enclosing `variable_scope`.
        bn: Whether the MLPs have batch norm.
        pooling: "max" or "avg".
        use_nchw: Ignored: the memory layout does not change the function.

    Returns:
        The centers [B, R, 3], their features [B, R, C], and the members' indices [B, R, k], which are None with
        `group_all`. The fused layer repeats the search for the indices only if a model uses them.
    """
    if pooling not in POOLING_FUNCTIONS:
        raise ValueError(f"pooling must be one of {list(POOLING_FUNCTIONS)}, received {pooling!r}")
    is_fused = not modes.get_current_mode().plain and pooling == "max" and use_xyz and not knn
    options: dict[str, Any] = {"bn": bn, "bn_decay": bn_decay}
    if group_all:
        centers = ops.zeros_like(xyz[:, :1])
        indices = None
        if is_fused:
            features = ops.expand_dims(GlobalSetAbstraction(mlp, name=layer_name(scope), **options)(xyz, points), 1)
        else:
            members = ops.expand_dims(_concatenate_members(xyz, points, use_xyz, is_offset_first=True), 1)
    elif is_fused:
        centers, features = SetAbstraction(npoint, radius, nsample, mlp, name=layer_name(scope), **options)(xyz, points)
        indices, _ = query_ball_point(radius, nsample, xyz, centers)
    else:
        centers, members, indices, _ = sample_and_group(npoint, radius, nsample, xyz, points, knn, use_xyz)
    if not is_fused:
        features = POOLING_FUNCTIONS[pooling](_apply_unfused_mlp(members, mlp, f"{scope}/conv", options), 2)
    if mlp2:
        features = _apply_unfused_mlp(ops.expand_dims(features, 2), mlp2, f"{scope}/conv_post_", options)[:, :, 0]
    return centers, features, indices


def pointnet_sa_module_msg(
    xyz: KerasTensor,
    points: KerasTensor | None,
    npoint: int,
    radius_list: Sequence[float],
    nsample_list: Sequence[int],
    mlp_list: Sequence[Sequence[int]],
    is_training: Any = None,
    bn_decay: float | None = 0.5,
    scope: str = "set_abstraction",
    bn: bool = True,
    use_xyz: bool = True,
    use_nchw: bool = False,
) -> tuple[KerasTensor, KerasTensor]:
    """Apply multi-scale set abstraction. See `pointnet_sa_module` for the arguments not listed here.

    Args:
        radius_list: Each scale's radius.
        nsample_list: Each scale's number of members per group.
        mlp_list: Each scale's MLP widths.

    Returns:
        The centers [B, R, 3] and the scales' concatenated features [B, R, C].
    """
    options: dict[str, Any] = {"bn": bn, "bn_decay": bn_decay}
    if not modes.get_current_mode().plain and use_xyz:
        layer = MultiScaleSetAbstraction(npoint, radius_list, nsample_list, mlp_list, name=layer_name(scope), **options)
        return layer(xyz, points)
    centers = gather_points(xyz, farthest_point_sample(xyz, npoint))
    scale_features = []
    for index, (radius, group_size, widths) in enumerate(zip(radius_list, nsample_list, mlp_list, strict=True)):
        indices, _ = query_ball_point(radius, group_size, xyz, centers)
        members, _ = _group(xyz, points, centers, indices, use_xyz, is_offset_first=False)
        scale_features.append(ops.max(_apply_unfused_mlp(members, widths, f"{scope}/conv{index}_", options), 2))
    return centers, ops.concatenate(scale_features, -1)


def pointnet_fp_module(
    xyz1: KerasTensor,
    xyz2: KerasTensor,
    points1: KerasTensor | None,
    points2: KerasTensor,
    mlp: Sequence[int],
    is_training: Any = None,
    bn_decay: float | None = 0.5,
    scope: str = "feature_propagation",
    bn: bool = True,
) -> KerasTensor:
    """Apply feature propagation. See `pointnet_sa_module` for the arguments not listed here.

    Args:
        xyz1: The targets' positions, [B, N, 3].
        xyz2: The sources' positions, [B, R, 3].
        points1: The targets' features [B, N, K'], or None.
        points2: The sources' features, [B, R, K].
        mlp: The widths of the MLP on [interpolated features, `points1`].

    Returns:
        The targets' new features, [B, N, C].
    """
    options: dict[str, Any] = {"bn": bn, "bn_decay": bn_decay}
    if not modes.get_current_mode().plain:
        return FeaturePropagation(mlp, name=layer_name(scope), **options)(xyz1, xyz2, points2, points1)
    features = interpolate(points2, *interpolation_weights(xyz1, xyz2))
    if points1 is not None:
        features = ops.concatenate([features, points1], -1)
    return _apply_unfused_mlp(ops.expand_dims(features, 2), mlp, f"{scope}/conv_", options)[:, :, 0]


def _group(
    xyz: KerasTensor,
    features: KerasTensor | None,
    centers: KerasTensor,
    indices: KerasTensor,
    use_xyz: bool,
    is_offset_first: bool,
) -> tuple[KerasTensor, KerasTensor]:
    """Return the members [B, R, k, channels] and their offsets [B, R, k, 3]."""
    offsets = gather_points(xyz, indices) - ops.expand_dims(centers, 2)
    member_features = None if features is None else gather_points(features, indices)
    return _concatenate_members(offsets, member_features, use_xyz, is_offset_first), offsets


def _concatenate_members(
    offsets: KerasTensor, features: KerasTensor | None, use_xyz: bool, is_offset_first: bool
) -> KerasTensor:
    if features is None:
        return offsets
    if not use_xyz:
        return features
    return ops.concatenate([offsets, features] if is_offset_first else [features, offsets], -1)


def _apply_unfused_mlp(
    x: KerasTensor, widths: Sequence[int], scope_prefix: str, options: dict[str, Any]
) -> KerasTensor:
    for index, width in enumerate(widths):
        x = conv2d(x, width, 1, f"{scope_prefix}{index}", padding="VALID", bn_options=POINTNET2_BN_OPTIONS, **options)
    return x
