"""A batch job: what makes it the same job, where it left off, and keeping the engine fed with the rest."""

import itertools
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from manylora.batch.dialects import OpenAi, Record, dialect_of
from manylora.batch.identity import fingerprint
from manylora.batch.inputs import Entry, Input
from manylora.batch.outputs import Output
from manylora.batch.versions import Versions, unreadable
from manylora.errors import EngineError, ManyLoraError, NoRoomError
from manylora.frontend.call import Call
from manylora.frontend.engine import Engine
from manylora.frontend.requests import Generation, Request

_SUBMITTED = 2  # batches; more than one, so that the core can load the next requests' adapters ahead
_UNWRITTEN = 32  # batches; bounds memory while finished results wait behind a long answer
_POLL_SECONDS = 0.2


@dataclass(frozen=True, kw_only=True)
class Settings:
    """All that decides the results, beside the input. How the engine is split and sized may change between runs."""

    model: str
    served_model_name: str | None
    folder: str | None
    sources: Mapping[str, str | None]
    dtype: str
    max_model_len: int | None
    revision: str | None
    tokenizer: str | None
    chat_template: str | None
    logprobs_mode: str
    quantization: str | None
    kv_cache_dtype: str
    original_model: str | None
    allow_rescaled_base: bool
    tool_call_parser: str | None
    reasoning_parser: str | None
    facts: Mapping[str, Any]  # what the files do not record
    sampling: Mapping[str, Any]
    default_adapter: str | None
    language_task_uids: list[int]
    pad_id: int | None


@dataclass
class Tally:
    total: int = 0
    kept: int = 0  # from earlier runs
    written: int = 0  # with those
    failed: int = 0
    tokens: int = 0  # generated in this run
    first_error: str | None = None

    def count(self, result: Mapping[str, Any]) -> None:
        self.written += 1
        if error := result.get("error"):
            self.failed += 1
            self.first_error = self.first_error or str(error.get("message") if isinstance(error, dict) else error)


@dataclass
class _Line:
    entry: Entry
    requests: Sequence[Request] = ()
    result: Callable[[], Record] = dict
    error: ManyLoraError | None = None
    was_alone: bool = False  # no earlier line was unwritten when it was submitted


def _names_in(adapter: Any) -> set[str]:
    """The adapters' names in a name, a stack (LANGUAGE+TASK) or a mix."""
    if isinstance(adapter, str):
        return {adapter, *adapter.split("+")}
    return set(adapter) if isinstance(adapter, dict) else set()


