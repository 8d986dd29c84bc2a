"""Reads parts of an adapter's tensors, and refuses values that are not finite."""

from typing import NamedTuple

import torch
from torch import Tensor

from manylora.adapters.experts import ExpertChanges
from manylora.errors import ManyLoraError
from manylora.formats.canonical import Offset
from manylora.storage.stacks import Stack
from manylora.storage.tensors import LazyTensor


class Block(NamedTuple):
    """Rows and columns of a stored matrix."""

    tensor: LazyTensor
    rows: range | None
    columns: range | None
    is_transposed: bool


def is_finite_in(dtype: torch.dtype, values: Tensor) -> bool:
    return all(abs(extreme.item()) <= torch.finfo(dtype).max for extreme in values.aminmax())


def read_checked(tensor: LazyTensor, dtype: torch.dtype, *spans: range | None) -> Tensor:
    """Reads these rows and columns of a tensor, and refuses values that are not finite in `dtype`."""
    values = tensor.read(*spans)
    if not is_finite_in(dtype, values):
        fault = f"values too large for {dtype}" if values.isfinite().all() else "NaN or infinite values"
        raise ManyLoraError(f"{tensor.label} holds {fault}; did its training diverge?")
    return values


def read_floats(tensor: LazyTensor, span: range | None = None) -> Tensor:
    return read_checked(tensor, torch.float32, span).float()


def read_blocks(blocks: list[Block], dtype: torch.dtype) -> Tensor:
    parts = [read_checked(block.tensor, dtype, block.rows, block.columns) for block in blocks]
    return torch.cat([part.T if block.is_transposed else part for block, part in zip(blocks, parts, strict=True)])


def read_offset(offset: Offset, span: range) -> Tensor:
    return torch.stack([read_floats(values, span) * scale for values, scale in offset.terms]).sum(0)


def _read_stack(stack: Stack, dtype: torch.dtype, experts: range, *spans: range | None) -> Tensor:
    values = stack.read(experts, *spans)
    if not is_finite_in(dtype, values):
        for expert in experts:  # to name the tensor at fault
            read_checked(stack.item(expert), dtype, *spans)
    return values


def read_experts(own: ExpertChanges, experts: range, dtype: torch.dtype, span: range, *, is_b: bool) -> Tensor:
    """Returns A or the transposed B as [expert, rank, span]: the stacks' rows, each expert's own, and then zeros."""
    spans = (span, None) if is_b else (None, span)
    parts = [_read_stack(stack.b.transposed() if is_b else stack.a, dtype, experts, None, span) for stack in own.stacks]
    if own.loras:
        parts.append(torch.zeros(len(experts), own.highest_rank, len(span), dtype=dtype))
        for expert in own.loras.keys() & experts:
            blocks = [Block(term.b if is_b else term.a, spans[0], spans[1], is_b) for term in own.loras[expert].terms]
            values = read_blocks(blocks, dtype)
            parts[-1][expert - experts.start, : len(values)] = values
    return torch.cat(parts, 1) if len(parts) > 1 else parts[0]
