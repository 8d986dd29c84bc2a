"""Parses the keys of a PEFT file: which module each tensor belongs to, and in what role."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from manylora.errors import ManyLoraError, show, some, warn
from manylora.formats.peft.config import LoraConfig
from manylora.formats.sites import Site, model_path, sites_of, unwrapped
from manylora.formats.stored import FOR_THIS_MODEL
from manylora.model.spec import ModelSpec
from manylora.storage.tensors import LazyTensor

_ROLES = {
    "lora_A.weight": "A",
    "lora_B.weight": "B",
    "lora_embedding_A": "A",
    "lora_embedding_B": "B",
    "lora_B.bias": "lora bias",
    "lora_magnitude_vector": "magnitude",
    "lora_magnitude_vector.weight": "magnitude",
    "weight_m_wdecomp.weight": "magnitude",  # in DoRA's original code
    "token_adapter.trainable_tokens_delta": "tokens",
    **{f"{wrapper}{kind}": kind for kind in ("weight", "bias") for wrapper in ("", "base_layer.")},
    "token_adapter.base_layer.weight": "weight",
    # Beside a trained table of a new size, PEFT saves two more: a second copy, and the table before training.
    "modules_to_save.weight": "trained weight",
    "original_module.weight": "untrained weight",
}
_KEY = re.compile(rf"(?P<path>.+?)\.(?P<role>{'|'.join(map(re.escape, _ROLES))})")
_STACKED = re.compile(r"(?P<layer>layers\.\d+)\.mlp\.experts(\.base_layer)?")
_TEXT_MODEL = re.compile(r"(model\.)*(language|text)_model\.(model\.)?")
# The parts of transformers' multimodal classes that a prompt of only text never reaches.
_TOWER = re.compile(
    r"(vision_(tower|model|encoder)|visual|audio_tower|(multi_modal|mm)_projector|connector|embed_(vision|audio))\."
)
_TRAINING_STATE = re.compile(r"\.lora_(velora_embed|monteclora_sampler)\b")
_OTHER_HEADS = ("score", "classifier", "classification_head", "v_head", "value_head", "qa_outputs")
_UNGATHERED = "as FSDP and DeepSpeed's ZeRO-3 leave it on one rank. Gather the full state dict, and save that"


@dataclass
class SiteTensors:
    site: Site
    tensors: dict[str, LazyTensor] = field(default_factory=dict)  # by role
    parameter: str | None = None  # the path that the config uses, if PEFT adapted a parameter and not a module


def split_key(name: str) -> tuple[str, str]:
    """Returns the module's path and the tensor's role. The role is empty if the key is not one of PEFT's."""
    key = _KEY.fullmatch(name.replace(".default", "").replace("lm_head.0.", "lm_head."))
    return (key["path"], _ROLES[key["role"]]) if key else (name, "")


def tower_of(name: str) -> str | None:
    """Returns the part for images or sound that holds the tensor with this key, if one does."""
    return found[1] if (found := _TOWER.match(unwrapped(name))) else None


def text_model_of(names: Iterable[str]) -> str:
    """Returns the path of the text model's layers in the multimodal class that these keys are from, or else ""."""
    for name in names:
        if ("language_model." in name or "text_model." in name) and (
            found := _TEXT_MODEL.match(path := model_path(name))
        ):
            return found[0] + ("model." if path.startswith("lm_head", found.end()) else "")
    return ""


def sort_tensors(tensors: dict[str, LazyTensor], spec: ModelSpec, config: LoraConfig) -> list[SiteTensors]:
    """Groups the tensors by module. Also tells `config` where the text model was in the class that was trained."""
    config.text_model = text_model_of(tensors)
    sites, found = sites_of(spec), dict[str, SiteTensors]()
    stacks: dict[str, dict[str, LazyTensor]] = {}

    def add(path: str, role: str, tensor: LazyTensor, parameter: str | None = None) -> None:
        if path not in sites:
            raise ManyLoraError(f"{tensor.label} {_why_not_a_site(path, spec)}")
        own = found.setdefault(path, SiteTensors(sites[path], parameter=parameter)).tensors
        if own.setdefault(role, tensor) is not tensor:
            raise ManyLoraError(f"{tensor.label} and {show(own[role].name)} name the same tensor")

    for name, tensor in _for_text(tensors).items():
        path, role = split_key(unwrapped(name))
        if "_flat_param" in name or (role in ("A", "B") and (len(tensor.shape) == 1 or 0 in tensor.shape)):
            raise ManyLoraError(f"{tensor.label} has shape {list(tensor.shape)}: it is flat or empty, {_UNGATHERED}")
        if not role:
            raise ManyLoraError(f"{tensor.label} is not a tensor of LoRA or DoRA, so manylora cannot apply it")
        if role == "magnitude" and not config.is_dora:
            raise ManyLoraError(f"{tensor.label} is DoRA's magnitude, but {config.fields.origin} does not set use_dora")
        if spec.num_experts and _STACKED.fullmatch(path) and role in ("A", "B"):
            stacks.setdefault(path, {})[role] = tensor
        elif spec.num_experts and path.endswith(".mlp.gate"):
            add(path.replace(".mlp.", ".block_sparse_moe."), role, tensor, f"model.{path}.weight")
        else:
            parameter = f"{sites[path].path}.weight" if path in sites else ""
            add(path, role, tensor, parameter if config.targets_parameter(parameter) else None)
    for path, pair in stacks.items():
        layer = path.partition(".mlp.")[0]
        is_only = sum(other.startswith(f"{layer}.") for other in stacks) == 1
        parameter, experts = _unstack(path, pair, spec, config, is_only=is_only)
        for expert, modules in enumerate(experts):
            for module, factors in modules.items():
                for role, tensor in zip("AB", factors, strict=True):
                    add(f"{layer}.block_sparse_moe.experts.{expert}.{module}", role, tensor, parameter)
    return list(found.values())


