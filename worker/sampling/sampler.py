"""Chooses tokens from logits that are split over the TP ranks, and reports their log-probabilities.

The number of operations on the device depends on which features a step uses, and never on how many rows use them.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from manylora.kernels.interface import Kernels
from manylora.kernels.ranking import largest
from manylora.model.layout import Layout
from manylora.protocol.commands import SAMPLE, Ints, Outputs, Step
from manylora.worker.comm.groups import TPGroup
from manylora.worker.sampling.edits import Editor, Positions
from manylora.worker.sampling.rules import RULES, Rules, noise_keys, rules_of
from manylora.worker.sampling.summaries import SCORE, TOKEN, combine


class Sampler:
    def __init__(self, layout: Layout, kernels: Kernels, group: TPGroup, max_rows: int, logprobs_mode: str) -> None:
        self._reports_processed = logprobs_mode == "processed_logprobs"
        self._layout = layout
        self._kernels = kernels
        self._group = group
        self._upload = kernels.stream.upload
        # The first or the last TP rank has the widest share of any vocabulary.
        self._extremes = [replace(layout, rank=rank) for rank in (0, layout.tp - 1)]
        self._rules = np.zeros(2 * max_rows, RULES)  # an encoder's sources have rows too
        self._editor = Editor(kernels, group, max_rows if layout.is_last_stage else 0, layout.axes["vocab"])
        self.last_samples = torch.zeros(max_rows, dtype=torch.int32, device=kernels.device)

    def update_rows(self, step: Step) -> None:
        for opened in step.opened:
            self._rules[opened.row] = rules_of(opened.sampling)
        self._editor.update_rows(step)

    def sample(self, logits: Tensor, vocab_size: int, at: Positions) -> Callable[[], Outputs]:
        """Picks a token for each row of this rank's `logits`. Returns a function that waits for the outputs."""
        self._vocab = vocab = self._layout.vocab_share(vocab_size)
        self._widest_vocab = max(len(layout.vocab_share(vocab_size)) for layout in self._extremes)
        kernels, rules = self._kernels, self._rules[at.rows]
        log_sums = kernels.log_sum_exp(logits)
        edited = self._editor.edit(logits, log_sums, vocab, at, rules)
        temperatures = self._upload(rules["temperature"].copy())
        keys = self._upload(noise_keys(rules["seed"], at.positions))
        cutoffs = self._cutoffs(edited, rules)
        picks = kernels.pick(edited, temperatures, cutoffs, keys, vocab.start)
        if len(forced := np.flatnonzero(at.targets != SAMPLE)):
            targets = at.targets[forced]
            scores = np.where((targets >= vocab.start) & (targets < vocab.stop), 0, -np.inf)
            picks[self._upload(forced)] = self._upload(np.stack([scores, targets], 1).astype(np.float32))
        is_processed = rules["follows_logprobs_mode"] & self._reports_processed
        if is_processed.any():
            as_sampled, sums = self._as_sampled(edited, temperatures, cutoffs, at.targets)
            which = self._upload(is_processed)
            logits, log_sums = as_sampled.where(which[:, None], logits), sums.where(which, log_sums)
        chosen = logits.gather(1, (picks[:, TOKEN, None].long() - vocab.start).clamp_(0, len(vocab) - 1))
        summary, likeliest = [picks, chosen, log_sums[:, None]], 0
        if rules["top_logprobs"].any():
            summary += self._best(logits, rules["top_logprobs"])
            likeliest = summary[-1].shape[1]
        if rules["candidates"].any():
            best, tokens = self._best(edited, rules["candidates"])
            if rules["renormalises"].any():  # `combine` subtracts the sum of the logits before the edits
                before, after = self._group.all_gather(torch.stack([log_sums, edited.logsumexp(1)])).logsumexp(0)
                best += (before - after).where(self._upload(rules["renormalises"].copy()), 0)[:, None]
            summary += [best, logits.gather(1, (tokens - vocab.start).clamp(min=0).long()), tokens]
        summaries = self._group.all_gather(torch.cat(summary, 1))
        if kernels.stream.is_asynchronous:  # the next step is queued before the host knows these tokens
            winners = summaries[:, :, TOKEN].gather(0, summaries[:, :, SCORE].argmax(0, keepdim=True))[0]
            self.last_samples[self._upload(at.rows)] = winners.int()
        download = kernels.stream.download(summaries)
        return lambda: combine(download(), rules, is_processed, likeliest)

    def _as_sampled(
        self, edited: Tensor, temperatures: Tensor, cutoffs: Tensor, targets: Ints
    ) -> tuple[Tensor, Tensor]:
        """Returns the logits of the distributions that were sampled, and the logarithm of each row's sum on this rank.

        A greedy row keeps its logits after the edits, since its own distribution would say nothing.
        """
        logits = edited.masked_fill(edited < cutoffs[:, None], -torch.inf)
        logits /= temperatures.where(temperatures > 0, 1)[:, None]
        if len(forced := np.flatnonzero(targets != SAMPLE)):
            is_target = targets[forced, None] == np.array(self._vocab)
            logits[self._upload(forced)] = self._upload(np.where(is_target, 0, -np.inf).astype(np.float32))
        has_none = logits.amax(1) == -torch.inf  # all the allowed tokens are on other ranks
        return logits, self._kernels.log_sum_exp(logits).masked_fill(has_none, -torch.inf)

    def _cutoffs(self, logits: Tensor, rules: Rules) -> Tensor:
        """Returns each row's lowest logit that top-k, top-p and min-p allow."""
        cutoffs = logits.new_full((len(logits),), -torch.inf)
        if len(filtered := np.flatnonzero(rules["is_filtered"])):
            where = slice(None) if len(filtered) == len(logits) else self._upload(filtered)
            own, filters = logits[where], rules["filters"][filtered]
            if self._layout.tp == 1:
                cutoffs[where] = self._kernels.cutoff(own, filters)
            else:
                cutoffs[where] = self._kernels.sharded_cutoff(own, filters, self._widest_vocab, self._group.all_gather)
        return cutoffs

    def _best(self, logits: Tensor, counts: Ints) -> tuple[Tensor, Tensor]:
        """Returns at least the best counts[i] logits of each row i, and their tokens. Both are padded with -inf."""
        most, rows = int(counts.max()), np.flatnonzero(counts)
        values, tokens = logits.new_full((2, len(logits), min(most, self._widest_vocab)), -torch.inf)
        count = min(most, len(self._vocab))
        where = slice(None) if len(rows) == len(counts) else self._upload(rows)
        values[where, :count], columns = largest(logits[where], count)
        tokens[where, :count] = (columns + self._vocab.start).float()
        return values, tokens
