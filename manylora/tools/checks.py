"""Reads back what was written, and compares it with its source."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from manylora.errors import ManyLoraError, show
from manylora.formats.canonical import Checkpoint, Lora
from manylora.formats.merged import Merged
from manylora.storage.writing import Progress

_PROBES = 16
_MOST_LOSS = 0.05  # the largest relative error in one module. Rounding both factors to bfloat16 loses about 0.003


class Differences:
    def __init__(self) -> None:
        self.largest = self._squares = self._reference = 0.0

    def add(self, written: Tensor, exact: Tensor, reference: Tensor | None) -> None:
        difference = written.float() - exact
        self.largest = max(self.largest, difference.abs().max().item())
        self._squares += difference.square_().sum().item()
        self._reference += 0 if reference is None else reference.float().square().sum().item()

    @property
    def loss(self) -> float:
        return math.sqrt(self._squares / self._reference) if self._reference else 0.0

    def add_close(self, found: Tensor, exact: Tensor, name: str) -> None:
        if not torch.dist(found.float(), exact) <= _MOST_LOSS * exact.norm():
            raise ManyLoraError(
                f"{show(name)} differs from its source by over {_MOST_LOSS:.0%} when read back, so nothing was kept. "
                "If its values are too small for float16, use --storage-type bfloat16 or float32"
            )
        self.add(found, exact, exact)


def count_values(lora: Lora) -> int:
    return sum(math.prod(term.a.shape) + math.prod(term.b.shape) for term in lora.terms)


def compare_loras(source: Sequence[Lora], written: Sequence[Lora], progress: Progress) -> Differences:
    """Compares LoRAs by their outputs on random inputs, since a format may hold the same update in other factors."""
    differences, sides = Differences(), [{lora.module: lora for lora in loras} for loras in (written, source)]
    for module, some_lora in (sides[0] | sides[1]).items():
        (term, *_), pair = some_lora.terms, [side.get(module) for side in sides]
        inputs = torch.randn(term.a.shape[1], _PROBES, generator=torch.Generator().manual_seed(0))
        inputs /= inputs.norm(dim=0)
        found, exact = torch.zeros(2, term.b.shape[0], _PROBES)
        for outputs, lora in zip((found, exact), pair, strict=True):
            for each in lora.terms if lora else ():
                outputs += each.b.read().float() @ (each.a.read().float() @ inputs) * each.scale
        differences.add_close(found, exact, term.a.name)
        found, exact = (lora.magnitude.read().float() if lora and lora.magnitude else torch.zeros(1) for lora in pair)
        differences.add_close(found, exact, term.a.name)
        progress.advance(count_values(some_lora))
    return differences


def compare_models(merged: Merged, written: Checkpoint, progress: Progress, *, of_update: bool) -> Differences:
    """Compares every weight that was written with its source, and refuses a difference beyond rounding."""
    differences = Differences()
    for key in merged.keys:
        tensor = written.tensors[key].require(merged.shape(key), "the source calls for {}")
        dtype, is_changed = getattr(torch, tensor.dtype), merged.is_changed(key)
        for rows in merged.bands(key):
            found, exact = tensor.read(rows), merged.read(key, rows)
            progress.advance(found.numel())
            if of_update and not is_changed and torch.equal(found, exact):
                continue
            # A band of another size may be summed in another order, and then round the other way.
            limits, exact = torch.finfo(dtype), exact.float()
            slack = max(exact.abs().max().item(), limits.tiny) * max(limits.eps, 1e-5)
            if not (found.float() - exact).abs_().max() <= slack:
                raise ManyLoraError(f"{show(tensor.name)} differs from its source when read back; nothing was kept")
            if key[1] != "head" or not merged.spec.tied_head:
                differences.add(found, exact, exact - merged.original(key, rows) if of_update else exact)
    return differences
