"""Reads TensorRT-LLM's two arrays: a table of (module id, layer, rank), and a padded row of weights for each."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from manylora.errors import ManyLoraError
from manylora.formats.candidate import Candidate
from manylora.formats.canonical import Adapter, Checkpoint, Lora, Term
from manylora.formats.derived import row_norms
from manylora.formats.described import Described, UnrecordedError
from manylora.formats.stored import Entry, Stored, bind_loras, fused_names, shape_of
from manylora.model.spec import ModelSpec, Module
from manylora.storage.archives import Member
from manylora.storage.tensors import LazyTensor

CONFIG_FILE, WEIGHTS_FILE = "model.lora_config.npy", "model.lora_weights.npy"
MAX_ROWS = 1 << 16
# (TensorRT-LLM's name, ours) by module id. Its converters put the gate in 5 and "up" in 7, despite those ids' names.
MODULES = [
    *(("attn_qkv", "qkv"), ("attn_q", "q"), ("attn_k", "k"), ("attn_v", "v"), ("attn_dense", "o")),
    *(("mlp_h_to_4h", "gate"), ("mlp_4h_to_h", "down"), ("mlp_gate", "up")),
    *(("cross_attn_qkv", "cross_qkv"), ("cross_attn_q", "cross_q"), ("cross_attn_k", "cross_k")),
    *(("cross_attn_v", "cross_v"), ("cross_attn_dense", "cross_o")),
    *(("moe_h_to_4h", "gate.0"), ("moe_4h_to_h", "down.0"), ("moe_gate", "up.0"), ("moe_router", "router")),
    *(("mlp_router", "shared_router"), ("mlp_gate_up", "gate_up")),
]
FIRST_MLP_INPUT, SECOND_MLP_INPUT = 5, 7
_TYPES = {"<f2": "float16", "<f4": "float32", "|V2": "bfloat16", "<i4": "int32", "<i8": "int64"}


@dataclass(frozen=True)
class Row:
    id: int
    layer: int
    rank: int
    is_dora: bool
    weights: LazyTensor


def module_id(name: str, *, is_gated: bool = True) -> int | None:
    """Returns TensorRT-LLM's id for one of our names. A fused gate and up gets 5, as in TensorRT-LLM's converter."""
    kind, dot, _ = name.partition(".")
    if name == "gate_up" or (name == "up" and not is_gated):
        return FIRST_MLP_INPUT
    return next((index for index, (_, ours) in enumerate(MODULES) if ours == (f"{kind}.0" if dot else kind)), None)


def has_one_qkv_order(spec: ModelSpec) -> bool:
    """Whether a fused QKV has only one possible order: with one KV head, or if the model itself stores blocks."""
    return spec.num_kv_heads == 1 or ("q" in fused_names(spec) and spec.qkv_groups == 1)


def require_known_modules(spec: ModelSpec) -> None:
    """Refuses a model in which TensorRT-LLM's ids would stand for other matrices than they do in MODULES."""
    if spec.attention_gate or spec.shared_ffn_size:
        raise ManyLoraError(f"TensorRT-LLM's adapters are not supported for {spec.family} models; use PEFT's format")


def _open_array(path: Path) -> LazyTensor:
    """Opens a .npy file as a matrix, without its batch axis."""
    member = Member.whole(path)
    with member.open() as handle:
        try:
            is_first_version = np.lib.format.read_magic(handle) == (1, 0)
            read = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
            (shape, is_fortran, dtype), start = read(handle), handle.tell()
        except Exception as error:  # numpy also lets the errors of Python's tokenizer through
            raise ManyLoraError(f"{path} is truncated or is not a .npy file: {str(error)[:100]!r}") from None
    if dtype.str not in _TYPES or len(shape) < 2 or shape[:-2] not in ((), (1,)) or min(shape) < 1:
        raise ManyLoraError(f"{path} holds {dtype.str} {list(shape)}; expected numbers in shape [1, rows, columns]")
    member.part(start, math.prod(shape) * dtype.itemsize)
    array = LazyTensor.at(path.name, member.file, _TYPES[dtype.str], start, shape[-2:][:: -1 if is_fortran else 1])
    return array.transposed() if is_fortran else array


