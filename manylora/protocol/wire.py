"""Records over a socket, as length-prefixed msgpack. Only registered classes are ever built: there is no pickle."""

import contextlib
import functools
import select
import socket
import struct
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar, dataclass_transform

import msgpack
import numpy as np

MAX_MESSAGE_BYTES = 2**32 - 1
# A node that vanishes closes nothing. With these, its peers notice within a minute.
_KEEP_ALIVE = {"TCP_KEEPIDLE": 20, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 4}
_LENGTH = struct.Struct("<I")
_READ_BYTES = 1 << 16
_KIND = "@"
_records: dict[str, type] = {}

T = TypeVar("T")
StandIns = Mapping[str, Callable[[Any], Any]]  # by the name of a record's class: what to make of one that arrives


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def record(*, kw_only: bool = False) -> Callable[[type[T]], type[T]]:
    """Makes a frozen dataclass that can cross the wire. Lists arrive as tuples."""

    def register(cls: type[T]) -> type[T]:
        assert cls.__name__ not in _records, "a record crosses the wire under its class's name"
        _records[cls.__name__] = cls
        return dataclass(frozen=True, kw_only=kw_only)(cls)

    return register


def pack(message: object, on_record: Callable[[object], None] = lambda _: None) -> bytes:
    """A message as bytes. `on_record` sees every record in it, however deep."""

    def flatten(value: Any) -> dict[str, Any]:
        if isinstance(value, np.ndarray):
            return {_KIND: "array", "dtype": value.dtype.str, "shape": value.shape, "data": value.tobytes()}
        on_record(value)
        return {_KIND: type(value).__name__, **vars(value)}

    body: bytes = msgpack.packb(message, default=flatten, unicode_errors="surrogatepass")
    return body


def unpack(body: bytes | bytearray, stand_ins: StandIns) -> Any:
    """The reverse of `pack`."""

    def rebuild(values: dict[str, Any]) -> Any:
        kind = values.pop(_KIND, None)
        if kind is None:
            return values
        if kind == "array":
            return np.ndarray(values["shape"], _plain_type(values["dtype"]), bytearray(values["data"]))
        built = _records[kind](**values)
        return stand_ins[kind](built) if kind in stand_ins else built

    return msgpack.unpackb(
        body, object_hook=rebuild, use_list=False, strict_map_key=False, unicode_errors="surrogatepass"
    )


@functools.lru_cache(16)
def _plain_type(name: str) -> np.dtype[Any]:
    if (dtype := np.dtype(name)).kind not in "biuf":  # an array of objects would be read as pointers
        raise TypeError(f"an array of {dtype}")
    return dtype


def encode(message: object, on_record: Callable[[object], None] = lambda _: None) -> bytes:
    """A packed message behind its length, as a Channel sends it."""
    body = pack(message, on_record)
    return _LENGTH.pack(len(body)) + body


class Channel:
    """Messages over a socket. One thread receives; any may send."""

    def __init__(self, connection: socket.socket, stand_ins: StandIns | None = None) -> None:
        if connection.family != socket.AF_UNIX:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for name, value in _KEEP_ALIVE.items():
                if hasattr(socket, name):
                    connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        connection.settimeout(None)
        self.socket = connection
        self._stand_ins = stand_ins or {}
        self._sending = threading.Lock()
        self._unread = bytearray()

    def give_up_after(self, seconds: int) -> None:
        """Makes a TCP connection fail once the peer's machine has been silent for this long, also amid a send."""
        for name, value in (
            (socket.TCP_KEEPIDLE, 1),
            (socket.TCP_KEEPINTVL, 1),
            (socket.TCP_USER_TIMEOUT, 1000 * seconds),
        ):
            self.socket.setsockopt(socket.IPPROTO_TCP, name, value)

    def send(self, message: object) -> None:
        self.send_within(encode(message), None)

    def send_within(self, data: bytes, timeout: float | None) -> None:
        """Sends an encoded message. Raises TimeoutError if the peer reads nothing for `timeout` seconds."""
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
        return self._unpack(self._read(length))

    def is_readable(self, timeout: float) -> bool:
        readable = select.poll()
        readable.register(self.socket, select.POLLIN)
        return bool(readable.poll(timeout * 1000))

    def receive_available(self) -> list[Any]:
        """Reads a readable socket once, and returns the messages that are now whole. Not to be mixed with `receive`."""
        if not (data := self.socket.recv(_READ_BYTES)):
            raise ConnectionError("the connection was closed")
        self._unread += data
        messages = []
        while len(self._unread) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(self._unread)[0]
            if len(self._unread) < end:
                break
            messages.append(self._unpack(self._unread[_LENGTH.size : end]))
            del self._unread[:end]
        return messages

    def _unpack(self, body: bytearray) -> Any:
        try:
            return unpack(body, self._stand_ins)
        except Exception as error:
            raise ConnectionError(f"unreadable message: {error!r}") from error

    def send_socket(self, connection: socket.socket) -> None:
        """Hands a socket over to the peer, which must be on this machine and expect it, and closes it here."""
        with connection, self._sending:
            socket.send_fds(self.socket, [b"s"], [connection.fileno()])

    def receive_socket(self) -> socket.socket:
        _, descriptors, _, _ = socket.recv_fds(self.socket, 1, 1)
        if not descriptors:
            raise ConnectionError("a socket was expected, and none came; is `ulimit -n` too low?")
        connection = socket.socket(fileno=descriptors[0])
        connection.set_inheritable(False)
        return connection

    def _read(self, size: int) -> bytearray:
        data = bytearray(size)
        left = memoryview(data)
        while left:
            count = self.socket.recv_into(left)
            if not count:
                raise ConnectionError("the connection was closed")
            left = left[count:]
        return data

    def shut_down(self) -> None:
        """Ends the stream in both directions, which wakes the threads that are blocked on it. It takes no lock."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.shut_down()
        self.socket.close()
