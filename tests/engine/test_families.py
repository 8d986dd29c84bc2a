"""Every family against transformers with PEFT, on contexts longer than its window."""

import json

import pytest
import torch
from families import VARIANTS, build
from safetensors.torch import load_file
from seq2seq import CONFIGS
from tiny import (
    TOLERANCE,
    assert_matches,
    assert_serves,
    edit_json,
    edit_tensors,
    expected_scores,
    load_base,
    make_adapter,
    prompts,
    sampled,
)
from transformers import AutoConfig

from manylora import LLM
from manylora.model.families import FAMILIES, parse_config
from manylora.protocol.fields import Fields

pytestmark = pytest.mark.long
ALWAYS_ON_TRITON = ("gemma2", "gpt2")
# Each of these differs from a variant that `make test` runs only in options or sizes.
FURTHER = (
    *("gemma", "gpt_bigcode with all heads", "falcon 11b", "phi3 4 mini", "ministral", "smollm3", "granitemoehybrid"),
    *("qwen2_moe", "qwen3_moe", "qwen3_5_text", "qwen3_5_moe_text"),
)
# These also run on one rank in `make test`.
ALWAYS_ALONE = ("llama", "mixtral", "gemma2", "falcon 7b", "gpt2", "gemma3_text", "gpt_oss", "qwen3_next")


def cases(names, always):
    return [pytest.param(name, marks=() if name in always else pytest.mark.thorough) for name in names]


@pytest.fixture(scope="module")
def family(request, tmp_path_factory):
    return build(tmp_path_factory.mktemp("family"), request.param)


def test_no_family_is_left_out():
    assert {variant.split()[0] for variant in VARIANTS} | {family for family, _ in CONFIGS.values()} == FAMILIES.keys()


def assert_on_the_c_kernels(model, adapter, ranks):
    with LLM(model, {"a": adapter}, tp=ranks, pp=ranks, launcher="threads") as llm:
        assert_serves(llm, model, {None: None, "a": adapter})


@pytest.mark.parametrize("family", cases(VARIANTS, ALWAYS_ALONE), indirect=True)
def test_on_the_c_kernels(family):
    assert_on_the_c_kernels(*family, 1)


@pytest.mark.parametrize("family", cases(VARIANTS, VARIANTS.keys() - FURTHER), indirect=True)
def test_on_the_c_kernels_at_tp_2_and_pp_2(family):
    assert_on_the_c_kernels(*family, 2)


@pytest.mark.parametrize("family", cases(VARIANTS, ALWAYS_ON_TRITON), indirect=True)
def test_on_triton(family):
    """The prefill gives the first token. Two decode steps follow, and the second reads the KV of the first."""
    model, adapter = family
    with LLM(model, {"a": adapter}, tp=2, pp=2, launcher="threads", backend="triton") as llm:
        for result in llm.generate(prompts(11, 2), sampled(3), ["a", None]):
            assert len(result.outputs[0].logprobs) == 3
            assert_matches(result, model, adapter if result.adapter else None)


@pytest.mark.parametrize("variant", ["falcon 40b", "gpt2", "phi3", "qwen3", "nemotron"])
def test_dora_biases_norms_and_rebuilt_starts_on_fused_and_transposed_modules(tmp_path, variant):
    model, _ = build(tmp_path, variant)
    norms = [
        name
        for name in ("ln_attn", "ln_2", "ln_f", "k_norm", "input_layernorm")
        if name in str(load_file(model / "model.safetensors").keys())
    ]
    kinds = {
        "dora": {"use_dora": True, "bias": "all"},
        "norms": {"modules_to_save": norms},
        "pissa": {"init_lora_weights": "pissa"},
        "olora": {"init_lora_weights": "olora"},
    }
    common = {"target_modules": "all-linear", "fan_in_fan_out": variant == "gpt2"}
    adapters = {name: make_adapter(tmp_path / name, model, **common, **kind) for name, kind in kinds.items()}
    with LLM(model, adapters, tp=2, launcher="threads") as llm:
        assert_serves(llm, model, adapters)


@pytest.mark.thorough
@pytest.mark.parametrize("variant", ["gemma3_text", "qwen3_next", "qwen3_5_text", "gpt_oss", "qwen2_moe"])
def test_dora_biases_norms_and_rebuilt_starts_beside_experts_gates_and_delta_nets(tmp_path, monkeypatch, variant):
    # PEFT would shorten a long list of targets to names such as up_proj, which it then takes for the experts' too.
    monkeypatch.setattr("peft.tuners.tuners_utils.MIN_TARGET_MODULES_FOR_OPTIMIZATION", 1000)
    model, _ = build(tmp_path, variant)
    linears = [name for name, module in load_base(model).named_modules() if isinstance(module, torch.nn.Linear)]
    norms = [name for name, _ in load_base(model).named_modules() if name.endswith("norm")]
    wide = [name for name in linears[:-1] if not name.endswith("shared_expert_gate")]  # it has one row, so rank 1
    kinds = {
        "dora": {"use_dora": True, "bias": "all", "target_modules": linears[:-1]},
        "biases": {"lora_bias": True},
        "norms": {"modules_to_save": norms},
        "pissa": {"init_lora_weights": "pissa"},
    }
    adapters = {
        name: make_adapter(tmp_path / name, model, **{"target_modules": wide} | kind) for name, kind in kinds.items()
    }
    with LLM(model, adapters, tp=2, launcher="threads") as llm:
        assert_serves(llm, model, adapters)


