"""Random walks through the allowed tokens, judged by the jsonschema package."""

import json
import random
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import jsonschema
import pytest
from schemas import SCHEMA, as_format, chain
from serving import held_steps, wait_until
from tiny import EOS, VOCAB, sampled

from manylora import ManyLoraError, SamplingParams
from manylora.frontend import limits
from manylora.frontend.grammars import client
from manylora.frontend.grammars.process import Compiler
from manylora.frontend.grammars.schemas import check_depth, constraint_of


def compile_format(response_format, tokenizer, vocab_size, ends):
    """In this process."""
    compiler = Compiler(client._vocabulary(tokenizer, vocab_size, ends))
    return compiler.compile(constraint_of(SamplingParams(response_format=response_format))).result().copy()


def allowed(constraint):
    bits = int.from_bytes(constraint.mask(), "little")
    return [token for token in range(bits.bit_length()) if bits >> token & 1]


@pytest.fixture(scope="module")
def tokenizer(llm):
    return llm._engine._tokenizers.find(None)


@pytest.mark.parametrize(("vocab_size", "ends"), [(VOCAB, [EOS]), (VOCAB + 40, [EOS, 300]), (VOCAB - 9, [EOS])])
def test_every_walk_fits_the_schema(tokenizer, vocab_size, ends):
    start, rng = compile_format(as_format(SCHEMA), tokenizer, vocab_size, ends), random.Random(0)
    assert len(start.mask()) * 8 >= vocab_size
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
def test_what_cannot_be_honoured_is_refused(llm, schema, cause):
    with pytest.raises(ManyLoraError, match=cause):
        llm.stream("a", SamplingParams(response_format=as_format(schema)))


LONG = SamplingParams(
    response_format=as_format({"type": "array", "items": {"enum": ["ab", "c", 7]}, "minItems": 40, "maxItems": 40}),
    max_tokens=250,
    seed=1,
    n=2,
)


def test_the_depth_of_references_is_limited_but_not_their_number(llm):
    deepest = limits.SCHEMA_DEPTH.most
    assert llm.generate("a", SamplingParams(response_format=as_format(chain(deepest - 1)), max_tokens=1))
    with pytest.raises(ManyLoraError, match=f"{deepest + 1} references within one another"):
        llm.generate("a", SamplingParams(response_format=as_format(chain(deepest))))
    references = {f"p{i}": {"$ref": f"#/$defs/d{i}"} for i in range(2 * deepest)}
    definitions = {f"d{i}": {"items": {"$ref": "#"}} for i in range(2 * deepest)}
    check_depth(json.dumps({"properties": references, "$defs": definitions}), "it")


@pytest.mark.parametrize("params", [LONG, replace(LONG, num_beams=2)], ids=["sampled", "beams"])
def test_a_schema_that_crashes_the_grammars_process_fails_alone(llm, monkeypatch, params):
    monkeypatch.setattr("manylora.frontend.grammars.schemas.check_depth", lambda *_: None)
    expected = llm.generate("a", params)[0].outputs
    with ThreadPoolExecutor() as pool:
        with held_steps(monkeypatch, 10) as asked:
            running = pool.submit(llm.generate, "a", params)
            wait_until(lambda: len(asked) > 10)
            with pytest.raises(ManyLoraError, match=r"response_format cannot be honoured: it crashed.*signal"):
                llm.generate("a", SamplingParams(response_format=as_format(chain(10_000))))
        assert running.result()[0].outputs == expected
    assert [len(json.loads(output.text)) for output in expected] == [40, 40]


@pytest.mark.thorough
def test_a_grammar_that_takes_too_long_fails_while_other_requests_go_on(zoo, monkeypatch):
    with zoo.engine() as llm, ThreadPoolExecutor() as pool:
        expected = llm.generate("a", LONG)[0].outputs
        process, channel = llm._engine._core.grammars._child
        with held_steps(monkeypatch, 3) as asked:
            stuck = pool.submit(llm.generate, "a", LONG)
            wait_until(lambda: len(asked) > 3)
            process.send_signal(signal.SIGSTOP)
            channel.socket.settimeout(2)
        assert len(llm.generate("a", sampled())[0].outputs[0].token_ids) == 12
        with pytest.raises(ManyLoraError, match="took over"):
            stuck.result()
        assert llm.generate("a", LONG)[0].outputs == expected


def test_answers_under_a_schema_go_on_while_another_schema_compiles(zoo, monkeypatch, tmp_path):
    """The grammar process here compiles a schema with a title only once a file of that name exists."""
    (tmp_path / "gated.py").write_text(GATED)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(client, "_PROCESS", "gated")
    slow, never = (SamplingParams(response_format=as_format({"const": 7, "title": f"{tmp_path}/{n}"})) for n in "ab")
    with zoo.engine() as llm, ThreadPoolExecutor() as pool:
        waiting = pool.submit(llm.generate, "a", slow)
        wait_until(lambda: llm._engine._core.grammars._deferred)
        assert len(json.loads(llm.generate("a", LONG)[0].outputs[0].text)) == 40
        assert not waiting.done()
        (tmp_path / "a").touch()
        assert waiting.result()[0].outputs[0].text == "7"
        monkeypatch.setattr(limits, "GRAMMAR_SECONDS", 0.1)
        with pytest.raises(ManyLoraError, match="took over"):
            llm.generate("a", never)


GATED = """
import json, os, time
from manylora.frontend.grammars import process

def gated(self, schema, compile=process.Compiler._compile):
    while not os.path.exists(json.loads(schema.answer[1]).get("title", ".")):
        time.sleep(0.01)
    return compile(self, schema)

process.Compiler._compile = gated
try:
    process.serve(process.Channel(process.connect_to_parent()))
finally:
    os._exit(0)
"""
