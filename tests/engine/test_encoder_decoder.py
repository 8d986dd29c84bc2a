"""T5, BART and their kin against transformers and PEFT, with and without beams."""

import pytest
import seq2seq
from seq2seq import assert_generates, expected_scores, params_of, reference, unpadded
from tiny import TOLERANCE, edit_json, prompts, sampled

from manylora import LLM, ManyLoraError, SamplingParams

ENDS = {"stop_token_ids": list(range(10, 45))}  # so many that beams end at unlike lengths
REQUESTS = [
    (None, {"max_tokens": 19}),
    ("all", {"max_tokens": 18, "num_beams": 4, "n": 4, "no_repeat_ngram_size": 2}),
    ("cross", {"max_tokens": 9, "num_beams": 4, "n": 2, "length_penalty": 2.0, **ENDS}),
    ("dora", {"max_tokens": 7, "num_beams": 2, "forced_bos_token_id": 5, "forced_eos_token_id": 2}),
    ("late", {"max_tokens": 6, "repetition_penalty": 1.5}),
]
SOURCES = [unpadded(each) for each in prompts(33, 5, 70, 1, 17)]


@pytest.fixture(scope="module")
def make(tmp_path_factory):
    made = {}

    def make(name):
        if name not in made:
            root = tmp_path_factory.mktemp(name)
            model, is_t5 = seq2seq.make_model(root / name, name), "t5" in seq2seq.CONFIGS[name][0]
            kinds = {
                "all": {"target_modules": "all-linear"},
                "cross": {"target_modules": r".*(EncDecAttention\.[kv]|encoder_attn\.[kv]_proj)|lm_head", "r": 17},
                "dora": {"target_modules": ["o", "wo"] if is_t5 else ["out_proj", "fc2"], "use_dora": True},
                "late": {
                    "target_modules": ["q" if is_t5 else "q_proj"],
                    "modules_to_save": ["final_layer_norm"],
                    "layers_to_transform": [1],
                },
            }
            adapters = {kind: seq2seq.make_adapter(root / kind, model, **options) for kind, options in kinds.items()}
            made[name] = model, adapters
        return made[name]

    return make


def generate(llm, requests=REQUESTS):
    params = [params_of(options) for _, options in requests]
    return llm.generate(SOURCES[: len(requests)], params, [name for name, _ in requests])


@pytest.mark.filterwarnings("ignore:Model has `tie_word")
@pytest.mark.parametrize(
    "name", [pytest.param(each, marks=[pytest.mark.thorough] * ("marian" in each)) for each in seq2seq.CONFIGS]
)
def test_mixed_adapters_and_widths_at_one_rank_and_at_tp_2_and_pp_3(make, name):
    model, adapters = make(name)
    with LLM(model, adapters) as llm:
        results = generate(llm)
        target = unpadded(prompts(40, seed=1)[0])
        (scores,) = llm.score([SOURCES[0]], "all", targets=[target])
    assert scores == pytest.approx(
        expected_scores(reference(model, adapters["all"]), SOURCES[0], target), abs=TOLERANCE
    )
    with LLM(model, adapters, tp=2, pp=3, launcher="threads", max_num_batched_tokens=24) as llm:
        for one, other, (adapter, options) in zip(results, generate(llm), REQUESTS, strict=True):
            assert_generates(one, reference(model, adapters.get(adapter)), options)
            assert [each.token_ids for each in other.outputs] == [each.token_ids for each in one.outputs]
            assert other.outputs[0].logprobs == pytest.approx(one.outputs[0].logprobs, abs=TOLERANCE)


@pytest.mark.parametrize("split", [(1, 4), (2, 3), (3, 2), (1, 1, 1, 1, 1)], ids=str)
def test_any_cut_and_preemption_give_the_same_bits(make, split):
    model, adapters = make("bart")
    with LLM(model, adapters) as llm:
        expected = generate(llm)
    block_bytes = min(split[-1], 3) * 3 * 2 * 16 * 16 * 4
    small = {"kv_cache_bytes": 12 * block_bytes, "max_model_len": 80}
    with LLM(model, adapters, pp=len(split), layer_split=split, launcher="threads", **small) as llm:
        assert [result.outputs for result in generate(llm)] == [result.outputs for result in expected]
        stats = llm._engine.stats()
        assert (stats.kv_blocks_used, stats.kv_blocks) == (0, 12)


