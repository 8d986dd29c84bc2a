"""Gathers what an adapter does to routed experts, so that a layer's experts are handled as one."""

from collections import defaultdict
from dataclasses import dataclass, field, replace

from manylora.formats.canonical import Changes, Lora, Offset, StackedLora
from manylora.model.spec import Module, stack_of
from manylora.storage.stacks import Stack


@dataclass
class ExpertChanges:
    """The changes to one module, such as "up", of a layer's experts."""

    stacks: list[StackedLora] = field(default_factory=list)
    loras: dict[int, Lora] = field(default_factory=dict)  # by expert
    offsets: dict[int, Offset] = field(default_factory=dict)

    @property
    def highest_rank(self) -> int:
        """The highest rank that any expert has beside the stacks."""
        return max((sum(term.rank for term in lora.terms) for lora in self.loras.values()), default=0)


def is_expert(module: Module) -> bool:
    return stack_of(module[1]) != module[1]


def _stack(module: Module) -> Module:
    return module[0], stack_of(module[1])


def _expert(module: Module) -> int:
    return int(module[1].partition(".")[2])


def by_stack(changes: Changes) -> dict[Module, ExpertChanges]:
    found = defaultdict[Module, ExpertChanges](ExpertChanges)
    for stack in changes.stacks:
        found[stack.module].stacks.append(stack)
    for lora in changes.loras:
        if is_expert(lora.module):
            found[_stack(lora.module)].loras[_expert(lora.module)] = lora
    for offset in changes.offsets:
        if is_expert(offset.module):
            found[_stack(offset.module)].offsets[_expert(offset.module)] = offset
    return found


def with_stacks(changes: Changes, num_experts: int) -> Changes:
    """Returns the same changes, with a stack wherever all experts have plain LoRAs of one rank and scale."""
    if not num_experts:
        return changes
    stacks = {}
    for module, own in by_stack(changes).items():
        plain = [lora.terms[0] for _, lora in sorted(own.loras.items()) if len(lora.terms) == 1 and not lora.magnitude]
        if len(plain) == num_experts and len({term.scale for term in plain}) == 1:
            a, b = Stack.of([term.a for term in plain]), Stack.of([term.b for term in plain])
            if a and b:
                stacks[module] = StackedLora(module, a, b, plain[0].scale)
    loras = tuple(lora for lora in changes.loras if _stack(lora.module) not in stacks)
    return replace(changes, loras=loras, stacks=(*changes.stacks, *stacks.values()))
