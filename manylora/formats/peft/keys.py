"""Parses the keys of a PEFT file: which module each tensor belongs to, and in what role."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from manylora.errors import ManyLoraError, show, some, warn
from manylora.formats.peft.config import LoraConfig
from manylora.formats.peft.experts import STACKED, StackedPair, unsloths_site, unstacked_biases
from manylora.formats.sites import Site, constants_of, model_path, sites_of, unwrapped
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
_TEXT_MODEL = re.compile(r"(model\.)*(language|text)_model\.(model\.)?")
# The parts of transformers' multimodal classes that a prompt of only text never reaches.
_TOWER = re.compile(
    r"(vision_(tower|model|encoder)|visual|audio_tower|(multi_modal|mm)_projector|connector|embed_(vision|audio))\."
)
_TRAINING_STATE = re.compile(r"\.lora_(velora_embed|monteclora_sampler)\b")
_OTHER_HEADS = ("score", "classifier", "classification_head", "v_head", "value_head", "qa_outputs")
_CONSTANT = "changes a parameter that belongs to no linear and no norm"
_UNGATHERED = "as FSDP and DeepSpeed's ZeRO-3 leave it on one rank. Gather the full state dict, and save that"


@dataclass
class SiteTensors:
    site: Site
    tensors: dict[str, LazyTensor] = field(default_factory=dict)  # by role
    parameter: str | None = None  # the path that the config uses, if PEFT adapted a parameter and not a module


def split_key(name: str) -> tuple[str, str]:
    """Returns the module's path and the tensor's role. The role is empty if the key is not one of PEFT's."""
    plain = name.replace(".default", "").replace("lm_head.0.", "lm_head.")
    if plain.endswith((".lora_A.weight", ".lora_B.weight")):  # most keys, of which a file may have 100,000
        return plain[: -len(".lora_A.weight")], plain[-len("A.weight")]
    key = _KEY.fullmatch(plain)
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


def sort_tensors(
    tensors: dict[str, LazyTensor], spec: ModelSpec, config: LoraConfig
) -> tuple[list[SiteTensors], list[StackedPair]]:
    """Groups the tensors by module, or by stack of experts.

    Also tells `config` where the text model was in the class that was trained.
    """
    config.text_model = text_model_of(tensors)
    sites, found = sites_of(spec), dict[str, SiteTensors]()
    stacks: dict[tuple[str, int], dict[str, LazyTensor]] = {}
    sparse = {number for number, layer in enumerate(spec.layers) if layer.mlp == "experts"}

    def add(path: str, role: str, tensor: LazyTensor, parameter: str | None = None) -> None:
        if path not in found:
            if not (site := sites.get(path) or unsloths_site(path, spec)):
                raise ManyLoraError(f"{tensor.label} {_why_not_a_site(path, spec)}")
            if config.targets_parameter(f"{site.path}.weight"):
                parameter = parameter or f"{site.path}.weight"
            found[path] = SiteTensors(site, parameter=parameter)
        _put(found[path].tensors, role, tensor)

    for name, tensor in _for_text(tensors).items():
        path, role = split_key(unwrapped(name))
        if "_flat_param" in name or (role in ("A", "B") and (len(tensor.shape) == 1 or 0 in tensor.shape)):
            raise ManyLoraError(f"{tensor.label} has shape {list(tensor.shape)}: it is flat or empty, {_UNGATHERED}")
        if not role:
            if not (biases := unstacked_biases(path, tensor, spec)):
                why = _CONSTANT if path in constants_of(spec) else "is not a tensor of LoRA or DoRA"
                raise ManyLoraError(f"{tensor.label} {why}, so manylora cannot apply it")
            for own, bias in biases.items():
                add(own, "bias", bias)
            continue
        if role == "magnitude" and not config.is_dora:
            raise ManyLoraError(f"{tensor.label} is DoRA's magnitude, but {config.fields.origin} does not set use_dora")
        if role in ("A", "B") and (stack := STACKED.fullmatch(path)) and int(stack["layer"]) in sparse:
            _put(stacks.setdefault((path, int(stack["layer"])), {}), role, tensor)
        elif spec.family == "mixtral" and path.endswith(".mlp.gate"):  # its router's name in transformers 5
            add(path.replace(".mlp.", ".block_sparse_moe."), role, tensor, f"model.{path}.weight")
        else:
            add(path, role, tensor)
    return list(found.values()), [StackedPair(*place, *require_pair(pair)) for place, pair in stacks.items()]


def _put(by_role: dict[str, LazyTensor], role: str, tensor: LazyTensor) -> None:
    if by_role.setdefault(role, tensor) is not tensor:
        raise ManyLoraError(f"{tensor.label} and {show(by_role[role].name)} name the same tensor")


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
    if f"{path}.weight" in constants_of(spec):
        return f"{_CONSTANT}, so manylora cannot apply it"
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
