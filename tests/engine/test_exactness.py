"""Log-probabilities against transformers with PEFT."""

import pytest
import torch
from tiny import (
    PROJECTIONS,
    TOLERANCE,
    assert_matches,
    assert_serves,
    edit_json,
    edit_tensors,
    expected_scores,
    make_adapter,
    make_model,
    prompts,
    sampled,
)

from manylora import LLM

BLOCK_BYTES = 5 * 3 * 2 * 16 * 16 * 4  # of the zoo's model on one rank
QUICK_SPLITS = [(1, 1), (1, 3), (2, 2), (3, 1), (4, 1)]


def test_every_adapter_of_the_zoo_moves_the_result_far_past_the_tolerance(zoo):
    (prompt,) = prompts(30)
    scores = torch.tensor([expected_scores(zoo.model, adapter, prompt) for adapter in zoo.adapters.values()])
    assert torch.pdist(scores, torch.inf).min() > 100 * TOLERANCE


@pytest.mark.parametrize(
    ("tp", "pp"),
    [
        pytest.param(tp, pp, marks=() if (tp, pp) in QUICK_SPLITS else pytest.mark.thorough)
        for tp in (1, 2, 3, 4)
        for pp in (1, 2, 3)
    ],
)
def test_mixed_batch(zoo, tp, pp):
    with zoo.engine(tp=tp, pp=pp, max_num_batched_tokens=70) as llm:
        assert {rank.backend for rank in llm.ranks} == {"cpu"}
        zoo.check(llm)


@pytest.mark.parametrize(
    "options",
    [
        {"pp": 5},
        pytest.param({"tp": 9}, marks=pytest.mark.thorough),
        {"pp": 3, "layer_split": [1, 3, 1]},
        {"backend": "reference"},
        pytest.param({"backend": "reference", "tp": 2, "pp": 2}, marks=pytest.mark.thorough),
        {"enforce_eager": True},
        {"max_batch_size": 1, "max_num_batched_tokens": 1},
    ],
    ids=str,
)
def test_mixed_batch_at_the_edges(zoo, options):
    with zoo.engine(**options) as llm:
        zoo.check(llm)


@pytest.mark.parametrize(("tp", "pp"), [(1, 1), (2, 2), pytest.param(4, 3, marks=pytest.mark.thorough)])
def test_preemption_and_prefix_hits(zoo, tp, pp):
    names, (shared,) = list(zoo.adapters)[::pp], prompts(35)
    inputs = [shared + own for own in prompts(*[3] * len(names), seed=1)]
    cache = {(1, 1): 14 * BLOCK_BYTES, (2, 2): 6 * BLOCK_BYTES, (4, 3): 2 * BLOCK_BYTES}[tp, pp]
    with zoo.engine(tp=tp, pp=pp, kv_cache_bytes=cache, max_model_len=100) as llm:
        twice = [name for name in names for _ in range(2)]
        results = llm.generate([prompt for prompt in inputs for _ in range(2)], sampled(50), twice)
        assert llm._engine.stats().preemptions > 0
    assert results[1].num_cached_tokens == 32
    assert [result.num_cached_tokens for result in results[::2]] == [0] * len(names)  # never another adapter's
    for result in results:
        assert_matches(result, zoo.model, zoo.adapters[result.adapter])


@pytest.fixture(scope="module")
def two_kv_heads(tmp_path_factory):
    root = tmp_path_factory.mktemp("two")
    model = make_model(root / "model", num_attention_heads=6, num_key_value_heads=2, tie_word_embeddings=False)
    return model, {name: make_adapter(root / name, model, target_modules=[name]) for name in PROJECTIONS}


@pytest.mark.parametrize("tp", [1, 2, 4])
def test_each_projection_alone_and_shared_kv_heads(two_kv_heads, tp):
    model, adapters = two_kv_heads
    with LLM(model, adapters, tp=tp, launcher="threads") as llm:
        assert_serves(llm, model, adapters | {None: None})