def test_the_answer_to_one_source_is_not_cached_for_another(make):
    model, _ = make("t5")
    with LLM(model) as llm:
        target = prompts(40)[0]
        for source, scores in zip(SOURCES[:2], llm.score(SOURCES[:2], targets=[target] * 2), strict=True):
            assert scores == pytest.approx(expected_scores(reference(model), source, target), abs=TOLERANCE)
        for source in SOURCES[:2]:
            (result,) = llm.generate([source], sampled(35, n=2, logit_bias={9: 99}))
            assert result.outputs[1].logprobs == pytest.approx(
                expected_scores(reference(model), source, [9] * 35), abs=TOLERANCE
            )


def test_the_generation_config_is_honoured(tmp_path):
    model = seq2seq.make_model(tmp_path, "bart")
    own = {"num_beams": 3, "min_length": 6, "max_length": 11, "no_repeat_ngram_size": 2, "early_stopping": True}
    own |= {"length_penalty": 2.0, "forced_bos_token_id": 0, "forced_eos_token_id": 2, "decoder_start_token_id": 9}
    edit_json(model / "generation_config.json", **own, eos_token_id=list(range(2, 60)), _from_model_config=False)
    with LLM(model) as llm:
        for result in llm.generate(SOURCES, SamplingParams(logprobs=0)):
            assert_generates(result, reference(model), {})
        assert llm.generate(SOURCES[:1], SamplingParams(temperature=0.7))[0].outputs[0].score is None


def test_a_temperature_alone_does_not_turn_sampling_on(tmp_path):
    model = seq2seq.make_model(tmp_path / "flan", "flan")
    edit_json(model / "generation_config.json", temperature=0.9, min_length=-1, _from_model_config=False)
    adapter = seq2seq.make_adapter(tmp_path / "a", model, saves_tables=True, target_modules=["lm_head"])
    with LLM(model, {"a": adapter}) as llm:
        (result,) = llm.generate(SOURCES[0], SamplingParams(max_tokens=9, logprobs=0), "a")
    assert_generates(result, reference(model, adapter), {"max_tokens": 9, "min_length": 0})


@pytest.mark.thorough
def test_32_requests_of_5_beams_and_1024_tokens_each_way_under_preemption(tmp_path):
    sizes = {"d_model": 8, "max_position_embeddings": 1024, "encoder_layers": 1, "decoder_layers": 1}
    model = seq2seq.make_model(tmp_path, "bart", **sizes, encoder_attention_heads=1, decoder_attention_heads=1)
    sources = prompts(*[1024] * 32)
    params = SamplingParams(num_beams=5, n=5, max_tokens=1024, ignore_eos=True, logprobs=0)
    with LLM(model, kv_cache_bytes=3300 * 2 * 16 * 16 * 4) as llm:
        results, stats = llm.generate(sources, params), llm._engine.stats()
        assert stats.preemptions > 0
        assert stats.kv_blocks_used == 0
    assert {len(output.token_ids) for result in results for output in result.outputs} == {1024}
    last = results[-1].outputs[-1]
    assert last.logprobs == pytest.approx(expected_scores(reference(model), sources[-1], last.token_ids), abs=TOLERANCE)


def test_refusals(make, tmp_path):
    model, _ = make("bart")
    table = seq2seq.make_adapter(tmp_path / "table", model, target_modules=["embed_tokens"])
    with LLM(model) as llm:
        for call, message in [
            (lambda: llm.generate(prompts(97)), "97 tokens, but max_model_len is 96"),
            (lambda: llm.score(SOURCES), "targets"),
            (lambda: llm.generate(SOURCES, language_task_uids=1), "hold their own languages"),
            (lambda: llm.add_adapter("table", table), "embed"),
        ]:
            with pytest.raises(ManyLoraError, match=message):
                call()
        assert len(llm.generate(prompts(96), sampled(200))[0].outputs[0].token_ids) == 96
