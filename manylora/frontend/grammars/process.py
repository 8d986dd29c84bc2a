"""The grammar process: it works out which tokens may come next, if an answer is to fit its constraint."""

import contextlib
import functools
import json
import resource
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from manylora.errors import ManyLoraError
from manylora.frontend.grammars.composing import compose, grammar_of, parts_of
from manylora.frontend.limits import GRAMMAR_BYTES
from manylora.protocol.grammars import Advance, Constraint, Forget, Start, Vocabulary
from manylora.protocol.messages import Draft, Masks
from manylora.protocol.processes import connect_to_parent
from manylora.protocol.wire import Channel

_SCHEMAS_REMEMBERED = 64  # for each vocabulary
_THREADS = 4  # for each tenant, so that one's slow schemas hold up nobody else's
_pools = weakref.WeakValueDictionary[str, ThreadPoolExecutor]()


def _in_pool_of(tenant: str, work: Callable[[], "Matcher"]) -> "Future[Matcher]":
    """llguidance releases the GIL, so other requests get their masks meanwhile. A pool ends with its last work."""
    pool = _pools.get(tenant) or _pools.setdefault(tenant, ThreadPoolExecutor(_THREADS))
    return pool.submit(lambda _pool: work(), pool)  # as an argument, the pool lives until the work is done


