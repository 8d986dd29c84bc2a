"""Quantised matrices of any size, in the forms that checkpoints are published in, and their check on a back end."""

import torch

from manylora.kernels.interface import Linear
from manylora.model.weight_format import WeightFormat
from manylora.storage.quantised import Block

_UNEVEN = tuple((code - 7.3) ** 3 / 600 for code in range(16))
_FP4 = tuple(sign * size * 0.137 for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6))


def published(depth):
    """Returns each form's format and groups. Some are those of one TP rank."""
    columns, shuffled = torch.arange(depth), torch.randperm(2 * depth, generator=torch.Generator().manual_seed(0))
    gptq = WeightFormat("int4", "float16", has_zeros=True)
    return {
        "GPTQ": (gptq, columns // 128),
        "GPTQ, shuffled": (gptq, shuffled[shuffled < depth] // 128),
        "GPTQ, shuffled and cut": (gptq, (shuffled[:depth] // 128).unique(return_inverse=True)[1]),
        "NF4": (WeightFormat("table4", table=_UNEVEN), columns // 64),
        "NVFP4": (WeightFormat("table4", "float16", table=_FP4), columns // 16),
        "FP8 blocks, cut": (WeightFormat("fp8", "bfloat16"), (columns + 64) // 128),
        "int8 with zeros, by row": (WeightFormat("int8", "bfloat16", has_zeros=True), columns * 0),
    }


def every_form(depth):
    """Adds the forms that the option `quantization` makes."""
    columns = torch.arange(depth)
    return published(depth) | {
        "w4a16": (WeightFormat("int4", "float16"), columns // 32),
        "w8a16": (WeightFormat("int8", "float16"), columns // 32),
        "fp8": (WeightFormat("fp8"), columns * 0),
    }


def random_matrix(kernels, format, groups, rows, *, rounds_inputs=False):
    """Returns a weight whose products are of about the size of their inputs, and its float32 values."""
    torch.manual_seed(0)
    shape, largest = (rows, int(groups.max()) + 1), {"fp8": 100, "table4": 1}.get(format.codes, format.middle)
    with kernels.device:
        codes, zeros = (torch.randint(2**format.bits, size, dtype=torch.uint8) for size in ((rows, len(groups)), shape))
        scales = (torch.randn(shape) * len(groups) ** -0.5 / largest).to(getattr(torch, format.scale_type))
    if format.codes == "fp8":
        codes[codes & 0x7F == 0x7F] = 1  # not NaN
    block = Block(format, codes, scales, zeros if format.has_zeros else None, groups.to(kernels.device))
    weight = kernels.new_quantised(format, rows, groups, rounds_inputs=rounds_inputs)
    weight.write(0, block)
    return weight, block.dequantised()


def product(kernels, weight, x, dtype, bias=None):
    out = torch.full((len(x), weight.shape[0]), torch.nan, dtype=dtype, device=x.device)
    kernels.linear(out, x, Linear(weight, bias, (0, weight.shape[0]), (0, 0)), None)
    return out


def assert_multiplies(kernels, format, groups, rows, token_counts):
    """With float32 outputs, a weight that was rounded to 16 bits would show. Only NF4's values may be."""
    weight, values = random_matrix(kernels, format, groups, rows)
    tolerance = 4 * torch.finfo(kernels.dtype).eps if format.table == _UNEVEN else 2e-4
    for count in token_counts:
        x = torch.randn(count, len(groups), device=kernels.device).to(kernels.dtype)
        expected = (x.double() @ values.double().T).float()
        torch.testing.assert_close(product(kernels, weight, x, torch.float32), expected, atol=tolerance, rtol=tolerance)
    out, tokens = torch.empty_like(values[:3]), torch.tensor([rows - 1, 0, 5], dtype=torch.int32, device=kernels.device)
    kernels.embed(out, weight, tokens, 0)
    assert torch.equal(out, values[tokens])


def rounded_to_fp8(x):
    scales = (x.float().abs().amax(1, keepdim=True) / 448).clamp(min=1e-30)
    return (x.float() / scales).to(torch.float8_e4m3fn).float() * scales
