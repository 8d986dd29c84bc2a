"""Writes TensorRT-LLM's two runtime tensors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from manylora.errors import ManyLoraError
from manylora.formats.canonical import Checkpoint, Lora, Term
from manylora.formats.derived import row_norms
from manylora.formats.factors import Factors, fused, interleaved, magnitudes, single, stacked
from manylora.formats.peft.config import LoraConfig
from manylora.formats.peft.keys import split_key
from manylora.formats.peft.survey import UNGATED_NAMES, survey
from manylora.formats.stored import PeftState, fused_names, parts_of, shape_of
from manylora.formats.trtllm import reader
from manylora.model.spec import Module
from manylora.storage.tensors import LazyTensor, raw_bytes
from manylora.storage.writing import Progress, rounded

_DESCRIPTIONS = {"float16": "<f2", "float32": "<f4", "bfloat16": "|V2"}


@dataclass(frozen=True)
class OutputRow:
    id: int
    layer: int
    factors: Factors
    gains: Callable[[], Tensor] | None = None  # computes DoRA's magnitudes divided by the norms

    @property
    def size(self) -> int:
        b = self.factors.b
        return self.factors.a.numel() + b.numel() + (b[..., 0].numel() if self.gains else 0)


def can_hold(module: Module) -> bool:
    return module[0] is not None and reader.module_id(module[1]) is not None


def rows_with_base(loras: Sequence[Lora], model: Checkpoint, qkv_order: str | None) -> list[OutputRow]:
    """Returns the rows to write.

    Q, K and V are fused on request, or if the model fuses them in an unambiguous order.
    """
    spec, by_module = model.spec, {lora.module: lora for lora in loras}
    can_fuse_qkv = reader.has_one_qkv_order(spec)
    wholes = {part: whole for part, whole in fused_names(spec).items() if whole != "qkv" or can_fuse_qkv}
    wholes |= dict.fromkeys("qkv", "qkv") if qkv_order else {}
    rows: dict[tuple[int, int], OutputRow] = {}
    for layer, own in by_module:
        name = wholes.get(own, own)
        id_ = reader.module_id(name, is_gated=spec.gated)
        assert id_ is not None
        assert layer is not None
        if (id_, layer) in rows:
            continue
        kind, is_expert, _ = name.partition(".")
        groups = spec.num_kv_heads if (name, qkv_order) == ("qkv", "interleaved") else 1
        experts = [(layer, kind + suffix) for suffix in spec.expert_suffixes]
        modules: Sequence[Module] = experts if is_expert else parts_of((layer, name), spec)
        parts = [by_module.get(module) for module in modules]
        order = -1 if name == "gate_up" else 1  # B has "up" first, but DoRA's values have the gate first
        factors = stacked(parts) if is_expert else fused(parts[::order], shape_of((layer, name), spec, "")[0], groups)
        gains = partial(_gains, parts, model, groups) if magnitudes(parts) else None
        rows[id_, layer] = OutputRow(id_, layer, factors, gains)
    return list(rows.values())


def _gains(parts: Sequence[Lora | None], model: Checkpoint, groups: int) -> Tensor:
    doras = [(part, part.magnitude.read().float()) for part in parts if part and part.magnitude]
    gains = [magnitude / row_norms(part, model.tensors[*part.module, "weight"]) for part, magnitude in doras]
    return interleaved(gains, groups)


def loras_without_base(state: PeftState) -> tuple[list[Lora], list[LazyTensor]]:
    """Returns LoRAs under TensorRT-LLM's module names, from PEFT's keys alone, and the tensors that are left over."""
    config = LoraConfig(state.config)
    pairs, others = survey(state.tensors)
    for what, needs_base in {
        "DoRA": config.is_dora,
        config.rebuilt_init: config.rebuilt_init,
        "LoRA on experts": any(".experts" in pair.path for pair in pairs),
        "an encoder-decoder model": any("decoder." in pair.path or "encoder." in pair.path for pair in pairs),
    }.items():
        if needs_base:
            raise ManyLoraError(f"converting an adapter with {what} needs its base model; give --base")
    loras = []
    for pair in pairs:
        (layer, name), a, b = pair.module, pair.a, pair.b
        if not can_hold(pair.module):
            others += [a, b]
            continue
        a.require((max(a.shape[0], 1), max(a.shape[1], 1)), "a factor needs at least {}")
        b.require((max(b.shape[0], 2), a.shape[0]), "its lora_A calls for {}")
        if name == "gate_up":
            b = LazyTensor.joining(b.unfuse([b.shape[0] // 2] * 2, 1)[::-1], 0)
        id_ = reader.module_id(name, is_gated=not pair.path.endswith(UNGATED_NAMES))
        assert id_ is not None
        loras.append(Lora((layer, reader.MODULES[id_][0]), (Term(a, b, config.scale(pair.path, a.shape[0])),)))
    for tensor in others:
        if split_key(tensor.name)[1] in ("A", "B") and tensor not in {half for p in pairs for half in (p.a, p.b)}:
            raise ManyLoraError(f"{tensor.label} is not a matrix, or comes without its other factor")
    return loras, others


def rows_without_base(loras: Sequence[Lora]) -> list[OutputRow]:
    ids = {theirs: index for index, (theirs, _) in enumerate(reader.MODULES)}
    return [OutputRow(ids[lora.module[1]], lora.module[0] or 0, single(lora)) for lora in loras]


def read_without_base(folder: Path, like: Sequence[Lora]) -> list[Lora]:
    terms, loras = {lora.module: lora.terms[0] for lora in like}, []
    for row in reader.read_rows(folder):
        module = (row.layer, reader.MODULES[row.id][0])
        loras += reader.cut(row, module, terms[module].b.shape[0], terms[module].a.shape[1])
    return loras


def write_trtllm(folder: Path, rows: Sequence[OutputRow], dtype: str, progress: Progress) -> None:
    rows = sorted(rows, key=lambda row: (row.layer, row.id))
    table = np.array([[(row.id, row.layer, row.factors.b.shape[-1], bool(row.gains)) for row in rows]], np.int32)
    np.save(folder / reader.CONFIG_FILE, table if table[..., 3].any() else table[..., :3])  # older runtimes take 3
    width = max(row.size for row in rows)
    with (folder / reader.WEIGHTS_FILE).open("wb") as file:
        header = {"descr": _DESCRIPTIONS[dtype], "fortran_order": False, "shape": (1, len(rows), width)}
        np.lib.format.write_array_header_1_0(file, header)
        for row in rows:
            factors = row.factors
            gains = [row.gains()] if row.gains else []
            parts = [factors.a, factors.b * factors.scale, *gains, torch.zeros(width - row.size)]
            file.write(raw_bytes(rounded(torch.cat([part.flatten() for part in parts]), dtype, factors.name)))
            progress.advance(row.size)
