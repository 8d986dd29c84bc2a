"""Reads GGUF adapters. The header is parsed here, because the gguf package maps the file and trusts its counts."""

import math
import re
import struct
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

import torch

from manylora.errors import ManyLoraError, show
from manylora.formats.candidate import Candidate
from manylora.formats.canonical import Adapter, Checkpoint, Lora, Replacement, Term
from manylora.formats.derived import shifted
from manylora.formats.stored import FOR_THIS_MODEL, Entry, Stored, bind_loras
from manylora.model.spec import ModelSpec, Module
from manylora.protocol.fields import Fields, number
from manylora.storage.archives import Member
from manylora.storage.tensors import LazyTensor, commonest_type

MAGIC = b"GGUF"
MAX_HEADER_BYTES, MAX_HEADER_ITEMS = 64 << 20, 1 << 20
ARCHITECTURES = {
    **dict.fromkeys(("llama", "mistral", "mixtral"), "llama"),
    **{name: name for name in ("falcon", "gemma", "gemma2", "nemotron", "phi3", "qwen2", "qwen3", "starcoder2")},
    "gpt_bigcode": "starcoder",
}
NAMES = {
    **{f"attn_{name}": name for name in ("q", "k", "v", "qkv")},
    **{f"ffn_{name}": name for name in ("gate", "up", "down")},
    **{f"ffn_{name}_exps": f"{name}.0" for name in ("gate", "up", "down")},
    "attn_output": "o",
    "ffn_gate_inp": "router",
    "token_embd": "embedding",
    "output": "head",
}
_NORMS = {
    "attn_norm": "attention_norm",
    "ffn_norm": "mlp_norm",
    "output_norm": "final_norm",
    "post_attention_norm": "attention_output_norm",
    "post_ffw_norm": "mlp_output_norm",
    "attn_q_norm": "q_norm",
    "attn_k_norm": "k_norm",
}
_KEY = re.compile(r"(blk\.(?P<layer>\d{1,9})\.)?(?P<name>\w+)\.(?P<kind>weight|bias)(\.lora_(?P<factor>[ab]))?")
_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_TYPES, _Q8_0, _Q8_BLOCK = {0: "float32", 1: "float16", 30: "bfloat16"}, 8, 32
_KNOWN = ("adapter.type", "adapter.lora.alpha", "adapter.lora.task_name", "adapter.lora.prompt_prefix")


class _Header:
    def __init__(self, handle: BinaryIO, member: Member) -> None:
        self._handle, self._member, self._items = handle, member, 0

    def _bytes(self, size: int) -> bytes:
        self._member.part(self._handle.tell(), size)
        self._items += 1
        if self._handle.tell() + size > MAX_HEADER_BYTES or self._items > MAX_HEADER_ITEMS:
            raise ManyLoraError(f"{self._member.label} has a header that is too large for an adapter's")
        return self._handle.read(size)

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self._bytes(struct.calcsize(code)))[0]

    def count(self, code: str = "Q") -> range:
        """Reads a count of items, and refuses more than the file could hold at one byte each."""
        self._member.part(self._handle.tell(), count := self.number(code))
        return range(count)

    def text(self) -> str:
        return self._bytes(self.number("Q")).decode(errors="replace")

    def value(self, kind: int, *, in_array: bool = False) -> Any:
        if kind == _ARRAY and not in_array:
            inner = self.number("I")
            return [self.value(inner, in_array=True) for _ in self.count()]
        if kind != _STRING and kind not in _SCALARS:
            raise ManyLoraError(f"{self._member.label} is damaged: its header has a value of type {kind}")
        return self.text() if kind == _STRING else self.number(_SCALARS[kind])


def _open(path: Path) -> tuple[Fields, dict[str, LazyTensor]]:
    member, values = Member.whole(path), dict[str, Any]()
    whole_model = ManyLoraError(f"{path} is a whole GGUF model, which is not supported; only GGUF adapters are read")
    with member.open() as handle:
        header = _Header(handle, member)
        if (start := (header.number("4s"), header.number("I"))) not in ((MAGIC, 2), (MAGIC, 3)):
            raise ManyLoraError(f"{path} starts with {show(start)}; expected GGUF, version 2 or 3, little-endian")
        tensor_count = header.count()
        for _ in header.count():
            if (key := header.text()).startswith("tokenizer.ggml."):
                raise whole_model
            values[key] = header.value(header.number("I"))
        if values.get("general.type") != "adapter":
            raise whole_model
        listed = [
            (header.text(), [header.number("Q") for _ in header.count("I")], header.number("I"), header.number("Q"))
            for _ in tensor_count
        ]
        fields, end = Fields(values, str(path)), handle.tell()
    first = end + -end % fields.integer("general.alignment", 32)
    tensors = {name: _tensor(member, name, sizes[::-1], kind, first + offset) for name, sizes, kind, offset in listed}
    if not tensors or len(tensors) != len(listed):
        raise ManyLoraError(f"{path} holds no tensors, or two of one name")
    return fields, tensors


