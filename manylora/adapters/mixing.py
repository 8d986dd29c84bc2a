"""Makes one adapter out of several: a weighted mix of LoRAs, or a stack of two bottleneck adapters."""

from collections.abc import Sequence
from dataclasses import replace

from manylora.errors import ManyLoraError, show
from manylora.formats.canonical import Adapter, Changes, Lora, StackedLora, Term
from manylora.model.spec import Module


def mix(parts: Sequence[tuple[str, Adapter, float]], vocab_size: int) -> Adapter:
    """Returns the weighted sum of plain LoRAs, which is one LoRA with all their factors side by side."""
    terms: dict[Module, list[Term]] = {}
    stacks: list[StackedLora] = []
    for name, adapter, weight in parts:
        changes = adapter.changes
        unmixable = {
            "DoRA": any(lora.magnitude for lora in changes.loras),
            "bottleneck layers": changes.bottlenecks,
            "biases": changes.offsets,
            "its own norms": changes.replacements,
            "its own embedding or head": changes.rows or changes.vocab_size != vocab_size,
        }
        if found := [what for what, is_there in unmixable.items() if is_there]:
            raise ManyLoraError(f"adapter {show(name)} has {' and '.join(found)}; only plain LoRAs can be mixed")
        for lora in changes.loras:
            terms.setdefault(lora.module, []).extend(replace(term, scale=term.scale * weight) for term in lora.terms)
        stacks += [replace(each, scale=each.scale * weight) for each in changes.stacks]
    loras = tuple(Lora(module, tuple(own)) for module, own in terms.items())
    used = tuple((name, adapter) for name, adapter, weight in parts if weight)
    return Adapter(changes=Changes(vocab_size=vocab_size, loras=loras, stacks=tuple(stacks)), parts=used)


def stack(parts: list[tuple[str, Adapter]]) -> Adapter:
    """Stacks a task adapter on a language adapter, whose result it takes. The task's head is used if it has one."""
    for depth, (name, adapter) in enumerate(parts):
        modules = [each.module for each in adapter.changes.bottlenecks]
        if not modules or any(kind == "language" for _, kind in modules):
            raise ManyLoraError(f"{show(name)} is not an AdapterHub adapter, and only those can be stacked")
        if depth and any(layer is None for layer, _ in modules):
            raise ManyLoraError(f"{show(name)} has an invertible adapter, which only the first of a stack may have")
    (_, first), (_, second) = parts
    above = [replace(each, module=(each.module[0], each.module[1][:-1] + "1")) for each in second.changes.bottlenecks]
    headed = second.changes if second.has_head else first.changes
    return Adapter(changes=replace(headed, bottlenecks=(*first.changes.bottlenecks, *above)), parts=tuple(parts))
