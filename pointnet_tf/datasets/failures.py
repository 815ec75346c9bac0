"""Reports every unusable file of a dataset at once."""

import contextlib
from collections.abc import Iterator

from pointnet_tf.console import logger
from pointnet_tf.errors import UserError

MAX_MESSAGE_COUNT = 10  # In the error's one line. Further messages are logged.


class CacheWriteError(UserError):
    """The cache cannot be written, which is not the fault of a data file."""


class FailureCollector:
    """Collects the errors of many files."""

    def __init__(self) -> None:
        self._messages: dict[str, None] = {}

    @contextlib.contextmanager
    def collect(self) -> Iterator[None]:
        """Record and suppress a `UserError` of the block."""
        try:
            yield
        except CacheWriteError:
            raise
        except UserError as error:
            self._messages[str(error)] = None

    def raise_errors(self) -> None:
        """Raise one `UserError` for the collected errors, if there are any."""
        messages = list(self._messages)
        if len(messages) == 1:
            raise UserError(messages[0])
        if not messages:
            return
        for message in messages[MAX_MESSAGE_COUNT:]:
            logger.error(message)
        remainder = " | the others are listed above" if len(messages) > MAX_MESSAGE_COUNT else ""
        raise UserError(f"{len(messages)} inputs are unusable: {' | '.join(messages[:MAX_MESSAGE_COUNT])}{remainder}")
