"""SavedModel, ONNX and LiteRT exports. Only `registry` and `files` can be imported without TensorFlow."""
