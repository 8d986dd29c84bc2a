"""The front end's side of the grammar process: it asks for masks, and starts the process again after a crash."""

import contextlib
import copy
import queue
import subprocess
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from manylora.errors import EngineError, ManyLoraError
from manylora.frontend import limits
from manylora.frontend.requests import Generation, Request, new_id
from manylora.frontend.text import Tokenizer
from manylora.protocol.grammars import Advance, Constraint, Forget, Start, Vocabulary
from manylora.protocol.messages import Draft, Masks, Move, NeedMasks
from manylora.protocol.processes import describe_exit, next_batch, start_child
from manylora.protocol.wire import Channel

_POLL_SECONDS = 0.002  # between questions about a schema that is being compiled
_GATHER_SECONDS = 0.002  # that masks wait for the next one
_PROCESS = "manylora.frontend.grammars.process"

_Text: TypeAlias = "tuple[_Text, int] | None"  # a sequence's tokens, as a linked list from the last


@dataclass(frozen=True, eq=False)
class Grammar:
    """One request's constraint, and where each of its sequences stands in it."""

    vocabulary: Vocabulary
    constraint: Constraint
    tenant: str
    first_mask: Future[bytes] = field(default_factory=Future)  # fails if the schema cannot be honoured
    texts: dict[int, _Text] = field(default_factory=dict)  # by sequence, so that a new process can catch up

    def for_another_request(self, begun: Iterable[tuple[int, list[int]]] = ()) -> "Grammar":
        """`begun` has the index and the tokens of each sequence that does not start from nothing."""
        return replace(self, texts={index: _extended(None, tokens) for index, tokens in begun})


@dataclass(frozen=True)
class _Task:
    """Masks for a request's moves; or with no request, the compilation of a grammar."""

    id: int
    grammar: Grammar
    request: Request | None
    moves: tuple[Move, ...]
    drafts: dict[int, Draft] = field(default_factory=dict)
    is_retry: bool = False  # after a crash. It is not done in the background, so a second crash shows its cause
    created: float = field(default_factory=time.monotonic)


