"""Names for the labels that are numbers, from class_names.txt or the `class_names` argument."""

import re
from collections.abc import Sequence
from pathlib import Path

from pointnet_tf.card import ModelCard
from pointnet_tf.datasets.labels import normalize_name
from pointnet_tf.errors import UserError, format_names
from pointnet_tf.io.text import read_names

NAMES_FILE_NAMES = ("class_names.txt", "shape_names.txt")

_LABEL_FIRST = re.compile(r'"?(?P<label>-?\d+)"?[\s,;:=]+(?P<name>\S.*)')
_NAME_FIRST = re.compile(r'(?P<name>\S.*?) *[\t,;:=]\s*"?(?P<label>-?\d+)"?')
_HEADER_WORD = re.compile(r"(class(es)?|labels?|names?|categor(y|ies)|legend)")
_HEADER_FILLER = re.compile(r"(ids?|index|idx|values?|codes?|numbers?|description|list|of|the|our|my)")
_ABSENCE_NAME = re.compile(r"(un|no\b|not\b|none|ignore|void|missing).*", re.IGNORECASE)
_REMEDY = "put each name's label before it, as in `2 ground`"


def find_names_file(directory: Path) -> Path | None:
    """Return the file in `directory` that names the labels, if there is one."""
    return next((path for name in NAMES_FILE_NAMES if (path := directory / name).is_file()), None)


def read_class_names(path: Path) -> list[str]:
    """Return the lines of a names file, without comments, a header, and a spreadsheet's empty cells."""
    lines = [stripped for line in read_names(path) if (stripped := line.strip(",;\t ")) and not line.startswith("#")]
    while lines and (_is_header(lines[0]) or _is_title_above_pairs(lines)):
        del lines[0]
    if not lines:
        raise UserError(f"{path} has no class names; write one per line, or delete it")
    return lines


def _split_words(line: str) -> list[str]:
    return re.findall(r"[^\W_]+", line.lower())


def _is_header(line: str) -> bool:
    words = [word for word in _split_words(line) if not _HEADER_FILLER.fullmatch(word)]
    return line.endswith(":") or (bool(words) and all(map(_HEADER_WORD.fullmatch, words)))


def _is_title_above_pairs(lines: Sequence[str]) -> bool:
    """Return whether one or two lines without a label precede lines that have different names and labels."""
    for title_count in (1, 2):
        pairs = _parse_pairs(lines[title_count:])
        if pairs and len(set(pairs.values())) > 1 and not _parse_pairs(lines[:1]):
            return True
    return False


def _unquote(text: str) -> str:
    return normalize_name(text[1:-1] if len(text) > 2 and text[0] == text[-1] == '"' else text)


def _parse_pairs(lines: Sequence[str]) -> dict[int, str] | None:
    """Return the names by label if every line has a label of its own, before or after its name."""
    for pattern in (_LABEL_FIRST, _NAME_FIRST):
        matches = [match for line in lines if (match := pattern.fullmatch(line))]
        if lines and len(matches) == len(lines):
            return {int(match["label"]): _unquote(match["name"]) for match in matches}
    return None


def name_labels(
    lines: Sequence[str], labels: Sequence[int], path: Path | None, model_card: ModelCard | None = None
) -> dict[int, str]:
    """Return the name of each label that `lines` names.

    Args:
        lines: Pairs such as `2 ground`, or bare names in ascending order of their labels.
        labels: Those that occur in the data, in ascending order, including the negative ones that mark absence.
        path: The file of `lines`, or None if they are the `class_names` argument.
        model_card: If `lines` are its class names, they have its labels, even if the data has only some of those.
    """
    source = path or "class_names"
    present_labels = [label for label in labels if label >= 0]
    names = [_unquote(line) for line in lines]
    if pairs := _parse_pairs(lines):
        has_distinct_names = len(set(pairs.values())) > 1 or len(pairs) == 1
        is_complete = pairs.keys() >= set(present_labels) and has_distinct_names
        if is_complete or len(lines) != len(present_labels):
            return pairs
        if path:
            raise UserError(
                f"{source}: the numbers that start its lines do not match the labels {format_names(labels, 20)}; "
                "if they are part of the names, put each name's label before it, as in `0 1 storey house`"
            )
    elif path and sum(bool(_parse_pairs([line])) for line in lines) > max(len(lines) / 2, 1):
        line = next(line for line in lines if not _parse_pairs([line]))
        raise UserError(f"{source}: the line {line!r} has no label, unlike the others; {_REMEDY}")

    model_names = dict(zip(model_card.label_values or (), model_card.class_names, strict=False)) if model_card else {}
    if names == list(model_names.values()) and model_names.keys() >= set(present_labels):
        return model_names
    if len(names) == len(present_labels):
        return dict(zip(present_labels, names, strict=True))
    if len(names) == len(labels) and _ABSENCE_NAME.fullmatch(names[0]):
        return dict(zip(labels, names, strict=True))
    may_have_title = len(names) == len(present_labels) + 1 and any(map(_HEADER_WORD.fullmatch, _split_words(names[0])))
    is_ambiguous = len(names) == len(labels) or (path and may_have_title)
    if not is_ambiguous and present_labels[0] == 0 and present_labels[-1] < len(names):
        return dict(enumerate(names))
    raise UserError(f"{source}: {len(names)} class names do not fit the labels {format_names(labels, 20)}; {_REMEDY}")
