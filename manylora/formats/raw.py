"""Reads state dicts saved with no config: params.p, and a Trainer's checkpoint of a whole PEFT-wrapped model."""

import re
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

from manylora.errors import ManyLoraError, show, some
from manylora.formats.candidate import Candidate
from manylora.formats.canonical import Checkpoint
from manylora.formats.derived import is_copy
from manylora.formats.described import UnrecordedError
from manylora.formats.hf import reader as hf
from manylora.formats.peft.config import LoraConfig
from manylora.formats.peft.keys import split_key
from manylora.formats.peft.reader import CONFIG_FILE, bind_state
from manylora.formats.peft.survey import entries_of, survey
from manylora.formats.sites import model_path, sites_of, unwrapped
from manylora.formats.stored import PeftState, Stored
from manylora.model.families import FAMILIES
from manylora.protocol.fields import Fields
from manylora.storage.files import read_json
from manylora.storage.quantised import source_of
from manylora.storage.tensors import FLOAT_TYPES, LazyTensor, commonest_type

_ADAPTER_NAME = re.compile(
    r"(?P<role>\.(lora_(embedding_)?[AB]|lora_magnitude_vector|modules_to_save))\.(?!(weight|bias)$)(?P<name>[^.]+)"
)
_QUANTISED = re.compile(r".*\.(SCB|weight_format|weight\.(SCB|(nested_)?(absmax|quant_map)|quant_state\..*))")
_BUFFER = re.compile(r".*\.(rotary_emb\.inv_freq|attn\.(masked_)?bias)")
# How transformers 5 holds experts, and Mixtral's router. Those are not compared with the base.
_RENAMED_EXPERTS = re.compile(r"\.mlp\.(experts|gate)\.")
_SAMPLED_ROWS = 8
_TRAINER_NOTE = "Only the adapter is taken from it. Its copy of the base is used to check the base that you give."


def is_trainer_folder(candidate: Candidate) -> bool:
    return hf.has_weights(candidate.path) and hf.holds_lora(candidate)


def is_trainer_folder_with_config(candidate: Candidate) -> bool:
    """Whether it is a Trainer's checkpoint beside which a user has put the adapter's config or the base's."""
    return candidate.has(CONFIG_FILE, hf.CONFIG_FILE) and is_trainer_folder(candidate)


def open_raw(candidate: Candidate) -> Stored:
    facts = candidate.facts
    in_file = hf.tensors_of(candidate)
    path = Path(next(iter(in_file.values())).source.path) if candidate.is_folder else candidate.path
    if not hf.holds_lora(candidate):
        raise ManyLoraError(
            f"{path} holds no LoRA tensors ({some(in_file, 2) or 'nor any others'}). A whole model needs its "
            "config.json or params.json beside it; prefix tuning and prompt tuning are not supported"
        )
    trained, frozen = _sort(path, in_file)
    pairs, others = survey(trained)
    config_file = path.with_name(CONFIG_FILE)
    config = LoraConfig(read_json(config_file)) if config_file.exists() else None
    recorded = config.with_alpha(facts.alpha).fields if config else None

    def as_peft(model: Checkpoint | None) -> PeftState:
        if recorded is None and facts.alpha is None:
            raise UnrecordedError(
                f"{path} does not record LoRA's alpha, which sets the adapter's strength, and {CONFIG_FILE} is "
                "missing. Give the lora_alpha that it was trained with, as --alpha (in Python, Described(path, "
                "alpha=...)). The scripts that write params.p, minimal-llama and llama-peft-tuner, used 32",
                "--alpha 32",
            )
        if recorded and pairs:
            LoraConfig(recorded).require_alpha()
        kept = trained | (_changed(path, frozen, model) if model and model.tensors else {})
        copies = [split_key(name)[0] for name, tensor in kept.items() if ".modules_to_save." in tensor.name]
        return PeftState(kept, recorded or Fields(_config(kept, copies, facts.alpha), str(path)))

    kinds = {tensor.dtype for tensor in frozen.values()}
    base = "an 8-bit" if kinds & {"int8", "I8"} else "a 4-bit" if kinds & {"uint8", "U8"} else "a frozen"
    scale = LoraConfig(recorded).scale if recorded else lambda _, rank: facts.alpha and facts.alpha / rank
    return Stored(
        format="trainer" if frozen else "raw",
        description=f"a Trainer checkpoint: a LoRA adapter and {base} copy of its base, not merged"
        if frozen
        else "a LoRA adapter's trained tensors, saved by themselves",
        dtype=commonest_type(trained.values()),
        entries=entries_of(pairs, scale),
        others=tuple(tensor.name for tensor in others),
        base_name=config.base_name if config else None,
        notes=(_TRAINER_NOTE,) if frozen else (),
        bind=lambda model: bind_state(as_peft(model), model),
        as_peft=as_peft,
        records_scale=config is not None and config.records_alpha,
    )


