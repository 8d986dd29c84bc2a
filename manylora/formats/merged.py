"""A model's weights with an adapter folded in, computed in float32 as their rows are read."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from manylora.errors import ManyLoraError
from manylora.formats.canonical import Changes, Checkpoint
from manylora.formats.derived import add_update, row_norms
from manylora.model.spec import Module, TensorKey
from manylora.storage.tensors import bands


class Merged:
    def __init__(self, model: Checkpoint, changes: Changes, dtype: str | None) -> None:
        if changes.bottlenecks:
            raise ManyLoraError(
                f"{changes.bottlenecks[0].down.label} is part of a bottleneck layer, which cannot be folded into a "
                "weight matrix; serve the adapter as it is"
            )
        self.model, self._dtype = model, dtype
        self._loras = {lora.module: lora for lora in changes.all_loras()}
        self._offsets = {offset.module: offset.terms for offset in changes.offsets}
        self._patches = [rows for rows in changes.rows if rows.tokens is not None]
        self._sources = model.tensors | {each.key: each.values for each in changes.replacements}
        self._sources |= {(None, rows.module, "weight"): rows.values for rows in changes.rows if rows.tokens is None}
        self._norms: dict[Module, Tensor] = {}
        for module, terms in self._offsets.items():
            if (*module, "bias") not in model.tensors:
                raise ManyLoraError(
                    f"{terms[0][0].label} adds a bias where this {model.spec.family} model has none, so it cannot be "
                    "merged; serve it as an adapter"
                )
        self.spec = replace(model.spec, vocab_size=changes.vocab_size)
        self._axes = self.spec.tensors()
        self.spec = replace(self.spec, tied_head=self.spec.tied_head and self.is_like_embedding("head"))

    @property
    def keys(self) -> list[TensorKey]:
        return list(self._axes)

    def shape(self, key: TensorKey) -> tuple[int, ...]:
        return self.spec.shape(self._axes[key])

    def dtype(self, key: TensorKey) -> str:
        return self._dtype or self.model.tensors[key].dtype

    def bands(self, key: TensorKey, rows: range | None = None) -> list[range]:
        shape = self.shape(key)
        return bands(range(shape[0]) if rows is None else rows, (*shape, 1)[1])

    def is_changed(self, key: TensorKey) -> bool:
        is_patched = key[2] == "weight" and any(patch.module == key[1] for patch in self._patches)
        has_terms = key[:2] in (self._loras if key[2] == "weight" else self._offsets)
        return is_patched or has_terms or self._sources[key] is not self.model.tensors[key]

    def stream(self, key: TensorKey, rows: range | None = None) -> Iterator[Tensor]:
        return (self.read(key, band) for band in self.bands(key, rows))

    def original(self, key: TensorKey, rows: range) -> Tensor:
        """Reads rows of the base's tensor, with zeros for tokens that the base lacks."""
        return _padded(self.model.tensors[key].read(_within(rows, self.model.tensors[key].shape[0])), rows)

    def read(self, key: TensorKey, rows: range) -> Tensor:
        source, module = self._sources[key], key[:2]
        values = _padded(source.read(_within(rows, source.shape[0])), rows)
        if key[2] == "bias":
            return values.float() + sum(t.read(rows).float() * scale for t, scale in self._offsets.get(module, ()))
        for patch in self._patches:
            tokens = patch.tokens or ()
            if patch.module == key[1] and (
                own := range(bisect_left(tokens, rows.start), bisect_left(tokens, rows.stop))
            ):
                values = values.float()
                values[[token - rows.start for token in tokens[own.start : own.stop]]] = patch.values.read(own).float()
        if not (lora := self._loras.get(module)):
            return values
        values = add_update(values, lora, rows)
        if lora.magnitude and key[1] == "embedding":  # the embedding's outputs are its columns
            if module not in self._norms:
                self._norms[module] = row_norms(lora, source)
            values *= lora.magnitude.read().float() / self._norms[module]
        elif lora.magnitude:
            values *= (lora.magnitude.read(rows).float() / values.norm(dim=1))[:, None]
        return values

    def is_like_embedding(self, table: str) -> bool:
        ends: list[TensorKey] = [(None, "embedding", "weight"), (None, table, "weight")]
        if not any(map(self.is_changed, ends)) and self._sources[ends[0]] == self._sources[ends[1]]:
            return True
        return all(torch.equal(one.float(), other.float()) for one, other in zip(*map(self.stream, ends), strict=True))


def _within(rows: range, size: int) -> range:
    return range(min(rows.start, size), min(rows.stop, size))


def _padded(values: Tensor, rows: range) -> Tensor:
    missing = len(rows) - len(values)
    return torch.cat([values, values.new_zeros(missing, *values.shape[1:])]) if missing else values
