"""Reads torchtune's adapters: its own adapter_model.pt, and the export for PEFT that it may write beside that.

torchtune holds the rows of q and k in Meta's rotary order for some families. Its export reorders LoRA's B for every
family, and DoRA's magnitudes for none. Where that is wrong, its own file is read in the export's place.
"""

import re
from collections.abc import Container
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from manylora.errors import ManyLoraError, warn
from manylora.formats.candidate import Candidate
from manylora.formats.canonical import Adapter, Checkpoint, Lora, Term
from manylora.formats.described import Described, UnrecordedError
from manylora.formats.hf import reader as hf
from manylora.formats.peft import reader as peft
from manylora.formats.peft.alpha import open_with_stated_alpha
from manylora.formats.peft.config import LoraConfig
from manylora.formats.peft.survey import entries_of, survey
from manylora.formats.peft.writer import state_of
from manylora.formats.sites import without_inner_wrappers
from manylora.formats.stored import FOR_THIS_MODEL, PeftState, Stored, bind_loras, fused_names
from manylora.model.families import parse_config
from manylora.model.spec import ModelSpec
from manylora.protocol.fields import Fields
from manylora.storage.containers import open_tensors
from manylora.storage.files import read_json
from manylora.storage.tensors import LazyTensor, commonest_type

OWN_FILE = "adapter_model.pt"
_EXPORTED_FIELDS = ["r", "lora_alpha", "target_modules", "peft_type"]  # in this order; PEFT sorts its fields
_IN_METAS_ORDER = dict.fromkeys(("llama", "mistral", "gemma", "gemma2"), True)
_IN_METAS_ORDER |= dict.fromkeys(("qwen2", "qwen3", "phi3"), False)
_PATHS = {f"attn.{name}_proj": f"self_attn.{name}_proj" for name in "qkv"} | {"attn.output_proj": "self_attn.o_proj"}
_PATHS |= {"mlp.w1": "mlp.gate_proj", "mlp.w2": "mlp.down_proj", "mlp.w3": "mlp.up_proj"}
_ROLES = {"lora_a.weight": "lora_A.weight", "lora_b.weight": "lora_B.weight", "magnitude": "lora_magnitude_vector"}
_KEY = re.compile(rf"((?P<layer>layers\.\d+)\.(?P<path>{'|'.join(_PATHS)})|output)\.(?P<role>{'|'.join(_ROLES)})")
_ROTATED = re.compile(r".*\.[qk]_proj\.(lora_B\.weight|lora_magnitude_vector)")


def is_export(candidate: Candidate) -> bool:
    """Whether the path is an export's folder, or its file of weights."""
    if not (peft.has_config_and_weights(candidate) if candidate.is_folder else peft.is_weights_file(candidate)):
        return False
    with suppress(ManyLoraError):  # PEFT's reader reports a damaged config, and names a file that it leaves out
        if (own := candidate.folder / OWN_FILE).exists():
            return _has_own_keys(open_tensors(own))
        return list(read_json(candidate.folder / peft.CONFIG_FILE).values)[:4] == _EXPORTED_FIELDS
    return False


def is_merged_model(name: str, names: Container[str]) -> bool:
    """Whether a file is a shard of the base with the adapter merged in. `names` has the files of its folder."""
    return OWN_FILE in names and bool(re.fullmatch(r"(ft-)?model-\d+-of-\d+\.(safetensors|bin)", name))


def is_own_file(candidate: Candidate) -> bool:
    return _has_own_keys(hf.tensors_of(candidate))


def _has_own_keys(tensors: dict[str, LazyTensor]) -> bool:
    return any(_KEY.fullmatch(without_inner_wrappers(key)) for key in tensors)


def open_export(candidate: Candidate) -> Stored:
    folder, file = candidate.folder, candidate.folder / OWN_FILE
    if file.exists() and (candidate.path == file or not any(folder.glob("adapter_model.[sb]*"))):
        return _open_own(file, candidate.facts)
    exported = open_with_stated_alpha(candidate)
    is_dora = any(name.endswith("_vector") for name in exported.others)
    is_rotated = any(entry.module[1] in ("q", "k") for entry in exported.entries)

    def as_peft(model: Checkpoint | None) -> PeftState:
        assert exported.as_peft
        if is_dora or (is_rotated and _IN_METAS_ORDER.get(_family(folder, model)) is False):
            if file.exists():
                return _own_state(file, candidate.facts, model)
            doubt = (
                f"{folder} seems to be torchtune's export, which has the rows of q_proj and k_proj in the wrong order"
            )
            advice = f"With torchtune's {OWN_FILE} beside it, the adapter is served as it was trained"
            if is_dora and not LoraConfig(exported.as_peft(model).config).is_dora:
                raise ManyLoraError(f"{doubt} for DoRA, and lacks use_dora. {advice}")
            warn(f"{doubt} for Qwen and for DoRA. It is served as PEFT would serve it. {advice}")
        return exported.as_peft(model)

    def bind(model: Checkpoint) -> Adapter:
        return peft.bind_state(as_peft(model), model)

    if not file.exists():
        return replace(exported, bind=bind, as_peft=as_peft)
    note = f"torchtune's export is wrong for DoRA and for Qwen's q and k. For those, {OWN_FILE} is read in its place."
    description = f"a {'DoRA' if is_dora else 'LoRA'} adapter from torchtune, exported for PEFT"
    return replace(exported, description=description, notes=(*exported.notes, note), bind=bind, as_peft=as_peft)


