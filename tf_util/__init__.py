"""Keras layers and tensor operations for point clouds, and the functions of the TF1 reference's `tf_util`.

Shape legend, for the whole project:
    B  clouds per batch         N  points per cloud         M  rows: all points of a batch, B * N
    K  input channels           C  output channels          S  classes
    R  region centers           Q  query points             k  neighbors per center or query

Class names, constructor parameters, attributes that hold sublayers and the order of `add_weight` calls are stored
in `.keras` files. Renaming one changes the file format.
"""

from tf_util.ball_query import BallQuery, query_ball_point
from tf_util.batch_norm import BatchNorm, BatchNormDecaySchedule, scheduled_bn_decay, set_bn_decay
from tf_util.dropout_layer import Dropout
from tf_util.feature_propagation import FeaturePropagation
from tf_util.functions import (
    avg_pool2d,
    avg_pool3d,
    batch_norm_for_conv1d,
    batch_norm_for_conv2d,
    batch_norm_for_conv3d,
    batch_norm_for_fc,
    batch_norm_template,
    conv1d,
    conv2d,
    conv2d_transpose,
    conv3d,
    dropout,
    fully_connected,
    max_pool2d,
    max_pool3d,
)
from tf_util.gather import GatherPoints, gather_points
from tf_util.interpolation import Interpolate, InterpolationWeights, interpolate, interpolation_weights
from tf_util.linear_blocks import Conv1D, Conv2D, Conv2DTranspose, Conv3D, FullyConnected, set_weight_decay
from tf_util.modes import mode
from tf_util.neighbors import NearestNeighbors, nearest_neighbours
from tf_util.pointnet2_modules import pointnet_fp_module, pointnet_sa_module, pointnet_sa_module_msg, sample_and_group
from tf_util.pointwise import PointConv, PointConvAndMax, PointConvMax
from tf_util.pooling import AvgPool2D, AvgPool3D, MaxPool2D, MaxPool3D
from tf_util.sampling import FarthestPointSampling, farthest_point_sample
from tf_util.scopes import layer_name, nested_layers, scoped_weights, variable_scope
from tf_util.set_abstraction import GlobalSetAbstraction, MultiScaleSetAbstraction, SetAbstraction
from tf_util.shared_mlp import Join, point_conv, point_conv_and_max, point_conv_max
from tf_util.transform import (
    ApplyTransform,
    OrthogonalityRegularizer,
    TransformMatrix,
    orthogonality_penalties,
    transform_net,
)
