"""Cases that compare a back end with the reference, with odd sizes and NaN in all unused memory.

The tests run them, and so does `manylora doctor` on a user's own machines. A case draws the same inputs for both back
ends, and returns the tensors that must agree.
"""

import torch

from manylora.kernels.checks import delta_net, experts, floats, quantised
from manylora.kernels.checks.bench import Bench, Case
from manylora.kernels.interface import Kernels
from manylora.kernels.reference import ReferenceKernels

CASES: dict[str, Case] = {**floats.CASES, **experts.CASES, **delta_net.CASES, **quantised.CASES}


def check(kernels: Kernels, case: Case) -> None:
    """Raises AssertionError if the back end differs from the float32 reference by more than a few roundings."""
    precision = kernels.activation_dtype
    ours, expected = (
        [
            result.float() if result.is_floating_point() else result
            for result in case(Bench(each, precision, torch.Generator().manual_seed(1)))
        ]
        for each in (kernels, ReferenceKernels(kernels.stream, kernels.dtype))
    )
    tolerance = 2e-5 if precision == torch.float32 else 6 * torch.finfo(precision).eps
    for one, other in zip(ours, expected, strict=True):
        allowed = tolerance * one.is_floating_point()
        torch.testing.assert_close(one, other, atol=allowed, rtol=allowed)