def open_own_file(candidate: Candidate) -> Stored:
    return _open_own(candidate.path, candidate.facts)


def _open_own(file: Path, facts: Described) -> Stored:
    tensors, recorded = _renamed(file), _recorded(file)
    pairs, others = survey(tensors)
    scale = LoraConfig(recorded).scale if recorded else lambda _, rank: facts.alpha and facts.alpha / rank
    return Stored(
        format="torchtune",
        description="an adapter in torchtune's own format",
        dtype=commonest_type(tensors.values()),
        entries=entries_of(pairs, scale),
        others=tuple(tensor.name for tensor in others),
        records_scale=recorded is not None,
        bind=lambda model: peft.bind_state(_own_state(file, facts, model), model),
        as_peft=lambda model: _own_state(file, facts, model),
    )


def _recorded(file: Path) -> Fields | None:
    return read_json(config) if (config := file.with_name(peft.CONFIG_FILE)).exists() else None


def _family(folder: Path, model: Checkpoint | None) -> str:
    if model or not (folder / hf.CONFIG_FILE).exists():
        return model.spec.family if model else ""
    return str(read_json(folder / hf.CONFIG_FILE).get("model_type"))


def _spec(folder: Path, model: Checkpoint | None) -> ModelSpec | None:
    """Returns the base's spec. Without the base, it comes from the config that torchtune copies beside the adapter."""
    if model or not (folder / hf.CONFIG_FILE).exists():
        return model.spec if model else None
    return parse_config(read_json(folder / hf.CONFIG_FILE))


def _renamed(file: Path) -> dict[str, LazyTensor]:
    tensors: dict[str, LazyTensor] = {}
    for key, tensor in open_tensors(file).items():
        if not (found := _KEY.fullmatch(without_inner_wrappers(key))):
            raise ManyLoraError(f"{tensor.label} is not a tensor of torchtune's LoRA or DoRA on a text model")
        path = f"model.{found['layer']}.{_PATHS[found['path']]}" if found["layer"] else "lm_head"
        if tensors.setdefault(f"base_model.model.{path}.{_ROLES[found['role']]}", tensor) is not tensor:
            raise ManyLoraError(f"{tensor.label} repeats another tensor of the file")
    return tensors


def _own_state(file: Path, facts: Described, model: Checkpoint | None) -> PeftState:
    tensors, recorded, spec = _renamed(file), _recorded(file), _spec(file.parent, model)
    if recorded is None and facts.alpha is None:
        raise UnrecordedError(
            f"{file} does not record LoRA's alpha, which sets the adapter's strength. Give the recipe's lora_alpha "
            "as --alpha (in Python, Described(path, alpha=...))",
            "--alpha ALPHA",
        )
    if spec is None:
        raise ManyLoraError(f"the order of the rows in {file} depends on the base model; give --base")
    if spec.family not in _IN_METAS_ORDER:
        raise ManyLoraError(f"{file} is from torchtune, which has no {spec.family}. Was it trained for another model?")
    for key in filter(_ROTATED.fullmatch, tensors) if _IN_METAS_ORDER[spec.family] else ():
        rows = spec.head_size * (spec.num_heads if ".q_proj." in key else spec.num_kv_heads)
        tensors[key] = _unpaired(tensors[key].require((rows, *tensors[key].shape[1:2]), FOR_THIS_MODEL), spec.head_size)
    pairs = survey(tensors)[0]
    values = {"peft_type": "LORA", "r": pairs[0].a.shape[0] if pairs else 1, "lora_alpha": facts.alpha}
    values |= {"target_modules": [pair.path for pair in pairs], **(recorded.values if recorded else {})}
    values["use_dora"] = any(key.endswith("_vector") for key in tensors)
    state = PeftState(tensors, Fields(values, recorded.origin if recorded else str(file)))
    return _fused(state, spec) if fused_names(spec) else state


def _unpaired(tensor: LazyTensor, head_size: int) -> LazyTensor:
    if len(tensor.shape) == 2:
        return tensor.unpaired(head_size)
    return tensor.with_values(tensor.read().view(-1, head_size // 2, 2).transpose(1, 2).flatten())


def _fused(state: PeftState, spec: ModelSpec) -> PeftState:
    """Joins the LoRAs of modules that transformers' model holds as one matrix, and torchtune's does not."""
    config, loras, left = LoraConfig(state.config), [], dict(state.tensors)
    for pair in survey(state.tensors)[0]:
        *_, magnitude = (left.pop(f"base_model.model.{pair.path}.{role}", None) for role in _ROLES.values())
        if magnitude:
            magnitude.require(pair.b.shape[:1], "its lora_b calls for {}")
        loras.append(Lora(pair.module, (Term(pair.a, pair.b, config.scale(pair.path, pair.a.shape[0])),), magnitude))
    if left:
        raise ManyLoraError(f"{next(iter(left.values())).label} comes without both of LoRA's factors")
    return state_of(bind_loras(loras, spec), Checkpoint(spec=spec, tensors={}, dtype="float32"), state.config.origin)
