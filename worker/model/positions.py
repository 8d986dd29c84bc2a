"""Each layer's attention, with the tables by which it knows positions."""

import math

import torch
from torch import Tensor

from manylora.kernels.interface import Attention
from manylora.model.layout import Layout
from manylora.model.spec import Rotary


def _rotary_table(rotary: Rotary, positions: int) -> Tensor:
    """Angles are float32 products, as in training. Their float64 cosines round alike on every rank."""
    frequencies = torch.tensor(rotary.frequencies, dtype=torch.float32)
    table = torch.empty(positions, 2 * len(frequencies), dtype=torch.float32)
    for band in torch.arange(positions).split(8192):
        angles = (band[:, None] * frequencies).double()
        table[band] = (torch.cat([angles.cos(), angles.sin()], 1) * rotary.amplitude).float()
    return table


def _alibi_table(layout: Layout, positions: int) -> Tensor:
    """Falcon was trained with slope * key position rounded to bfloat16, so the distance alone does not give it."""
    heads = layout.spec.num_heads
    whole = 1 << heads.bit_length() - 1
    exponents = [head + 1 if head < whole else head - whole + 0.5 for head in layout.heads]
    slopes = torch.tensor([2 ** (-8 * exponent / whole) for exponent in exponents], dtype=torch.bfloat16)
    return (slopes[:, None] * torch.arange(-positions, positions + 1)).float().mul(layout.spec.head_size**-0.5)


def _bucket_table(by_bucket: Tensor, reach: int, *, sees_ahead: bool) -> Tensor:
    """T5's buckets hold one distance each at first, and then ever more. An encoder has half of them for each way."""
    distance, buckets = torch.arange(-reach, reach + 1), len(by_bucket) // (1 + sees_ahead)
    size, exact = distance.abs() if sees_ahead else (-distance).clamp(min=0), buckets // 2
    far = exact + (torch.log(size.float() / exact) / math.log(reach / exact) * (buckets - exact)).long()
    bucket = torch.where(size < exact, size, far.clamp(max=buckets - 1)) + buckets * (distance > 0) * sees_ahead
    return by_bucket[bucket].T.contiguous()


def attention_by_layer(
    layout: Layout, layers: range, by_bucket: Tensor | None, positions: int, device: torch.device
) -> list[Attention]:
    """The layers are all the encoder's, or all the decoder's."""
    spec, in_encoder = layout.spec, layers.start < layout.spec.encoder_layers
    rotary = _rotary_table(spec.rotary, positions).to(device) if spec.rotary else None
    bias = _alibi_table(layout, positions).to(device) if spec.alibi else None
    if by_bucket is not None:
        bias = _bucket_table(by_bucket, spec.position_reach, sees_ahead=in_encoder).to(device)
    return [
        Attention(
            heads=len(layout.heads),
            kv_heads=len(layout.kv_heads),
            head_size=spec.head_size,
            scale=spec.attention_scales[layer],
            rotary=rotary,
            causal=not in_encoder,
            window=spec.windows[layer],
            soft_cap=spec.attention_soft_cap,
            bias=bias,
            bias_by_key=spec.alibi,
        )
        for layer in layers
    ]
