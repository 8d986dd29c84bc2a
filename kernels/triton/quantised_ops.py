"""Plans and launches the products with quantised matrices."""

from collections.abc import Sequence

import torch
from torch import Tensor

from manylora.kernels.interface import Dispatch, QuantisedWeight
from manylora.kernels.triton import quantised as kernels
from manylora.kernels.triton.base import TritonBase, blocks, compiler_options, power_of_2
from manylora.kernels.triton.expert_ops import has_few_rows, most_tiles
from manylora.kernels.triton.packing import PackedWeight, packed_stack
from manylora.model.weight_format import WeightFormat

FEW_TOKENS = 16  # up to here, the time goes to reading and unpacking codes
SOME_TOKENS = 256  # beyond, it goes to the tensor cores
_MOST_SPLITS = 8
_LEAST_SPLIT_DEPTH = 512  # a shorter split would end before its loads are pipelined
_BLOCK = 1024
_SCALED_MM_TYPES = (torch.bfloat16,)  # the only output that torch._scaled_mm has always had with a scale for each row


def _matrix(weight: PackedWeight) -> tuple[object, ...]:
    return weight.codes, weight.scales, weight.zeros, weight.table, weight.runs, weight.shape[0]


def _layout(weight: PackedWeight) -> dict[str, object]:
    return {
        "CODES": weight.format.codes,
        "DEPTH": weight.depth,
        "WORDS": weight.codes.shape[1],
        "UNIT_WORDS": weight.unit_words,
        "GROUP": weight.group_size,
        "OFFSET": weight.offset,
    }


