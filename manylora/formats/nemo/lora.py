"""Reads NeMo's LoRA adapters. NeMo shards both factors over its TP ranks, so both are joined here."""

import re
from dataclasses import replace
from pathlib import Path

from manylora.errors import ManyLoraError, show
from manylora.formats.canonical import Adapter, Checkpoint, Lora, Term
from manylora.formats.nemo.config import parse
from manylora.formats.nemo.weights import Weights, join_halves
from manylora.formats.stored import Entry, Stored, bind_loras
from manylora.protocol.fields import Fields, number
from manylora.storage.tensors import LazyTensor, commonest_type

_NAMES = {
    "lora_kqv_adapter": "qkv",
    **{f"lora_unfused_kqv_adapter.{name}_adapter": name for name in ("q", "k", "v")},
    "lora_dense_attention_adapter": "o",
    **dict.fromkeys(("lora_hto4h_adapter", "lora_moe_hto4h_adapter"), "gate_up"),
    **{f"lora_unfused_hto4h_adapter.{name}_adapter": name for name in ("gate", "up")},
    **dict.fromkeys(("lora_4htoh_adapter", "lora_moe_4htoh_adapter"), "down"),
}
_KEY = re.compile(
    r"(self_attention|mlp)\.adapter_layer\.(?P<name>.*?)(\.expert_adapters(?P<expert>\.\d+))?\.linear_(in|out)\.weight"
)


def read_lora(path: Path, config: Fields, weights: Weights) -> Stored:
    peft = config.section("peft")
    peft.choice("peft_scheme", "lora", ["lora"])
    tuning = peft.section("lora_tuning")
    if tuning.flag("weight_tying", False):
        raise tuning.refuse("weight_tying", "that is another kind of adapter, which manylora does not apply")
    entries, factors = [], []
    for (layer, name), shards in weights.shards.items():
        if not (key := _KEY.fullmatch(name)) or key["name"] not in _NAMES or layer is None:
            raise ManyLoraError(f"{shards[0].label} is not a tensor of NeMo's LoRA, so manylora cannot apply it")
        a_key, b_key = ((layer, f"{name.rpartition('.linear_')[0]}.linear_{end}.weight") for end in ("in", "out"))
        if not {a_key, b_key} <= weights.shards.keys():
            raise ManyLoraError(f"{shards[0].label} comes without its other factor")
        if (layer, name) == a_key:
            ours = _NAMES[key["name"]]
            a = LazyTensor.joining(shards, int(ours in ("o", "down")))
            a = replace(a, name=f"{name} of layer {layer}")  # every stage's file has the same names
            rank = max((*a.shape, 1)[0], 1)
            if tuning.get("adapter_dim", rank) != rank:
                raise tuning.refuse(
                    "adapter_dim", f"{show(a.name)} has rank {rank}. Are all the TP ranks' files there?"
                )
            scale = number(tuning.label("alpha"), tuning.get("alpha", rank)) / rank
            entries.append(Entry(key["name"], (layer, ours + (key["expert"] or "")), rank, scale))
            factors.append((entries[-1].module, a, weights.shards[b_key], scale))

    def bind(model: Checkpoint) -> Adapter:
        spec = model.spec
        for key, actual in (
            ("num_layers", spec.num_layers),
            ("num_attention_heads", spec.num_heads),
            ("num_query_groups", spec.num_kv_heads),
        ):
            stated = config.get(key, weights.assumed_layers if key == "num_layers" else None)
            if stated not in (None, actual):
                raise ManyLoraError(
                    f"{path} is for a model whose {key} is {show(stated)}, but this one's is {actual}. "
                    "Was the adapter trained for another model?"
                )
        loras = []
        for module, a, shards, scale in factors:
            b = join_halves(shards) if module[1].startswith("gate_up") and spec.gated else shards
            loras.append(Lora(module, (Term(a, LazyTensor.joining(b, 0), scale),)))
        return Adapter(changes=bind_loras(loras, spec, spec.num_kv_heads))

    def outline() -> Checkpoint:
        try:
            fields = replace(config, values={"encoder_seq_length": 1, **config.values})
            spec, _ = parse(fields, 1, renormalize_router=True)
        except ManyLoraError as error:
            raise ManyLoraError(
                f"{error}. With --base, the adapter's own description of its base is not needed"
            ) from None
        return Checkpoint(spec=spec, tensors={}, dtype="float32")

    return Stored(
        format="nemo",
        description="a LoRA adapter from NeMo",
        dtype=commonest_type(a for _, a, _, _ in factors),
        entries=entries,
        notes=("Its config has no alpha, which for NeMo means a scale of 1.",) if tuning.get("alpha") is None else (),
        bind=bind,
        outline=outline if config.get("hidden_size") else None,
    )
