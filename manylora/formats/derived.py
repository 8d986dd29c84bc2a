"""Parts of adapters that are worked out, and not read: from the base model, or from other adapters."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from manylora.errors import ManyLoraError, show
from manylora.formats.canonical import Adapter, Changes, Lora, Rows, Term
from manylora.formats.tensors import LazyTensor
from manylora.spec import Module

_BAND_ROWS = 4096
_SPARSE_SHARE = 1 / 8  # up to which changed rows are served as a patch on the base's table


def initial_factors(method: str, weight: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """(B, A) whose product PEFT took out of the base before training. OLoRA's was scaled; PiSSA's was not.

    Each is the projection of W on a few directions: the span of its first columns, or its top singular vectors. Those
    come from the smaller Gram matrix, in float64, which is much quicker than an SVD.
    """
    weight = weight.double()
    if method == "olora":
        basis = torch.linalg.qr(weight[:, :rank]).Q
    elif weight.shape[0] <= weight.shape[1]:
        basis = torch.linalg.eigh(weight @ weight.T).eigenvectors[:, -rank:]
    else:
        basis = torch.linalg.qr(weight @ torch.linalg.eigh(weight.T @ weight).eigenvectors[:, -rank:]).Q
    return basis.float(), (basis.T @ weight).float()


def changed_rows(module: str, saved: LazyTensor, base: LazyTensor, *, has_lora: bool) -> list[Rows]:
    """PEFT saves whole tables, even where no row or only the new ones differ. Each own table costs a pass per step."""
    size, common = saved.shape[0], min(saved.shape[0], base.shape[0])
    tokens, most = list(range(common, size)), 0 if has_lora else _SPARSE_SHARE * size
    for first in range(0, common, _BAND_ROWS):
        band = range(first, min(first + _BAND_ROWS, common))
        tokens += (first + (saved.read(band) != base.read(band)).any(1).nonzero()[:, 0]).tolist()
        if len(tokens) > most or (has_lora and size != base.shape[0]):
            return [Rows(module, None, saved)]
    if not tokens:
        return []
    values = torch.cat([saved.read(range(token, token + 1)) for token in sorted(tokens)])
    return [Rows(module, tuple(sorted(tokens)), LazyTensor.holding(saved.name, saved.source.path, values))]


def mix(parts: Sequence[tuple[str, Adapter, float]], vocab_size: int) -> Adapter:
    """The weighted sum of plain LoRAs is a LoRA with all their factors side by side."""
    terms: dict[Module, list[Term]] = {}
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
    loras = tuple(Lora(module, tuple(own)) for module, own in terms.items())
    return Adapter(changes=Changes(vocab_size=vocab_size, loras=loras))
