"""`fully_sharded_loras`: both factors are cut over TP. Against transformers with PEFT, on every back end."""

import shutil

import pytest
import seq2seq
import torch
from families import build
from tiny import (
    PROJECTIONS,
    TOLERANCE,
    assert_matches,
    assert_serves,
    edit_tensors,
    expected_scores,
    make_adapter,
    make_model,
    prompts,
    sampled,
)

from manylora import LLM
from manylora.worker.adapters.tables import PointerTables
from manylora.worker.comm import groups

thorough = pytest.mark.thorough
SHARDED = {"fully_sharded_loras": True, "launcher": "threads"}
MIX = {"plain": 0.7, "wide": -1.5}
KINDS = {
    "dora": {"r": 5, "use_dora": True, "bias": "all"},
    "bias": {"r": 1, "lora_bias": True, "target_modules": ["v_proj", "o_proj", "down_proj"]},
    "pissa": {"r": 3, "init_lora_weights": "pissa"},
    "wide": {"r": 70, "target_modules": ["k_proj", "o_proj"], "layers_to_transform": [1]},
    "ends": {"r": 2, "target_modules": [*PROJECTIONS, "embed_tokens", "lm_head"]},
    "plain": {"r": 7, "lora_alpha": 3},
}


@pytest.fixture(scope="module")
def kinds(tmp_path_factory):
    root = tmp_path_factory.mktemp("kinds")
    model = make_model(root / "model", num_hidden_layers=2, tie_word_embeddings=False)
    return model, {name: make_adapter(root / name, model, **options) for name, options in KINDS.items()}


def parts_of_the_mix(adapters):
    return tuple((adapters[name], weight) for name, weight in MIX.items())


@pytest.mark.parametrize(
    ("backend", "tp", "pp"),
    [
        ("cpu", 3, 1),
        *(pytest.param(*case, marks=thorough) for case in [("cpu", 2, 2), ("cpu", 4, 1), ("reference", 4, 1)]),
    ],
)
def test_every_kind_of_lora_in_one_batch(kinds, backend, tp, pp):
    model, adapters = kinds
    with LLM(model, adapters, tp, pp, backend=backend, **SHARDED) as llm:
        assert_serves(llm, model, adapters | {None: None})
        for result in llm.generate(prompts(9, 60), sampled(2), MIX):
            assert_matches(result, model, parts_of_the_mix(adapters))


@thorough
@pytest.mark.parametrize(("tp", "names"), [(2, ["dora", MIX]), (3, ["bias", None]), (4, ["dora"])])
def test_on_triton(kinds, tp, names):
    model, adapters = kinds
    with LLM(model, adapters, tp, backend="triton", **SHARDED) as llm:
        results = llm.generate(prompts(*(7, 1)[: len(names)]), sampled(1), names)
    for name, result in zip(names, results, strict=True):
        assert_matches(result, model, parts_of_the_mix(adapters) if name == MIX else adapters.get(name))


@thorough
@pytest.mark.parametrize(
    ("variant", "backend", "tp", "cuts_experts"),
    [
        ("gpt_oss", "cpu", 3, True),
        ("gpt_oss", "reference", 2, True),
        ("gpt_oss", "triton", 2, True),
        ("qwen3_next", "cpu", 2, True),
        ("qwen2_moe", "cpu", 3, False),
        ("falcon 7b", "cpu", 4, False),
    ],
)
def test_other_families(tmp_path, monkeypatch, variant, backend, tp, cuts_experts):
    if cuts_experts:
        monkeypatch.setattr("manylora.model.layout._NARROWEST_EXPERT_CUT", 1)
    model, adapter = build(tmp_path, variant)
    with LLM(model, {"a": adapter}, tp, backend=backend, **SHARDED) as llm:
        for result in llm.generate(prompts(9, 2), sampled(2), ["a", None]):
            assert_matches(result, model, adapter if result.adapter else None)


