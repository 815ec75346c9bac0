"""The five PointNet++ networks. `geometry` is the keyword arguments of `pointnet2_geometry.apply_encoder`."""

from collections.abc import Sequence
from typing import Any, Literal

import keras
from keras import KerasTensor, ops

from pointnet_tf.card import ModelCard
from pointnet_tf.errors import UserError
from pointnet_tf.networks.blocks import BATCH_NORM, LINEAR
from pointnet_tf.networks.end_points import assemble, create_category_input, create_point_input
from pointnet_tf.networks.pointnet2_geometry import Level, apply_encoder
from tf_util import Join, dropout, fully_connected, point_conv, pointnet_fp_module, pointnet_sa_module
from tf_util.set_abstraction import POINTNET2_BN_OPTIONS

LEVELS = {
    "pointnet2_cls_ssg": (
        Level(512, [0.2], [32], [[64, 64, 128]]),
        Level(128, [0.4], [64], [[128, 128, 256]]),
    ),
    "pointnet2_cls_msg": (
        Level(512, [0.1, 0.2, 0.4], [16, 32, 128], [[32, 32, 64], [64, 64, 128], [64, 96, 128]]),
        Level(128, [0.2, 0.4, 0.8], [32, 64, 128], [[64, 64, 128], [128, 128, 256], [128, 128, 256]]),
    ),
    "pointnet2_part_seg": (
        Level(512, [0.2], [64], [[64, 64, 128]]),
        Level(128, [0.4], [64], [[128, 128, 256]]),
    ),
    "pointnet2_part_seg_msg_one_hot": (
        Level(512, [0.1, 0.2, 0.4], [32, 64, 128], [[32, 32, 64], [64, 64, 128], [64, 96, 128]]),
        Level(128, [0.4, 0.8], [64, 128], [[128, 128, 256], [128, 196, 256]]),
    ),
    "pointnet2_sem_seg": (
        Level(1024, [0.1], [32], [[32, 32, 64]]),
        Level(256, [0.2], [32], [[64, 64, 128]]),
        Level(64, [0.4], [32], [[128, 128, 256]]),
        Level(16, [0.8], [32], [[256, 256, 512]]),
    ),
}


def pointnet2_cls_ssg(card: ModelCard, keep_prob: float = 0.5, **geometry: Any) -> keras.Model:
    """Build the single-scale classifier, [B, N, K] -> [B, S]. `keep_prob` is that of the head's dropout."""
    return _build_classifier(card, LEVELS["pointnet2_cls_ssg"], keep_prob, geometry)


def pointnet2_cls_msg(card: ModelCard, keep_prob: float = 0.4, **geometry: Any) -> keras.Model:
    """Build the multi-scale classifier, [B, N, K] -> [B, S]. `keep_prob` is that of the head's dropout."""
    return _build_classifier(card, LEVELS["pointnet2_cls_msg"], keep_prob, geometry)


def pointnet2_part_seg(card: ModelCard, keep_prob: float = 0.5, **geometry: Any) -> keras.Model:
    """Build the single-scale part network, [B, N, K] -> [B, N, S]. `keep_prob` is that of the head's dropout."""
    points = create_point_input(card)
    (xyz0, features0), level1, level2 = apply_encoder(points, card, LEVELS["pointnet2_part_seg"], **geometry)
    xyz1, features1, global_feature = _propagate_global_feature(level1, level2)
    skip = _concatenate(xyz0, features0)
    x = pointnet_fp_module(xyz0, xyz1, skip, features1, [128, 128, 128], scope="fa_layer3")
    return assemble(card, points, _apply_segmentation_head(x, card, keep_prob), global_feature=global_feature)


def pointnet2_part_seg_msg_one_hot(card: ModelCard, keep_prob: float = 0.5, **geometry: Any) -> keras.Model:
    """Build the multi-scale part network: points [B, N, K] and category [B] -> [B, N, S]. See `pointnet2_part_seg`."""
    points = create_point_input(card)
    category = create_category_input()
    levels = LEVELS["pointnet2_part_seg_msg_one_hot"]
    (xyz0, features0), level1, level2 = apply_encoder(points, card, levels, **geometry)
    xyz1, features1, global_feature = _propagate_global_feature(level1, level2)
    skip = Join()([ops.one_hot(category, len(card.categories)), _concatenate(xyz0, features0)])
    x = pointnet_fp_module(xyz0, xyz1, skip, features1, [128, 128], scope="fp_layer3")
    logits = _apply_segmentation_head(x, card, keep_prob)
    return assemble(card, {"points": points, "category": category}, logits, global_feature=global_feature)


