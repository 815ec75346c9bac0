"""Recognizes the files of `evaluate` by name and contents, where no manifest lists them.

The reference's dump directories and those of release 0.4.0 have no manifest, and `--output_filelist` may be anywhere.
"""

import re
from pathlib import Path

LOG_FILE_NAME = "log_evaluate.txt"
ERROR_IMAGE_PATTERN = r"\d+_label_.*_pred_.*\.jpg"

_HEAD_BYTE_COUNT = 1 << 16
_LOG_HEAD = rb"Namespace\(.*\)\r?\nModel restored\."
_MATPLOTLIB_PNG_HEAD = rb"(?s)\x89PNG.{,200}Matplotlib"
_FILE_LIST_HEAD = rb"(.*[/\\]|)[^/\\\n]*_pred\.txt\r?\n(\1[^/\\\n]*_pred\.txt\r?\n)*"

# A pattern of file names, the pattern of their first bytes, and the template of a file that accompanies them.
_FORMATS: tuple[tuple[str, bytes, str | None], ...] = (
    (r"log_evaluate\.txt|log\.txt", _LOG_HEAD, None),
    (r"metrics\.json", rb'(?s)\{\r?\n  "(loss|accuracy)": .*\n  "class_accuracy": .*\n  "count": ', None),
    (r"confusion_matrix\.csv", rb"true \\ predicted,", None),
    (r"(confusion_matrix|examples|robustness)\.png", _MATPLOTLIB_PNG_HEAD, None),
    (r"pred_label\.txt", rb"\d+, \d+\r?\n", None),
    (ERROR_IMAGE_PATTERN, rb"\xff\xd8", None),
    (r"robustness\.csv", rb"test,level,accuracy\r?\n", None),
    (r"per_category\.csv", rb"category,count,accuracy,miou\r?\n", None),
    (r"\d+\.log", rb"Total Point: ", None),
    (r"(\d+)_(gt|pred|diff)\.obj", rb"v( \S+){6}\r?\n", r"\1.log"),
    (r"(\d+)\.png", _MATPLOTLIB_PNG_HEAD, r"\1.log"),
    (r"(.+)_pred\.txt", rb"(\S+ ){7}-?\d+\r?\n", r"\1_gt.txt"),
    (r"(.+)_gt\.txt", rb"-?\d+\r?\n", r"\1_pred.txt"),
    (r"(.+)_(gt|pred)\.obj", rb"v( \S+){6}\r?\n", r"\1_pred.txt"),
    (r"(.+)\.png", _MATPLOTLIB_PNG_HEAD, r"\1_pred.obj"),
    (r"boxes\.json", rb'\{\r?\n  "predicted": \[', None),
)


def is_regular_file(path: Path) -> bool:
    """Return whether `path` is a file, and not a link to one."""
    return path.is_file() and not path.is_symlink()


def has_dump_format(path: Path) -> bool:
    """Return whether `path` has the name and the contents of a file that `evaluate` writes."""
    for name_pattern, head_pattern, companion_template in _FORMATS:
        match = re.fullmatch(name_pattern, path.name)
        if not match or (companion_template and not path.with_name(match.expand(companion_template)).is_file()):
            continue
        if re.match(head_pattern, _read_head(path)):
            return True
    return is_prediction_file_list(path)


def is_prediction_file_list(path: Path) -> bool:
    """Return whether every line of `path` names a `_pred.txt` file, all in one directory."""
    head = _read_head(path)
    if len(head) == _HEAD_BYTE_COUNT:
        head = head[: head.rfind(b"\n") + 1]
    return re.fullmatch(_FILE_LIST_HEAD, head) is not None


def _read_head(path: Path) -> bytes:
    if not is_regular_file(path):
        return b""
    with path.open("rb") as file:
        return file.read(_HEAD_BYTE_COUNT)
