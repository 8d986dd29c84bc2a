"""Values that are computed from an adapter and its base model, because no file holds them."""

import torch
from torch import Tensor

from manylora.formats.canonical import Lora, Rows
from manylora.storage.tensors import LazyTensor, bands

_BAND_ROWS = 4096
# An adapter's own table costs a pass per step, so up to this share of changed rows is served as a patch on the base's.
_SPARSE_SHARE = 1 / 8


def initial_factors(method: str, weight: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """Returns the (B, A) whose product PEFT subtracted from the base before PiSSA or OLoRA training, with no scale.

    The product projects W on a few directions: the span of its first columns for OLoRA, its top singular vectors for
    PiSSA. The singular vectors come from the smaller Gram matrix, in float64, which is much quicker than an SVD.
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
    """Returns the rows in which a saved embedding or head differs from the base's, or the whole table if many do."""
    size, common = saved.shape[0], min(saved.shape[0], base.shape[0])
    tokens = list(range(common, size))
    most = 0 if has_lora else _SPARSE_SHARE * size
    for first in range(0, common, _BAND_ROWS):
        band = range(first, min(first + _BAND_ROWS, common))
        tokens += (first + (saved.read(band) != base.read(band)).any(1).nonzero()[:, 0]).tolist()
        if len(tokens) > most or (has_lora and size != base.shape[0]):
            return [Rows(module, None, saved)]
    if not tokens:
        return []
    values = torch.cat([saved.read(range(token, token + 1)) for token in sorted(tokens)])
    return [Rows(module, tuple(sorted(tokens)), LazyTensor.holding(saved.name, saved.source.path, values))]


def is_copy(saved: LazyTensor, base: LazyTensor, rows: int) -> bool:
    """Whether the first `rows` rows are equal, allowing that training may have loaded the base in another type."""
    every = range(min(rows, base.shape[0]))
    for first in every[::_BAND_ROWS]:
        own, theirs = (tensor.read(every[first : first + _BAND_ROWS]) for tensor in (saved, base))
        casts = (theirs.to(dtype).to(own.dtype) for dtype in (own.dtype, torch.float16, torch.bfloat16))
        if not torch.equal(own.to(theirs.dtype), theirs) and not any(torch.equal(own, cast) for cast in casts):
            return False
    return True


def shifted(gain: LazyTensor, by: float) -> LazyTensor:
    """Adds `by` to a norm's gain, since some formats store the gain minus 1. Uses float32 if its type would round."""
    if not by:
        return gain
    stored = gain.read()
    values = stored.float() + by
    return gain.with_values(values.to(stored.dtype) if torch.equal(values.to(stored.dtype).float(), values) else values)


def add_update(weight: Tensor, lora: Lora, rows: range) -> Tensor:
    """Adds a LoRA's update to `weight`, which is `rows` of the module's matrix. Returns float32."""
    weight = weight.float()
    for term in lora.terms:
        if lora.module[1] == "embedding":  # whose matrix has a row for each input, not for each output
            left, right = term.a.read(None, rows).T, term.b.read().T
        else:
            left, right = term.b.read(rows), term.a.read()
        weight = torch.addmm(weight, left.float(), right.float(), alpha=term.scale)
    return weight


def row_norms(lora: Lora, weight: LazyTensor) -> Tensor:
    """Returns the norms that DoRA divides by: one for each output of the updated weight, over all its inputs."""
    parts = (add_update(weight.read(band), lora, band) for band in bands(range(weight.shape[0]), weight.shape[1]))
    if lora.module[1] == "embedding":
        return torch.stack([part.square().sum(0) for part in parts]).sum(0).sqrt()
    return torch.cat([part.square().sum(1) for part in parts]).sqrt()
