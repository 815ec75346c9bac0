"""Keeps users' text from being interpreted by a spreadsheet, a file system or a header's parser."""

import re

MAX_FILENAME_BYTES = 120
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")
_NEGATIVE_NUMBER = re.compile(r"-[\d.]+")


def escape_csv_formula(text: str) -> str:
    """Prefix an apostrophe to `text` if a spreadsheet would evaluate it as a formula."""
    is_formula = text.startswith(_FORMULA_PREFIXES) and not _NEGATIVE_NUMBER.fullmatch(text)
    return "'" + text if is_formula else text


def truncate_utf8(text: str, max_bytes: int) -> str:
    """Return the longest prefix of `text` that takes at most `max_bytes` in UTF-8."""
    return text.encode(errors="backslashreplace")[:max_bytes].decode(errors="ignore")


def sanitize_filename(text: str) -> str:
    """Return `text` in a form that is safe as one component of a path, or one token of a file header."""
    return truncate_utf8(re.sub(r"[^\w.-]+|^\.", "_", text), MAX_FILENAME_BYTES)
