"""Reading and writing point-cloud files. Nothing here imports TensorFlow."""