@pytest.mark.parametrize("tp", [1, 2])
def test_a_zero_adapter_gives_exactly_the_base(zoo, tmp_path, tp):
    adapters = {"zero": make_adapter(tmp_path / "zero", zoo.model, strength=0)}
    with zoo.engine(adapters=adapters, dtype="bfloat16", tp=tp) as llm:
        base, adapted = llm.score(prompts(40) * 2, [None, "zero"])
    assert adapted == base


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bit_error_is_at_most_twice_pefts(zoo, dtype):
    (prompt,) = prompts(200)
    with zoo.engine(dtype=dtype, tp=2) as llm:
        for name in (None, "five", "wide"):
            exact = torch.tensor(expected_scores(zoo.model, zoo.adapters[name], prompt))
            theirs = torch.tensor(expected_scores(zoo.model, zoo.adapters[name], prompt, getattr(torch, dtype))) - exact
            ours = torch.tensor(llm.score([prompt], name)[0]) - exact
            assert 0 < ours.abs().mean() <= 2 * theirs.abs().mean()
            assert ours.abs().max() <= 2 * theirs.abs().max()


def test_16000_tokens_of_context(tmp_path):
    small = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
    model = make_model(tmp_path / "model", max_position_embeddings=16384, **small)
    adapter, (prompt,) = make_adapter(tmp_path / "adapter", model), prompts(16000)
    with LLM(model, {"a": adapter}) as llm:
        (scores,), (result,) = llm.score([prompt], "a"), llm.generate([prompt], sampled(8), "a")
    expected = expected_scores(model, adapter, prompt + result.outputs[0].token_ids)
    assert scores + result.outputs[0].logprobs == pytest.approx(expected, abs=TOLERANCE)


ORIGINAL = {"original_max_position_embeddings": 32}


@pytest.mark.parametrize("as_transformers_4", [False, True])
@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "default"},
        {"rope_type": "linear", "factor": 4.0},
        {"rope_type": "dynamic", "factor": 4.0},
        {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL},
        {"rope_type": "yarn", "factor": 8.0, **ORIGINAL},
        {"rope_type": "yarn", "factor": 8.0, "beta_fast": 4.0, "mscale": 2.0, "mscale_all_dim": 1.0, **ORIGINAL},
        {"rope_type": "yarn", "factor": 8.0, "attention_factor": 0.8, "truncate": False, **ORIGINAL},
    ],
    ids=lambda scaling: scaling["rope_type"],
)
def test_rotary_scaling(tmp_path, scaling, as_transformers_4):
    model = make_model(tmp_path, num_hidden_layers=2, rope_parameters=scaling | {"rope_theta": 300.0})
    (prompt,) = prompts(150)
    expected = expected_scores(model, None, prompt)
    if as_transformers_4:
        old = {key.replace("rope_type", "type"): value for key, value in scaling.items()}
        edit_json(model / "config.json", rope_parameters=None, rope_scaling=old, rope_theta=300.0)
    with LLM(model) as llm:
        assert llm.max_model_len == (1024 if scaling["rope_type"] == "linear" else 256)
        assert llm.score([prompt])[0] == pytest.approx(expected, abs=TOLERANCE)


@pytest.mark.parametrize(
    "changes",
    [
        {"attention_bias": False, "num_key_value_heads": 9},
        {"mlp_bias": False, "num_key_value_heads": 1, "hidden_act": "gelu"},
        {"head_dim": 80, "rms_norm_eps": 0.1, "hidden_act": "gelu_pytorch_tanh"},
    ],
    ids=str,
)
def test_other_shapes_of_llama(tmp_path, changes):
    model = make_model(tmp_path / "model", num_hidden_layers=2, **changes)
    adapter = make_adapter(tmp_path / "adapter", model)
    with LLM(model, {"a": adapter}, tp=2, launcher="threads") as llm:
        assert_serves(llm, model, {None: None, "a": adapter})


@pytest.mark.parametrize("stored", [torch.float16, torch.bfloat16])
def test_16_bit_files_computed_in_float32(tmp_path, stored):
    model = make_model(tmp_path / "model", dtype=stored, num_hidden_layers=2)
    adapter = make_adapter(tmp_path / "adapter", model)
    edit_tensors(adapter / "adapter_model.safetensors", lambda ts: {name: t.to(stored) for name, t in ts.items()})
    with LLM(model, {"a": adapter}, dtype="float32") as llm:
        assert_serves(llm, model, {None: None, "a": adapter})
