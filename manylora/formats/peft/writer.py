"""Writes a PEFT adapter. Also puts other formats' adapters under PEFT's keys, and drops tensors on request."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from manylora.errors import ManyLoraError, some, warn
from manylora.formats.canonical import Changes, Checkpoint
from manylora.formats.factors import fused, interleaved, magnitudes
from manylora.formats.peft import reader
from manylora.formats.peft.config import LoraConfig
from manylora.formats.peft.keys import split_key, text_model_of
from manylora.formats.peft.survey import survey
from manylora.formats.sites import model_path, sites_of, unwrapped
from manylora.formats.stored import PeftState
from manylora.model.families import FAMILIES
from manylora.model.spec import stack_of
from manylora.protocol.fields import Fields
from manylora.storage.tensors import LazyTensor
from manylora.storage.writing import Progress, Streamed, write_json, write_safetensors

_PREFIX = "base_model.model."
# On transformers 5, PEFT looks up these modules' ranks and alphas by their parameters' names.
_PARAMETERS = {"down.0": "experts.down_proj", "router": "gate.weight"}
_ONLY_STACKED = ("gpt_oss", "qwen3_5_moe_text")  # transformers never had a module for each of their experts


def state_of(changes: Changes, model: Checkpoint, origin: str) -> PeftState:
    """Returns PEFT's keys and config for changes that hold only LoRA, DoRA and norms."""
    assert not changes.offsets
    assert not changes.rows
    loras = {lora.module: lora for lora in changes.loras}
    norms = {each.key: each.values for each in changes.replacements}
    is_dora = bool(magnitudes(changes.loras))
    values, shapes, saved = dict[str, Tensor](), {}, []
    for site in sites_of(model.spec).values():
        if any(parts := [loras.get(module) for module in site.modules]):
            groups = site.groups if len(parts) > 1 else 1
            sizes = [model.spec.hidden_size] if site.name == "embedding" else site.sizes
            factors = fused(parts, sizes, groups)
            name = f"{site.path}.lora_embedding_{{}}" if site.name == "embedding" else f"{site.path}.lora_{{}}.weight"
            values |= {name.format("A"): factors.a, name.format("B"): factors.b}
            shapes[site.path] = (len(factors.a), factors.scale * len(factors.a))
            if own := magnitudes(parts):
                values[f"{site.path}.lora_magnitude_vector"] = interleaved([each.read() for each in own], groups)
        if any((site.layer, site.name, kind) in norms for kind in ("weight", "bias")):
            saved.append(site.path)
            keys = [key for kind in ("weight", "bias") if (key := (site.layer, site.name, kind)) in model.tensors]
            values |= {f"{site.path}.{key[2]}": (norms.get(key) or model.tensors[key]).read() for key in keys}
    rank, alpha = next((shape for shape, _ in Counter(shapes.values()).most_common(1)), (8, 8))
    targets = _shortened(list(shapes), [site.path for site in sites_of(model.spec).values()])
    for site in sites_of(model.spec).values():
        if site.path in shapes and site.name in _PARAMETERS:
            shapes[f"model.layers.{site.layer}.mlp.{_PARAMETERS[site.name]}"] = shapes[site.path]
    config = {
        "peft_type": "LORA",
        "r": rank,
        "lora_alpha": alpha,
        "target_modules": targets,
        "rank_pattern": {re.escape(path): own for path, (own, _) in shapes.items() if own != rank},
        "alpha_pattern": {re.escape(path): own for path, (_, own) in shapes.items() if own != alpha},
        "use_dora": is_dora,
        "fan_in_fan_out": FAMILIES[model.spec.family].transposed,
        "modules_to_save": saved or None,
    }
    tensors = {_PREFIX + key: LazyTensor.holding(_PREFIX + key, origin, each) for key, each in values.items()}
    return PeftState(tensors, Fields(config, origin))


def _shortened(paths: list[str], every: list[str]) -> list[str]:
    """Shortens paths to their last parts, such as q_proj, if those select the same modules."""
    names = {path.rpartition(".")[2] for path in paths}
    return sorted(names) if {path for path in every if path.rpartition(".")[2] in names} == set(paths) else paths


def drop_word(name: str) -> str:
    """Returns the word by which --drop selects the tensor with this key."""
    path, role = split_key(name)
    by_role = {"magnitude": "lora_magnitude_vector", "bias": "bias", "lora bias": "bias"}
    return by_role.get(role, path.rpartition(".")[2])


def without(state: PeftState, words: Sequence[str]) -> PeftState:
    def is_dropped(name: str) -> bool:
        return any(f".{word}." in f".{name}." for word in words)

    kept = {name: tensor for name, tensor in state.tensors.items() if not is_dropped(name)}
    if absent := [word for word in words if not any(f".{word}." in f".{name}." for name in state.tensors)]:
        warn(f"the adapter has no tensors of {some(absent)} to drop")
    if not (dropped := [name for name in state.tensors if name not in kept]):
        return state
    if not kept:
        raise ManyLoraError(f"without {some(words)}, the adapter has no tensors left")
    warn(f"dropped {some(dropped, 4)}. The adapter's answers will change")
    roles, config = {split_key(name)[1] for name in kept}, dict[str, Any](state.config.values)
    saved = [name for name in state.config.listed("modules_to_save") if not is_dropped(name)]
    config["modules_to_save"] = saved or None
    for key, role, unset in (
        ("use_dora", "magnitude", False),
        ("lora_bias", "lora bias", False),
        ("bias", "bias", "none"),
        ("trainable_token_indices", "tokens", None),
    ):
        if role not in roles and key in config:
            config[key] = unset
    if any(split_key(name)[1] == "A" for name in dropped):
        config |= {"target_modules": [pair.path for pair in survey(kept)[0]], "ensure_weight_tying": False}
        config |= dict.fromkeys(config.keys() & {"layers_to_transform", "layers_pattern", "exclude_modules"})
    return PeftState(kept, Fields(config, state.config.origin))