def _tensor(member: Member, name: str, shape: list[int], kind: int, offset: int) -> LazyTensor:
    has_valid_shape = 0 < len(shape) <= 3 and all(shape)
    if not has_valid_shape or not (kind in _TYPES or (kind == _Q8_0 and not shape[-1] % _Q8_BLOCK)):
        raise ManyLoraError(
            f"{member.label}: {show(name)} has type {kind} and shape {show(shape)}; expected F32, F16, BF16 or Q8_0"
        )
    if kind in _TYPES:
        tensor = LazyTensor.at(name, member.file, _TYPES[kind], offset, shape)
        member.part(offset, math.prod(shape) * tensor.itemsize)
        return tensor
    data = member.part(offset, math.prod(shape) // _Q8_BLOCK * (2 + _Q8_BLOCK)).read()
    blocks = torch.frombuffer(bytearray(data), dtype=torch.int8).view(-1, 2 + _Q8_BLOCK)
    values = blocks[:, :2].contiguous().view(torch.float16).float() * blocks[:, 2:]
    return LazyTensor.holding(name, member.label, values.view(shape))


def recognises(candidate: Candidate) -> bool:
    return candidate.head.startswith(MAGIC)


def require_architecture(spec: ModelSpec) -> str:
    if spec.family not in ARCHITECTURES:
        raise ManyLoraError(f"GGUF adapters are not supported for {spec.family} models")
    return ARCHITECTURES[spec.family]


def open_gguf(candidate: Candidate) -> Stored:
    fields, tensors = _open(candidate.path)
    fields.choice("adapter.type", None, ["lora"])
    for option, value in fields.values.items():
        if option.startswith("adapter.") and option not in _KNOWN and value:
            raise fields.refuse(option, "manylora does not apply this option, so it cannot serve the adapter exactly")
    alpha = number(fields.label("adapter.lora.alpha"), fields.get("adapter.lora.alpha", 0))
    entries, pairs, norms = [], [], {}
    for name, tensor in tensors.items():
        key = _KEY.fullmatch(name)
        if not key or key["name"] not in (NAMES if key["factor"] else _NORMS) or ".bias.lora" in name:
            raise ManyLoraError(f"{tensor.label} is not a LoRA factor of a module that manylora knows")
        layer = int(key["layer"]) if key["layer"] else None
        if not key["factor"]:
            norms[layer, _NORMS[key["name"]], key["kind"]] = tensor
        elif not {f"{name[:-1]}a", f"{name[:-1]}b"} <= tensors.keys():
            raise ManyLoraError(f"{tensor.label} comes without its other factor")
        elif key["factor"] == "b":
            rank = tensor.shape[-1]
            entries.append(Entry(key["name"], (layer, NAMES[key["name"]]), rank, alpha / rank if alpha else 1.0))
            pairs.append((entries[-1].module, Term(tensors[f"{name[:-1]}a"], tensor, entries[-1].scale or 1.0)))

    def bind(model: Checkpoint) -> Adapter:
        spec = model.spec
        if fields.get("general.architecture") != require_architecture(spec):
            raise fields.refuse("general.architecture", f"the adapter is not for this {spec.family} model")
        changes = bind_loras((lora for module, term in pairs for lora in _unstacked(module, term, spec)), spec)
        replacements = []
        for key, tensor in norms.items():
            if key not in spec.tensors() or (spec.parallel and not spec.shared_norm):
                raise ManyLoraError(f"{tensor.label} cannot be matched with a norm of this {spec.family} model")
            tensor.require(spec.shape(spec.tensors()[key]), FOR_THIS_MODEL)
            shift = -spec.gain_offset if key[2] == "weight" else 0  # llama.cpp never stores a gain minus 1
            replacements.append(Replacement(key, shifted(tensor, shift)))
        loras = tuple(_unpaired(lora, spec) for lora in changes.loras)
        return Adapter(changes=replace(changes, loras=loras, replacements=tuple(replacements)))

    return Stored(
        format="gguf",
        description=f"a LoRA adapter for llama.cpp (GGUF), for the architecture {fields.get('general.architecture')}",
        dtype=commonest_type(tensors.values()),
        entries=entries,
        others=tuple(tensor.name for tensor in norms.values()),
        bind=bind,
    )


def _unstacked(module: Module, term: Term, spec: ModelSpec) -> list[Lora]:
    layer, name = module
    if name == "embedding":
        term = replace(term, a=term.a.transposed())
    if not name.endswith(".0"):
        return [Lora((layer, "gate_up" if (spec.family, name) == ("phi3", "up") else name), (term,))]
    for factor in (term.a, term.b):
        factor.require((spec.num_experts, *factor.shape[-2:]), FOR_THIS_MODEL)
    return [
        Lora((layer, f"{name[:-1]}{expert}"), (Term(term.a.item(expert), term.b.item(expert), term.scale),))
        for expert in range(spec.num_experts)
    ]


def is_paired(module: Module, spec: ModelSpec) -> bool:
    """Whether llama.cpp keeps this module's rows in Meta's rotary order."""
    return ARCHITECTURES[spec.family] == "llama" and module[1] in ("q", "k")


def _unpaired(lora: Lora, spec: ModelSpec) -> Lora:
    if not is_paired(lora.module, spec):
        return lora
    return replace(lora, terms=tuple(replace(term, b=term.b.unpaired(spec.head_size)) for term in lora.terms))
