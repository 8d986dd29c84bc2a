"""The sampling fields that come from vLLM."""

import re

import pytest
import torch
from tiny import TOLERANCE, reference
from tool_use import MARKERS, make_tool_tokenizer, saying

from manylora import ManyLoraError, SamplingParams


def texts(llm, **fields):
    return [each.text for each in llm.generate("a", SamplingParams(seed=1, n=6, max_tokens=40, **fields))[0].outputs]


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"choice": ["灯", 'a "b"']}, '灯|a "b"'),
        ({"regex": r"[0-9]{3}-[x-z]"}, "[0-9]{3}-[x-z]"),
        ({"grammar": 'root ::= "(" ("a" | "b") ")"'}, r"\([ab]\)"),
        ({"grammar": 'start: "x" DIGIT\nDIGIT: /[0-9]/'}, "x[0-9]"),
        ({"json": '{"enum": [1, null]}', "regex": None, "disable_fallback": False}, "1|null"),
    ],
    ids=str,
)
def test_structured_outputs(llm, constraint, pattern):
    assert all(re.fullmatch(pattern, text) for text in texts(llm, structured_outputs=constraint))


@pytest.mark.parametrize(
    ("constraint", "cause"),
    [
        ({"regex": "(a"}, "structured_outputs.regex cannot be honoured"),
        ({"regex": "(a{1000}){1000}{1000}\\1"}, "structured_outputs.regex cannot be honoured"),
        ({"grammar": "start: missing"}, "structured_outputs.grammar cannot be honoured.*missing"),
        ({"grammar": "root ::= ("}, "structured_outputs.grammar cannot be honoured"),
        ({"grammar": "a" * 2_000_000}, "2000002 characters"),
        ({"choice": []}, "expected a list of texts"),
        ({"regex": "a", "choice": ["a"]}, "expected one of them"),
        ({"structural_tag": "{}"}, "'structural_tag', which is not supported"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_constraint_is_named(llm, constraint, cause):
    with pytest.raises(ManyLoraError, match=cause):
        texts(llm, structured_outputs=constraint)


@pytest.mark.parametrize("tp", [1, pytest.param(2, marks=pytest.mark.thorough)])
def test_allowed_tokens_and_bad_words_give_transformers_greedy_answer(zoo, tp):
    encode, prompt = zoo.tokenizer.encode, [9, 8, 7]
    allowed, words = [*encode("xyz"), 290], ["xy", "zz", "yxz", "xx", "yyy"]
    expected = reference(zoo.model).generate(
        torch.tensor([prompt]),
        do_sample=False,
        max_new_tokens=30,
        bad_words_ids=[encode(word) for word in words],
        prefix_allowed_tokens_fn=lambda *_: allowed[:3],
    )[0, 3:]
    with zoo.engine(tp=tp) as llm:
        fields = [{"allowed_token_ids": allowed[:3], "bad_words": words}, {"allowed_token_ids": allowed[:3]}]
        fields += [{"allowed_token_ids": [allowed[0], 290], "bad_words": "x"}, {}]
        params = [SamplingParams(temperature=0, max_tokens=30, **each) for each in fields]
        banned, free, single, plain = (each.outputs[0].token_ids for each in llm.generate([prompt] * 4, params))
    assert banned == expected.tolist() != free
    assert (set(single), set(plain) <= set(allowed)) == ({290}, False)


def test_prompt_logprobs_match_transformers(zoo, llm):
    prompt = [4, 5, 6, 7]
    (result,) = llm.generate(prompt, SamplingParams(prompt_logprobs=2, max_tokens=1), "one")
    expected = reference(zoo.model, zoo.adapters["one"])(torch.tensor([prompt])).logits[0].log_softmax(-1)
    assert result.prompt_logprobs[0] is None
    for token, found, row in zip(prompt[1:], result.prompt_logprobs[1:], expected, strict=False):
        tokens = {token, *row.topk(2).indices.tolist()}
        assert found == pytest.approx({each: row[each].item() for each in tokens}, abs=TOLERANCE)


def test_a_prompt_is_truncated_from_the_left(zoo, llm):
    text = "the light house " * 30_000
    tokens = zoo.tokenizer.encode(text[-1000:])
    for fields, count in (({"truncate_prompt_tokens": 7}, 7), ({"truncate_prompt_tokens": -1}, 254)):
        for prompt in (text, tokens):
            assert llm.generate(prompt, SamplingParams(max_tokens=2, **fields))[0].prompt_token_ids == tokens[-count:]


def test_special_tokens_and_stop_strings_in_the_text(zoo, tmp_path, monkeypatch):
    with zoo.engine(tokenizer=make_tool_tokenizer(tmp_path, MARKERS, bos_token="<end>", add_bos_token=True)) as llm:
        for fields, expected in (
            ({}, "abcd"),
            ({"skip_special_tokens": False}, "a<other>bcd"),
            ({"skip_special_tokens": False, "include_stop_str_in_output": True}, "a<other>bcd<end>"),
            ({"stop": "bc"}, "a"),
            ({"stop": "bc", "include_stop_str_in_output": True}, "abc"),
        ):
            with saying(monkeypatch, *["a<other>bcd"] * 2):
                assert llm.generate("a", SamplingParams(**fields))[0].outputs[0].text == expected
                assert "".join(piece.text for piece in llm.stream("a", SamplingParams(**fields))) == expected
        params = [SamplingParams(max_tokens=1, add_special_tokens=each) for each in (None, False)]
        assert [len(each.prompt_token_ids) for each in llm.generate(["a", "a"], params)] == [2, 1]
