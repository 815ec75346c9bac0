"""The dataset layouts. Each is a function `(directory, request)` that returns None for another layout's directory."""
