"""Quantised weights and FP8 in Triton's interpreter, beyond the checks that all back ends share."""

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from packed import assert_multiplies, every_form, product, random_matrix, rounded_to_fp8
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from manylora.kernels.checks import CASES, check
from manylora.kernels.interface import Linear
from manylora.kernels.stream import Stream
from manylora.kernels.triton import quantised_ops
from manylora.kernels.triton.backend import TritonKernels
from manylora.kernels.triton.fp8 import from_fp8, to_fp8
from manylora.model.weight_format import WeightFormat

FORMS = every_form(384)


@pytest.fixture
def with_bfloat16(monkeypatch):
    """Teaches the interpreter bfloat16, which it would treat as integers. That type's codes unpack in their own way."""
    builder = InterpreterBuilder
    cast, binary, dot = builder.cast_impl, builder.binary_op, builder.create_dot

    def widened(handle):
        if handle.dtype.scalar != tl.bfloat16:
            return handle
        return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def narrowed(values):
        bits = torch.tensor(np.array(values, np.float32)).bfloat16().view(torch.uint16)
        return TensorHandle(bits.numpy(), tl.bfloat16)

    def cast_impl(self, source, dtype):
        return narrowed(widened(source).data) if dtype.scalar == tl.bfloat16 else cast(self, widened(source), dtype)

    def binary_op(self, left, right, op):
        result = binary(self, widened(left), widened(right), op)
        return narrowed(result.data) if left.dtype.scalar == tl.bfloat16 and result.data.dtype != bool else result

    monkeypatch.setattr(builder, "cast_impl", cast_impl)
    monkeypatch.setattr(builder, "binary_op", binary_op)
    monkeypatch.setattr(builder, "create_dot", lambda self, a, b, *more: dot(self, widened(a), widened(b), *more))
    monkeypatch.setattr(builder, "get_bf16", lambda self, value: narrowed([value]), raising=False)


@triton.jit
def convert(out, x, SIZE: tl.constexpr):
    values = tl.load(x + tl.arange(0, SIZE))
    values = from_fp8(values, out.dtype.element_ty) if values.dtype == tl.uint8 else to_fp8(values)
    tl.store(out + tl.arange(0, SIZE), values)


def converted(x, dtype):
    out = torch.empty_like(x, dtype=dtype)
    TritonKernels(Stream(), torch.float16).launch(convert, (1,), out, x, SIZE=len(x))
    return out


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_every_byte_gets_torchs_value(dtype, with_bfloat16):
    codes = torch.arange(256).to(torch.uint8)
    expected = codes.view(torch.float8_e4m3fn).to(dtype)
    torch.testing.assert_close(converted(codes, dtype), expected, atol=0, rtol=0, equal_nan=True)


def test_every_float16_and_its_neighbours_get_torchs_byte():
    """Those include every tie, the infinities and NaN."""
    halves = torch.arange(2**16).to(torch.int16).view(torch.float16).float()
    for x in (halves, halves.nextafter(halves * 2), halves.nextafter(halves / 2)):
        ours, expected = converted(x, torch.uint8), x.clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)
        assert torch.equal(ours[~x.isnan()], expected[~x.isnan()])
        assert ours.view(torch.float8_e4m3fn)[x.isnan()].float().isnan().all()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "dtype",
    [torch.bfloat16, *(pytest.param(t, marks=pytest.mark.thorough) for t in (torch.float16, torch.float32))],
    ids=str,
)
def test_weights_are_not_rounded_again(form, dtype, with_bfloat16):
    assert_multiplies(TritonKernels(Stream(), dtype), *FORMS[form], 24, (3,) if dtype == torch.bfloat16 else (9, 20))


@pytest.mark.thorough
@pytest.mark.parametrize("has_fp8", [False, True], ids=["sm_80", "sm_90"])
def test_an_fp8_cache_under_bfloat16(has_fp8, with_bfloat16):
    kernels = TritonKernels(Stream(), torch.bfloat16)
    kernels.has_fp8 = has_fp8
    check(kernels, CASES["attention, FP8"])


