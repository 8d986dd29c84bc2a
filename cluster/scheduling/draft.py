"""A step in the making, and then in flight."""

import struct
from dataclasses import dataclass, field

import numpy as np

from manylora.cluster.scheduling.sequence import Group, Sequence
from manylora.protocol.commands import Ints, OpenRow, Step


@dataclass
class Draft:
    """Step's fields, with its tables as flat lists, which are the quickest to fill and to convert."""

    opened: list[OpenRow] = field(default_factory=list)
    copies: list[int] = field(default_factory=list)
    new_blocks: list[int] = field(default_factory=list)
    segments: list[int] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    targets: list[int] = field(default_factory=list)
    masks: dict[int, bytes] = field(default_factory=dict)
    sources: list[int] = field(default_factory=list)
    source_tokens: list[int] = field(default_factory=list)
    groups: list[Group] = field(default_factory=list)
    outputs: list[Sequence] = field(default_factory=list)
    prefill_tokens: int = 0

    def step(self) -> Step:
        return Step(
            opened=tuple(self.opened),
            copies=_ints(self.copies).reshape(-1, 2),
            new_blocks=_ints(self.new_blocks).reshape(-1, 3),
            segments=_ints(self.segments).reshape(-1, 4),
            tokens=_ints(self.tokens),
            targets=_ints(self.targets),
            masks=self.masks,
            sources=_ints(self.sources).reshape(-1, 4),
            source_tokens=_ints(self.source_tokens),
        )


def _ints(values: list[int]) -> Ints:
    return np.frombuffer(struct.pack(f"{len(values)}i", *values), np.int32)
