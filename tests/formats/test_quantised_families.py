"""Quantised experts in every format, and the newer families on quantised bases, against PEFT on the same weights."""

import json
import re
import shutil
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from families import MULTIMODAL, NEWER, config_of, everywhere
from quantisers import WEIGHTS, WRITERS, edit_settings, make_source, quantise, trained_on
from safetensors.torch import load_file, save_file
from tiny import (
    TOLERANCE,
    assert_serves,
    edit_json,
    edit_tensors,
    expected_scores,
    load_base,
    make_adapter,
    prompts,
    save_model,
)
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from manylora import LLM, ManyLoraError, tools
from manylora.formats.detect import open_model
from manylora.formats.quantising import as_served
from manylora.formats.random_weights import random_model
from manylora.protocol.options import Options
from manylora.storage.quantised import source_of
from manylora.tools.merging import write_model

pytestmark = pytest.mark.thorough
SHARDED = {"tp": 2, "pp": 2}
EXPERTS = 3
STACK = "model.layers.0.mlp.experts.gate_up_proj"


def assert_exact(model, dense, adapter, **options):
    adapter = trained_on(adapter, model, dense.parent / f"adapter {len(list(dense.parent.iterdir()))}")
    with LLM(model, {"a": adapter}, dtype="float32", launcher="threads", **options) as llm:
        assert_serves(llm, dense, {None: None, "a": adapter})


def with_tensors(source, folder, tensors, settings=None):
    shutil.copytree(source, folder)
    save_file({name: each.contiguous() for name, each in tensors.items()}, folder / WEIGHTS, {"format": "pt"})
    if settings:
        edit_json(folder / "config.json", quantization_config=settings)
    return folder


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    """A mixture and its adapter; and a Llama with an MLP for each expert, since the tools quantise only linears."""
    root = tmp_path_factory.mktemp("mixture")
    sizes = {"hidden_size": 128, "moe_intermediate_size": 128, "num_experts": EXPERTS, "num_experts_per_tok": 2}
    model = save_model(root / "model", config_of("qwen3_moe", **sizes))
    llama = make_source(root / "llama", intermediate_size=128, num_hidden_layers=2 * EXPERTS)
    return model, make_adapter(root / "adapter", model, **everywhere(model)), llama


def with_experts_of(llama, model, folder):
    tensors = {name: each for name, each in load_file(model / WEIGHTS).items() if ".experts." not in name}
    for name, tensor in load_file(llama / WEIGHTS).items():
        if found := re.fullmatch(r"model\.layers\.(\d+)\.mlp\.(.*)", name):
            layer, expert = divmod(int(found[1]), EXPERTS)
            tensors[f"model.layers.{layer}.mlp.experts.{expert}.{found[2]}"] = tensor
    with_tensors(model, folder, tensors, json.loads((llama / "config.json").read_text()).get("quantization_config"))
    for file in llama.glob("hf_quant_config.json"):
        shutil.copy(file, folder)
    return folder


FOR_EXPERTS = ["fp8 in ragged blocks", "compressed mixture", "compressed nvfp4", "modelopt nvfp4"]
FOR_EXPERTS += ["gptq shuffled", "awq", "nf4", "llm.int8"]


@pytest.mark.parametrize("kind", FOR_EXPERTS)
def test_experts_in_each_format(mixture, tmp_path, kind):
    source, adapter, llama = mixture
    made = quantise(llama, tmp_path, WRITERS[kind])
    model, dense = (with_experts_of(own, source, tmp_path / f"{own.name} experts") for own in made)
    assert all(source_of(tensor) for key, tensor in open_model(model).tensors.items() if "." in key[1])
    assert_exact(model, dense, adapter, **SHARDED)


def in_fp8(source, root, is_chosen, block=None):
    """Quantises the chosen tensors with transformers. Returns the checkpoint and its dequantised twin."""
    config = FineGrainedFP8Config(weight_block_size=block)
    owner = SimpleNamespace(quantization_config=config)
    stored, dense = load_file(source / WEIGHTS), load_file(source / WEIGHTS)
    for name in [name for name, tensor in dense.items() if tensor.dim() > 1 and is_chosen(name)]:
        stored |= (made := Fp8Quantize(owner).convert({name: dense[name]}))
        dense[name] = Fp8Dequantize(owner)._dequantize_one(*made.values(), torch.float32)
        stored[re.sub(r"weight$|(?<=proj)$", lambda end: "_" * (not end[0]) + "activation_scale", name)] = torch.ones(1)
    return with_tensors(source, root / "fp8", stored, config.to_dict()), with_tensors(source, root / "dense", dense)


def is_text_linear(name):
    return bool(re.search(r"(proj\w*|_linear)\.weight$", name)) and not re.search("vis|modal", name)


@pytest.mark.parametrize("variant", [*NEWER, *MULTIMODAL])
def test_each_family_on_an_fp8_base(tmp_path, variant):
    source = save_model(tmp_path / "source", config_of(variant))
    model, dense = in_fp8(source, tmp_path, is_text_linear)
    assert open_model(model).quantisation == "FP8"
    assert_exact(model, dense, make_adapter(tmp_path / "adapter", source, **everywhere(source)), **SHARDED)


