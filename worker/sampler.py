"""Chooses tokens from logits that are split over the TP ranks, and reports their log-probabilities."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from manylora.kernels.interface import Kernels
from manylora.layout import Layout
from manylora.plan import SAMPLE, Ints, Outputs, Sampling, Step
from manylora.worker.groups import Group

# What each rank tells the others about a row. Its likeliest logits follow, and then their tokens.
_SCORE, _TOKEN, _LOGIT, _LOG_SUM, _LIKELIEST = range(5)


@dataclass
class _Row:
    sampling: Sampling
    history: list[int]  # kept only where penalties need it


def noise_keys(seeds: list[int], positions: Ints) -> Ints:
    """[n, 2], by SplitMix64. Nothing else enters, so a seed means the same in any batch and topology."""

    def mix(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
        x = x + np.uint64(0x9E3779B97F4A7C15)
        x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
        x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
        return x ^ x >> np.uint64(31)

    return mix(mix(np.array(seeds, np.uint64)) + positions.astype(np.uint64)).view(np.int32).reshape(-1, 2)


class Sampler:
    def __init__(self, layout: Layout, kernels: Kernels, group: Group, max_rows: int) -> None:
        self._kernels, self._group, self._upload = kernels, group, kernels.stream.upload
        self._layout, self._extremes = layout, [replace(layout, rank=rank) for rank in (0, layout.tp - 1)]
        self._rows: dict[int, _Row] = {}
        self.last_samples = torch.zeros(max_rows, dtype=torch.int32, device=kernels.device)

    def follow(self, step: Step) -> None:
        for opened in step.opened:
            self._rows[opened.row] = _Row(opened.sampling, opened.history.tolist())
        end = 0
        for row, start, length, _ in step.segments.tolist():
            end += length
            history = self._rows[row].history
            if history and (unseen := start + length - len(history)) > 0:
                history += step.tokens[end - unseen : end].tolist()

    def sample(
        self, logits: Tensor, vocab_size: int, row_numbers: Ints, positions: Ints, targets: Ints
    ) -> Callable[[], Outputs]:
        """The result waits for the device."""
        self._vocab = self._layout.vocab_share(vocab_size)
        self._widest_vocab = max(len(layout.vocab_share(vocab_size)) for layout in self._extremes)
        kernels, first = self._kernels, self._vocab.start
        rows = [self._rows[row] for row in row_numbers.tolist()]
        samplings = [row.sampling for row in rows]
        edited = self._edit(logits, rows, positions, targets)
        temperatures = self._upload(np.array([sampling.temperature for sampling in samplings], np.float32))
        keys = self._upload(noise_keys([sampling.seed for sampling in samplings], positions))
        picks = kernels.pick(edited, temperatures, self._cutoffs(edited, samplings), keys, first)
        if len(forced := np.flatnonzero(targets != SAMPLE)):
            scores = [0 if token in self._vocab else -np.inf for token in targets[forced].tolist()]
            picks[self._upload(forced)] = self._upload(np.stack([scores, targets[forced]], 1).astype(np.float32))
        chosen = logits.gather(1, (picks[:, _TOKEN, None].long() - first).clamp(0, len(self._vocab) - 1))
        summary = [picks, chosen, kernels.log_sum_exp(logits)[:, None], *self._likeliest(logits, samplings)]
        summaries = self._group.all_gather(torch.cat(summary, 1))
        if kernels.stream.is_asynchronous:  # for the next step, which is queued before the host knows these
            winners = summaries[:, :, _TOKEN].gather(0, summaries[:, :, _SCORE].argmax(0, keepdim=True))[0]
            self.last_samples[self._upload(row_numbers)] = winners.int()
        download = kernels.stream.download(summaries)
        return lambda: _combine(download(), samplings)

    def _local(self, tokens: NDArray[np.integer], values: NDArray[np.generic]) -> tuple[Tensor, Tensor]:
        """The columns of the tokens that this rank holds, and their values."""
        here = (tokens >= self._vocab.start) & (tokens < self._vocab.stop)
        return self._upload(tokens[here] - self._vocab.start), self._upload(values[here].astype(np.float32))

    def _edit(self, logits: Tensor, rows: list[_Row], positions: Ints, targets: Ints) -> Tensor:
        """Biases, penalties and bans go into a copy, since log-probabilities are the model's own."""
        edited = logits
        for index, (row, position, target) in enumerate(zip(rows, positions.tolist(), targets.tolist(), strict=True)):
            sampling, biases = row.sampling, row.sampling.logit_bias or {}
            if position + 1 - sampling.prompt_length < sampling.min_tokens:
                biases = biases | dict.fromkeys(sampling.stop_token_ids, -np.inf)
            if target != SAMPLE or not (biases or row.history):
                continue
            if edited is logits:
                edited = logits.clone()
            scores = edited[index]
            if biases:
                columns, values = self._local(np.array(list(biases)), np.array(list(biases.values())))
                scores[columns] += values
            if row.history:
                self._penalise(scores, np.array(row.history), sampling)
        return edited

    def _penalise(self, scores: Tensor, history: NDArray[np.int64], sampling: Sampling) -> None:
        """Repetition counts the prompt too, as in transformers; the other two count the answer, as at OpenAI."""
        columns, _ = self._local(seen := np.unique(history), seen)
        before = scores[columns]
        scores[columns] = torch.where(
            before < 0, before * sampling.repetition_penalty, before / sampling.repetition_penalty
        )
        generated, counts = np.unique(history[sampling.prompt_length :], return_counts=True)
        columns, penalties = self._local(generated, sampling.presence_penalty + sampling.frequency_penalty * counts)
        scores[columns] -= penalties

    def _cutoffs(self, logits: Tensor, samplings: list[Sampling]) -> Tensor:
        """Only rows with top-k, top-p or min-p need the whole vocabulary in one place."""
        cutoffs = logits.new_full((len(logits),), -torch.inf)
        if filtered := {index: sampling for index, sampling in enumerate(samplings) if sampling.is_filtered}:
            where, padding = self._upload(np.array(list(filtered))), self._widest_vocab - len(self._vocab)
            own = torch.nn.functional.pad(logits[where], (0, padding), value=-torch.inf)
            whole = self._group.all_gather(own).transpose(0, 1).reshape(len(filtered), -1).contiguous()
            filters = np.array([(s.temperature, s.top_k, s.top_p, s.min_p) for s in filtered.values()], np.float32)
            cutoffs[where] = self._kernels.cutoff(whole, self._upload(filters))
        return cutoffs

    def _likeliest(self, logits: Tensor, samplings: list[Sampling]) -> tuple[Tensor, Tensor]:
        widest = min(max(sampling.top_logprobs for sampling in samplings), self._widest_vocab)
        values, tokens = logits.new_full((2, len(logits), widest), -torch.inf)
        for index, sampling in enumerate(samplings):
            if count := min(sampling.top_logprobs, len(self._vocab)):  # row by row: ties must not depend on the batch
                values[index, :count], columns = logits[index].topk(count)
                tokens[index, :count] = columns + self._vocab.start
        return values, tokens