def _for_text(tensors: dict[str, LazyTensor]) -> dict[str, LazyTensor]:
    """Returns the tensors that bear on the answer to a text. Names those that are for images or sound."""
    kept = {name: tensor for name, tensor in tensors.items() if not _TRAINING_STATE.search(name)}
    towers = {name: tower for name in kept if (tower := tower_of(name))}
    file, parts = next(iter(tensors.values())).source.path, some(sorted(set(towers.values())))
    if len(towers) == len(kept):
        raise ManyLoraError(f"{file} has tensors only for {parts or 'training'}, so it would have no effect on text")
    if towers:
        warn(
            f"{file} has {len(towers)} tensors for {parts}, which are left out: manylora serves only the text model, "
            "and they have no effect on a prompt of text"
        )
    return {name: tensor for name, tensor in kept.items() if name not in towers}


def _why_not_a_site(path: str, spec: ModelSpec) -> str:
    parts, sites = path.split("."), sites_of(spec)
    if parts[0] in _OTHER_HEADS:
        return "belongs to a head that classifies or scores a text. manylora serves only adapters that generate text"
    for start in range(1, min(len(parts), 8)):
        if (rest := unwrapped(".".join(parts[start:]))) in sites and not parts[start - 1].isdigit():
            prefix = show(".".join(parts[:start]))
            return (
                f"is under {prefix}, which manylora does not know as a wrapper of the text model. If it is one, "
                f"remove it from the keys, so that this one is on {sites[rest].path}"
            )
    return (
        f"is not on a module of this {spec.family} model, which has {spec.num_layers} layers. "
        "Was the adapter trained for another model?"
    )


def require_pair(tensors: dict[str, LazyTensor]) -> tuple[LazyTensor, LazyTensor]:
    for factor in "AB":
        if factor not in tensors:
            some = next(tensor for role, tensor in tensors.items() if role in ("A", "B", "magnitude", "lora bias"))
            raise ManyLoraError(f"{some.label} comes without its lora_{factor}")
    a, b = tensors["A"], tensors["B"]
    if len(a.shape) == len(b.shape) == 2 and a.shape[0] != b.shape[1]:
        raise ManyLoraError(
            f"{b.label} has shape {list(b.shape)} and its lora_A {list(a.shape)}, so their ranks differ. Perhaps each "
            f"is only a part, {_UNGATHERED}"
        )
    return a, b


def _unstack(
    path: str, pair: dict[str, LazyTensor], spec: ModelSpec, config: LoraConfig, *, is_only: bool
) -> tuple[str, list[dict[str, tuple[LazyTensor, LazyTensor]]]]:
    """Returns the path of the stacked experts' parameter that a LoRA adapts, and each expert's own factors."""
    (a, b), count, stem = require_pair(pair), spec.num_experts, f"model.{path.removesuffix('.base_layer')}"
    # transformers 5 holds a layer's experts in two parameters, and PEFT's keys do not say which one they adapt.
    is_down = config.targets_parameter(f"{stem}.down_proj") if is_only else not path.endswith(".base_layer")
    outputs, inputs = (spec.hidden_size, spec.ffn_size) if is_down else (2 * spec.ffn_size, spec.hidden_size)
    rank = max(a.shape[0] // count, 1) if a.shape else 1
    # PEFT 0.17 and 0.18 assumed that the parameters were [expert, in, out], and so trained the transposed update.
    is_swapped = config.is_before(0, 19) if outputs == inputs else a.shape[1:] == (outputs,)
    a.require((count * rank, outputs if is_swapped else inputs), FOR_THIS_MODEL)
    b.require((inputs if is_swapped else outputs, count * rank), FOR_THIS_MODEL)
    parameter, experts = f"{'down' if is_down else 'gate_up'}_proj", []
    first, every = (rank, 1) if config.groups_b_by_expert(parameter) else (1, count)
    for expert in range(count):
        own_a, own_b = a.rows(expert * rank, rank), b.transposed().rows(expert * first, rank, every=every).transposed()
        if is_swapped:
            own_a, own_b = own_b.transposed(), own_a.transposed()
        names = ["w2"] if is_down else ["w1", "w3"]
        parts = own_b.unfuse([outputs // len(names)] * len(names), 1)
        experts.append({name: (own_a, part) for name, part in zip(names, parts, strict=True)})
    return f"{stem}.{parameter}", experts
