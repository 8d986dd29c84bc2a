"""Random walks through the allowed tokens, judged by the jsonschema package."""

import json
import random

import jsonschema
import pytest
from schemas import SCHEMA, as_format
from tiny import EOS, VOCAB

from manylora import ManyLoraError
from manylora.frontend.grammar import compile_format


def allowed(constraint):
    bits = int.from_bytes(constraint.allowed(), "little")
    return [token for token in range(bits.bit_length()) if bits >> token & 1]


@pytest.fixture(scope="module")
def tokenizer(llm):
    return llm._engine.tokenizers.find(None)


@pytest.mark.parametrize(("vocab_size", "ends"), [(VOCAB, [EOS]), (VOCAB + 40, [EOS, 300]), (VOCAB - 9, [EOS])])
def test_every_walk_fits_the_schema(tokenizer, vocab_size, ends):
    start, rng = compile_format(as_format(SCHEMA), tokenizer, vocab_size, ends), random.Random(0)
    assert len(start.allowed()) * 8 >= vocab_size
    for _ in range(20):
        constraint, tokens = start.copy(), []
        while (choices := allowed(constraint)) != ends:
            assert not set(choices) & set(ends)
            tokens.append(rng.choice(choices))
            constraint.accept(tokens[-1])
        constraint.accept(ends[-1])
        jsonschema.validate(json.loads(tokenizer.decode(tokens)), SCHEMA)


@pytest.mark.parametrize("text", ['{"a":1,"b":[]}', '{"a": 1, "b": [{}]}'])
def test_an_object_may_be_compact_or_spaced(tokenizer, text):
    constraint = compile_format({"type": "json_object"}, tokenizer, VOCAB, [EOS])
    for token in tokenizer.encode(text):
        assert EOS not in allowed(constraint)
        constraint.accept(token)
    assert allowed(constraint) == [EOS]


def nested(depth):
    return json.loads('{"items":' * depth + "{}" + "}" * depth)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"type": "string", "format": "novel"}, "novel"),
        ({"type": "integer", "minimum": 3, "maximum": 2}, "minimum"),
        ({"$ref": "#/$defs/absent"}, "absent"),
        ({"const": float("nan")}, "not JSON"),
        ({"const": "x" * 2**20}, "at most"),
        (nested(400), "recursion"),
    ],
)
def test_what_cannot_be_honoured_is_refused(tokenizer, schema, cause):
    with pytest.raises(ManyLoraError, match=cause):
        compile_format(as_format(schema), tokenizer, VOCAB, [EOS])
