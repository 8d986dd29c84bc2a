"""Quantised checkpoints written by the real tools. Each has a float32 twin, dequantised by that tool's own code."""

import json
import shutil
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny import edit_json, load_base, make_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.pytorch_utils import Conv1D

WEIGHTS = "model.safetensors"
# At TP 3, ranks get 32, 32 and 64 inputs of o_proj, and 96, 80 and 80 of down_proj. So they cut groups of 128.
SHAPE = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "head_dim": 32}
SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "mlp_bias": False}


def make_source(folder, **changes):
    return make_model(folder, torch.bfloat16, **SHAPE | changes)


def _linears(model):
    kinds = (torch.nn.Linear, Conv1D)
    return {name: each for name, each in model.named_modules() if isinstance(each, kinds) and name != "lm_head"}


def _matrix(linear):
    return linear.weight.data.T if isinstance(linear, Conv1D) else linear.weight.data


def _by_module(source, folder, settings, quantise, skipped=()):
    """Writes a checkpoint. `quantise` turns a matrix into its stored tensors and its dequantised values."""
    shutil.copytree(source, folder)
    tensors, values = load_file(source / WEIGHTS), {}
    for name, linear in _linears(load_base(source)).items():
        if not name.endswith(tuple(skipped)):
            stored, values[name] = quantise(_matrix(linear).contiguous())
            del tensors[f"{name}.weight"]
            tensors |= {f"{name}.{key}": tensor.contiguous() for key, tensor in stored.items()}
    save_file(tensors, folder / WEIGHTS)
    edit_json(folder / "config.json", quantization_config=settings)
    return values


def fp8(source, folder, block, scale_fmt="float", skipped=()):
    """transformers handles only whole blocks, so a ragged matrix is padded with zeros for it."""
    config = FineGrainedFP8Config(weight_block_size=block, scale_fmt=scale_fmt)
    owner = SimpleNamespace(quantization_config=config)

    def quantise(weight):
        rows, columns = weight.shape
        padded = torch.nn.functional.pad(weight, (0, -columns % block[1], 0, -rows % block[0])) if block else weight
        made = Fp8Quantize(owner).convert({"m.weight": padded})
        codes, scales = made["m.weight"], made["m.weight_scale_inv"]
        values = Fp8Dequantize(owner)._dequantize_one(codes, scales, torch.float32)[:rows, :columns]
        return {"weight": codes[:rows, :columns], "weight_scale_inv": scales if block else scales.reshape(())}, values

    return _by_module(source, folder, config.to_dict(), quantise, skipped)


def fbgemm(source, folder):
    """FBGEMM needs a GPU, so this has its layout with the numbers of transformers' FP8 in blocks of one row."""

    def quantise(weight):
        owner = SimpleNamespace(quantization_config=FineGrainedFP8Config(weight_block_size=(1, weight.shape[1])))
        codes, scales = Fp8Quantize(owner).convert({"m.weight": weight}).values()
        return {"weight": codes, "weight_scale": scales}, Fp8Dequantize(owner)._dequantize_one(codes, scales)

    return _by_module(source, folder, {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}, quantise)


def _grouped(weight, bits, groups, symmetric):
    """Rounds to the nearest. Returns the codes, and each group's scales and zeros as [rows, groups]."""
    parts = [weight[:, groups == group] for group in range(int(groups.max()) + 1)]
    low, high = (torch.stack(each, 1) for each in zip(*(part.aminmax(dim=1) for part in parts), strict=True))
    if symmetric:
        low, high = -torch.maximum(high, -low), torch.maximum(high, -low)
    scales = ((high - low) / (2**bits - 1)).half().float()
    zeros = torch.full_like(scales, 2 ** (bits - 1)) if symmetric else (-low / scales).round().clamp(1, 2**bits - 1)
    return (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, 2**bits - 1), scales, zeros


def _as_linear(weight):
    linear = torch.nn.Linear(*weight.shape[::-1], bias=False)
    linear.weight.data = weight
    return linear


