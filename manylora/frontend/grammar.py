"""Which tokens may come next, if an answer is to fit a JSON schema. llguidance does the parsing."""

import functools
import json
import threading
import weakref
from collections.abc import Callable, Collection, Mapping
from typing import Any

from manylora.errors import ManyLoraError
from manylora.frontend.text import Tokenizer

MAX_SCHEMA_CHARACTERS = 1 << 20
_SCHEMAS_REMEMBERED = 64
# Free white space lets a model pad for ever, and the last two would let a schema ask to be half obeyed.
_OPTIONS: Any = {
    "whitespace_flexible": False,
    "whitespace_pattern": None,
    "item_separator": ", ?",
    "key_separator": ": ?",
    "lenient": False,
    "coerce_one_of": False,
}


class Constraint:
    """One answer's place in its grammar. Past the parser's limits of effort, the methods raise a ManyLoraError."""

    def __init__(self, matcher: Any, ends: list[int]) -> None:
        self._matcher, self._ends = matcher, ends

    def copy(self) -> "Constraint":
        return Constraint(self._matcher.deep_copy(), self._ends)

    def allowed(self) -> bytes:
        """A bit per token id, little-endian. The end-of-text tokens are allowed only where the text is complete."""
        mask = bytearray(self._matcher.compute_bitmask())
        self._check()
        if not self._matcher.is_accepting():
            for token in self._ends:  # one that is ordinary text too would be allowed inside a string
                mask[token // 8] &= ~(1 << token % 8)
        return bytes(mask)

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            cause = " ".join(self._matcher.get_error().split())[:300]
            raise ManyLoraError(f"response_format cannot be honoured: {cause}")


_compilers = weakref.WeakKeyDictionary[Tokenizer, dict[object, Callable[[str], Constraint]]]()
_lock = threading.Lock()


def compile_format(
    response_format: Mapping[str, Any], tokenizer: Tokenizer, vocab_size: int, eos_token_ids: Collection[int]
) -> Constraint:
    """For a type of json_object or json_schema. The first call for a tokenizer takes about a second."""
    is_schema = response_format["type"] == "json_schema"
    try:
        schema = dict(response_format["json_schema"]["schema"]) if is_schema else {"type": "object"}
        schema.pop("x-guidance", None)  # llguidance's own options, which are ours to choose
        text = json.dumps(schema, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise ManyLoraError(f"the schema in response_format is not JSON: {error}") from None
    if len(text) > MAX_SCHEMA_CHARACTERS:
        raise ManyLoraError(
            f"the schema in response_format has {len(text)} characters; expected at most {MAX_SCHEMA_CHARACTERS}"
        )
    key = (vocab_size, tuple(eos_token_ids))
    with _lock:
        known = _compilers.setdefault(tokenizer, {})
        if key not in known:
            known[key] = _compiler(tokenizer, *key)
    return known[key](text).copy()


def _compiler(tokenizer: Tokenizer, vocab_size: int, eos_token_ids: tuple[int, ...]) -> Callable[[str], Constraint]:
    from llguidance import LLMatcher, LLParserLimits
    from llguidance.hf import from_tokenizer

    size = max(tokenizer.backend.get_vocab().values()) + 1
    if not (ends := [token for token in eos_token_ids if token < size]):
        raise ManyLoraError("response_format needs an end-of-text token, and the model names none in its tokenizer")
    try:
        vocabulary = from_tokenizer(tokenizer.backend, max(size, vocab_size), ends)
    except ValueError as error:
        raise ManyLoraError(f"response_format is not supported with this tokenizer: {error}") from None

    @functools.lru_cache(_SCHEMAS_REMEMBERED)
    def compile_schema(schema: str) -> Constraint:
        try:
            grammar = LLMatcher.grammar_from_json_schema(schema, overrides=_OPTIONS)
        except ValueError as error:
            raise ManyLoraError(f"response_format cannot be honoured: {error}") from None
        matcher = LLMatcher(vocabulary, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        constraint = Constraint(matcher, ends)
        constraint.allowed()  # so that a bad schema fails here
        if ignored := matcher.get_grammar_warnings():
            raise ManyLoraError(f"response_format cannot be honoured: {ignored[0][:300]}")
        return constraint

    return compile_schema
