"""Builds each layer's attention settings, with the rotary, ALiBi or T5 table that tells it positions."""

import math

import torch
from torch import Tensor

from manylora.kernels.interface import Attention
from manylora.model.layout import Layout
from manylora.model.spec import ENCODER, Rotary
from manylora.worker.model.weights import AttentionWeights, Weights


def _rotary_table(rotary: Rotary, positions: int) -> Tensor:
    """Returns [position, cosines and then sines]. Angles are float32 products, as in training."""
    frequencies = torch.tensor(rotary.frequencies, dtype=torch.float32)
    table = torch.empty(positions, 2 * len(frequencies), dtype=torch.float32)
    for band in torch.arange(positions).split(8192):
        angles = (band[:, None] * frequencies).double()  # so that cosines and sines round alike on every rank
        table[band] = (torch.cat([angles.cos(), angles.sin()], 1) * rotary.amplitude).float()
    return table


def _query_scales(rotary: Rotary, positions: int) -> Tensor:
    return 1 + rotary.query_growth * torch.log1p((torch.arange(positions) // rotary.growth_period).double()).float()


def _alibi_table(layout: Layout, positions: int) -> Tensor:
    """Returns the bias by [head, key position], not by distance: Falcon rounds slope * key position to bfloat16."""
    heads = layout.spec.num_heads
    whole = 1 << heads.bit_length() - 1
    exponents = [head + 1 if head < whole else head - whole + 0.5 for head in layout.heads]
    slopes = torch.tensor([2 ** (-8 * exponent / whole) for exponent in exponents], dtype=torch.bfloat16)
    return (slopes[:, None] * torch.arange(-positions, positions + 1)).float().mul(layout.spec.head_size**-0.5)


def _bucket_table(by_bucket: Tensor, reach: int, *, sees_ahead: bool) -> Tensor:
    """Expands T5's bias from [bucket, head] to [head, key position minus query position].

    Short distances have a bucket each, and longer ones share buckets on a log scale. An encoder uses half of the
    buckets for each direction.
    """
    distance = torch.arange(-reach, reach + 1)
    buckets = len(by_bucket) // 2 if sees_ahead else len(by_bucket)
    size = distance.abs() if sees_ahead else (-distance).clamp(min=0)
    exact = buckets // 2
    far = exact + (torch.log(size.float() / exact) / math.log(reach / exact) * (buckets - exact)).long()
    bucket = torch.where(size < exact, size, far.clamp(max=buckets - 1))
    if sees_ahead:
        bucket[distance > 0] += buckets
    return by_bucket[bucket].T.contiguous()


def attention_by_layer(
    layout: Layout, layers: range, weights: Weights, positions: int, device: torch.device
) -> list[Attention]:
    """Returns an Attention for each of `layers`, which are all the encoder's or all the decoder's."""
    spec = layout.spec
    own = spec.layers[layers.start : layers.stop]
    rotaries = {layer.rotary for layer in own if layer.rotary}  # layers with equal frequencies share a table
    rotary_tables = {rotary: _rotary_table(rotary, positions).to(device) for rotary in rotaries}
    query_scales = {rotary: _query_scales(rotary, positions).to(device) for rotary in rotaries if rotary.query_growth}
    sinks = {each.number: each.mixer.sinks for each in weights.layers if isinstance(each.mixer, AttentionWeights)}
    bias = _alibi_table(layout, positions).to(device) if spec.alibi else None
    in_encoder = layers.start < spec.encoder_layers
    by_bucket = weights.position_biases.get(f"{ENCODER}position_bias" if in_encoder else "position_bias")
    if by_bucket is not None:
        bias = _bucket_table(by_bucket, spec.position_reach, sees_ahead=in_encoder).to(device)
    return [
        Attention(
            heads=len(layout.heads),
            kv_heads=len(layout.kv_heads),
            head_size=spec.head_size,
            scale=layer.attention_scale,
            rotary=rotary_tables[layer.rotary] if layer.rotary else None,
            causal=layer.mixer == "causal_attention",
            window=layer.window,
            soft_cap=spec.attention_soft_cap,
            bias=bias,
            bias_by_key=spec.alibi,
            kv_scales=layer.kv_scales,
            query_scales=query_scales.get(layer.rotary) if layer.rotary else None,
            sinks=sinks.get(number),
        )
        for number, layer in zip(layers, own, strict=True)
    ]
