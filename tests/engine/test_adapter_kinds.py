"""Whatever PEFT can train, side by side in one batch, against PEFT request by request."""

import pytest
import torch
from adapter_kinds import ENDS, Kinds
from tiny import (
    VOCAB,
    assert_matches,
    expected_scores,
    make_adapter,
    make_tokenizer,
    prompts,
    sampled,
)

from manylora import LLM, ManyLoraError, SamplingParams

pytestmark = pytest.mark.long


@pytest.fixture(scope="module", params=[True, pytest.param(False, marks=pytest.mark.thorough)], ids=["tied", "untied"])
def kinds(request, tmp_path_factory, pytestconfig):
    return Kinds(tmp_path_factory.mktemp("kinds"), pytestconfig.cache, request.param)


@pytest.fixture(scope="module")
def engine(kinds):
    with LLM(kinds.model, kinds.folder, tp=2, pp=2, launcher="threads") as llm:
        yield llm


@pytest.mark.parametrize(
    ("kinds", "options"),
    [
        (True, {}),
        pytest.param(True, {"tp": 4}, marks=pytest.mark.thorough),
        (True, {"backend": "reference", "tp": 2}),
        (False, {}),
        pytest.param(False, {"tp": 4}, marks=pytest.mark.thorough),
        pytest.param(False, {"backend": "reference", "tp": 2}, marks=pytest.mark.thorough),
    ],
    indirect=["kinds"],
    ids=str,
)
def test_all_kinds_in_one_batch(kinds, options):
    with LLM(kinds.model, kinds.folder, launcher="threads", **options) as llm:
        kinds.check(llm, (3, 20, 9), 5)


def test_all_kinds_at_tp_2_and_pp_2_and_their_bits_do_not_depend_on_the_batch(kinds, engine):
    together = kinds.check(engine, (3, 70, 9), 5)
    with LLM(kinds.model, kinds.folder, tp=2, launcher="threads", max_batch_size=1, max_num_batched_tokens=31) as llm:
        assert kinds.check(llm, (3, 70, 9), 5, score=False) == together


@pytest.mark.thorough
@pytest.mark.parametrize(("kinds", "ranks"), [(True, 2), (False, 1)], indirect=["kinds"], ids=str)
def test_all_kinds_on_triton(kinds, ranks):
    with LLM(kinds.model, kinds.folder, backend="triton", tp=ranks, pp=ranks, launcher="threads") as llm:
        kinds.check(llm, (0,), 1, score=False)


def test_each_request_samples_from_its_own_vocabulary(kinds, engine):
    names = [None, "chinese llama", "new tokens", "fewer tokens"]
    results = engine.generate([[1]] * 4, sampled(1, n=1500, temperature=1e4), names)
    for name, result in zip(names, results, strict=True):
        assert (
            kinds.vocab_size(name) - 3 <= max(output.token_ids[0] for output in result.outputs) < kinds.vocab_size(name)
        )
    with pytest.raises(ManyLoraError, match="is 303; expected a whole number from 0 to 300"):
        engine.generate([[303]] * 2, sampled(), ["new tokens", "plain"])


def test_tables_that_equal_the_base_take_no_memory(kinds, engine):
    rows = {
        name: engine._engine._registry.find(name).contents.changes.rows
        for name in ("embedding", "fewer tokens", "new tokens")
    }
    assert rows["embedding"] == rows["fewer tokens"] == ()
    assert {token for patch in rows["new tokens"] for token in patch.tokens} == {7, 301, 302, 303}


def test_only_plain_loras_mix(engine):
    with pytest.raises(ManyLoraError, match="'dora' has DoRA and biases; only plain"):
        engine.score([[1, 2]], {"dora": 1, "plain": 1})


def test_a_mix_follows_its_parts_and_finds_its_prefix_again(zoo):
    with zoo.engine(adapters={"a": zoo.adapters["one"], "b": zoo.adapters["five"]}) as llm:
        for part in ("one", "late"):
            llm.add_adapter("a", zoo.adapters[part])
            results = [llm.generate(prompts(40), sampled(), mix)[0] for mix in ({"a": 2, "b": 1}, {"b": 1, "a": 2})]
            assert [result.num_cached_tokens for result in results] == [0, 32]
            assert_matches(results[1], zoo.model, ((zoo.adapters[part], 2), (zoo.adapters["five"], 1)))


def test_added_tokens_with_their_own_tokenizer_template_and_end(zoo, tmp_path):
    adapter = make_adapter(tmp_path / "zh", zoo.model, modules_to_save=ENDS, vocab_size=VOCAB + 3)
    tokenizer = make_tokenizer(adapter, template="问{{ messages[0].content }}")
    tokenizer.add_tokens(["问", "你好"])
    tokenizer.add_special_tokens({"eos_token": "<完>"})
    tokenizer.save_pretrained(adapter)
    with zoo.engine(adapters={"zh": adapter}, tp=2) as llm:
        chats, params = [[{"role": "user", "content": "你好"}]] * 2, sampled(3, logit_bias={VOCAB + 1: 99})
        own, base = llm.chat(chats, [params, sampled()], ["zh", None])
        (ended,) = llm.generate("你好", SamplingParams(logit_bias={VOCAB + 2: 99}), "zh")[0].outputs
    assert (own.prompt_token_ids, own.outputs[0].text) == ([VOCAB, VOCAB + 1], "你好你好你好")
    assert base.prompt_token_ids == zoo.tokenizer.encode("[user]你好[answer]")
    assert (ended.token_ids, ended.finish_reason) == ([VOCAB + 2], "stop")
    assert_matches(own, zoo.model, adapter)
    assert_matches(base, zoo.model, None)


def test_dora_in_bfloat16_is_as_close_as_pefts(kinds):
    (prompt,), adapter = prompts(200), kinds.folder / "dora"
    exact = torch.tensor(expected_scores(kinds.model, adapter, prompt))
    theirs = torch.tensor(expected_scores(kinds.model, adapter, prompt, torch.bfloat16))
    with LLM(kinds.model, kinds.folder, dtype="bfloat16") as llm:
        assert (torch.tensor(llm.score([prompt], "dora")[0]) - exact).abs().mean() <= 2 * (theirs - exact).abs().mean()
