"""Rewrites an adapter that was trained on the original model, so that it does the same to the rescaled base."""

from dataclasses import replace

import torch

from manylora.errors import ManyLoraError
from manylora.formats.canonical import Changes, Checkpoint, Lora, Offset, Replacement, Term
from manylora.formats.derived import add_update
from manylora.formats.rescaled.recovery import ChannelFactors, read_factors
from manylora.storage.scaled import scaled
from manylora.storage.tensors import LazyTensor, bands


def corrected(changes: Changes, base: Checkpoint, factors: ChannelFactors) -> Changes:
    if (None, "head") in factors.inputs and (head := [rows for rows in changes.rows if rows.module == "head"]):
        raise ManyLoraError(f"{head[0].values.label} replaces rows of a rescaled head, which cannot be corrected")
    return replace(
        changes,
        loras=tuple(_lora(lora, base, factors) for lora in changes.all_loras()),
        stacks=(),  # each expert has factors of its own
        offsets=tuple(_offset(offset, factors) for offset in changes.offsets),
        replacements=tuple(_norm(each, base, factors) for each in changes.replacements),
    )


def _lora(lora: Lora, base: Checkpoint, factors: ChannelFactors) -> Lora:
    inputs, outputs = factors.inputs.get(lora.module), factors.outputs.get(lora.module)
    terms = tuple(Term(scaled(term.a, 1, inputs), scaled(term.b, 0, outputs), term.scale) for term in lora.terms)
    lora = replace(lora, terms=terms)
    if not lora.magnitude or not (inputs or outputs):
        return lora
    # DoRA's gain is the magnitude over a row's norm. Ranks take that norm from the rescaled matrix, so the magnitude
    # has to grow by as much as the norm has.
    weight, growth = base.tensors[*lora.module, "weight"], []
    for band in bands(range(weight.shape[0]), weight.shape[1]):
        updated = add_update(weight.read(band), lora, band)
        growth.append(updated.norm(dim=1) / (updated / read_factors(inputs)).norm(dim=1))
    magnitude = lora.magnitude.read().float() * torch.cat(growth).nan_to_num(1) * read_factors(outputs)
    return replace(lora, magnitude=lora.magnitude.with_values(magnitude))


def _times(vector: LazyTensor, factors: LazyTensor | None, shift: float = 0) -> LazyTensor:
    """Scales a vector that is stored less `shift`."""
    return vector.with_values((vector.read().float() + shift) * factors.read() - shift) if factors else vector


def _offset(offset: Offset, factors: ChannelFactors) -> Offset:
    outputs = factors.outputs.get(offset.module)
    return replace(offset, terms=tuple((_times(values, outputs), scale) for values, scale in offset.terms))


def _norm(own: Replacement, base: Checkpoint, factors: ChannelFactors) -> Replacement:
    shift = base.spec.gain_offset if own.key[2] == "weight" else 0
    return replace(own, values=_times(own.values, factors.outputs.get(own.key[:2]), shift))