class Grammars:
    """Its thread and its process start with the first schema. The methods may be called from any thread."""

    def __init__(self, to_core: Callable[[Masks], None], fail: Callable[[Request, ManyLoraError], None]) -> None:
        self._to_core = to_core
        self._fail = fail
        self._inbox = queue.SimpleQueue[_Task | Forget | None]()
        self._vocabularies = weakref.WeakKeyDictionary[Tokenizer, dict[object, Vocabulary]]()
        self._lock = threading.Lock()
        self._is_closed = False
        self._thread: threading.Thread | None = None
        self._child: tuple[subprocess.Popen[bytes], Channel] | None = None
        self._deferred: list[_Task] = []  # compilations that are under way
        self._masks: list[Masks] = []  # that the core has yet to get
        self._known: set[int] = set()  # the vocabularies and requests that the present process holds

    def compile(
        self, constraint: Constraint, tokenizer: Tokenizer, vocab_size: int, end_tokens: Collection[int], tenant: str
    ) -> Grammar:
        """Starts compiling."""
        with self._lock:
            if self._is_closed:
                raise EngineError("the engine has been closed")
            known, key = self._vocabularies.setdefault(tokenizer, {}), (vocab_size, tuple(end_tokens))
            if key not in known:
                known[key] = _vocabulary(tokenizer, *key)
                weakref.finalize(tokenizer, self._inbox.put, Forget(known[key].id))
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="manylora-grammars", daemon=True)
                self._thread.start()
            grammar = Grammar(known[key], constraint, tenant)
            grammar.first_mask.set_running_or_notify_cancel()  # so that a caller who leaves cannot cancel it
            self._inbox.put(_Task(new_id(), grammar, None, ((0, 0, ()),)))
        return grammar

    def advance(self, request: Generation, need: NeedMasks) -> None:
        """Sends the core the masks that it needs, or fails the request."""
        assert request.grammar is not None
        self._inbox.put(_Task(request.id, request.grammar, request, need.moves, need.drafts))

    def forget(self, request_id: int) -> None:
        if self._thread:
            self._inbox.put(Forget(request_id))

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._inbox.put(None)
        if child := self._child:
            child[0].kill()

    def _run(self) -> None:
        while self._handle(next_batch(self._inbox, _POLL_SECONDS if self._deferred else None)):
            pass
        self._end_process()

    def _handle(self, items: list[_Task | Forget | None]) -> bool:
        """Returns False at the end of the inbox."""
        tasks, self._deferred = deque([*(item for item in items if isinstance(item, _Task)), *self._deferred]), []
        done = {task.id for task in tasks if not task.request} | {item.id for item in items if isinstance(item, Forget)}
        while tasks:
            self._work(tasks)
            self._flush()
        if (held := self._known & done - {task.id for task in self._deferred}) and self._child:
            self._known -= held
            with contextlib.suppress(OSError):  # the next task finds that the process has ended
                self._child[1].send([Forget(each) for each in held])
        return None not in items

    def _work(self, tasks: deque[_Task]) -> None:
        """Sends the tasks in one batch, and takes them off as they are answered."""
        try:
            channel = self._connect()
            channel.send([message for task in tasks for message in self._messages(task)])
            while tasks:
                if self._masks and not channel.is_readable(_GATHER_SECONDS):
                    self._flush()
                if (reply := channel.receive()) is not None:
                    self._finish(tasks.popleft(), ManyLoraError(reply) if isinstance(reply, str) else reply)
                elif time.monotonic() < tasks[0].created + limits.GRAMMAR_SECONDS:
                    self._deferred.append(tasks.popleft())
                else:
                    raise TimeoutError
        except OSError as error:
            is_slow = isinstance(error, TimeoutError)
            ending = self._end_process() or str(error)
            first, again, self._deferred = tasks[0], [*tasks, *self._deferred], []
            tasks.clear()
            tasks += (replace(task, is_retry=not is_slow, created=time.monotonic()) for task in again)
            if not is_slow and not first.is_retry:
                return
            seconds = limits.GRAMMAR_SECONDS
            cause = f"it took over {seconds} s" if is_slow else f"it crashed the grammar's process ({ending})"
            failure = ManyLoraError(
                f"{first.grammar.constraint.field} cannot be honoured: {cause}; is it nested very deeply?"
            )
            self._finish(tasks.popleft(), EngineError("the engine has been closed") if self._is_closed else failure)

    def _flush(self) -> None:
        """Masks go to the core together, which saves waking two threads for each."""
        for masks in self._masks:
            self._to_core(masks)
        self._masks = []

    def _connect(self) -> Channel:
        if self._is_closed:
            raise ConnectionError
        if self._child is None:
            process, connection = start_child(_PROCESS)
            self._child = process, Channel(connection)
            connection.settimeout(limits.GRAMMAR_SECONDS)
        return self._child[1]

    def _messages(self, task: _Task) -> Iterator[Vocabulary | Start | Advance]:
        """What the process needs for this task. A request that is new to it starts with its sequences' whole texts."""
        grammar, vocabulary = task.grammar, task.grammar.vocabulary
        if vocabulary.id not in self._known:
            yield vocabulary
        if task.id not in self._known:
            yield Start(
                task.id,
                vocabulary.id,
                grammar.constraint,
                grammar.tenant,
                {i: _tokens(text) for i, text in grammar.texts.items()},
            )
        self._known |= {vocabulary.id, task.id}
        yield Advance(task.id, task.moves, may_defer=not task.request and not task.is_retry, drafts=task.drafts)

    def _finish(self, task: _Task, outcome: Masks | ManyLoraError) -> None:
        grammar = task.grammar
        if isinstance(outcome, ManyLoraError):
            self._fail(task.request, outcome) if task.request else grammar.first_mask.set_exception(outcome)
        elif task.request:
            before = {parent: grammar.texts.get(parent) for _, parent, _ in task.moves}
            for index, parent, tokens in task.moves:
                grammar.texts[index] = _extended(before[parent], tokens)
            self._masks.append(outcome)
        else:
            grammar.first_mask.set_result(outcome.masks[0])

    def _end_process(self) -> str | None:
        """Returns how the process ended, if there was one."""
        child, self._child, self._known = self._child, None, set()
        if child:
            child[1].close()
        return child and describe_exit(child[0])


def _extended(text: _Text, tokens: Iterable[int]) -> _Text:
    for token in tokens:
        text = (text, token)
    return text


def _tokens(text: _Text) -> tuple[int, ...]:
    tokens = []
    while text:
        text, token = text
        tokens.append(token)
    return tuple(reversed(tokens))


def _vocabulary(tokenizer: Tokenizer, vocab_size: int, end_tokens: tuple[int, ...]) -> Vocabulary:
    size = max(tokenizer.backend.get_vocab().values()) + 1
    if not (ends := tuple(token for token in end_tokens if token < size)):
        raise ManyLoraError(
            "a constrained answer needs an end-of-text token, and the model names none in its tokenizer"
        )
    if not hasattr(tokenizer.backend, "backend_tokenizer"):
        raise ManyLoraError("an answer cannot be constrained with this tokenizer, which has no tokenizer.json form")
    plain = copy.copy(tokenizer.backend.backend_tokenizer)
    plain.no_padding()
    plain.no_truncation()
    return Vocabulary(new_id(), plain.to_str(), max(size, vocab_size), ends)