def _combine(summaries: NDArray[np.float32], samplings: list[Sampling]) -> Outputs:
    """`summaries` is [TP rank, row, field]."""
    winners = summaries[summaries[:, :, _SCORE].argmax(0), np.arange(len(samplings))]
    with np.errstate(invalid="ignore"):
        log_sums = np.logaddexp.reduce(summaries[:, :, _LOG_SUM].astype(np.float64))
        is_sound = np.isfinite(log_sums) & np.isfinite(winners[:, _SCORE])
        logprobs = np.where(is_sound, winners[:, _LOGIT] - log_sums, np.nan).astype(np.float32)
    top_logprobs = {}
    for index, sampling in enumerate(samplings):
        if sampling.top_logprobs and is_sound[index]:
            values, tokens = (half.ravel() for half in np.split(summaries[:, index, _LIKELIEST:], 2, axis=1))
            best = np.lexsort((tokens, -values))[: sampling.top_logprobs]
            best = best[tokens[best] >= 0]
            top = (values[best] - log_sums[index]).astype(np.float32)
            top_logprobs[index] = dict(zip(tokens[best].astype(int).tolist(), top.tolist(), strict=True))
    return Outputs(tokens=winners[:, _TOKEN].astype(np.int32), logprobs=logprobs, top_logprobs=top_logprobs)