class Matcher:
    """One answer's place in its grammar. Past the parser's limits of effort, the methods raise ManyLoraError."""

    def __init__(self, inner: Any, end_tokens: tuple[int, ...], field: str) -> None:
        self._inner = inner
        self._end_tokens = end_tokens
        self._field = field

    def copy(self) -> "Matcher":
        return Matcher(self._inner.deep_copy(), self._end_tokens, self._field)

    def mask(self) -> bytes:
        """A bit per token id, little-endian. The end-of-text tokens are allowed only where the text is complete."""
        mask = bytearray(self._inner.compute_bitmask())
        self._check()
        if not self._inner.is_accepting():
            for token in self._end_tokens:  # one that is ordinary text too would be allowed inside a string
                mask[token // 8] &= ~(1 << token % 8)
        return bytes(mask)

    def accept(self, *tokens: int) -> None:
        for token in tokens:
            self._inner.consume_token(token)
        self._check()

    def follow(self, draft: Draft, mask: bytes) -> Draft:
        """Returns the part of a draft that the grammar allows, and then any tokens that it forces, with their masks.

        `mask` is the present one. The matcher itself stays where it is.
        """
        ahead, guesses = self, list(draft.tokens)
        tokens: list[int] = []
        masks: list[bytes] = []
        with contextlib.suppress(ManyLoraError):  # a guess must not fail an answer that would never have gone there
            while len(tokens) < draft.limit:
                if not (guesses and _allows(mask, guesses[0])):
                    guesses = ahead._inner.compute_ff_tokens()
                if not guesses or not _allows(mask, token := guesses.pop(0)) or token in self._end_tokens:
                    break
                ahead = self.copy() if ahead is self else ahead
                ahead.accept(token)
                masks.append(mask := ahead.mask())
                tokens.append(token)
        return Draft(tuple(tokens), masks=tuple(masks))

    def _check(self) -> None:
        if self._inner.is_error():
            raise _refusal(self._field, self._inner.get_error())


def _allows(mask: bytes, token: int) -> bool:
    return token < 8 * len(mask) and bool(mask[token // 8] >> token % 8 & 1)


class Compiler:
    """Compiles schemas for one vocabulary."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self.compile = functools.lru_cache(_SCHEMAS_REMEMBERED)(
            lambda constraint, tenant="": _in_pool_of(tenant, lambda: self._compile(constraint))
        )

    @functools.cached_property
    def _tokenizer(self) -> Any:
        """Making this takes about a second."""
        vocabulary = self._vocabulary
        try:
            return LLTokenizer(vocabulary.tokenizer, n_vocab=vocabulary.size, eos_token=list(vocabulary.end_tokens))
        except ValueError as error:
            raise ManyLoraError(f"an answer cannot be constrained with this tokenizer: {error}") from None

    @functools.cached_property
    def _special_tokens(self) -> dict[str, int]:
        added = json.loads(self._vocabulary.tokenizer)["added_tokens"]
        return {each["content"]: each["id"] for each in added if self._tokenizer.is_special_token(each["id"])}

    def _compile(self, constraint: Constraint) -> Matcher:
        """A matcher at the grammar's start. It is shared, so copy it before it moves."""
        try:
            return self._start(constraint.field, lambda: compose(constraint, lambda: self._special_tokens))
        except ManyLoraError:
            for name, *part in parts_of(constraint) if constraint.tools else ():  # to name the one at fault
                self._start(name, functools.partial(grammar_of, *part))
            raise

    def _start(self, field: str, grammar: Callable[[], str]) -> Matcher:
        try:
            text = grammar()
        except (ValueError, TypeError, RecursionError) as error:
            raise _refusal(field, str(error)) from None
        inner = LLMatcher(self._tokenizer, text, log_level=0, limits=LLParserLimits(verbose_errors=False))
        matcher = Matcher(inner, self._vocabulary.end_tokens, field)
        matcher.mask()  # so that a bad schema fails here
        if ignored := inner.get_grammar_warnings():
            raise _refusal(field, ignored[0])
        return matcher


def _refusal(field: str, cause: str) -> ManyLoraError:
    return ManyLoraError(f"{field} cannot be honoured: {' '.join(cause.split())[:300]}")


class _Request:
    def __init__(self, start: Future[Matcher], texts: dict[int, tuple[int, ...]]) -> None:
        self.start = start
        self._texts = texts
        self._matchers: dict[int, Matcher] = {}  # by sequence

    def advance(self, order: Advance) -> Masks:
        moves = order.moves
        for parent in {parent for _, parent, _ in moves} - self._matchers.keys():
            self._matchers[parent] = self.start.result().copy()
            self._matchers[parent].accept(*self._texts.get(parent, ()))
        moved = {i: self._matchers[i] if i == parent else self._matchers[parent].copy() for i, parent, _ in moves}
        self._matchers |= moved  # all copies have been made before any matcher moves
        for sequence, _, tokens in moves:
            moved[sequence].accept(*tokens)
        masks = {sequence: matcher.mask() for sequence, matcher in moved.items()}
        drafts = {sequence: moved[sequence].follow(draft, masks[sequence]) for sequence, draft in order.drafts.items()}
        return Masks(order.request, masks, drafts)


def serve(front_end: Channel) -> None:
    """Answers each Advance on its own, so that after a crash the front end knows which one was being worked on."""
    compilers: dict[int, Compiler] = {}
    requests: dict[int, _Request] = {}
    while True:
        for message in front_end.receive():
            match message:
                case Vocabulary():
                    compilers[message.id] = Compiler(message)
                case Forget(key):
                    compilers.pop(key, None)
                    requests.pop(key, None)
                case Start(request, vocabulary, constraint, tenant, texts):
                    requests[request] = _Request(compilers[vocabulary].compile(constraint, tenant), texts)
                case Advance(request, _, may_defer):
                    is_deferred = may_defer and not requests[request].start.done()
                    try:
                        front_end.send(None if is_deferred else requests[request].advance(message))
                    except ManyLoraError as error:
                        front_end.send(str(error))


if __name__ == "__main__":
    threading.stack_size(64 << 20)  # several times what the deepest schema that is allowed has needed
    with contextlib.suppress(ValueError):  # the limit is lower already
        resource.setrlimit(resource.RLIMIT_DATA, (GRAMMAR_BYTES, GRAMMAR_BYTES))  # so that only this process runs out
    with contextlib.suppress(OSError):  # the front end has gone
        serve(Channel(connect_to_parent()))
