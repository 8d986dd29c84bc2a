"""Records over a socket, as length-prefixed msgpack. Only registered classes are ever built: there is no pickle."""

import contextlib
import select
import socket
import struct
import threading
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import msgpack
import numpy as np

MAX_MESSAGE_BYTES = 2**32 - 1
# A node that vanishes closes nothing. This way its peers notice within a minute.
_KEEP_ALIVE = {"TCP_KEEPIDLE": 20, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 4}
_LENGTH = struct.Struct("<I")
_KIND = "@"
_records: dict[str, type] = {}

T = TypeVar("T")


def record(cls: type[T]) -> type[T]:
    """Lets a dataclass cross the wire. Lists arrive as tuples."""
    _records[cls.__name__] = cls
    return cls


def encode(message: object, on_record: Callable[[object], None] = lambda _: None) -> bytes:
    """`on_record` sees every record in the message, however deep."""

    def flatten(value: Any) -> dict[str, Any]:
        if isinstance(value, np.ndarray):
            return {_KIND: "array", "dtype": value.dtype.str, "shape": value.shape, "data": value.tobytes()}
        on_record(value)
        return {_KIND: type(value).__name__, **vars(value)}

    body: bytes = msgpack.packb(message, default=flatten, unicode_errors="surrogateescape")
    return _LENGTH.pack(len(body)) + body


class Channel:
    """One thread receives; any may send. `stand_ins` replace the records that arrive, by the name of their class."""

    def __init__(self, connection: socket.socket, stand_ins: Mapping[str, Callable[[Any], Any]] | None = None) -> None:
        if connection.family != socket.AF_UNIX:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for name, value in _KEEP_ALIVE.items():
                if hasattr(socket, name):
                    connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        connection.settimeout(None)
        self.socket, self._stand_ins = connection, stand_ins or {}
        self._sending = threading.Lock()

    def send(self, message: object) -> None:
        self.send_within(encode(message), None)

    def send_within(self, data: bytes, timeout: float | None) -> None:
        """Raises TimeoutError if the peer reads nothing for that long. The socket's own timeout would hit receives."""
        left = memoryview(data)
        if not self._sending.acquire(timeout=-1 if timeout is None else timeout):
            raise TimeoutError
        try:
            while left:
                try:
                    left = left[self.socket.send(left, socket.MSG_DONTWAIT) :]
                except BlockingIOError:
                    writable = select.poll()
                    writable.register(self.socket, select.POLLOUT)
                    if not writable.poll(None if timeout is None else timeout * 1000):
                        raise TimeoutError from None
        finally:
            self._sending.release()

    def receive(self, limit: int = MAX_MESSAGE_BYTES) -> Any:
        """Raises ConnectionError at the end of the stream, and for bytes that are not a message."""
        (length,) = _LENGTH.unpack(self._read(_LENGTH.size))
        if length > limit:
            raise ConnectionError(f"a message of {length} bytes is over the limit of {limit}")
        body = self._read(length)
        try:
            return msgpack.unpackb(
                body, object_hook=self._rebuild, use_list=False, strict_map_key=False, unicode_errors="surrogateescape"
            )
        except Exception as error:
            raise ConnectionError(f"unreadable message: {error!r}") from error

    def _rebuild(self, values: dict[str, Any]) -> Any:
        kind = values.pop(_KIND, None)
        if kind is None:
            return values
        if kind == "array":
            return np.frombuffer(bytearray(values["data"]), values["dtype"]).reshape(values["shape"])
        built = _records[kind](**values)
        return self._stand_ins[kind](built) if kind in self._stand_ins else built

    def _read(self, size: int) -> bytearray:
        data = bytearray(size)
        left = memoryview(data)
        while left:
            count = self.socket.recv_into(left)
            if not count:
                raise ConnectionError("the connection was closed")
            left = left[count:]
        return data

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)  # wakes threads that are blocked on it
        self.socket.close()
