"""Writes a LoRA adapter for llama.cpp."""

from collections.abc import Sequence
from pathlib import Path

import torch

from manylora.formats.canonical import Lora
from manylora.formats.factors import Factors, fused, stacked
from manylora.formats.gguf import reader
from manylora.formats.meta.writer import paired
from manylora.formats.stored import fused_names, parts_of, shape_of
from manylora.model.spec import ModelSpec, Module
from manylora.storage.writing import Progress, rounded


def can_hold(module: Module, spec: ModelSpec) -> bool:
    """Whether GGUF can hold a LoRA on this module. A tied embedding and head are one tensor, so neither can."""
    return module[0] is not None or not spec.tied_head


def _by_name(loras: Sequence[Lora], spec: ModelSpec) -> dict[str, tuple[Module, Factors]]:
    by_module, theirs = {lora.module: lora for lora in loras}, {ours: name for name, ours in reader.NAMES.items()}
    tensors = {}
    for layer, own in by_module:
        kind, is_expert, _ = fused_names(spec).get(own, own).partition(".")
        name = theirs[f"{kind}.0" if is_expert else kind.replace("gate_up", "up")]
        if (name := f"{'' if layer is None else f'blk.{layer}.'}{name}.weight") in tensors:
            continue
        if is_expert:
            factors = stacked([by_module.get((layer, kind + suffix)) for suffix in spec.expert_suffixes])
        else:
            parts = [by_module.get(module) for module in parts_of((layer, kind), spec)]
            factors = fused(parts, shape_of((layer, kind), spec, "")[0])
        tensors[name] = ((layer, kind), factors)
    return tensors


def write_gguf(path: Path, loras: Sequence[Lora], spec: ModelSpec, dtype: str, progress: Progress) -> None:
    """Writes the file. GGUF has one alpha, divided by each tensor's rank, so any other scale is multiplied into B."""
    import gguf

    tensors = _by_name(loras, spec)
    alphas = [factors.scale * factors.b.shape[-1] for _, factors in tensors.values()]
    alpha = torch.tensor(max(set(alphas), key=alphas.count), dtype=torch.float32).item()
    writer = gguf.GGUFWriter(path, reader.require_architecture(spec))
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, alpha)
    for (name, (module, factors)), own_alpha in zip(tensors.items(), alphas, strict=True):
        a = factors.a.T if module[1] == "embedding" else factors.a
        b = paired(factors.b, spec.head_size) if reader.is_paired(module, spec) else factors.b
        for suffix, values in (("a", a), ("b", b * (own_alpha / alpha))):
            stored = rounded(values, dtype, factors.name).contiguous()
            if dtype == "bfloat16":
                bits = stored.view(torch.int16).numpy()
                writer.add_tensor(f"{name}.lora_{suffix}", bits, raw_dtype=gguf.GGMLQuantizationType.BF16)
            else:
                writer.add_tensor(f"{name}.lora_{suffix}", stored.numpy())
            progress.advance(values.numel())
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()
