"""Finds the largest logits of each row. To save time, it ranks only the runs of logits with the highest maxima."""

from collections.abc import Callable

import torch
from torch import Tensor


def largest_values(logits: Tensor, count: int) -> Tensor:
    """Returns each row's `count` largest logits, in descending order."""
    columns = _candidates(logits, count, lambda maxima: maxima.topk(count, sorted=False).indices)
    return (logits if columns is None else logits.gather(1, columns)).topk(count).values


def largest(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Returns each row's `count` largest logits in descending order, and their columns.

    Ties go to the lower column, so a larger `count` only adds to the result.
    """
    columns = _candidates(logits, count, lambda maxima: _best_columns(maxima, None, count))
    best = _best_columns(logits if columns is None else logits.gather(1, columns), columns, count)
    return logits.gather(1, best), best


def _candidates(logits: Tensor, count: int, best_runs: Callable[[Tensor], Tensor]) -> Tensor | None:
    """Returns columns among which the largest logits lie, or None if those would be most of the row."""
    length = 64 if count <= 64 else 16
    runs = logits.shape[1] // length
    if runs < 2 * count:
        return None
    chosen = best_runs(logits[:, : runs * length].unflatten(1, (runs, length)).amax(2))
    columns = (chosen[:, :, None] * length + torch.arange(length, device=logits.device)).flatten(1)
    rest = torch.arange(runs * length, logits.shape[1], device=logits.device)
    return torch.cat([columns, rest.expand(len(logits), -1)], 1)


def _best_columns(values: Tensor, columns: Tensor | None, count: int) -> Tensor:
    """Ranks by one integer, which has the value's bits above and the column below."""
    if columns is None:
        columns = torch.arange(values.shape[1], device=values.device).expand_as(values)
    bits = values.view(torch.int32)
    ordered = bits ^ (bits >> 31 & 0x7FFFFFFF)
    return columns.gather(1, ((ordered.long() << 32) - columns).topk(count).indices)
