"""The contextual attention CNN of Yang and Dang (2020), as Keras layers. docs/cacnn.md lists its equations.

Shapes follow the legend in `tf_util`, with F input channels (x, y and z first) and H attention heads.

These non-standard names are part of the `.keras` file format and cannot change: the spellings `centres`,
`at_centres`, `neighbours` and `GatherCentres`, and the sublayer attributes `attend` and `recur`.
"""

from cacnn_tf.attention import AttentionEncoding
from cacnn_tf.cac import CAC, MultiHeadCAC
from cacnn_tf.context import ContextRNNEncoding
from cacnn_tf.networks import cacnn, cacnn_lite
from cacnn_tf.regions import FeatureInterpolation, GatherCentres, Regions