def gptq(source, folder, bits=4, group_size=128, sym=True, desc_act=False, version="gptq", skipped=()):
    packer = pytest.importorskip(f"auto_round_extension.torch.qlinear_torch{'_zp' * (version == 'gptq')}").QuantLinear

    def quantise(weight):
        rows, columns = weight.shape
        in_order = torch.arange(columns) // (columns if group_size == -1 else group_size)
        groups = in_order[torch.randperm(columns)] if desc_act else in_order
        codes, scales, zeros = _grouped(weight, bits, groups, sym)
        layer = packer(bits, group_size, columns, rows, bias=False, g_idx=True)
        layer.device = "cpu"
        # The packer rounds in groups that are in order, so it is given numbers that it turns into these codes.
        layer.pack(_as_linear(codes - zeros[:, in_order]), torch.ones_like(scales), zeros, device="cpu")
        stored, values = layer.state_dict() | {"scales": scales.T.half(), "g_idx": groups.int()}, []
        layer.g_idx, layer.outfeatures = stored["g_idx"], 32
        for first in range(0, rows, 32):  # with g_idx, the tool's layer cannot have more outputs than inputs
            layer.qweight, layer.scales = stored["qweight"][:, first : first + 32], scales.T[:, first : first + 32]
            layer.qzeros = stored["qzeros"][:, first * bits // 32 :][:, :bits]
            values.append(layer(torch.eye(columns)).T)
        return stored, torch.cat(values)

    settings = {"quant_method": "gptq", "bits": bits, "group_size": group_size, "sym": sym, "desc_act": desc_act}
    return _by_module(source, folder, settings | {"checkpoint_format": version}, quantise, skipped)


def awq(source, folder, group_size=128):
    tool = pytest.importorskip("auto_round.export.export_to_awq.utils")

    def quantise(weight):
        _, scales, zeros = _grouped(weight, 4, torch.arange(weight.shape[1]) // group_size, False)
        made = tool.WQLinear_GEMM.from_linear(_as_linear(weight), 4, group_size, False, scales.T, zeros.T, "cpu")
        return made.state_dict(), tool.dequantize_gemm(made.qweight, made.qzeros, made.scales.float(), 4, group_size).T

    settings = {"quant_method": "awq", "bits": 4, "group_size": group_size, "zero_point": True, "version": "gemm"}
    return _by_module(source, folder, settings, quantise)


def load_with_bitsandbytes(source, **settings):
    pytest.importorskip("bitsandbytes")
    config = BitsAndBytesConfig(**settings)
    return AutoModelForCausalLM.from_pretrained(
        source, dtype=torch.bfloat16, quantization_config=config, device_map="cpu"
    )


def bitsandbytes(source, folder, **settings):
    functional, values = pytest.importorskip("bitsandbytes.functional"), {}
    model = load_with_bitsandbytes(source, **settings)
    model.save_pretrained(folder)
    for name, linear in _linears(model).items():
        if state := getattr(linear.weight, "quant_state", None):
            state.dtype = torch.float32
            values[name] = functional.dequantize_4bit(linear.weight.data, state)
        else:
            values[name] = functional.int8_vectorwise_dequant(linear.weight.data, linear.weight.SCB)
    return values


def compressed(source, folder, groups, head=False, kv_cache=False):
    """`groups` maps a target to the name of a preset, or to the arguments for its weights."""
    tool = pytest.importorskip("compressed_tensors")
    from compressed_tensors import quantization
    from compressed_tensors.quantization.utils import generate_gparam

    model = load_base(source, dtype=torch.bfloat16)
    schemes = {
        f"group_{index}": quantization.preset_name_to_scheme(own, [target])
        if isinstance(own, str)
        else quantization.QuantizationScheme(targets=[target], weights=own)
        for index, (target, own) in enumerate(groups.items())
    }
    cache = quantization.QuantizationArgs(type="float") if kv_cache else None
    config = quantization.QuantizationConfig(
        config_groups=schemes, ignore=[] if head else ["lm_head"], kv_cache_scheme=cache
    )
    quantization.apply_quantization_config(model, config)
    values = {}
    for index, (name, parameter) in enumerate(model.named_parameters()):
        if name.endswith(("_scale", "_zero_point")):  # calibration would set those of activations and the cache
            parameter.data.fill_(2.0 ** (index % 5 - 3) if name.endswith("_scale") else 0)
    for name, linear in model.named_modules():
        if not hasattr(linear, "weight_scale"):
            continue
        weight, arguments = linear.weight.data, linear.quantization_scheme.weights
        rows, groups = (*linear.weight_scale.shape, 1)[:2]
        tiles = weight.view(rows, -1, groups, weight.shape[1] // groups)
        overall = generate_gparam(weight.min(), weight.max()) if hasattr(linear, "weight_global_scale") else None
        scales, zeros = quantization.utils.calculate_qparams(tiles.amin((1, 3)), tiles.amax((1, 3)), arguments, overall)
        for key, value in {"scale": scales, "zero_point": zeros, "global_scale": overall}.items():
            if value is not None and hasattr(linear, f"weight_{key}"):
                (own := getattr(linear, f"weight_{key}")).data.copy_(value.view(own.shape))
        values[name] = (arguments, overall)
    compressor = tool.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return {name: _decompressed(model.get_submodule(name), *own) for name, own in values.items()}


def _decompressed(linear, arguments, overall):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization.lifecycle.forward import dequantize

    state, scheme = linear.state_dict() | {"weight_scale": linear.weight_scale.float()}, linear.quantization_scheme
    if overall is None:
        return BaseCompressor.get_value_from_registry(scheme.format.value).decompress(state, scheme)["weight"]
    rows, pairs = state["weight_packed"].shape  # the tool's own `decompress` would round NVFP4 to bfloat16
    codes = unpack_fp4_from_uint8(state["weight_packed"], rows, 2 * pairs, torch.float32)
    return dequantize(codes, state["weight_scale"], args=arguments, global_scale=overall, dtype=torch.float32)


def modelopt(source, folder, preset, in_config=True):
    tool = pytest.importorskip("modelopt.torch.quantization")
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    model = load_base(source, dtype=torch.bfloat16)
    shapes = {name: linear.weight.shape for name, linear in _linears(model).items()}
    tool.quantize(model, getattr(tool, preset), lambda model: model(torch.arange(16)[None]))
    export_hf_checkpoint(model, export_dir=folder)
    if not in_config:
        edit_json(folder / "config.json", quantization_config=None)
    stored, values = load_file(folder / WEIGHTS), {}
    for name, shape in shapes.items():
        codes, scales = stored[f"{name}.weight"], stored[f"{name}.weight_scale"]
        if (overall := stored.get(f"{name}.weight_scale_2")) is None:
            values[name] = FP8QTensor(shape, torch.float32, codes).dequantize(scale=scales)
        else:
            own = NVFP4QTensor(shape, torch.float32, codes)
            values[name] = own.dequantize(scale=scales, double_scale=overall, block_sizes={-1: 16})
    return values


_4_BITS = {"load_in_4bit": True, "bnb_4bit_compute_dtype": torch.float32}
NF4 = _4_BITS | {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
WRITERS = {
    "fp8 in blocks": partial(fp8, block=(128, 128)),
    "fp8 in ragged blocks": partial(fp8, block=(48, 96)),
    "fp8 with exponents": partial(fp8, block=(64, 64), scale_fmt="ue8m0"),
    "fp8 by matrix, with plain k": partial(fp8, block=None, skipped=["k_proj"]),
    "fbgemm": fbgemm,
    "compressed fp8": partial(compressed, groups={"Linear": "FP8"}, kv_cache=True),
    "compressed fp8 by row": partial(compressed, groups={"Linear": "FP8_DYNAMIC"}),
    "compressed fp8 in blocks": partial(
        compressed, groups={"Linear": {"type": "float", "strategy": "block", "block_structure": [32, 64]}}
    ),
    "compressed int8": partial(compressed, groups={"Linear": "W8A8"}),
    "compressed int8 with one zero": partial(compressed, groups={"Linear": {"symmetric": False}}),
    "compressed packed int8": partial(compressed, groups={"Linear": "W8A16"}),
    "compressed int4": partial(compressed, groups={"Linear": "W4A16"}),
    "compressed int4 with zeros": partial(compressed, groups={"Linear": "W4A16_ASYM"}),
    "compressed nvfp4": partial(compressed, groups={"Linear": "NVFP4"}),
    "compressed mixture": partial(
        compressed, groups={"re:.*(q|down)_proj": "W4A16_ASYM", "re:.*(v|up)_proj": "FP8", "re:.*gate_proj": "W8A16"}
    ),
    "modelopt fp8": partial(modelopt, preset="FP8_DEFAULT_CFG", in_config=False),
    "modelopt nvfp4": partial(modelopt, preset="NVFP4_DEFAULT_CFG"),
    "gptq": gptq,
    "gptq shuffled": partial(gptq, group_size=32, sym=False, desc_act=True),
    "gptq int8 by row": partial(gptq, bits=8, group_size=-1, sym=False),
    "gptq v2": partial(gptq, group_size=64, sym=False, version="gptq_v2"),
    "awq": awq,
    "nf4": partial(bitsandbytes, **NF4),
    "fp4 stored as bfloat16": partial(bitsandbytes, **_4_BITS, bnb_4bit_quant_storage=torch.bfloat16),
    "llm.int8": partial(bitsandbytes, load_in_8bit=True),
}


def quantise(source, root, writer):
    """Returns the folders of the checkpoint and of its dequantised twin."""
    torch.manual_seed(0)
    with torch.no_grad():
        values, model = writer(source, root / "quantised"), load_base(source)
        for name, weight in values.items():
            assert weight.dtype == torch.float32
            _matrix(model.get_submodule(name)).copy_(weight)
    model.save_pretrained(root / "dequantised")
    return root / "quantised", root / "dequantised"


def edit_settings(folder, **changes):
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    edit_json(folder / "config.json", quantization_config=settings | changes)


def trained_on(adapter, base, folder):
    """Returns a copy of an adapter that records another base."""
    shutil.copytree(adapter, folder)
    edit_json(folder / "adapter_config.json", base_model_name_or_path=base and str(base))
    return folder