def read_rows(folder: Path) -> list[Row]:
    table, weights = _open_array(folder / CONFIG_FILE), _open_array(folder / WEIGHTS_FILE)
    count, columns = table.shape
    if not table.dtype.startswith("int") or columns not in (3, 4) or count != weights.shape[0] or count > MAX_ROWS:
        raise ManyLoraError(
            f"{folder / CONFIG_FILE} holds {table.dtype} {list(table.shape)}; expected 3 or 4 integers for each of "
            f"the {weights.shape[0]} rows of {WEIGHTS_FILE}, and at most {MAX_ROWS:,} rows"
        )
    rows: dict[tuple[int, int], Row] = {}
    for index, (id_, layer, rank, *dora) in enumerate(table.read().tolist()):
        if not 0 <= id_ < len(MODULES) or layer < 0 or rank < 1 or dora not in ([], [0], [1]) or (id_, layer) in rows:
            raise ManyLoraError(
                f"{folder / CONFIG_FILE}: row {index} is {[id_, layer, rank, *dora]}; expected a module id up to "
                f"{len(MODULES) - 1} and a layer that no other row has, a rank above 0, and perhaps 0 or 1 for DoRA"
            )
        own = replace(weights.require(weights.shape, "").item(index), name=f"{MODULES[id_][0]} of layer {layer}")
        rows[id_, layer] = Row(id_, layer, rank, dora == [1], own)
    return list(rows.values())


def has_arrays(candidate: Candidate) -> bool:
    return candidate.has(CONFIG_FILE, WEIGHTS_FILE)


def is_array(candidate: Candidate) -> bool:
    return candidate.head.startswith(np.lib.format.MAGIC_PREFIX)


def open_trtllm(candidate: Candidate) -> Stored:
    rows = read_rows(candidate.folder)
    return Stored(
        format="trtllm",
        description="a LoRA adapter as TensorRT-LLM's runtime tensors",
        dtype=rows[0].weights.dtype,
        entries=[Entry(MODULES[row.id][0], (row.layer, MODULES[row.id][1]), row.rank, 1.0) for row in rows],
        others=tuple(f"DoRA values of {row.weights.name}" for row in rows if row.is_dora),
        notes=("The scale is already multiplied into B.",),
        bind=lambda model: _bind(rows, model, candidate.facts),
    )


def cut(row: Row, module: Module, outputs: int, inputs: int, experts: int = 0) -> list[Lora]:
    """Cuts a row into LoRAs. A row holds every expert's A, then every expert's B, then DoRA's values, then zeros."""
    count, weights = experts or 1, row.weights
    a_size, b_size = row.rank * inputs, outputs * row.rank
    used = count * (a_size + b_size + (outputs if row.is_dora else 0))
    if used > weights.shape[0] or weights.read(range(used, weights.shape[0])).any():
        raise ManyLoraError(
            f"{weights.label} is not {used:,} values and then zeros, as rank {row.rank} calls for in this model. "
            "Was the adapter trained for another model?"
        )

    def view(first: int, *shape: int) -> LazyTensor:
        strides = (shape[-1] * weights.strides[0], weights.strides[0])[-len(shape) :]
        return replace(weights.rows(first, 1), shape=shape, strides=strides)

    return [
        Lora(
            (module[0], module[1].replace(".0", f".{e}")),
            (Term(view(e * a_size, row.rank, inputs), view(count * a_size + e * b_size, outputs, row.rank), 1.0),),
            view(count * (a_size + b_size) + e * outputs, outputs) if row.is_dora else None,
        )
        for e in range(count)
    ]


