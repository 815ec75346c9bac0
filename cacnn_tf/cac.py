"""The contextual attention convolution, with one head or several: equations (9) and (10)."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

import tf_util
from cacnn_tf.attention import AttentionEncoding
from cacnn_tf.base import register
from cacnn_tf.context import ContextRNNEncoding
from cacnn_tf.regions import Regions, RegionTensors
from tf_util.base import Layer, Shape
from tf_util.tensors import to_float32


@register
class MultiHeadCAC(Layer):
    """Attention and context encoding: [B, N, F] -> fused feature [B, N, H * C + units], graph feature [B, N, H * C].

    See `AttentionEncoding` and `ContextRNNEncoding` for the arguments not listed here.

    Args:
        attention: Include the attention encoder. Without it, the layer returns the fused feature only.
        context: Include the context encoder.
        at_centres: Compute both features at the R centers only, so that no search or feature spans all N points.
    """

    def __init__(
        self,
        heads: int = 3,
        k: int = 30,
        channels: int = 16,
        keep_prob: float = 0.7,
        score_relu: bool = False,
        centres: int = 384,
        scales: Sequence[int] = (8, 16, 32, 64),
        widths: Sequence[int] = (32, 64, 128),
        units: int = 128,
        shared_mlp: bool = False,
        attention: bool = True,
        context: bool = True,
        at_centres: bool = False,
        xyz_scale: float = 1,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if not (attention or context):
            raise ValueError("at least one of attention and context must be True")
        self.heads = heads
        self.k = k
        self.channels = channels
        self.keep_prob = keep_prob
        self.score_relu = score_relu
        self.centres = centres
        self.scales = tuple(scales)
        self.widths = tuple(widths)
        self.units = units
        self.shared_mlp = shared_mlp
        self.attention = attention
        self.context = context
        self.at_centres = at_centres
        self.xyz_scale = xyz_scale
        self.regions = Regions(centres, max(k, *scales), name="regions")
        self.attend = None  # The attention encoder.
        self.recur = None  # The context encoder.
        if attention:
            self.attend = AttentionEncoding(k, channels, heads, keep_prob, score_relu, xyz_scale, name="attention")
        if context:
            self.recur = ContextRNNEncoding(centres, scales, widths, units, shared_mlp, xyz_scale, name="context")

    def build(self, points_shape: Shape) -> None:
        """Build the enabled encoders."""
        for encoder in (self.attend, self.recur):
            if encoder:
                encoder.build(points_shape)

    def call(self, points: tf.Tensor, regions: RegionTensors | None = None, training: bool = False) -> Any:
        """Return the fused feature and, with attention, the graph feature.

        Args:
            points: [B, N, F].
            regions: The output of `Regions`, to share its searches with other layers.
            training: Whether to use batch statistics and dropout.
        """
        if regions is None and (self.context or self.at_centres):
            regions = self.regions(points)
        features = []
        graph_feature = None
        if self.attend:
            attention_regions = regions if self.at_centres else None
            attention_feature, graph_feature = self.attend(points, regions=attention_regions, training=training)
            features.append(to_float32(attention_feature))
        if self.recur:
            assert regions is not None
            context_feature = self.recur(points, regions=regions, training=training)
            if not self.at_centres:
                context_feature = tf_util.interpolate(context_feature, regions["sources"], regions["weights"])
            features.append(context_feature)
        fused_feature = tf.nn.selu(tf.concat(features, 2))
        return fused_feature if graph_feature is None else (fused_feature, to_float32(graph_feature))


@register
class CAC(MultiHeadCAC):
    """`MultiHeadCAC` with one head: by default, [B, N, F] -> [B, N, 144] and [B, N, 16]."""

    def __init__(self, **kwargs: Any) -> None:
        kwargs.update(heads=1)
        super().__init__(**kwargs)