@pytest.mark.parametrize("backend", ["cpu", "triton"])
def test_a_delta_net_whose_narrow_projections_stay_floats(tmp_path, backend):
    """As in Qwen3.5's FP8 checkpoints. One fused linear then has both codes and floats."""
    source = save_model(tmp_path / "source", config_of("qwen3_5", num_hidden_layers=2))
    narrow = ("in_proj_a.weight", "in_proj_b.weight")
    model, dense = in_fp8(source, tmp_path, lambda name: is_text_linear(name) and not name.endswith(narrow))
    assert {bool(source_of(open_model(model).tensors[0, f"delta_{part}", "weight"])) for part in "zb"} == {True, False}
    adapter = trained_on(make_adapter(tmp_path / "adapter", source, **everywhere(source)), model, tmp_path / "a")
    (prompt,) = prompts(9)
    with LLM(model, {"a": adapter}, dtype="float32", launcher="threads", backend=backend) as llm:
        assert llm.score([prompt], "a")[0] == pytest.approx(expected_scores(dense, adapter, prompt), abs=TOLERANCE)


def stacked(source, folder):
    load_base(source).save_pretrained(folder, save_original_format=False)
    return folder


@pytest.mark.parametrize("block", [None, (32, 64)])
def test_fp8_experts_as_stacks(mixture, tmp_path, block):
    model, dense = in_fp8(stacked(mixture[0], tmp_path / "source"), tmp_path, lambda name: ".experts." in name, block)
    assert load_file(model / WEIGHTS)[STACK].dtype == torch.float8_e4m3fn
    assert_exact(model, dense, mixture[1])


def test_a_block_that_gate_and_up_share_is_refused(mixture, tmp_path):
    model, _ = in_fp8(stacked(mixture[0], tmp_path / "source"), tmp_path, lambda name: ".experts." in name, (64, 64))
    edit_settings(model, weight_block_size=[80, 64])  # which would give the stack as many scales
    with pytest.raises(ManyLoraError, match="gate_up_proj_scale_inv' has blocks that gate and up share"):
        open_model(model)


def test_a_layer_whose_experts_differ_in_form_is_refused(mixture, tmp_path):
    model, _ = in_fp8(mixture[0], tmp_path, lambda name: ".experts.1." in name)
    with pytest.raises(ManyLoraError, match=r"experts\.1\.gate_proj\.weight' is not quantised like"):
        LLM(model)


@pytest.fixture(scope="module")
def mxfp4(tmp_path_factory):
    """gpt-oss with random codes, in the published layout. transformers gives the dequantised twin."""
    root = tmp_path_factory.mktemp("mxfp4")
    source = save_model(root / "source", config_of("gpt_oss", hidden_size=96, intermediate_size=544))
    stored, dense = load_file(source / WEIGHTS), load_file(source / WEIGHTS)
    for name in [name for name in dense if name.endswith("_proj")]:
        experts, columns, rows = stored.pop(name).shape
        blocks = torch.randint(256, (experts, rows, columns // 32, 16), dtype=torch.uint8)
        scales = torch.randint(119, 123, blocks.shape[:3], dtype=torch.uint8)
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        dense[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    model = with_tensors(source, root / "model", stored, {"quant_method": "mxfp4"})
    adapter = make_adapter(root / "adapter", source, **everywhere(source))
    return model, with_tensors(source, root / "dense", dense), adapter


@pytest.mark.parametrize("options", [{}, SHARDED, {"backend": "reference"}], ids=str)
def test_mxfp4_is_exact(mxfp4, options):
    assert_exact(*mxfp4, **options)


def test_mxfp4_is_not_rounded_and_takes_four_and_a_half_bits(mxfp4):
    own, expected, predicted = open_model(mxfp4[0]), open_model(mxfp4[1]), random_model(mxfp4[0])
    for key, tensor in own.tensors.items():
        assert torch.equal(tensor.read(), expected.tensors[key].read())
        for source in (source_of(tensor), source_of(predicted.tensors[key])):
            assert bool(source) == ("." in key[1] and key[2] == "weight")
            assert not source or (source.format.size(1, 32, 1), source.group_size) == (18, 32)


def test_mxfp4_is_merged_into_floats(mxfp4, tmp_path):
    model, dense, adapter = mxfp4
    tools.merge(model, adapter, tmp_path / "one", storage_type="float32")
    tools.merge(dense, adapter, tmp_path / "other")
    torch.testing.assert_close(*(load_file(tmp_path / name / WEIGHTS) for name in ("one", "other")))


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("scales", partial(torch.full_like, fill_value=255), "scales' holds NaN"),
        ("scales", lambda scales: scales[:, :, :2].clone(), "scales' has shape"),
        ("blocks", lambda blocks: blocks[:2].clone(), "each of 5 experts"),
        ("blocks", lambda blocks: blocks.flatten(2), "blocks' has shape"),
    ],
)
def test_damaged_mxfp4_is_named(mxfp4, tmp_path, name, change, message):
    model, name = shutil.copytree(mxfp4[0], tmp_path / "model"), f"{STACK}_{name}"
    edit_tensors(model / WEIGHTS, lambda tensors: tensors | {name: change(tensors[name])})
    with pytest.raises(ManyLoraError, match=message):
        LLM(model)


@pytest.mark.parametrize(
    ("variant", "mode"), [("mixtral", "w8a16"), ("gpt_oss", "w4a16"), ("qwen3_next", "w4a16"), ("qwen3_5_moe", "fp8")]
)
def test_quantising_at_load_rounds_experts_but_no_router_and_no_constant(tmp_path, variant, mode):
    model = save_model(tmp_path / "model", config_of(variant))
    served = as_served(open_model(model), Options(quantization=mode))
    for (layer, name, _), tensor in served.tensors.items():
        if layer is not None:
            assert bool(source_of(tensor)) == (len(tensor.shape) == 2 and not re.search("router|convolution", name))
    write_model(served, None, tmp_path / "dense", "hf", "float32", None, False, None)
    adapter = make_adapter(tmp_path / "adapter", model, **everywhere(model))
    assert_exact(model, tmp_path / "dense", adapter, quantization=mode, **SHARDED)
