"""The value of full brightness, for colors whose type does not state it."""

COLOR_DEPTHS = (1.0, 255.0, 65535.0)
COLOR_TOLERANCE = 1.5  # Colors may exceed their depth by this factor, as after resampling.


def infer_color_range(brightness: float, is_float: bool) -> float:
    """Return the smallest usual color depth that contains `brightness`. Integers have at least 8 bits."""
    depths = COLOR_DEPTHS if is_float else COLOR_DEPTHS[1:]
    return next((depth for depth in depths if brightness <= COLOR_TOLERANCE * depth), depths[-1])
