"""Rewrites LoRAs as the single pair of factors per matrix that other programs' formats hold."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from manylora.errors import ManyLoraError
from manylora.formats.canonical import Lora, Term
from manylora.storage.tensors import LazyTensor


@dataclass(frozen=True)
class Factors:
    name: str  # of one source tensor, for error messages
    a: Tensor
    b: Tensor
    scale: float


def fused(parts: Sequence[Lora | None], sizes: Sequence[int], groups: int = 1) -> Factors:
    """Joins the LoRAs of modules that share one matrix of `groups` row groups.

    Terms that share an A keep sharing it.
    """
    terms: list[tuple[int, Term]] = [(index, term) for index, part in enumerate(parts) if part for term in part.terms]
    scale = max((term.scale for _, term in terms), key=abs) or 1.0
    first_rows: dict[LazyTensor, int] = {}
    for _, term in terms:
        first_rows.setdefault(term.a, sum(a.shape[0] for a in first_rows))
    a = torch.cat([a.read().float() for a in first_rows])
    blocks = [torch.zeros(size, len(a)) for size in sizes]
    for index, term in terms:
        blocks[index][:, first_rows[term.a] :][:, : term.rank] += term.b.read().float() * (term.scale / scale)
    return Factors(terms[0][1].a.name, a, interleaved(blocks, groups), scale)


def single(lora: Lora) -> Factors:
    return fused([lora], [lora.terms[0].b.shape[0]])


def stacked(experts: Sequence[Lora | None]) -> Factors:
    """Stacks the experts' factors along a new first axis. Zeros pad an expert with a lower rank or no LoRA."""
    own = {index: single(lora) for index, lora in enumerate(experts) if lora}
    widest = max(own.values(), key=lambda factors: len(factors.a))
    a, b = (torch.zeros(len(experts), *factor.shape) for factor in (widest.a, widest.b))
    for index, factors in own.items():
        a[index, : len(factors.a)] = factors.a
        b[index, :, : len(factors.a)] = factors.b * (factors.scale / widest.scale)
    return Factors(widest.name, a, b, widest.scale)


def interleaved(parts: Sequence[Tensor], groups: int) -> Tensor:
    return torch.cat([part.unflatten(0, (groups, -1)) for part in parts], 1).flatten(0, 1)


def magnitudes(parts: Sequence[Lora | None]) -> list[LazyTensor]:
    """Returns the DoRA magnitudes of modules that are written as one. Refuses if only some of them have DoRA."""
    found = [part.magnitude for part in parts if part and part.magnitude]
    if found and len(found) != len(parts):
        raise ManyLoraError(f"{found[0].label} has DoRA, unlike a module that this format holds together with it")
    return found
