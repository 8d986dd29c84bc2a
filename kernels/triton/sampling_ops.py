"""Launches the sampling kernels. The filters look at each row's best logits, and at all only if those cannot decide."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from manylora.kernels.ranking import largest_values
from manylora.kernels.triton import sampling
from manylora.kernels.triton.base import TritonBase, blocks

# These decide which collectives a step has, so they are not among the settings, which may differ between nodes.
CANDIDATES = 256  # the logits of each row that a rank offers to the filters
GATHERED_BYTES = 2 << 20  # up to here, gathering a rank's logits once costs less than a search's nine exchanges


class SamplingOps(TritonBase):
    def log_sum_exp(self, logits: Tensor) -> Tensor:
        out = self._scratch(len(logits))
        self.launch(sampling.log_sum_exp, (len(logits),), out, logits, logits.shape[1], BLOCK=8192, num_warps=16)
        return out

    def penalise(self, logits: Tensor, counts: Tensor, rows: Tensor, penalties: Tensor) -> None:
        arguments = (logits, counts, rows, penalties, logits.shape[1], counts.shape[1])
        self.launch(sampling.penalise, (len(rows), blocks(logits.shape[1], 2048)), *arguments, BLOCK=2048)

    def cutoff(self, logits: Tensor, filters: NDArray[np.float32]) -> Tensor:
        return self._filter_candidates(logits, self.stream.upload(filters), lambda summaries: summaries[None], None)

    def sharded_cutoff(
        self, logits: Tensor, filters: NDArray[np.float32], widest: int, all_gather: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """Exchanges candidates. A device cannot choose to skip a collective, so a search's small ones always follow."""
        _, top_k, top_p, _ = filters.T
        if 4 * len(logits) * widest <= GATHERED_BYTES or top_k.max() > CANDIDATES:
            return super().sharded_cutoff(logits, filters, widest, all_gather)
        on_device, searches = self.stream.upload(filters), self._scratch(len(logits), 5)
        out = self._filter_candidates(logits, on_device, all_gather, searches)
        gathered = self._scratch(1, len(logits), 16)
        for turn in range(sampling.TURNS.value + 1) if top_p.min() < 1 else ():
            kept = self._scratch(len(logits), 16)
            arguments = (kept, out, searches, gathered, logits, on_device, logits.shape[1], len(gathered), turn)
            self.launch(sampling.search_turn, (len(logits),), *arguments, BLOCK=2048, num_warps=16)
            gathered = all_gather(kept) if turn < sampling.TURNS.value else gathered
        return out

    def _filter_candidates(
        self, logits: Tensor, filters: Tensor, all_gather: Callable[[Tensor], Tensor], searches: Tensor | None
    ) -> Tensor:
        (count, width), out = logits.shape, self._scratch(len(logits))
        best = largest_values(logits, min(CANDIDATES, width))
        summaries = torch.nn.functional.pad(best, (0, CANDIDATES + 1 - best.shape[1]), value=-torch.inf)
        sizes = {"CANDIDATES": CANDIDATES, "num_warps": 16}
        self.launch(sampling.total_mass, (count,), summaries, logits, filters, width, BLOCK=8192, **sizes)
        by_row = all_gather(summaries).transpose(0, 1)
        candidates, masses = (part.clone(memory_format=torch.contiguous_format) for part in by_row.split(CANDIDATES, 2))
        arguments = (out, searches, candidates, masses, logits, filters, width, by_row.shape[1])
        self.launch(sampling.cutoff, (count,), *arguments, BLOCK=1024, **sizes)
        return out

    def pick(self, logits: Tensor, temperatures: Tensor, cutoffs: Tensor, keys: Tensor, first_token: int) -> Tensor:
        out = self._scratch(len(logits), 2)
        arguments = (out, logits, temperatures, cutoffs, keys, logits.shape[1], first_token)
        self.launch(sampling.pick, (len(logits),), *arguments, BLOCK=4096, num_warps=16)
        return out