class Batch:
    def __init__(self, source: Input, output: Output, settings: Settings, *, overwrite: bool) -> None:
        """Checks the job and reads earlier results. It needs no engine, so a mistake shows before the model loads."""
        self._source, self._output, self._settings = source, output, settings
        dialect = dialect_of(next((entry for entry in source if entry.values), None))
        if dialect is OpenAi and settings.default_adapter is not None:
            raise ManyLoraError("--default-adapter is for lines that name none, and OpenAI's all do; leave it out")
        self._dialect = dialect(settings.sampling, settings.served_model_name or settings.model)
        self.tally, self._deadline = Tally(), float("inf")
        self._versions = Versions(settings.folder, settings.sources)
        self._identity = self._survey()
        if (count := len(settings.language_task_uids)) not in (0, 1, self.tally.total):
            raise ManyLoraError(
                f"there are {count} language task uids, and {self.tally.total} requests in {source.path}; "
                "give one, or one for each"
            )
        if not overwrite:
            self._take_earlier_results()

    def _survey(self) -> dict[str, Any]:
        """Counts the requests. Of a folder's adapters, only those that they use are part of the job."""
        settings, known = self._settings, self._versions.names
        used = known & _names_in(settings.default_adapter)
        for entry in self._source:
            self.tally.total += 1
            used |= known & _names_in(self._dialect.adapter(entry))
        identity = {
            "the input": self._source.digest(),
            "the model": fingerprint(settings.model),
            "--served-model-name": settings.served_model_name,
            "--dtype": settings.dtype,
            "--max-model-len": settings.max_model_len,
            "--revision": settings.revision,
            "--tokenizer": settings.tokenizer and fingerprint(settings.tokenizer),
            "--chat-template": settings.chat_template and fingerprint(settings.chat_template),
            "--default-adapter": settings.default_adapter,
            "--language-task-uids": settings.language_task_uids or None,
            "--pad-id": settings.pad_id,
            "--logprobs-mode": None if settings.logprobs_mode == "raw_logprobs" else settings.logprobs_mode,
            "--quantization": settings.quantization,
            "--kv-cache-dtype": None if settings.kv_cache_dtype == "auto" else settings.kv_cache_dtype,
            "--original-model": settings.original_model and fingerprint(settings.original_model),
            "--allow-rescaled-base": settings.allow_rescaled_base or None,
            "--tool-call-parser": settings.tool_call_parser,
            "--reasoning-parser": settings.reasoning_parser,
            **{f"--{name.replace('_', '-')}": value for name, value in {**settings.facts, **settings.sampling}.items()},
            **self._versions.record(used),
        }
        return {name: value for name, value in identity.items() if value is not None}

    def _take_earlier_results(self) -> None:
        entries = iter(self._source)
        for result in self._output.earlier_results(self._identity):
            entry = next(entries, None)
            if entry is None or result.get(self._dialect.id_field, ...) != self._dialect.id(entry):
                raise self._output.out_of_step(self.tally.written + 1)
            self.tally.count(result)
        self.tally.kept = self.tally.written

    def drain(self, seconds: float) -> None:
        """Starts no more requests, and gives those under way that long. Safe in a signal handler."""
        self._deadline = min(self._deadline, time.monotonic() + seconds)

    def finish_without_engine(self) -> None:
        self._output.begin(self._identity)

    def run(self, engine: Engine) -> Iterator[None]:
        """Yields after each result. However it ends, the output holds the results of the first requests."""
        self._versions.check_named()
        with engine.keeping_versions(self._versions.keep):
            adapters = self._default_adapters(engine)
            self._output.begin(self._identity)
            with engine.call() as call:
                yield from self._answer(engine, call, adapters)

    def _answer(self, engine: Engine, call: Call, adapters: list[str | None]) -> Iterator[None]:
        entries, width = itertools.islice(self._source, self.tally.kept, None), engine.max_batch_size
        unwritten, again = deque[_Line](), list[Entry]()
        while True:
            has_room = len(call.unfinished) < _SUBMITTED * width and len(unwritten) < _UNWRITTEN * width
            is_stopping = self._deadline < float("inf") or (unwritten and isinstance(unwritten[-1].error, EngineError))
            if unwritten and call.unfinished.isdisjoint(unwritten[0].requests):
                if isinstance(unwritten[0].error, NoRoomError) and not unwritten[0].was_alone:
                    # The lines before it have now let go of their adapters' downloads.
                    again.append(unwritten.popleft().entry)
                    continue
                self._write(unwritten.popleft())
                yield
            elif has_room and not is_stopping and (entry := again.pop() if again else next(entries, None)):
                unwritten.append(self._submit(entry, adapters[entry.position % len(adapters)], engine, call))
                unwritten[-1].was_alone = len(unwritten) == 1
            elif call.unfinished and time.monotonic() < self._deadline:
                call.wait(_POLL_SECONDS)
            else:
                return

    def _default_adapters(self, engine: Engine) -> list[str | None]:
        """The adapters of lines that name none: one for all, or one for each."""
        if uids := self._settings.language_task_uids:
            names: dict[int, Any] = {uid: engine.choose_adapters(None, uid) for uid in set(uids)}
            return [names[uid] for uid in uids]
        if (name := self._settings.default_adapter) is not None:
            engine.require_adapter(name)  # so that a mistake here fails the job, and not each of its lines
        return [name]

    def _submit(self, entry: Entry, adapter: str | None, engine: Engine, call: Call) -> _Line:
        try:
            if self._settings.language_task_uids and self._dialect.adapter(entry) is not None:
                raise ManyLoraError("it names an adapter, and so does --language_task_uids; leave one of them out")
            requests, result = self._dialect.work(entry, adapter, engine)
            call.submit(requests)
        except ManyLoraError as error:
            error.__context__ = None  # its frames would keep adapters alive
            return _Line(entry, error=error.with_traceback(None))
        return _Line(entry, requests, result)

    def _write(self, line: _Line) -> None:
        errors = [error for error in (line.error, *(request.error for request in line.requests)) if error]
        failures = [error for error in errors if isinstance(error, EngineError)]
        adapters = (request.adapter for request in line.requests if request.error and request.adapter)
        if failure := next(itertools.chain(failures, filter(None, map(unreadable, adapters))), None):
            raise EngineError(f"{failure}\nRun the same command again to go on from {line.entry.place}")
        result = self._dialect.failure(line.entry, errors[0]) if errors else line.result()
        for request in line.requests:
            if isinstance(request, Generation) and not errors:
                self.tally.tokens += sum(len(answer.token_ids) for answer in request.answers)
        self._output.append(result)
        self.tally.count(result)