def pointnet2_sem_seg(
    card: ModelCard, keep_prob: float = 0.5, last_skip: Literal["features", "all", "none"] = "features", **geometry: Any
) -> keras.Model:
    """Build the scene network, [B, N, K] -> [B, N, S].

    Args:
        card: Gives the channels, the class count and the block size.
        keep_prob: The keep probability of the head's dropout.
        last_skip: The input channels in the last skip connection: those after xyz or, as in some forks, all or none.
        **geometry: See `apply_encoder`.
    """
    points = create_point_input(card)
    levels = apply_encoder(points, card, LEVELS["pointnet2_sem_seg"], **geometry)
    (xyz0, features0), (xyz1, features1), (xyz2, features2), (xyz3, features3), (xyz4, features4) = levels
    x = pointnet_fp_module(xyz3, xyz4, features3, features4, [256, 256], scope="fa_layer1")
    x = pointnet_fp_module(xyz2, xyz3, features2, x, [256, 256], scope="fa_layer2")
    x = pointnet_fp_module(xyz1, xyz2, features1, x, [256, 128], scope="fa_layer3")
    skips = {"features": features0, "all": _concatenate(xyz0, features0), "none": None}
    if last_skip not in skips:
        raise UserError(f"last_skip must be one of {', '.join(skips)}, not {last_skip!r}")
    x = pointnet_fp_module(xyz0, xyz1, skips[last_skip], x, [128, 128, 128], scope="fa_layer4")
    return assemble(card, points, _apply_segmentation_head(x, card, keep_prob), global_feature=ops.max(features4, 1))


def _build_classifier(
    card: ModelCard, levels: Sequence[Level], keep_prob: float, geometry: dict[str, Any]
) -> keras.Model:
    points = create_point_input(card)
    *_, (xyz2, features2) = apply_encoder(points, card, levels, **geometry)
    _, features3 = _apply_global_level(xyz2, features2)
    global_feature = ops.squeeze(features3, 1)
    x = fully_connected(global_feature, 512, "fc1", bn_options=POINTNET2_BN_OPTIONS, **BATCH_NORM)
    x = dropout(x, scope="dp1", keep_prob=keep_prob)
    x = fully_connected(x, 256, "fc2", bn_options=POINTNET2_BN_OPTIONS, **BATCH_NORM)
    x = dropout(x, scope="dp2", keep_prob=keep_prob)
    return assemble(card, points, fully_connected(x, card.num_classes, "fc3", **LINEAR), global_feature=global_feature)


def _apply_global_level(xyz: KerasTensor, features: KerasTensor) -> tuple[KerasTensor, KerasTensor]:
    """Return the origin [B, 1, 3] and the feature of the group of all points, [B, 1, 1024]."""
    origin, features, _ = pointnet_sa_module(
        xyz, features, None, None, None, [256, 512, 1024], group_all=True, scope="layer3"
    )
    return origin, features


def _propagate_global_feature(
    level1: tuple[KerasTensor, KerasTensor], level2: tuple[KerasTensor, KerasTensor]
) -> tuple[KerasTensor, KerasTensor, KerasTensor]:
    """Return the first level's positions, its features after two propagations, and the global feature [B, 1024]."""
    xyz1, features1 = level1
    xyz2, features2 = level2
    xyz3, features3 = _apply_global_level(xyz2, features2)
    x = pointnet_fp_module(xyz2, xyz3, features2, features3, [256, 256], scope="fa_layer1")
    x = pointnet_fp_module(xyz1, xyz2, features1, x, [256, 128], scope="fa_layer2")
    return xyz1, x, ops.squeeze(features3, 1)


def _concatenate(xyz: KerasTensor, features: KerasTensor | None) -> KerasTensor:
    return xyz if features is None else ops.concatenate([xyz, features], -1)


def _apply_segmentation_head(x: KerasTensor, card: ModelCard, keep_prob: float) -> KerasTensor:
    # On a rank-3 input, the reference's batch norm is not TensorFlow's fused one, and averages the biased variance.
    bn_options = POINTNET2_BN_OPTIONS | {"unbiased_variance": False}
    x = point_conv(x, 128, "fc1", as_conv1d=True, bn_options=bn_options, **BATCH_NORM)
    x = dropout(x, scope="dp1", keep_prob=keep_prob)
    return point_conv(x, card.num_classes, "fc2", as_conv1d=True, **LINEAR)
