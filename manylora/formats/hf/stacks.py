"""Experts as transformers 5 holds them: one tensor for all their gate and up matrices, and one for all their down."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from manylora.model.families import FAMILIES
from manylora.model.spec import ModelSpec
from manylora.storage.tensors import LazyTensor

_STACK = re.compile(r"layers\.(\d+)\.mlp\.experts\.(gate_up|down)_proj(_\w+)?")


@dataclass(frozen=True)
class StoredStack:
    layer: int
    modules: tuple[str, ...]  # ("gate", "up") or ("down",)
    suffix: str  # such as "_bias"; "" for the weights

    @classmethod
    def named(cls, name: str, spec: ModelSpec) -> "StoredStack | None":
        """Returns the stack that has this unwrapped name, if the name is a stack's."""
        found = _STACK.fullmatch(name) if spec.num_experts else None
        return cls(int(found[1]), tuple(found[2].split("_")), found[3] or "") if found else None

    @property
    def name(self) -> str:
        return f"model.layers.{self.layer}.mlp.experts.{'_'.join(self.modules)}_proj{self.suffix}"

    def matrix_shape(self, spec: ModelSpec) -> tuple[int, int]:
        """Returns one expert's outputs and inputs."""
        hidden, ffn = spec.hidden_size, spec.expert_ffn_size
        return (hidden, ffn) if self.modules == ("down",) else (2 * ffn, hidden)

    def cut(self, spec: ModelSpec, experts: list[LazyTensor]) -> Iterator[tuple[str, LazyTensor]]:
        """Takes a tensor of each expert, outputs first. Yields each module's path, and its rows of that tensor."""
        family, count = FAMILIES[spec.family], len(self.modules)
        templates = family.paths(spec)
        for expert, own in enumerate(experts):
            size = own.shape[0] // count
            for part, module in enumerate(self.modules):
                first, every = (part, count) if family.interleaves_experts else (part * size, 1)
                path = templates[f"expert_{module}"].format(layer=self.layer, expert=expert)
                yield path, own.rows(first, size, every=every)
