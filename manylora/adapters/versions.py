"""Computes an adapter's version: a digest of what it does, whatever its file's name, format or order of tensors."""

import functools
import hashlib
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import groupby

import numpy as np
import torch
from numpy.typing import NDArray

from manylora.formats.canonical import Adapter, StackedLora
from manylora.storage.identity import File, holding_what_is_read
from manylora.storage.stacks import Stack
from manylora.storage.tensors import LazyTensor

_BUFFER_BYTES = 4 << 20
_PIECES_AHEAD = 2

_Data = bytes | memoryview


def digest_of(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def version_of(adapter: Adapter) -> str:
    """Digests every tensor of the adapter. Holds their files, so that only these bytes can be read again."""
    changes, tensors, digest = adapter.changes, list[LazyTensor | StackedLora](), hashlib.sha256()

    def outline(value: object) -> object:
        if isinstance(value, LazyTensor):
            tensors.append(value)
            return value.dtype, value.shape
        if isinstance(value, tuple):
            return [outline(each) for each in value]
        return [outline(each) for each in vars(value).values()] if hasattr(value, "__dict__") else value

    def outlines(change: object) -> list[object]:
        """A stack counts as its experts' LoRAs, so that the layout of the file makes no difference."""
        if not isinstance(change, StackedLora):
            return [outline(change)]
        tensors.append(change)
        term = [*((factor.first.dtype, factor.first.shape) for factor in (change.a, change.b)), change.scale]
        return [[list(change.module_of(expert)), [term], None] for expert in _experts(change)]

    kinds = ((*changes.loras, *changes.stacks), changes.offsets, changes.replacements, changes.bottlenecks)
    by_module = [sorted(kind, key=lambda change: repr(next(iter(vars(change).values())))) for kind in kinds]
    shape: list[object] = [[each for change in kind for each in outlines(change)] for kind in by_module]
    shape += [outline(changes.rows), changes.vocab_size]
    with holding_what_is_read():
        if changes.stacks:
            _update_beside(digest.update, _with_stacks(tensors))
        else:
            for data in _values([each for each in tensors if isinstance(each, LazyTensor)]):
                digest.update(data)
    for _, contents in sorted(adapter.tokenizer.contents.items()) if adapter.tokenizer else ():
        digest.update(contents)
    if adapter.end_tokens:  # only then, so that the versions that earlier releases gave stay the same
        digest.update(repr(adapter.end_tokens).encode())
    return digest_of(shape, adapter.chat_template, digest.digest())


def _experts(stack: StackedLora) -> list[int]:
    """Returns the experts in the order of their modules' names."""
    return sorted(range(len(stack.a.offsets)), key=str)


def _update_beside(update: Callable[[_Data], None], pieces: Iterator[Sequence[_Data]]) -> None:
    """Hashes on a second thread while this one reads ahead. For an adapter on experts, each is half of the work."""

    def update_with(piece: Sequence[_Data]) -> None:
        for data in piece:
            update(data)

    with ThreadPoolExecutor(1, "manylora-digest") as hasher:
        pending = deque[Future[None]]()
        for piece in pieces:
            pending.append(hasher.submit(update_with, piece))
            if len(pending) > _PIECES_AHEAD:
                pending.popleft().result()
        for each in pending:
            each.result()


def _with_stacks(tensors: list[LazyTensor | StackedLora]) -> Iterator[Sequence[_Data]]:
    """Yields the tensors' bytes, and for a stack those of each expert's A and B."""

    @functools.lru_cache(2)  # gate and up may have one A
    def read(stack: Stack) -> NDArray[np.uint8]:
        return stack.read().flatten(1).contiguous().view(torch.uint8).numpy()

    for _, run in groupby(tensors, type):
        alike = list(run)
        yield from ([bytes(data)] for data in _values([each for each in alike if isinstance(each, LazyTensor)]))
        for stack in (each for each in alike if isinstance(each, StackedLora)):
            factors = read(stack.a), read(stack.b)
            yield [factor[expert].data for expert in _experts(stack) for factor in factors]


def _values(tensors: list[LazyTensor]) -> Iterator[memoryview]:
    """Yields the tensors' bytes, row-major. Small contiguous tensors of one file are read together, for speed."""
    if not tensors:
        return
    buffer, used = memoryview(bytearray(_BUFFER_BYTES)), 0
    file: File | None = None
    reads: list[tuple[memoryview, int]] = []
    for tensor in tensors:
        size, rows = math.prod(tensor.shape) * tensor.itemsize, range(tensor.shape[0])
        is_plain = not tensor.runs and tensor.strides == (*tensor.shape[1:], 1) and size <= _BUFFER_BYTES
        if file and (not is_plain or tensor.source is not file or used + size > _BUFFER_BYTES):
            file.read_into(reads)
            yield buffer[:used]
            file, reads, used = None, [], 0
        if is_plain and isinstance(tensor.source, File):
            reads.append((buffer[used : used + size], tensor.offset))
            file, used = tensor.source, used + size
            continue
        band = max(1, _BUFFER_BYTES * len(rows) // size)
        for first in rows[::band]:
            yield tensor.read(rows[first : first + band]).flatten().clone().view(torch.uint8).numpy().data
    if file:
        file.read_into(reads)
        yield buffer[:used]