def test_a_matrix_takes_little_more_than_its_codes_and_scales():
    kernels = TritonKernels(Stream(), torch.float16)
    kernels.launch = lambda *arguments, **constants: None
    for format, groups in every_form(3584).values():
        weight = kernels.new_quantised(format, 4096, groups, rounds_inputs=False)
        least = format.size(4096, 3584, int(groups.max()) + 1)
        assert least <= sum(tensor.untyped_storage().nbytes() for tensor in weight.tensors) < 1.01 * least
        held = {id(value) for value in vars(weight).values() if isinstance(value, torch.Tensor)}
        assert held == set(map(id, weight.tensors))  # or sleep would leave some on the GPU


@pytest.fixture
def scaled_mm(monkeypatch):
    """Stands in for torch._scaled_mm on a GPU, and lists the numbers of tokens that it got."""
    calls, real = [], torch._scaled_mm

    def multiply(x, weight, x_scales, weight_scales, *, bias, out_dtype, out):
        # On the meta device, torch makes its checks of a GPU's types, shapes and strides.
        shaped = real(*(each.to("meta") for each in (x, weight, x_scales, weight_scales)), out_dtype=out_dtype)
        assert (out.shape, out.dtype, out.is_contiguous()) == (shaped.shape, out_dtype, True)
        assert bias is None or bias.dtype == out_dtype
        calls.append(len(x))
        out.copy_(x.float() @ weight.float() * x_scales * weight_scales + (0 if bias is None else bias))

    monkeypatch.setattr(torch, "_scaled_mm", multiply)
    monkeypatch.setattr(quantised_ops, "_SCALED_MM_TYPES", (torch.float16,))
    return calls


def test_inputs_are_rounded_by_the_token_and_lora_reads_them_as_they_are(scaled_mm):
    kernels, groups, seen = TritonKernels(Stream(), torch.float16), torch.zeros(75, dtype=torch.int64), []
    kernels.has_fp8, kernels._adapt = True, lambda out, x, *more: seen.append(x.clone())
    weight, values = random_matrix(kernels, WeightFormat("fp8", "bfloat16"), groups, 32, rounds_inputs=True)
    x, bias = (torch.randn(17, 75) * torch.logspace(-2, 1, 17)[:, None]).half(), torch.randn(32).half() / 100
    x[3] = 0
    before, out = x.clone(), torch.empty(17, 32).half()
    kernels.linear(out, x, Linear(weight, bias, (0, 32), (0, 0)), routing="any")
    torch.testing.assert_close(out.float(), rounded_to_fp8(x) @ values.T + bias, atol=1e-5, rtol=1e-3)
    assert scaled_mm == [17]
    assert torch.equal(*seen, before)


@pytest.mark.parametrize(
    "change",
    [
        {"tokens": 16},
        {"rows": 24},
        {"out": torch.float32},
        {"has_fp8": False},
        {"may": False},
        {"group": 16},
        {"codes": "int8"},
    ],
    ids=str,
)
def test_inputs_stay_exact_where_torch_cannot_or_may_not_help(scaled_mm, change):
    case = {"tokens": 17, "rows": 32, "out": torch.float16, "has_fp8": True, "may": True, "group": 32, "codes": "fp8"}
    case, kernels = case | change, TritonKernels(Stream(), torch.float16)
    kernels.has_fp8, groups = case["has_fp8"], torch.arange(32) // case["group"]
    weight, values = random_matrix(
        kernels, WeightFormat(case["codes"]), groups, case["rows"], rounds_inputs=case["may"]
    )
    x = torch.randn(case["tokens"], 32).half()
    torch.testing.assert_close(
        product(kernels, weight, x, case["out"]).float(), x.float() @ values.T, atol=1e-4, rtol=1e-3
    )
    assert scaled_mm == []
