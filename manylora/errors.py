"""The errors and warnings that users see, and helpers that quote values in them."""

import reprlib
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar


class ManyLoraError(Exception):
    """The base of every error. Its message says what was found, what was expected and what to do."""


class UnknownAdapterError(ManyLoraError):
    """No adapter has that name."""


class TooLongError(ManyLoraError):
    """A prompt does not fit in the context."""


class ChangedError(ManyLoraError):
    """An adapter's files are changing, so they cannot be read yet."""


class EngineError(ManyLoraError):
    """The engine failed or was closed; the request itself may be sound."""


class StoreError(EngineError):
    """A remote store, or the folder for downloads, failed. The same request may succeed later."""


class NoRoomError(StoreError):
    """The cache of downloads is full of adapters that are in use."""


class ManyLoraWarning(UserWarning):
    """The engine goes on, but perhaps not as the user meant."""


_is_muted = ContextVar("is_muted", default=False)


def is_muted() -> bool:
    """Whether this thread is inside `without_warnings`."""
    return _is_muted.get()


def warn(message: str) -> None:
    if not is_muted():
        warnings.warn(message, ManyLoraWarning, stacklevel=2)


@contextmanager
def without_warnings() -> Iterator[None]:
    """Mutes `warn` on this thread alone. Python's own filters would mute every thread."""
    token = _is_muted.set(True)
    try:
        yield
    finally:
        _is_muted.reset(token)


_short = reprlib.Repr()
_short.maxstring = _short.maxother = 160


def show(value: object) -> str:
    """Returns a user's value as a message quotes it: escaped, and shortened if it is long."""
    try:
        return _short.repr(value)
    except ValueError:  # Python refuses to print huge integers
        return "a huge number"


def some(items: Iterable[object], limit: int = 8) -> str:
    listed = list(items)
    more = f" and {len(listed) - limit} more" if len(listed) > limit else ""
    return ", ".join(map(show, listed[:limit])) + more
