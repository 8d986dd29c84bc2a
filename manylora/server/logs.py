"""A line per event, as text or JSON. Values are always quoted, so that no client can write a line of its own."""

import contextlib
import json
import logging
import sys
import warnings
from collections.abc import Iterator
from datetime import UTC, datetime

logger = logging.getLogger("manylora.server")
_END_CHARACTERS = 2000  # what is kept of each end of a long text


def log(message: str, level: int = logging.INFO, **fields: object) -> None:
    logger.log(level, message, extra={"fields": {name: _shortened(value) for name, value in fields.items()}})


def _shortened(value: object) -> object:
    if isinstance(value, str) and len(value) > 2 * _END_CHARACTERS:
        return f"{value[:_END_CHARACTERS]}...{value[-_END_CHARACTERS:]}"
    return value


class _Lines(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        level, message = record.levelname.lower(), record.getMessage()
        fields = {name: value for name, value in getattr(record, "fields", {}).items() if value is not None}
        if record.exc_info:
            fields["traceback"] = self.formatException(record.exc_info)
        if self._as_json:
            return json.dumps({"time": time, "level": level, "message": message, **fields})
        pairs = (f"{name}={json.dumps(value)}" for name, value in fields.items())
        return " ".join((time, level, message if message.isprintable() else json.dumps(message), *pairs))


@contextlib.contextmanager
def logging_to_stderr(*, as_json: bool) -> Iterator[None]:
    """Warnings go there too."""
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Lines(as_json))
    with warnings.catch_warnings(), contextlib.ExitStack() as undo:
        warnings.showwarning = lambda message, *_, **__: log(str(message), logging.WARNING)
        for name, level in (("manylora", logging.INFO), ("uvicorn", logging.WARNING)):
            each = logging.getLogger(name)
            undo.callback(each.setLevel, each.level)
            undo.callback(each.removeHandler, handler)
            each.setLevel(level)
            each.addHandler(handler)
        yield
