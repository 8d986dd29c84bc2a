"""Passes the residual from one stage to the next.

All TP ranks of a stage hold the same residual. So each sends only its share, and the receivers gather the shares among
themselves, which is quicker than the path between stages.
"""

import torch
from torch import Tensor

from manylora.model.layout import Layout
from manylora.worker.comm.groups import Communicator, Link, TPGroup


class _SharedLink(Link):
    def __init__(self, link: Link, group: TPGroup, layout: Layout, dtype: torch.dtype) -> None:
        self._link = link
        self._group = group
        self._layout = layout
        self._dtype = dtype

    def _new_share(self, x: Tensor) -> Tensor:
        return x.new_empty(-(-x.numel() // self._layout.tp), dtype=self._dtype)

    def send(self, x: Tensor) -> None:
        share = self._new_share(x)
        own = x.view(-1)[self._layout.tp_rank * len(share) :][: len(share)]
        share[: len(own)] = own
        self._link.send(share)

    def receive(self, x: Tensor) -> None:
        share = self._new_share(x)
        self._link.receive(share)
        x.view(-1).copy_(self._group.all_gather(share).view(-1)[: x.numel()])


def for_residuals(peers: Communicator, layout: Layout, activation_dtype: torch.dtype) -> Communicator:
    """Returns the same peers, with links that carry a float32 residual in shares.

    It travels as bfloat16 where the activations have that type. float16 might overflow, so then it stays float32.
    """
    dtype = torch.bfloat16 if activation_dtype == torch.bfloat16 else torch.float32
    if layout.tp == 1 and dtype == torch.float32:
        return peers
    previous, following = (
        link and _SharedLink(link, peers.group, layout, dtype) for link in (peers.previous, peers.following)
    )
    return Communicator(peers.group, previous, following)
