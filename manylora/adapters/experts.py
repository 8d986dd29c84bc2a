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


def is_expert(module: Module) -> bool:
    return stack_of(module[1]) != module[1]


def by_stack(changes: Changes) -> dict[Module, ExpertChanges]:
    found = defaultdict[Module, ExpertChanges](ExpertChanges)
    for stack in changes.stacks:
        found[stack.module].stacks.append(stack)
    for change in (*changes.loras, *changes.offsets):
        layer, name = change.module
        if (stacked := stack_of(name)) != name:
            own, expert = found[layer, stacked], int(name.partition(".")[2])
            if isinstance(change, Lora):
                own.loras[expert] = change
            else:
                own.offsets[expert] = change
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
    loras = tuple(lora for lora in changes.loras if (lora.module[0], stack_of(lora.module[1])) not in stacks)
    return replace(changes, loras=loras, stacks=(*changes.stacks, *stacks.values()))
