"""One module per command. Each imports TensorFlow only if its model needs it."""
