"""Each task's preprocessor, decoding and streaming metric."""
