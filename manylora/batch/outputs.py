"""Writes a job's results, and the job file beside them, which records the job that they belong to."""

import fcntl
import json
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from manylora.errors import ManyLoraError, show
from manylora.storage.files import read_json

JOB_FORMAT = 1
CHECKPOINT_OF = "the checkpoint of"  # starts the names of entries that earlier job files of this format lack
_SYNC_SECONDS = 5
_START_AFRESH = "choose another output, or pass --overwrite to start afresh"


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ManyLoraError(f"cannot write {path}: {error.strerror or error}") from None


class Output:
    """The results file and its job file. Neither is changed until `begin` is called."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.path, self._file, self._job_file = path, file, path.with_name(f"{path.name}.job")
        self._kept_bytes, self._synced = 0, time.monotonic()

    def earlier_results(self, job: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
        """Yields an earlier run's results, which `begin` then keeps. Drops a last line that a kill cut short."""
        if not os.fstat(self._file.fileno()).st_size:
            return
        self._require_same(job)
        with _writing(self.path), open(self._file.fileno(), "rb", closefd=False) as lines:
            lines.seek(0)
            for number, line in enumerate(lines, 1):
                if not line.endswith(b"\n"):
                    return
                try:
                    result = json.loads(line)
                except (ValueError, RecursionError):
                    result = None
                if not isinstance(result, dict):
                    raise self.out_of_step(number)
                self._kept_bytes += len(line)
                yield result

    def out_of_step(self, number: int) -> ManyLoraError:
        return ManyLoraError(
            f"line {number} of {self.path} is not the result that this job wrote there; "
            f"delete the lines from there on, or {_START_AFRESH}"
        )

    def _require_same(self, job: Mapping[str, Any]) -> None:
        if not self._job_file.exists():
            raise ManyLoraError(
                f"{self.path} is not empty, and there is no {self._job_file.name} to say which job wrote it; "
                + _START_AFRESH
            )
        stored = read_json(self._job_file)
        if stored.integer("format") > JOB_FORMAT:
            raise stored.refuse("format", f"this release reads up to {JOB_FORMAT}; upgrade, or {_START_AFRESH}")
        before, now = stored.section("job").values, json.loads(json.dumps(job))
        for name in (*now, *before):
            if before.get(name) != now.get(name) and (name in before or not name.startswith(CHECKPOINT_OF)):
                raise ManyLoraError(
                    f"{self.path} holds the results of a different job: {name} was {show(before.get(name))}, and is "
                    f"now {show(now.get(name))}; {_START_AFRESH}"
                )

    def begin(self, job: Mapping[str, Any]) -> None:
        """Cuts the results to those kept, then writes the job file, so a kill never pairs them with another job's."""
        with _writing(self.path):
            self._file.truncate(self._kept_bytes)
            os.fsync(self._file.fileno())
        if not self._kept_bytes:
            with _writing(self._job_file), self._job_file.open("w") as file:
                print(json.dumps({"format": JOB_FORMAT, "job": job}, indent=2), file=file, flush=True)
                os.fsync(file.fileno())

    def append(self, result: Mapping[str, Any]) -> None:
        line = memoryview(json.dumps(result).encode() + b"\n")
        with _writing(self.path):
            while line:
                line = line[self._file.write(line) :]
            if time.monotonic() > self._synced + _SYNC_SECONDS:
                os.fsync(self._file.fileno())
                self._synced = time.monotonic()


@contextmanager
def open_output(path: Path, source: Path) -> Iterator[Output]:
    with _writing(path):
        is_new = not path.exists()
        if not is_new and not path.is_file():
            raise ManyLoraError(f"the output {path} is not a plain file, which a job needs so that it can resume")
        output_files = (path, path.with_name(f"{path.name}.job"))
        if any(each.exists() and each.samefile(source) for each in output_files):
            raise ManyLoraError(f"the output {path} would overwrite the input; choose another")
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("ab+", buffering=0)
    with file:
        with suppress(OSError):  # some network file systems have no locks
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ManyLoraError(f"another job is writing {path}; wait for it, or choose another output") from None
        try:
            yield Output(path, file)
        except BaseException:
            if is_new and not os.fstat(file.fileno()).st_size:
                path.unlink(missing_ok=True)
            raise
        with _writing(path):
            os.fsync(file.fileno())
