"""Every network, the registry, `.keras` files and the Keras backend. Importing it registers all layers with Keras."""

import keras

import cacnn_tf
from pointnet_tf.errors import UserError
from pointnet_tf.networks import end_points

if keras.backend.backend() != "tensorflow":
    raise UserError(f"Keras was imported with the {keras.backend.backend()} backend; set KERAS_BACKEND=tensorflow")