def _sort(path: Path, in_file: dict[str, LazyTensor]) -> tuple[dict[str, LazyTensor], dict[str, LazyTensor]]:
    """Separates the adapter's tensors from the frozen base's. Both get the keys that save_pretrained would give."""
    names = {found["name"] for key in in_file if (found := _ADAPTER_NAME.search(key))}
    if len(names) > 1:
        raise ManyLoraError(f"{path} holds several adapters, {some(sorted(names))}; save each one by itself")
    tensors: dict[str, LazyTensor] = {}
    for key, tensor in in_file.items():
        if ".original_module." not in key and not _BUFFER.fullmatch(key):
            name = _ADAPTER_NAME.sub(r"\g<role>", model_path(key)).replace(".modules_to_save.", ".")
            name = name.replace("lm_head.0.", "lm_head.").replace("_vector.weight", "_vector")
            if tensors.setdefault(f"base_model.model.{name}", tensor) is not tensor:
                raise ManyLoraError(f"{tensor.label} repeats another tensor of the file")
    places = {name: split_key(name) for name in tensors}
    adapted = {where for where, role in places.values() if role == "A" and re.search(r"\.\d+\.", where)}
    if not any(role == "weight" and where in adapted for where, role in places.values()):
        return tensors, {}
    frozen = {
        name: replace(tensor, dtype="uint8")
        if f"{name}.absmax" in tensors
        else tensor  # 4-bit values may be packed in any type
        for name, tensor in tensors.items()
        if (places[name][1] in ("weight", "bias") or name.endswith(("experts.gate_up_proj", "experts.down_proj")))
        and ".modules_to_save." not in tensor.name
    }
    return {name: t for name, t in tensors.items() if name not in frozen and not _QUANTISED.fullmatch(name)}, frozen


def _changed(path: Path, frozen: dict[str, LazyTensor], model: Checkpoint) -> dict[str, LazyTensor]:
    """Returns the tensors in `frozen` that differ from the model's, and so were trained beside the LoRA."""
    sites, changed = sites_of(model.spec), {}
    matrices: dict[str, bool] = {}
    norms: dict[str, bool] = {}
    for name, tensor in frozen.items():
        where, kind = split_key(name)
        site = sites.get(unwrapped(where))
        if tensor.dtype not in FLOAT_TYPES or (site is None and _RENAMED_EXPERTS.search(name)):
            continue
        if site is None or (site.layer, site.name, kind) not in model.tensors:
            changed[name] = tensor  # PEFT's reader will refuse it by name
            continue
        is_matrix = site.layer is not None and kind == "weight" and bool(site.columns)
        if is_matrix and source_of(model.tensors[site.layer, site.name, kind]):
            continue
        values = tensor.transposed() if is_matrix and FAMILIES[model.spec.family].transposed else tensor
        is_same = values.shape == (site.shape if kind == "weight" else site.shape[:1]) and all(
            is_copy(part, model.tensors[*module, kind], _SAMPLED_ROWS if is_matrix else part.shape[0])
            for module, part in site.unfuse(values)
        )
        if is_matrix or (kind == "weight" and not site.columns):
            (matrices if is_matrix else norms)[tensor.name] = is_same
        if not is_same:
            changed[name] = tensor
    # A layer's matrix that differs shows another base. If either side's are quantised, the norms have to show it.
    if different := [name for name, is_same in (matrices or norms).items() if not is_same]:
        raise ManyLoraError(
            f"{path} was trained on another model than {show(model.names[0])}: its copy of {some(different, 1)} "
            "differs. Give the original base; or, to use only its LoRA, convert it to peft without --base"
        )
    return changed


def _config(tensors: dict[str, LazyTensor], copies: list[str], alpha: float | None) -> dict[str, Any]:
    ranks = {pair.path: pair.a.shape[0] for pair in survey(tensors)[0]}
    roles = {split_key(name)[1] for name in tensors}
    usual = next((rank for rank, _ in Counter(ranks.values()).most_common(1)), 1)
    return {
        "peft_type": "LORA",
        "r": usual,
        "lora_alpha": alpha,
        "target_modules": sorted(ranks),
        "rank_pattern": {re.escape(path): rank for path, rank in ranks.items() if rank != usual},
        "use_dora": "magnitude" in roles,
        "lora_bias": "lora bias" in roles,
        "bias": "all" if "bias" in roles else "none",
        "modules_to_save": sorted(set(map(model_path, copies))) or None,
    }
