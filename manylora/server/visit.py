"""One request as its handler sees it, and the JSON that it answers with."""

import asyncio
import json
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic_core import PydanticSerializationError, to_json
from starlette.responses import Response

from manylora.errors import ManyLoraError
from manylora.server.tenants import STRANGER, Account

_LARGE_BODY_BYTES = 1 << 18


@dataclass(eq=False)
class Visit:
    """Its handler finds this in `request.state.visit`, and adds what it learns."""

    id: str
    account: Account = STRANGER
    arrived: float = field(default_factory=time.monotonic)
    body: bytes = b""
    body_bytes: int = 0  # once it has been parsed
    status: int | None = None  # once the response has begun
    is_answered: bool = False
    labels: set[str] = field(default_factory=set)  # its adapters, for the metrics
    fields: dict[str, object] = field(default_factory=dict)  # for the log
    task: asyncio.Future[None] | None = None  # that answers it
    abortion: ManyLoraError | None = None

    @property
    def is_large(self) -> bool:
        return len(self.body) > _LARGE_BODY_BYTES

    def json(self) -> Any:
        try:
            return json.loads(self.body)  # from bytes, which takes care of a byte order mark
        except RecursionError:
            raise ManyLoraError("the body is nested too deeply") from None
        except ValueError as error:
            raise ManyLoraError(f"the body is not valid JSON: {error}") from None

    def abort(self, error: ManyLoraError) -> None:
        """Stops its work, and answers with this error."""
        if self.task and not self.is_answered and not self.abortion:
            self.abortion = error
            self.task.cancel()


def as_json(value: object) -> bytes:
    try:
        return to_json(value, ensure_ascii=True)
    except PydanticSerializationError:  # half a surrogate pair, which only the slower encoder can escape
        return json.dumps(value, separators=(",", ":")).encode()


def json_parts(envelope: Mapping[str, object], name: str, items: Iterable[object]) -> Iterator[bytes]:
    """A JSON object with one more field, a list. Its items are made and encoded one at a time."""
    yield as_json({**envelope, name: []}).removesuffix(b"]}")
    for index, item in enumerate(items):
        yield b"," + as_json(item) if index else as_json(item)
    yield b"]}"


def json_response(value: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(as_json(value), status, headers, "application/json")


def event(value: object) -> bytes:
    return b"data: " + as_json(value) + b"\n\n"
