"""The CACNN networks, as functions from points [B, N, F] to named end points, including `logits` [B, N, S]."""

from collections.abc import Sequence

import keras
from keras import KerasTensor, ops

import tf_util
from cacnn_tf.base import BATCH_NORM
from cacnn_tf.cac import MultiHeadCAC
from cacnn_tf.regions import FeatureInterpolation, GatherCentres, Regions
from tf_util import dropout, point_conv, point_conv_max

BATCH_NORM_SELU = {"activation_fn": "selu", **BATCH_NORM}
# Default `xyz_scale`, for clouds of extent about 1. Unscaled coordinates have far lower variance than the 176
# unit-variance feature channels, which delays convergence from Xavier initialization by hundreds of steps.
XYZ_SCALE = 10


def _get_extra_channels(points: KerasTensor) -> list[KerasTensor]:
    """Return the channels after xyz as a list to concatenate: empty if there are none, which would not export."""
    return [points[..., 3:]] if points.shape[-1] > 3 else []


def _apply_trunk(
    point_features: KerasTensor, graph_features: Sequence[KerasTensor], global_width: int, residual: bool
) -> tuple[KerasTensor, KerasTensor]:
    """Apply Layers 1 to 6 and the max. Return the output of Layer 5 and the global feature."""
    x = point_features
    for depth, width in enumerate((64, 64, 128, 128, 128), 1):
        y = point_conv(x, width, f"conv{depth}", **BATCH_NORM)
        has_skip_connection = residual and depth > 1 and x.shape[-1] == width
        x = x + y if has_skip_connection else y
    return x, point_conv_max(ops.concatenate([x, *graph_features], -1), global_width, "conv6", **BATCH_NORM)


def _apply_decoder(
    global_feature: KerasTensor,
    one_hot: KerasTensor | None,
    center_skip: KerasTensor,
    point_skip: KerasTensor,
    regions: dict[str, KerasTensor],
    point_layer_count: int,
) -> KerasTensor:
    """Apply the two interpolation stages: from the global feature to the centers, and from those to the points."""
    cloud_features = [global_feature] if one_hot is None else [global_feature, one_hot]
    x = point_conv([*cloud_features, center_skip], 256, "up1/conv1", **BATCH_NORM_SELU)
    x = point_conv(x, 128, "up1/conv2", **BATCH_NORM_SELU)
    x = [FeatureInterpolation(name="interpolation")(x, regions=regions), point_skip]
    for depth in range(1, point_layer_count + 1):
        x = point_conv(x, 128, f"up2/conv{depth}", **BATCH_NORM_SELU)
    return x


def _apply_head(x: KerasTensor, num_classes: int, keep_prob: float) -> KerasTensor:
    x = point_conv(x, 128, "head/conv1", **BATCH_NORM_SELU)
    x = dropout(x, scope="head/dp1", keep_prob=keep_prob)
    return point_conv(x, num_classes, "head/conv2", activation_fn=None)


def cacnn(
    points: KerasTensor,
    num_classes: int,
    one_hot: KerasTensor | None = None,
    vector_starts: Sequence[int] = (0,),
    *,
    attention: bool = True,
    context: bool = True,
    heads: int = 3,
    residual: bool = True,
    score_relu: bool = False,
    input_transform: bool = True,
    keep_prob: float = 0.5,
    attention_keep_prob: float = 0.7,
    xyz_scale: float = XYZ_SCALE,
) -> dict[str, KerasTensor]:
    """Apply the paper's network. The options from `attention` to `residual` give the rows of its Tables 3 and 4.

    Args:
        points: [B, N, F].
        num_classes: S.
        one_hot: The one-hot object category [B, categories], which is concatenated with the global feature.
        vector_starts: The first channel of each vector that the T-Net transforms: the position, and any normal.
        attention: Include the attention encoder.
        context: Include the context encoder.
        heads: The number of attention heads.
        residual: Add skip connections in the trunk wherever the width is unchanged.
        score_relu: See `AttentionEncoding`.
        input_transform: Align the points with a T-Net.
        keep_prob: The keep probability of the head's dropout.
        attention_keep_prob: The keep probability of the dropout on the attention weights.
        xyz_scale: The factor on coordinates and offsets.

    Returns:
        `logits` [B, N, S], `global_feature` [B, 1024], `point_features` (the paper's Z) and, with the T-Net,
        `input_transform` [B, 3, 3].
    """
    end_points = {}
    if input_transform:
        end_points["input_transform"] = tf_util.transform_net(points[..., :3], "transform_net1", 3)
        apply_transform = tf_util.ApplyTransform(vector_starts, name="apply_input_transform")
        points = apply_transform(points, end_points["input_transform"])
    regions = Regions(name="regions")(points)

    point_features = xyz_scale * points[..., :3]
    graph_features = []
    if attention or context:
        cac = MultiHeadCAC(
            heads,
            keep_prob=attention_keep_prob,
            score_relu=score_relu,
            attention=attention,
            context=context,
            xyz_scale=xyz_scale,
            name="cac",
        )
        fused_feature, *graph_features = keras.tree.flatten(cac(points, regions=regions))
        point_features = ops.concatenate([fused_feature, point_features], -1)

    local_features, global_feature = _apply_trunk(point_features, graph_features, 1024, residual)
    # The paper's Z has no color, and the edges have only color differences, so the skip adds each point's own.
    point_skip = ops.concatenate([point_features, *_get_extra_channels(points)], -1)
    center_skip = GatherCentres(name="gather_centers")(local_features, regions["centres"])
    x = _apply_decoder(global_feature, one_hot, center_skip, point_skip, regions, point_layer_count=3)
    logits = _apply_head(x, num_classes, keep_prob)
    return {"logits": logits, "global_feature": global_feature, "point_features": point_features, **end_points}


def cacnn_lite(
    points: KerasTensor,
    num_classes: int,
    one_hot: KerasTensor | None = None,
    *,
    keep_prob: float = 0.5,
    attention_keep_prob: float = 0.7,
    xyz_scale: float = XYZ_SCALE,
) -> dict[str, KerasTensor]:
    """Apply the real-time variant: no T-Net, no farthest point sampling, and M-CAC and the trunk on the centers only.

    See `cacnn` for the arguments.

    Returns:
        `logits` [B, N, S] and `global_feature` [B, 384].
    """
    regions = Regions(centres=256, k=32, farthest=False, name="regions")(points)
    cac = MultiHeadCAC(
        k=16,
        keep_prob=attention_keep_prob,
        scales=(8, 16, 32),
        shared_mlp=True,
        at_centres=True,
        xyz_scale=xyz_scale,
        name="cac",
    )
    fused_feature, graph_feature = cac(points, regions=regions)
    centers = GatherCentres(name="gather_centers")(points, regions["centres"])
    center_features = ops.concatenate([fused_feature, xyz_scale * centers[..., :3], *_get_extra_channels(centers)], -1)

    center_skip, global_feature = _apply_trunk(center_features, [graph_feature], 384, residual=True)
    # Each point's own channels resolve the class boundaries that lie between centers.
    point_skip = point_conv(points, 64, "point", **BATCH_NORM)
    x = _apply_decoder(global_feature, one_hot, center_skip, point_skip, regions, point_layer_count=1)
    return {"logits": _apply_head(x, num_classes, keep_prob), "global_feature": global_feature}