def _bind(rows: list[Row], model: Checkpoint, facts: Described) -> Adapter:
    spec, loras = model.spec, []
    unfused = {row.layer for row in rows if row.id == SECOND_MLP_INPUT}
    # TensorRT-LLM's converter goes by name, so it puts Nemotron's up_proj in module 7 though that MLP has no gate.
    is_up_by_name = spec.family == "nemotron" and all(row.id != FIRST_MLP_INPUT for row in rows)
    if spec.encoder_layers:
        raise ManyLoraError(f"{facts} does not say which of an encoder-decoder model's stacks it is for; use PEFT's")
    require_known_modules(spec)
    for row in rows:
        name = MODULES[row.id][1]
        if row.id == FIRST_MLP_INPUT and (not spec.gated or ("gate" in fused_names(spec) and row.layer not in unfused)):
            name = "gate_up"
        elif row.id == SECOND_MLP_INPUT and not (spec.gated or is_up_by_name):
            name = "gate"  # the model has no gate, so shape_of refuses the row
        sizes, inputs = shape_of((row.layer, name), spec, row.weights.label)
        own = cut(row, (row.layer, name), sum(sizes), inputs, spec.num_experts if "." in name else 0)
        loras += [_gate_first(own[0], row, facts)] if name == "gate_up" and spec.gated else own
    if (fused := next((row for row in rows if row.id == 0), None)) and not (facts.qkv_order or has_one_qkv_order(spec)):
        raise UnrecordedError(
            f"{fused.weights.label} does not record the order of its rows. Give --qkv-order interleaved if it was "
            "converted from NeMo or Falcon, or --qkv-order blocks if it holds all of Q, then K, then V (in Python, "
            "Described(path, qkv_order=...))",
            "--qkv-order ORDER",
        )
    changes = bind_loras(loras, spec, spec.num_kv_heads if facts.qkv_order == "interleaved" else 1)
    for name in {lora.module[1] for lora in changes.loras if not spec.num_experts}:
        _refuse_short([lora.terms[0].b for lora in changes.loras if lora.module[1] == name])
    return Adapter(changes=replace(changes, loras=tuple(_with_magnitude(lora, model, facts) for lora in changes.loras)))


def _refuse_short(layers: list[LazyTensor]) -> None:
    """Refuses a smaller model's B, which has run into the padding: it is not zero, but every layer's last row is."""
    if not any(b.read(range(b.shape[0] - 1, b.shape[0])).any() for b in layers) and layers[0].read().any():
        raise ManyLoraError(f"{layers[0].label} ends too early. Was the adapter trained for another model?")


def _gate_first(lora: Lora, row: Row, facts: Described) -> Lora:
    """Puts the gate's half of a fused B first. In module 5 the converter put "up" first; 18 can have either order."""
    if row.id != FIRST_MLP_INPUT and not facts.gate_up_order:
        raise UnrecordedError(
            f"{row.weights.label} does not record which half comes first. Give --gate-up-order up-first, or "
            "gate-first if swap_gate_up_proj_lora_b_weight was off (in Python, Described(path, gate_up_order=...))",
            "--gate-up-order ORDER",
        )
    if facts.gate_up_order == "gate-first":
        return lora
    (term,) = lora.terms
    halves = term.b.unfuse([term.b.shape[0] // 2] * 2, 1)
    return replace(lora, terms=(replace(term, b=LazyTensor.joining(halves[::-1], 0)),))


def _with_magnitude(lora: Lora, model: Checkpoint, facts: Described) -> Lora:
    """Turns DoRA's stored values into magnitudes. TensorRT-LLM's runtime expects magnitude / norm, which is near 1."""
    if lora.magnitude is None or facts.dora_values == "raw":
        return lora
    values, norms = lora.magnitude.read().float(), row_norms(lora, model.tensors[*lora.module, "weight"])
    if not facts.dora_values and torch.dist(values, norms, 1) * 2 < (values - 1).abs().sum():
        raise UnrecordedError(
            f"{lora.magnitude.label} seems to hold DoRA's raw magnitudes, where TensorRT-LLM expects them divided by "
            "the norms. Give --dora-values raw or normalized (in Python, Described(path, dora_values=...))",
            "--dora-values raw",
        )
    return replace(lora, magnitude=lora.magnitude.with_values(values * norms))