def test_every_layout_of_experts(tmp_path):
    """Stacked in the model's file too; and the adapter as PEFT saves it now, as 0.18 did, and by expert."""
    model, stacked = build(tmp_path, "mixtral", save_original_format=False)
    assert "model.layers.0.mlp.experts.down_proj" in load_file(model / "model.safetensors")
    down = make_adapter(tmp_path / "down", model, target_modules=[], target_parameters=["mlp.experts.down_proj"])
    swapped = make_adapter(
        tmp_path / "old" / "down", model, target_modules=[], target_parameters=["mlp.experts.down_proj"]
    )

    def swap(tensors):  # A is [expert, rank, in] and B is [out, rank, expert]
        for name in [name for name in tensors if "lora_A" in name]:
            a, b = tensors[name].view(3, 4, -1), tensors[name.replace("_A", "_B")].view(-1, 4, 3)
            tensors[name] = b.permute(2, 1, 0).reshape(12, -1).contiguous()
            tensors[name.replace("_A", "_B")] = a.permute(2, 1, 0).reshape(-1, 12).contiguous()

    edit_tensors(swapped / "adapter_model.safetensors", swap)
    by_expert = make_adapter(tmp_path / "by expert", model, target_modules=["q_proj"])
    shapes = {f"experts.{e}.w{n}": (48, 68) if n == 2 else (68, 48) for e in range(3) for n in (1, 2, 3)} | {
        "gate": (3, 48)
    }
    factors = {
        f"base_model.model.model.layers.{layer}.block_sparse_moe.{name}.lora_{factor}.weight": 0.15 * torch.randn(shape)
        for layer in range(2)
        for name, (outputs, inputs) in shapes.items()
        for factor, shape in (("A", (4, inputs)), ("B", (outputs, 4)))
    }
    edit_tensors(by_expert / "adapter_model.safetensors", lambda tensors: tensors.update(factors))
    edit_json(by_expert / "adapter_config.json", target_modules=["q_proj", "w1", "w2", "w3", "gate"])
    adapters = {"stacked": stacked, "down": down, "swapped": swapped, "by expert": by_expert}
    with LLM(model, adapters, tp=2, pp=2, launcher="threads") as llm:
        assert_serves(llm, model, adapters | {"swapped": down, None: None})


@pytest.mark.parametrize(("variant", "zipped"), [("gpt2", False), ("falcon 40b", True)])
def test_pytorch_model_bin_in_shards(tmp_path, variant, zipped):
    model, adapter = build(tmp_path, variant)
    (prompt,) = prompts(20)
    expected, tensors = expected_scores(model, adapter, prompt), load_file(model / "model.safetensors")
    weight_map = {name: f"pytorch_model-{index % 2}.bin" for index, name in enumerate(tensors)}
    for file in set(weight_map.values()):
        shard = {name: tensor.clone() for name, tensor in tensors.items() if weight_map[name] == file}
        torch.save(shard, model / file, _use_new_zipfile_serialization=zipped)
    (model / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": weight_map}))
    (model / "model.safetensors").unlink()
    with LLM(model, {"a": adapter}, tp=2, launcher="threads") as llm:
        assert llm.score([prompt], "a")[0] == pytest.approx(expected, abs=TOLERANCE)


@pytest.mark.parametrize("name", FAMILIES)
def test_absent_and_null_fields_take_transformers_defaults(name):
    # This family's defaults are Mamba layers with experts, which are refused.
    stated = {"layer_types": ["attention"] * 32, "num_local_experts": 0} if name == "granitemoehybrid" else {}
    written = AutoConfig.for_model(name, **stated).to_dict()
    spec = parse_config(Fields({"model_type": name} | stated, ""))
    assert spec == parse_config(Fields(written, ""))
    assert spec == parse_config(Fields(written | {"vocab_size": float(spec.vocab_size)}, ""))
    meaningful = (
        *stated,
        "model_type",
        "sliding_window",
        "num_key_value_heads",
        "attn_logit_softcapping",
        "final_logit_softcapping",
    )
    assert spec == parse_config(
        Fields({key: value if key in meaningful else None for key, value in written.items()}, "")
    )