@thorough
@pytest.mark.parametrize("backend", ["cpu", "triton"])
def test_dora_on_cut_experts(tmp_path, monkeypatch, backend):
    """PEFT has no DoRA for stacked experts, so transformers runs weights that were merged by DoRA's formula."""
    monkeypatch.setattr("manylora.model.layout._NARROWEST_EXPERT_CUT", 1)
    model, _ = build(tmp_path, "mixtral")
    merged, tensors = shutil.copytree(model, tmp_path / "merged"), {}

    def merge(weights):
        for name in (name for name in weights if ".experts." in name):
            (outputs, inputs), path = weights[name].shape, f"base_model.model.{name.removesuffix('weight')}lora_"
            a, b, magnitude = torch.randn(3, inputs) / 6, torch.randn(outputs, 3) / 6, 1 + torch.rand(outputs)
            tensors.update({f"{path}A.weight": a, f"{path}B.weight": b, f"{path}magnitude_vector": magnitude})
            weights[name] = torch.nn.functional.normalize(weights[name] + 2 * b @ a) * magnitude[:, None]

    edit_tensors(merged / "model.safetensors", merge)
    config = {"peft_type": "LORA", "r": 3, "lora_alpha": 6, "use_dora": True, "target_modules": ["w1", "w2", "w3"]}
    with LLM(model, None, 2, backend=backend, **SHARDED) as llm:
        llm.add_adapter("a", tensors, config=config)
        assert llm.score(prompts(5), "a")[0] == pytest.approx(expected_scores(merged, None, *prompts(5)), abs=TOLERANCE)


@thorough
def test_an_encoder_decoder_model(tmp_path):
    model = seq2seq.make_model(tmp_path / "model", "bart")
    adapter = seq2seq.make_adapter(tmp_path / "lora", model, r=5, target_modules="all-linear")
    with LLM(model, {"a": adapter}, 3, 2, **SHARDED) as llm:
        source = [5, 9, 17, 4, 30, 2]
        (output,) = llm.generate([source], sampled(4), "a")[0].outputs
    expected = seq2seq.expected_scores(seq2seq.reference(model, adapter), source, output.token_ids)
    assert output.logprobs == pytest.approx(expected, abs=TOLERANCE)


@thorough
def test_a_rank_holds_its_share_of_an_adapter(tmp_path, monkeypatch):
    shape = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 8, "num_key_value_heads": 4}
    model = make_model(tmp_path / "model", num_hidden_layers=1, **shape, head_dim=32)
    adapter = make_adapter(tmp_path / "lora", model, r=3)
    sizes, install = [], PointerTables.install
    monkeypatch.setattr(
        PointerTables, "install", lambda self, slot, own: (sizes.append(own.memory.nbytes), install(self, slot, own))
    )
    for tp in (1, 2, 4):
        with LLM(model, {"a": adapter}, tp, **SHARDED) as llm:
            assert_matches(llm.generate(prompts(5), sampled(2), "a")[0], model, adapter)
            assert llm._engine.stats().adapter_bytes_used == max(sizes[-tp:]) <= 1.1 * sizes[0] / tp


def test_only_full_sharding_adds_collectives_and_they_are_rank_sized(zoo, monkeypatch):
    sizes, all_reduce = [], groups.TPGroup.all_reduce

    def counted(self, x):
        sizes.extend([x.numel()] * (self._rank == 0))
        all_reduce(self, x)

    def reduced(llm, adapter):
        sizes.clear()
        llm.score(prompts(11), adapter)
        return sorted(sizes)

    monkeypatch.setattr(groups._ThreadGroup, "all_reduce", counted)
    with zoo.engine(tp=2) as llm:
        usual = reduced(llm, None)
        assert reduced(llm, "wide") == usual
    with zoo.engine(tp=2, fully_sharded_loras=True) as llm:
        assert reduced(llm, None) == usual
        tokens = usual[0] // 54
        for adapter, width in (("one", 64), ("wide", 256)):
            assert reduced(llm, adapter) == sorted(usual + [tokens * parts * width for parts in (3, 1, 2, 1)] * 5)


@thorough
@pytest.mark.usefixtures("ray_cluster")
def test_recorded_steps_serve_any_rank_with_the_same_bits(zoo):
    """Only ranks that are processes record their steps. Steps of two tokens replay with other adapters each time."""
    inputs, params = prompts(9, 30), sampled(6)
    with zoo.engine(tp=2, fully_sharded_loras=True, launcher="ray") as llm:
        seen = set()
        for salt, other in enumerate([None, "one", "wide", "three", "wide"]):
            results = llm.generate(inputs, sampled(6, cache_salt=str(salt)), ["five", other])
            for result in results:
                assert_matches(result, zoo.model, zoo.adapters[result.adapter])
            seen.add(tuple(results[0].outputs[0].logprobs))
        assert seen == {tuple(llm.generate(inputs[:1], params, "five")[0].outputs[0].logprobs)}
