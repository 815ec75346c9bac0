"""What all plots share: a figure that needs no display, and a font for users' text."""

import contextlib
import functools
import importlib.util
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pointnet_tf.io.atomic_write import write_atomically

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from matplotlib.ft2font import FT2Font

_DOTS_PER_INCH = 120
# Users' names are text, never formulas, whatever their matplotlibrc says.
_STYLE: dict[Any, Any] = {"text.parse_math": False, "text.usetex": False, "font.family": "DejaVu Sans", "font.size": 9}


@contextlib.contextmanager
def create_figure(path: Path, width: float, height: float) -> Iterator[Figure]:
    """Yield a Matplotlib figure of `width` by `height` inches, and write it to `path` if the block succeeds."""
    import matplotlib  # Its import takes half a second, and most commands plot nothing.
    from matplotlib.figure import Figure

    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):
        figure = Figure((width, height), _DOTS_PER_INCH, layout="constrained")
        yield figure
        with write_atomically(path) as temporary_path:
            figure.savefig(temporary_path)


def find_font_file() -> Path:
    """Return the path of DejaVu Sans, which Matplotlib ships, without importing Matplotlib."""
    spec = importlib.util.find_spec("matplotlib")
    assert spec and spec.origin
    return Path(spec.origin).parent / "mpl-data" / "fonts" / "ttf" / "DejaVuSans.ttf"


def format_label(text: str, max_length: int) -> str:
    """Return the first `max_length` characters of `text`, with a backslash escape for each that has no glyph.

    Escapes keep such names distinct, where the font would show identical boxes. They also cover control characters,
    and the surrogates that represent the bytes of a file name that is not valid UTF-8.
    """
    characters = text[:max_length]
    return "".join(character if _has_glyph(character) else ascii(character)[1:-1] for character in characters)


def _has_glyph(character: str) -> bool:
    return character.isprintable() and (character.isascii() or _load_font().get_char_index(ord(character)) != 0)


@functools.cache
def _load_font() -> FT2Font:
    from matplotlib.ft2font import FT2Font

    return FT2Font(str(find_font_file()))