def as_saved(state: PeftState, model: Checkpoint | None) -> PeftState:
    """Renames tensors to the keys that save_pretrained gives. PEFT ignores a tensor with any other prefix."""
    sites, tensors = sites_of(model.spec) if model else {}, dict[str, LazyTensor]()
    for name, tensor in state.tensors.items():
        key = re.sub(r"\.default\b", "", model_path(name)).replace("lm_head.0.", "lm_head.")
        key = re.sub(r"(lora_magnitude_vector|weight_m_wdecomp)\.weight$", "lora_magnitude_vector", key)
        if site := sites.get(unwrapped(path := split_key(key)[0])):
            key = site.path + key.removeprefix(path)
            if model and model.spec.family in _ONLY_STACKED and stack_of(site.name) != site.name:
                raise ManyLoraError(
                    f"{tensor.label} is for one expert, and PEFT adapts {model.spec.family}'s experts only as stacks, "
                    "which manylora does not write. Serve or merge the adapter as it is"
                )
        if tensors.setdefault(_PREFIX + key, tensor) is not tensor:
            raise ManyLoraError(f"{tensor.label} repeats another tensor of the file")
    task = "SEQ_2_SEQ_LM" if model and model.spec.encoder_layers else "CAUSAL_LM"
    config = {"task_type": task, "inference_mode": True, **LoraConfig(state.config).fields.values}
    if model and text_model_of(state.tensors):
        config |= _for_text_model(state, model)
    return _with_pefts_experts(PeftState(tensors, Fields(config, state.config.origin)), model)


def _for_text_model(state: PeftState, model: Checkpoint) -> dict[str, Any]:
    """Returns the fields that name modules, rewritten from a multimodal class's paths to the text model's."""
    config, sites, pairs = LoraConfig(state.config), sites_of(model.spec), survey(state.tensors)[0]
    on_parameters = config.fields.get("target_parameters") or any(unwrapped(pair.path) not in sites for pair in pairs)
    if on_parameters or "_model" in str(config.fields.get("trainable_token_indices")):
        raise ManyLoraError(
            f"{state.config.origin} names a multimodal class's parameters or tokens, which cannot be rewritten for the "
            "text model; convert it without --base"
        )
    ranks, alphas = {}, {}
    for pair in pairs:
        path, rank = sites[unwrapped(pair.path)].path, pair.a.shape[0]
        ranks[path], alphas[path] = rank, config.scale(pair.path, rank) * rank
    config.text_model = text_model_of(state.tensors)
    return {
        "target_modules": _shortened(list(ranks), [site.path for site in sites.values()]),
        "rank_pattern": {re.escape(path): rank for path, rank in ranks.items()},
        "alpha_pattern": {re.escape(path): alpha for path, alpha in alphas.items()},
        "modules_to_save": [site.path for site in sites.values() if config.saves_whole(site.path)] or None,
        "use_rslora": False,
        **dict.fromkeys(("exclude_modules", "layers_to_transform", "layers_pattern", "auto_mapping")),
    }


def _with_pefts_experts(state: PeftState, model: Checkpoint | None) -> PeftState:
    """Reorders the columns of stacked experts' B that Unsloth grouped by expert, since PEFT would misread them."""
    config, tensors = LoraConfig(state.config), dict(state.tensors)
    stacks = [name for name in tensors if re.search(r"\.experts(\.base_layer)?\.lora_B", name)]
    layouts = {config.groups_b_by_expert(name) for name in ("gate_up_proj", "down_proj")} if stacks else set()
    if True not in layouts:
        return state
    if not model or len(layouts) > 1:
        need = "its two stacks differ in it" if model else "reordering it needs --base"
        raise ManyLoraError(f"{tensors[stacks[0]].label} has Unsloth's order of columns, and {need}")
    for name in stacks:
        values = tensors[name].read().unflatten(1, (model.spec.num_experts, -1))
        tensors[name] = tensors[name].with_values(values.transpose(1, 2).flatten(1))
    marks = ("lora_B_layout", "unsloth_fused_expert_lora", "auto_mapping")
    unmarked = {key: value for key, value in state.config.values.items() if key not in marks}
    return PeftState(tensors, Fields(unmarked, state.config.origin))


def write_peft(folder: Path, state: PeftState, dtype: str | None, progress: Progress) -> None:
    tensors = {name: Streamed.copying(tensor, dtype) for name, tensor in state.tensors.items()}
    write_safetensors(folder / reader.WEIGHTS_FILE, tensors, progress)
    write_json(folder / reader.CONFIG_FILE, state.config.values)
