"""Text files, and lists of names."""

import os
from collections.abc import Sequence
from pathlib import Path

from pointnet_tf.errors import UserError


def read_text(path: Path) -> str:
    """Return the contents of a UTF-8 file, with universal newlines and without a byte order mark."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        line_number = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(
            f"{path}, line {line_number}: not UTF-8 text, but binary, UTF-16 or a legacy code page; check its suffix, "
            "or save it as UTF-8"
        ) from None
    if "\0" in text[:200]:
        raise UserError(f"{path} is not UTF-8 text, but binary or UTF-16; check its suffix, or save it as UTF-8")
    return text


def read_names(path: Path) -> list[str]:
    """Return the stripped, nonempty lines of a list file."""
    return [name for line in read_text(path).split("\n") if (name := line.strip())]


def resolve_names(names: Sequence[str]) -> list[str]:
    """Return `names`, or the lines of a list file if their only entry is its path."""
    if len(names) == 1:
        path = Path(os.path.expanduser(names[0]))
        if path.suffix.lower() == ".txt" or path.is_file():
            return read_names(path)
    return [name.strip() for name in names]
