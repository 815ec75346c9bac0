"""Inference without TensorFlow: backends, batching, evaluation, results and their output files."""
