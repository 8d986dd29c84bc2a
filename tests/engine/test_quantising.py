"""`quantization=` and `kv_cache_dtype="fp8"`: against PEFT on the rounded weights, and alone against any batch."""

import shutil
from dataclasses import replace

import pytest
import seq2seq
import torch
from families import build
from safetensors.torch import load_file, save_file
from tiny import (
    assert_serves,
    edit_tensors,
    expected_scores,
    make_adapter,
    make_model,
    prompts,
    reference,
    sampled,
)
from transformers import DynamicCache

from manylora import LLM, ManyLoraError
from manylora.formats.detect import open_model
from manylora.formats.quantising import as_served
from manylora.model.weight_format import WeightFormat
from manylora.protocol.options import Options
from manylora.storage.quantised import source_of
from manylora.storage.rounding import rounded
from manylora.storage.tensors import LazyTensor

(PROMPT,) = prompts(40, seed=7)
SHARDED = {"tp": 3, "pp": 2, "launcher": "threads"}
THOROUGH = pytest.mark.thorough


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    root = tmp_path_factory.mktemp("tuned")
    model = make_model(root / "model", num_hidden_layers=2)
    kinds = {"lora": {"r": 5}, "dora": {"r": 3, "use_dora": True}}
    return model, {None: None} | {name: make_adapter(root / "all" / name, model, **how) for name, how in kinds.items()}


def engine(tuned, **options):
    return LLM(tuned[0], tuned[1]["lora"].parent, **options)


