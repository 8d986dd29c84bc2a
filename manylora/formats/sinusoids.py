"""Computes the fixed position tables that checkpoints leave out."""

import torch
from torch import Tensor

from manylora.model.spec import ModelSpec, Sinusoids


def sinusoid_table(sinusoids: Sinusoids, spec: ModelSpec) -> Tensor:
    """Returns float32 [max_positions, hidden]."""
    frequencies = 10000 ** (-torch.arange(spec.hidden_size // 2, dtype=torch.float64) / sinusoids.steps)
    angles = (torch.arange(spec.max_positions) + sinusoids.first_position)[:, None] * frequencies
    return torch.cat([angles.sin(), angles.cos()], 1).float()
