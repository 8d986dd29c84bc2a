"""Reads a job's input, JSON Lines or a .npy array of token ids, one request at a time. A job reads it twice."""

import hashlib
import io
import itertools
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from manylora.errors import ManyLoraError, show
from manylora.storage.files import reading

MAX_LINE_CHARACTERS = 64 << 20
_BLANK = " \t\n\0\x1a\xa0\ufeff"  # with the byte order mark, which concatenated files have in the middle


@dataclass(frozen=True)
class Entry:
    position: int  # among the requests, from 0
    line: int | None  # from 1, as in an editor; None for a row of an array
    values: dict[str, Any]
    fault: str | None = None  # why the line could not be read

    @property
    def place(self) -> str:
        return f"row {self.position}" if self.line is None else f"line {self.line}"


class Input:
    def __init__(self, path: Path, file: io.FileIO, pad_id: int | None) -> None:
        self.path, self._file, self._pad_id = path, file, pad_id
        self._version = self._current_version()
        start = file.read(len(np.lib.format.MAGIC_PREFIX))
        self._encoding = json.detect_encoding(start)
        self._is_array = start == np.lib.format.MAGIC_PREFIX or path.suffix == ".npy"
        if pad_id is not None and not self._is_array:
            raise ManyLoraError(f"--pad-id is for a .npy array, but {path} holds text; leave it out")

    def digest(self) -> str:
        with reading(self.path):
            self._file.seek(0)
            return hashlib.file_digest(self._file, "sha256").hexdigest()

    def __iter__(self) -> Iterator[Entry]:
        with reading(self.path):
            for entry in itertools.chain(self._rows() if self._is_array else self._lines(), [None]):
                if self._current_version() != self._version:
                    raise ManyLoraError(f"{self.path} has changed since the job began; finish writing it first")
                if entry:
                    yield entry

    def _current_version(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns

    def _lines(self) -> Iterator[Entry]:
        os.lseek(self._file.fileno(), 0, os.SEEK_SET)
        raw, positions = io.FileIO(self._file.fileno(), closefd=False), itertools.count()
        with io.TextIOWrapper(io.BufferedReader(raw), self._encoding, errors="surrogateescape") as text:
            try:
                for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_CHARACTERS), ""), 1):
                    if len(line) == MAX_LINE_CHARACTERS and line[-1] != "\n":
                        while line and line[-1] != "\n":
                            line = text.readline(MAX_LINE_CHARACTERS)
                        yield Entry(next(positions), number, {}, f"it has over {MAX_LINE_CHARACTERS:,} characters")
                    elif number == 1 and line.strip(_BLANK) == "[":
                        raise ManyLoraError(
                            f"{self.path} is one JSON array; expected an object on each line, as `jq -c '.[]'` gives"
                        )
                    elif line := line.strip(_BLANK):
                        yield Entry(next(positions), number, *_parse(line))
            except UnicodeError as error:
                raise ManyLoraError(f"{self.path} is not text ({error}); expected JSON Lines or .npy") from None

    def _rows(self) -> Iterator[Entry]:
        try:
            array = np.lib.format.open_memmap(self.path, "r")
        except Exception as error:  # numpy lets through whatever parsing the header raises
            raise ManyLoraError(f"{self.path} is not a plain .npy array ({error}); save one with np.save") from None
        if array.dtype.kind not in "iu" or array.ndim not in (1, 2) or not array.shape[-1]:
            raise ManyLoraError(
                f"{self.path} holds {array.dtype} in shape {list(array.shape)}; expected integers in [prompts, tokens]"
            )
        for position, row in enumerate(np.atleast_2d(array)):
            if self._pad_id is not None:  # strip only the ends: inside a prompt, the pad id is a real token
                kept = np.flatnonzero(row != self._pad_id)
                row = row[kept[0] : kept[-1] + 1] if kept.size else row[:0]
            yield Entry(position, None, {"prompt": row.tolist()})


def _parse(line: str) -> tuple[dict[str, Any], str | None]:
    try:
        line.encode()
        values = json.loads(line)
    except UnicodeEncodeError as error:
        return {}, f"character {error.start + 1} is not UTF-8; save the file in that encoding"
    except json.JSONDecodeError as error:
        return {}, f"it is not valid JSON ({error.msg} at character {error.pos + 1}); expected one object on each line"
    except (ValueError, RecursionError):
        return {}, "it is nested too deeply, or holds a number of thousands of digits"
    return (values, None) if isinstance(values, dict) else ({}, f"it holds {show(values)}; expected a JSON object")


@contextmanager
def open_input(path: Path, pad_id: int | None) -> Iterator[Input]:
    with reading(path):
        if path.exists() and not path.is_file():
            raise ManyLoraError(f"the input {path} is not a plain file, which a job needs so that it can resume")
        file = path.open("rb", buffering=0)
    with file:
        yield Input(path, file, pad_id)
