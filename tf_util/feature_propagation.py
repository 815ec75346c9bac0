"""PointNet++'s feature propagation layer, fused."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf
from keras import KerasTensor

from tf_util.base import Shape, register
from tf_util.interpolation import interpolate, interpolation_weights
from tf_util.set_abstraction import SharedMLPLayer, apply_mlp, build_mlp
from tf_util.tensors import flatten_to_rows, get_shape, to_float32


@register
class FeaturePropagation(SharedMLPLayer):
    """Interpolates features from sources to targets, and applies an MLP to [interpolated, skip] at each target.

    Interpolation is linear, so the first kernel's share for the interpolated channels is applied at the sources.

    Args:
        widths: The MLP's widths, the last of which is C. See `SharedMLPLayer` for the keyword arguments.
    """

    def __init__(self, widths: Sequence[int], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.widths = tuple(widths)
        self.mlp = self.create_mlp(widths, "conv_", is_pooled=False)

    def build(self, targets_shape: Shape, sources_shape: Shape, features_shape: Shape, skip_shape: Any = None) -> None:
        """Create the weights of the MLP."""
        skip_width = skip_shape[-1] if skip_shape else 0
        build_mlp(self.mlp, features_shape[-1] + skip_width)

    def call(
        self,
        targets: tf.Tensor,
        sources: tf.Tensor,
        features: tf.Tensor,
        skip: tf.Tensor | None = None,
        training: bool = False,
    ) -> tf.Tensor:
        """Return the targets' new features, [B, N, C].

        Args:
            targets: The targets' positions, [B, N, 3].
            sources: The sources' positions, [B, R, 3]. A single source is copied to every target.
            features: The sources' features, [B, R, K].
            skip: The targets' own features [B, N, K'], or None.
            training: Whether to use batch statistics.
        """
        if features.shape[1] == 1 and skip is not None:
            return apply_mlp(self.mlp, [features[:, 0], skip], training)
        block = self.mlp[0]
        widths = [features.shape[-1]] if skip is None else [features.shape[-1], skip.shape[-1]]
        kernels, bias = block.split_kernel(widths, training)
        uses_batch_statistics = block.uses_batch_statistics(training)
        # The interpolation weights sum to 1, so the bias is added at the sources too.
        source_products = block.sum_products(
            [(flatten_to_rows(features), kernels[0])], None if uses_batch_statistics else bias
        )
        source_products = tf.reshape(source_products, [*get_shape(features)[:2], block.channels])
        indices, weights = interpolation_weights(to_float32(targets), to_float32(sources))
        z = flatten_to_rows(interpolate(source_products, indices, weights))
        if skip is not None:
            z += tf.cast(block.sum_products([(flatten_to_rows(skip), kernels[1])]), z.dtype)
        x = block.normalize_products(z) if uses_batch_statistics else block.activate(z)
        return apply_mlp(self.mlp[1:], tf.reshape(x, [*get_shape(targets)[:2], block.channels]), training)

    def compute_output_spec(self, targets: KerasTensor, *_: Any, **__: Any) -> KerasTensor:
        """Return [B, N, C]."""
        return KerasTensor((*targets.shape[:2], self.widths[-1]), self.compute_dtype)