def _product_constants(
    weight: PackedWeight, dtype: torch.dtype, settings: dict[str, int], *, is_thin: bool
) -> dict[str, object]:
    depth, warps = settings["depth"], settings["warps"]
    if dtype == torch.float32:  # with no tensor cores, a longer run would not fit in registers
        run, runs = min(weight.run, 32), 1
    elif is_thin:  # each warp takes one run or two
        run = min(weight.run, max(32, depth // warps))
        runs = max(1, min(depth // run, 2 * warps))
    else:
        run, runs = min(weight.run, max(32, depth)), 1
    sizes = {"RUN": run, "RUNS": runs, "BLOCK_N": settings["columns"], "STAGES": settings["stages"]}
    return {**_layout(weight), **sizes, **compiler_options(settings)}


class QuantisedOps(TritonBase):
    def new_quantised(self, format: WeightFormat, rows: int, groups: Tensor, *, rounds_inputs: bool) -> QuantisedWeight:
        return self._new_packed(format, rows, [groups], rounds_inputs=rounds_inputs)[0]

    def new_quantised_stack(
        self, format: WeightFormat, rows: int, groups: Sequence[Tensor], *, rounds_inputs: bool
    ) -> tuple[QuantisedWeight, ...]:
        return self._new_packed(format, rows, groups, rounds_inputs=False)

    def _new_packed(
        self, format: WeightFormat, rows: int, groups: Sequence[Tensor], *, rounds_inputs: bool
    ) -> tuple[PackedWeight, ...]:
        weights = packed_stack(format, rows, groups, self.device, rounds_inputs=rounds_inputs)
        # DoRA reads rows whenever such an adapter is loaded. This compiles that kernel now.
        token = torch.zeros(1, dtype=torch.int32, device=self.device)
        self._embed_codes(self._scratch(1, len(groups[0])), weights[0], token, 1)
        return weights

    def _embed_codes(self, out: Tensor, weight: PackedWeight, tokens: Tensor, first_token: int) -> None:
        self.launch(
            kernels.embed_codes,
            (len(out), blocks(weight.depth, _BLOCK)),
            *(out, tokens, weight.columns, *_matrix(weight), first_token, out.shape[1]),
            **_layout(weight),
            RUN=weight.run,
            RUNS=_BLOCK // weight.run,
        )

    def _multiply_codes(self, out: Tensor, x: Tensor, weight: PackedWeight, bias: Tensor | None) -> None:
        """out = W x + bias, where `out` may be some columns of a wider matrix."""
        count, height = out.shape
        is_accepted = out.dtype in _SCALED_MM_TYPES and out.stride(0) == height and height % 16 == 0
        if weight.rounds_inputs and self.has_fp8 and is_accepted and count > FEW_TOKENS:
            self._multiply_rounded(out, x, weight, bias)
            return
        x = self._in_run_order(x, weight, None)
        size = "few" if count <= FEW_TOKENS else "some" if count <= SOME_TOKENS else "many"
        settings = self.settings[f"quantised, {size} tokens"]
        tokens = min(settings["tokens"], power_of_2(count, 8))
        tiles = (blocks(count, tokens), blocks(height, settings["columns"]))
        filling = settings["programs"] * self.processors // (tiles[0] * tiles[1])
        splits = max(1, min(filling, weight.depth // _LEAST_SPLIT_DEPTH, _MOST_SPLITS))
        partials = self._scratch(splits, count, height) if splits > 1 else self._scratch(1)
        self.launch(
            kernels.multiply_codes,
            (*tiles, splits),
            *(out, partials, x, bias, *_matrix(weight), count, out.stride(0), None, None, None),
            EXPERTS=0,
            BLOCK_M=tokens,
            **_product_constants(weight, x.dtype, settings, is_thin=size == "few"),
        )
        if splits > 1:
            summing = (out, partials, height, out.stride(0), splits)
            self.launch(kernels.sum_splits, (count, blocks(height, 512)), *summing, MOST_SPLITS=_MOST_SPLITS, BLOCK=512)

    def _multiply_expert_codes(
        self, out: Tensor, x: Tensor, first: PackedWeight, bias: Tensor | None, dispatch: Dispatch
    ) -> None:
        """Multiplies by the stack that starts with `first`. `out` and `bias` may be some columns of wider matrices."""
        x, is_thin = self._in_run_order(x, first, dispatch.bounds), has_few_rows(dispatch)
        settings = self.settings[f"quantised experts, {'few' if is_thin else 'many'} tokens"]
        tokens = min(settings["tokens"], power_of_2(len(dispatch.places), 8))
        strides = (first.scales.numel(), first.runs.numel() if first.runs is not None and first.has_own_order else 0)
        self.launch(
            kernels.multiply_codes,
            (most_tiles(dispatch, tokens) * blocks(out.shape[1], settings["columns"]),),
            *(out, None, x, bias, *_matrix(first), len(x), out.stride(0), dispatch.bounds, *strides),
            EXPERTS=len(dispatch.bounds) - 1,
            BLOCK_M=tokens,
            **_product_constants(first, x.dtype, settings, is_thin=is_thin),
        )

    def _in_run_order(self, x: Tensor, weight: PackedWeight, bounds: Tensor | None) -> Tensor:
        """Returns x with its columns in the order of the weight's runs. A stack needs its experts' `bounds`."""
        if weight.columns is None:
            return x
        out, bounds = self._scratch(len(x), weight.depth, dtype=x.dtype), bounds if weight.has_own_order else None
        self.launch(
            kernels.gather_inputs,
            (len(x), blocks(weight.depth, _BLOCK)),
            *(out, x, weight.columns, x.shape[1], bounds),
            EXPERTS=0 if bounds is None else len(bounds) - 1,
            DEPTH=weight.depth,
            BLOCK=_BLOCK,
        )
        return out

    def _multiply_rounded(self, out: Tensor, x: Tensor, weight: PackedWeight, bias: Tensor | None) -> None:
        """Multiplies on the FP8 tensor cores, with one scale for each token and one for each row of the weight."""
        codes = weight.codes.view(torch.float8_e4m3fn)
        rounded, scales = self._scratch(len(x), codes.shape[1], dtype=torch.uint8), self._scratch(len(x), 1)
        sizes = {"DEPTH": x.shape[1], "PADDED": codes.shape[1], "BLOCK": min(4096, power_of_2(codes.shape[1]))}
        self.launch(kernels.round_inputs, (len(x),), rounded, scales, x, **sizes, num_warps=8)
        self._scaled_mm(out, rounded.view(torch.float8_e4m3fn), codes.T, (scales, weight.scales), bias)

    def _scaled_mm(
        self, out: Tensor, x: Tensor, weight: Tensor, scales: tuple[Tensor, Tensor], bias: Tensor | None
    ) -> None:
        torch._scaled_mm(x, weight, *scales, bias=bias, out_dtype=out.dtype, out=out)
