"""Parts of adapters that are worked out, and not read: from the base model, or from other adapters."""

import torch
from torch import Tensor

from manylora.formats.canonical import Lora, Rows
from manylora.storage.tensors import LazyTensor, bands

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


def shifted(gain: LazyTensor, by: float) -> LazyTensor:
    """Between norms that store their gain and those that store it less 1. In float32, if its own type would round."""
    if not by:
        return gain
    stored = gain.read()
    values = stored.float() + by
    return gain.with_values(values.to(stored.dtype) if torch.equal(values.to(stored.dtype).float(), values) else values)


def add_update(weight: Tensor, lora: Lora, rows: range) -> Tensor:
    """To those rows of the module's matrix, in float32. The embedding's has a row for each input."""
    weight = weight.float()
    for term in lora.terms:
        left, right = term.b, term.a
        factors = (
            (right.read(None, rows).T, left.read().T)
            if lora.module[1] == "embedding"
            else (left.read(rows), right.read())
        )
        weight = torch.addmm(weight, factors[0].float(), factors[1].float(), alpha=term.scale)
    return weight


def row_norms(lora: Lora, weight: LazyTensor) -> Tensor:
    """DoRA's: of each output, over all inputs."""
    parts = (add_update(weight.read(band), lora, band) for band in bands(range(weight.shape[0]), weight.shape[1]))
    if lora.module[1] == "embedding":
        return torch.stack([part.square().sum(0) for part in parts]).sum(0).sqrt()
    return torch.cat([part.square().sum(1) for part in parts]).sqrt()
