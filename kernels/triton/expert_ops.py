"""Plans and launches the sort by expert, and the experts' products."""

import torch
from torch import Tensor

from manylora.kernels.dense import dense
from manylora.kernels.interface import Dispatch, Gating, Routing, Weight
from manylora.kernels.triton import experts as kernels
from manylora.kernels.triton.base import TritonBase, blocks, compiler_options, power_of_2

_FEW_ROWS = 16  # for the mean expert. Up to here, the time goes to reading weights


def has_few_rows(dispatch: Dispatch) -> bool:
    return dispatch.places.numel() <= _FEW_ROWS * (len(dispatch.bounds) - 1)


def most_tiles(dispatch: Dispatch, tile_rows: int) -> int:
    """Returns an upper bound on the tiles of sorted rows, since each expert's last one may be partly empty."""
    rows = dispatch.places.numel()
    return min(rows, rows // tile_rows + len(dispatch.bounds) - 1)


class ExpertOps(TritonBase):
    def dispatch(self, out: Tensor, x: Tensor, scores: Tensor, gating: Gating, routing: Routing | None) -> Dispatch:
        (tokens, experts), held, choices = scores.shape, len(gating.held), gating.choices
        result = self.new_dispatch(tokens, gating, routing)
        shapes = ((tokens, choices), (held, tokens + 1), (held, 2))
        chosen, before, totals = (self._scratch(*shape, dtype=torch.int32) for shape in shapes)
        order, *chunks = (routing.order, routing.chunks, routing.num_chunks) if routing else (None, None, None)
        expert_chunks = (result.routing.chunks, result.routing.num_chunks) if result.routing else (None, None)
        self.launch(
            kernels.choose,
            (tokens,),
            *(chosen, result.weights, scores, order, gating.held.start),
            EXPERTS=experts,
            HELD=held,
            CHOICES=choices,
            RENORMALISES=gating.renormalises,
            BLOCK_E=power_of_2(experts, 2),
            num_warps=1,
        )
        counting = (before, totals, chosen, *chunks, tokens)
        self.launch(kernels.count_choices, (held,), *counting, CHOICES=choices, BLOCK=512, num_warps=16)
        listing = (result.bounds, *expert_chunks, before, totals, *chunks, tokens)
        self.launch(kernels.list_chunks, (held,), *listing, BLOCK_E=power_of_2(held, 2), BLOCK=128)
        sorting = (out, result.places, x, chosen, before, result.bounds, order)
        self._by_row(kernels.scatter, tokens, x.shape[1], *sorting, CHOICES=choices)
        return result

    def _multiply_experts(self, out: Tensor, x: Tensor, first: Weight, bias: Tensor | None, dispatch: Dispatch) -> None:
        """Multiplies by the stack that starts with `first`. `out` and `bias` may be some columns of wider matrices."""
        settings = self.settings[f"experts, {'few' if has_few_rows(dispatch) else 'many'} tokens"]
        self.launch(
            kernels.multiply,
            (most_tiles(dispatch, settings["rows"]) * blocks(out.shape[1], settings["columns"]),),
            *(out, x, dense(first), bias, dispatch.bounds),
            EXPERTS=len(dispatch.bounds) - 1,
            WIDTH=out.shape[1],
            DEPTH=x.shape[1],
            OUT_STRIDE=out.stride(0),
            BLOCK_M=settings["rows"],
            BLOCK_N=settings["columns"],
            BLOCK_K=settings["depth"] * 2 // self.dtype.itemsize,
            **compiler_options(settings),
        )

    def combine(self, out: Tensor, x: Tensor, dispatch: Dispatch) -> None:
        choices = dispatch.places.shape[1]
        self._by_row(
            kernels.combine, len(out), out.shape[1], out, x, dispatch.places, dispatch.weights, CHOICES=choices
        )
