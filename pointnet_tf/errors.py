"""The exceptions that end a command with a one-line message."""

import importlib
from collections.abc import Iterable
from types import ModuleType

MAX_SUMMARY_LENGTH = 200


class UserError(ValueError):
    """Invalid input. The message is one line that names the file, the cause and the remedy."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped the command.

    Args:
        message: What was saved before stopping, if anything.
        signal_number: The signal that was received.
    """

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number = signal_number


def import_extra(module_name: str, extra_name: str) -> ModuleType:
    """Import `module_name`, or raise `UserError` naming the distribution extra `extra_name` that installs it."""
    try:
        return importlib.import_module(module_name)
    except ImportError as error:
        raise UserError(f"{module_name} is not installed; run: pip install 'pointnet-tf[{extra_name}]'") from error


def summarize_error(error: BaseException) -> str:
    """Return the first line of a library's exception, truncated to fit inside a one-line message."""
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return lines[0][:MAX_SUMMARY_LENGTH]


def format_names(names: Iterable[object], max_count: int = 6) -> str:
    """Join the first `max_count` of `names` with commas, and count the remainder."""
    texts = [str(name) for name in names]
    joined = ", ".join(texts[:max_count])
    if len(texts) > max_count:
        return f"{joined} and {len(texts) - max_count} more"
    return joined
