"""Parses the keys of a PEFT file: which module each tensor belongs to, and in what role."""

import re
from dataclasses import dataclass, field

from manylora.errors import ManyLoraError, show
from manylora.formats.peft.config import LoraConfig
from manylora.formats.sites import Site, sites_of, unwrapped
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


@dataclass
class SiteTensors:
    site: Site
    tensors: dict[str, LazyTensor] = field(default_factory=dict)  # by role
    parameter: str | None = None  # the path that the config uses, if PEFT adapted a parameter and not a module


def split_key(name: str) -> tuple[str, str]:
    """Returns the module's path and the tensor's role. The role is empty if the key is not one of PEFT's."""
    key = _KEY.fullmatch(name.replace(".default", "").replace("lm_head.0.", "lm_head."))
    return (key["path"], _ROLES[key["role"]]) if key else (name, "")


def sort_tensors(tensors: dict[str, LazyTensor], spec: ModelSpec, config: LoraConfig) -> list[SiteTensors]:
    sites, found = sites_of(spec), dict[str, SiteTensors]()
    stacks: dict[str, dict[str, LazyTensor]] = {}

    def add(path: str, role: str, tensor: LazyTensor, parameter: str | None = None) -> None:
        if path not in sites:
            raise ManyLoraError(
                f"{tensor.label} is not on a module of this {spec.family} model, which has {spec.num_layers} layers. "
                "Was the adapter trained for another model?"
            )
        own = found.setdefault(path, SiteTensors(sites[path], parameter=parameter)).tensors
        if own.setdefault(role, tensor) is not tensor:
            raise ManyLoraError(f"{tensor.label} and {show(own[role].name)} name the same tensor")

    for name, tensor in tensors.items():
        path, role = split_key(unwrapped(name))
        if not role:
            raise ManyLoraError(f"{tensor.label} is not a tensor of LoRA or DoRA, so manylora cannot apply it")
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


def require_pair(tensors: dict[str, LazyTensor]) -> tuple[LazyTensor, LazyTensor]:
    for factor in "AB":
        if factor not in tensors:
            some = next(tensor for role, tensor in tensors.items() if role in ("A", "B", "magnitude", "lora bias"))
            raise ManyLoraError(f"{some.label} comes without its lora_{factor}")
    return tensors["A"], tensors["B"]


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
    experts = []
    for expert in range(count):
        own_a, own_b = a.rows(expert * rank, rank), b.transposed().rows(expert, rank, every=count).transposed()
        if is_swapped:
            own_a, own_b = own_b.transposed(), own_a.transposed()
        names = ["w2"] if is_down else ["w1", "w3"]
        parts = own_b.unfuse([outputs // len(names)] * len(names), 1)
        experts.append({name: (own_a, part) for name, part in zip(names, parts, strict=True)})
    return f"{stem}.{'down' if is_down else 'gate_up'}_proj", experts