def rounded_copy(model, mode, folder):
    """Saves the model with each matrix replaced by the values that its codes stand for."""
    tensors = as_served(open_model(model), Options(quantization=mode)).tensors.values()
    values = {tensor.name: tensor.read().contiguous() for tensor in tensors if source_of(tensor)}
    shutil.copytree(model, folder)
    save_file(load_file(model / "model.safetensors") | values, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.parametrize(
    ("mode", "options"),
    [
        ("w4a16", SHARDED),
        ("w8a16", {}),
        pytest.param("fp8", SHARDED, marks=THOROUGH),
        pytest.param("w4a16", {"backend": "reference"}, marks=THOROUGH),
    ],
    ids=str,
)
def test_adapters_are_exact_on_the_rounded_weights(tuned, tmp_path, mode, options):
    with engine(tuned, quantization=mode, **options) as llm:
        assert_serves(llm, rounded_copy(tuned[0], mode, tmp_path / "rounded"), tuned[1])


@pytest.mark.parametrize("bits", [4, 8])
def test_rounding_beats_the_plain_rule_and_does_not_depend_on_the_slice(bits):
    values = torch.randn(256, 1000, generator=torch.Generator().manual_seed(0))
    values[7, :64] = 0
    ours = rounded(LazyTensor.holding("w", "memory", values), WeightFormat(f"int{bits}", "float16"), 32)
    groups = values[8:, :992].reshape(-1, 32)
    steps = groups.abs().amax(1, keepdim=True) / (2 ** (bits - 1) - 1)
    plain_error = ((groups / steps).round() * steps - groups).norm()
    assert (ours.read()[8:, :992].reshape(-1, 32) - groups).norm() < 0.92 * plain_error
    assert not ours.read()[7, :64].any()
    assert torch.equal(ours.read(range(3, 9), range(45, 999)), ours.read()[3:9, 45:999])


@pytest.mark.parametrize("bits", [4, 8])
def test_rounded_inputs_stay_close_to_unrounded_ones(tuned, tmp_path, bits):
    """One step in 127 is far less than an adapter changes."""
    model, adapters = rounded_copy(tuned[0], f"w{bits}a16", tmp_path / "rounded"), tuned[1]
    with engine(tuned, quantization=f"w{bits}a8") as llm:
        ours = torch.tensor(llm.score([PROMPT] * 3, list(adapters)))
    exact = torch.tensor([expected_scores(model, adapter, PROMPT) for adapter in adapters.values()])
    assert 1e-3 < (ours - exact).abs().mean() < 0.05 * (exact[0] - exact[1]).abs().mean()


@pytest.mark.parametrize(
    "options",
    [
        {"quantization": "w4a8"},
        {"quantization": "w8a8", "tp": 3, "kv_cache_dtype": "fp8"},
        {"quantization": "w4a16", "dtype": "bfloat16"},
        pytest.param({"quantization": "w8a16", "tp": 2}, marks=THOROUGH),
        pytest.param({"quantization": "fp8"}, marks=THOROUGH),
    ],
    ids=str,
)
def test_bits_do_not_depend_on_the_batch(tuned, options):
    others, params = prompts(*range(3, 60, 4)), sampled(12, logprobs=3)
    with engine(tuned, launcher="threads", **options) as llm:
        (alone,) = llm.generate([PROMPT], params, "dora")
    with engine(tuned, launcher="threads", pp=2, max_num_batched_tokens=29, **options) as llm:
        *_, among = llm.generate([*others, PROMPT], params, [*tuned[1]] * 5 + ["dora"])
        assert among.outputs == alone.outputs
        assert llm.score([PROMPT + alone.outputs[0].token_ids], "dora")[0][-12:] == alone.outputs[0].logprobs


class RoundingCache(DynamicCache):
    def __init__(self, scales):
        super().__init__()
        self.scales = scales

    def update(self, keys, values, layer, *_, **__):
        pairs = zip((keys, values), self.scales.get(layer, (1, 1)), strict=True)
        rounded = ((x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale for x, scale in pairs)
        return super().update(*rounded, layer)


@pytest.mark.parametrize("scales", [{}, {1: (37.0, 0.004)}], ids=["no scales", "the checkpoint's"])
def test_fp8_kv_equals_peft_with_a_cache_that_rounds(tuned, scales):
    (model, adapters), sizes, prompt = tuned, {"kv_cache_bytes": 1 << 20}, PROMPT[:18]
    with torch.no_grad():
        output = reference(model, adapters["lora"])(torch.tensor([prompt]), past_key_values=RoundingCache(scales))
    expected = output.logits[0].log_softmax(-1)[range(len(prompt) - 1), prompt[1:]].tolist()
    scaled = replace(open_model(model), kv_scales=scales)
    with LLM(scaled, adapters["lora"].parent, kv_cache_dtype="fp8", **sizes) as small, LLM(scaled, **sizes) as usual:
        assert small.score([prompt], "lora")[0] == pytest.approx(expected, abs=1e-3)
        assert small.kv_cache_tokens // 64 == 4 * usual.kv_cache_tokens // 64
        assert usual.score([PROMPT])[0] == pytest.approx(expected_scores(model, None, PROMPT), abs=1e-3)


def test_an_fp8_cache_does_not_hide_an_overflow(tuned):
    """The factors are finite, but a key or value that they make is infinity less infinity."""
    rows, columns = open_model(tuned[0]).tensors[1, "v", "weight"].shape
    huge = {"lora_A": torch.full((2, columns), 3e38), "lora_B": torch.tensor([[1.0, -1.0]]).repeat(rows, 1)}
    tensors = {f"base_model.model.model.layers.1.self_attn.v_proj.{name}.weight": each for name, each in huge.items()}
    with engine(tuned, kv_cache_dtype="fp8") as llm:
        llm.add_adapter("huge", tensors, config={"r": 2, "target_modules": ["v_proj"], "layers_to_transform": [1]})
        with pytest.raises(ManyLoraError, match="NaN or overflowed"):
            llm.generate([PROMPT], sampled(1), "huge")


def test_sleep_brings_the_same_codes_back(tuned):
    with engine(tuned, quantization="w4a8") as llm:
        before = llm.score([PROMPT], "dora")
        llm.sleep(level=2)
        llm.wake_up()
        assert llm.score([PROMPT], "dora") == before


@THOROUGH
@pytest.mark.parametrize("family", ["gpt2", "phi3", "falcon 40b"])
def test_fused_and_transposed_matrices_are_quantised(tmp_path, family):
    model = build(tmp_path, family)[0]
    with LLM(model, quantization="w8a16", tp=2, launcher="threads") as llm:
        gaps = (torch.tensor(llm.score([PROMPT])[0]) - torch.tensor(expected_scores(model, None, PROMPT))).abs()
    assert 1e-4 < gaps.mean() < 0.05


@THOROUGH
def test_an_encoder_and_its_decoder_are_quantised(tmp_path):
    model, scores = seq2seq.make_model(tmp_path, "bart"), []
    for options in ({}, {"quantization": "w8a8", "kv_cache_dtype": "fp8", "pp": 2}):
        with LLM(model, launcher="threads", **options) as llm:
            scores.append(torch.tensor(llm.score([[5, 6, 7, 8, 9]], targets=[list(range(10, 30))])[0]))
    assert 1e-4 < (scores[0] - scores[1]).abs().mean() < 0.1


@THOROUGH
@pytest.mark.parametrize("family", ["m2m100", "marian"])
def test_a_translation_models_adapter_is_exact_on_the_rounded_weights(tmp_path, family):
    model, options = seq2seq.make_model(tmp_path / "model", family), {"max_tokens": 8}
    adapter = seq2seq.make_adapter(tmp_path / "a", model, target_modules="all-linear")
    copy = rounded_copy(model, "w4a16", tmp_path / "rounded")
    with LLM(model, {"a": adapter}, quantization="w4a16") as llm:
        results = llm.generate([[5, 6, 7, 8, 9]] * 2, seq2seq.params_of(options), ["a", None])
    for result, own in zip(results, (adapter, None), strict=True):
        seq2seq.assert_generates(result, seq2seq.reference(copy, own), options)


@pytest.mark.parametrize("value", [torch.nan, 1e30])
def test_a_weight_that_cannot_be_rounded_is_named(tuned, tmp_path, value):
    model, name = shutil.copytree(tuned[0], tmp_path / "model"), "model.layers.1.mlp.up_proj.weight"
    edit_tensors(model / "model.safetensors", lambda tensors: tensors[name][3].fill_(value))
    with pytest.raises(ManyLoraError, match=f"{name}.* holds NaN, or a value that is too large"):
        LLM(model, quantization="w4a8")


def test_what_cannot_be_quantised_is_refused_by_name(tuned):
    with pytest.raises(ManyLoraError, match=r"quantization is 'awq'.*w4a16"):
        LLM(tuned[0], quantization="awq")
    quantised = as_served(open_model(tuned[0]), Options(quantization="w4a16"))
    with pytest.raises(ManyLoraError, match=r'never requantised.*"w4a16" or "w4a8"'):
        LLM(quantised, quantization="fp8")
