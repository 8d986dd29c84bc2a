"""Chooses tokens from logits that are split over the TP ranks, and reports their log-probabilities."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from manylora.kernels.interface import Kernels
from manylora.model.layout import Layout
from manylora.protocol.commands import SAMPLE, Ints, Outputs, Sampling, Step
from manylora.worker.comm.groups import TPGroup

# The columns of a row's summary, which the TP ranks all-gather. From _LIKELIEST on come the top logits and their
# tokens, and then the candidates for beam search.
_SCORE, _TOKEN, _LOGIT, _LOG_SUM, _LIKELIEST = range(5)
_RUN = 64  # logits that _top_k judges together by their maximum


@dataclass
class _Row:
    sampling: Sampling
    history: list[int]  # kept only where penalties or bans need it


def noise_keys(seeds: list[int], positions: Ints) -> Ints:
    """Hashes each seed and position to two keys, by SplitMix64. So the noise is the same in any batch and topology."""

    def mix(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
        x = x + np.uint64(0x9E3779B97F4A7C15)
        x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
        x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
        return x ^ x >> np.uint64(31)

    return mix(mix(np.array(seeds, np.uint64)) + positions.astype(np.uint64)).view(np.int32).reshape(-1, 2)


class Sampler:
    def __init__(self, layout: Layout, kernels: Kernels, group: TPGroup, max_rows: int, logprobs_mode: str) -> None:
        self._reports_processed = logprobs_mode == "processed_logprobs"
        self._layout = layout
        self._kernels = kernels
        self._group = group
        self._upload = kernels.stream.upload
        # The first or the last TP rank has the widest share of any vocabulary.
        self._extremes = [replace(layout, rank=rank) for rank in (0, layout.tp - 1)]
        self._rows: dict[int, _Row] = {}
        self.last_samples = torch.zeros(max_rows, dtype=torch.int32, device=kernels.device)

    def update_rows(self, step: Step) -> None:
        """Notes the rows that the step opens, and adds its tokens to the histories that are kept."""
        for opened in step.opened:
            self._rows[opened.row] = _Row(opened.sampling, opened.history.tolist())
        end = 0
        for row, start, length, _ in step.segments.tolist():
            end += length
            history = self._rows[row].history
            if history and (unseen := start + length - len(history)) > 0:
                history += step.tokens[end - unseen : end].tolist()

    def sample(
        self,
        logits: Tensor,
        vocab_size: int,
        row_numbers: Ints,
        positions: Ints,
        targets: Ints,
        masks: dict[int, bytes],
    ) -> Callable[[], Outputs]:
        """Picks a token for each row of this rank's `logits`. Returns a function that waits for the outputs.

        A target other than SAMPLE forces that token. `masks` has a grammar's allowed tokens, by index in `logits`.
        """
        self._vocab = self._layout.vocab_share(vocab_size)
        self._widest_vocab = max(len(layout.vocab_share(vocab_size)) for layout in self._extremes)
        kernels = self._kernels
        first = self._vocab.start
        rows = [self._rows[row] for row in row_numbers.tolist()]
        samplings = [row.sampling for row in rows]
        log_sums = kernels.log_sum_exp(logits)
        edited = self._edit(logits, log_sums, rows, positions, targets, masks)
        temperatures = self._upload(np.array([sampling.temperature for sampling in samplings], np.float32))
        keys = self._upload(noise_keys([sampling.seed for sampling in samplings], positions))
        cutoffs = self._cutoffs(edited, samplings)
        picks = kernels.pick(edited, temperatures, cutoffs, keys, first)
        if len(forced := np.flatnonzero(targets != SAMPLE)):
            scores = [0 if token in self._vocab else -np.inf for token in targets[forced].tolist()]
            picks[self._upload(forced)] = self._upload(np.stack([scores, targets[forced]], 1).astype(np.float32))
        processed = [self._reports_processed and sampling.follows_logprobs_mode for sampling in samplings]
        if any(processed):
            as_sampled, sums = self._as_sampled(edited, temperatures, cutoffs, targets)
            is_processed = self._upload(np.array(processed))
            logits, log_sums = as_sampled.where(is_processed[:, None], logits), sums.where(is_processed, log_sums)
        chosen = logits.gather(1, (picks[:, _TOKEN, None].long() - first).clamp(0, len(self._vocab) - 1))
        likeliest = self._best(logits, [sampling.top_logprobs for sampling in samplings])
        summary = [picks, chosen, log_sums[:, None], *likeliest]
        if any(counts := [sampling.candidates for sampling in samplings]):
            best, tokens = self._best(edited, counts)
            summary += [best, logits.gather(1, (tokens - first).clamp(min=0).long()), tokens]
        summaries = self._group.all_gather(torch.cat(summary, 1))
        if kernels.stream.is_asynchronous:  # the next step is queued before the host knows these tokens
            winners = summaries[:, :, _TOKEN].gather(0, summaries[:, :, _SCORE].argmax(0, keepdim=True))[0]
            self.last_samples[self._upload(row_numbers)] = winners.int()
        download = kernels.stream.download(summaries)
        return lambda: _combine(download(), samplings, processed, likeliest[0].shape[1])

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

    def _local(self, tokens: NDArray[np.integer], values: NDArray[np.generic]) -> tuple[Tensor, Tensor]:
        """Returns the columns of those tokens that this rank holds, and their values."""
        here = (tokens >= self._vocab.start) & (tokens < self._vocab.stop)
        return self._upload(tokens[here] - self._vocab.start), self._upload(values[here].astype(np.float32))

    def _edit(
        self,
        logits: Tensor,
        log_sums: Tensor,
        rows: list[_Row],
        positions: Ints,
        targets: Ints,
        masks: dict[int, bytes],
    ) -> Tensor:
        """Returns the logits with biases, penalties and bans. `logits` stays as it is, for the log-probabilities."""
        edited = logits
        if any(row.sampling.candidates and row.sampling.is_penalised for row in rows):
            log_sums = self._group.all_gather(log_sums).logsumexp(0)
        for index, (row, position, target) in enumerate(zip(rows, positions.tolist(), targets.tolist(), strict=True)):
            sampling, biases = row.sampling, row.sampling.logit_bias or {}
            if position + 1 - sampling.prompt_length < sampling.min_tokens:
                biases = biases | dict.fromkeys(sampling.stop_token_ids, -np.inf)
            if sampling.no_repeat_ngram_size:
                biases = biases | dict.fromkeys(_repeating(row.history, sampling.no_repeat_ngram_size), -np.inf)
            if target != SAMPLE or not (biases or sampling.is_penalised or index in masks):
                continue
            if edited is logits:
                edited = logits.clone()
            scores = edited[index]
            if biases:
                columns, values = self._local(np.array(list(biases)), np.array(list(biases.values())))
                scores[columns] += values
            if sampling.is_penalised:  # transformers penalises a beam's log-probabilities, and elsewhere the logits
                self._penalise(scores, np.array(row.history), sampling, log_sums[index] if sampling.candidates else 0)
            if index in masks:
                bits = np.unpackbits(np.frombuffer(masks[index], np.uint8), count=self._vocab.stop, bitorder="little")
                scores.masked_fill_(self._upload(bits[self._vocab.start :] == 0), -torch.inf)
        return edited

    def _penalise(self, scores: Tensor, history: NDArray[np.int64], sampling: Sampling, zero: Tensor | float) -> None:
        """Applies the penalties to one row in place. `zero` is the score from which the repetition penalty scales.

        That penalty counts the prompt too, as in transformers. The other two count only the answer, as at OpenAI.
        """
        columns, _ = self._local(seen := np.unique(history), seen)
        before = scores[columns] - zero
        scores[columns] = zero + torch.where(
            before < 0, before * sampling.repetition_penalty, before / sampling.repetition_penalty
        )
        generated, counts = np.unique(history[sampling.prompt_length :], return_counts=True)
        columns, penalties = self._local(generated, sampling.presence_penalty + sampling.frequency_penalty * counts)
        scores[columns] -= penalties

    def _cutoffs(self, logits: Tensor, samplings: list[Sampling]) -> Tensor:
        """Returns each row's lowest allowed logit. Only rows with top-k, top-p or min-p gather all their logits."""
        cutoffs = logits.new_full((len(logits),), -torch.inf)
        if filtered := {index: sampling for index, sampling in enumerate(samplings) if sampling.is_filtered}:
            where = self._upload(np.array(list(filtered)))
            padding = self._widest_vocab - len(self._vocab)
            own = torch.nn.functional.pad(logits[where], (0, padding), value=-torch.inf)
            whole = self._group.all_gather(own).transpose(0, 1).reshape(len(filtered), -1).contiguous()
            filters = np.array([(s.temperature, s.top_k, s.top_p, s.min_p) for s in filtered.values()], np.float32)
            cutoffs[where] = self._kernels.cutoff(whole, self._upload(filters))
        return cutoffs

    def _best(self, logits: Tensor, counts: list[int]) -> tuple[Tensor, Tensor]:
        """Returns the best counts[i] logits of each row i, and their tokens. Both are padded with -inf."""
        values, tokens = logits.new_full((2, len(logits), min(max(counts), self._widest_vocab)), -torch.inf)
        for wanted in set(counts) - {0}:  # count by count, or the order of ties would depend on the batch
            rows = np.flatnonzero(np.array(counts) == wanted)
            count = min(wanted, len(self._vocab))
            where = slice(None) if len(rows) == len(counts) else self._upload(rows)
            values[where, :count], columns = _top_k(logits[where], count)
            tokens[where, :count] = (columns + self._vocab.start).float()
        return values, tokens


def _top_k(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Like `logits.topk(count)`, but quicker: it ranks only the runs of logits that have the highest maxima."""
    runs = logits.shape[1] // _RUN
    if runs < 4 * count:
        return logits.topk(count)
    best_runs = logits[:, : runs * _RUN].unflatten(1, (runs, _RUN)).amax(2).topk(count).indices
    columns = (best_runs[:, :, None] * _RUN + torch.arange(_RUN, device=logits.device)).flatten(1)
    rest = torch.arange(runs * _RUN, logits.shape[1], device=logits.device).expand(len(logits), -1)
    columns = torch.cat([columns, rest], 1)
    values, places = logits.gather(1, columns).topk(count)
    return values, columns.gather(1, places)


def _repeating(history: list[int], size: int) -> list[int]:
    """Returns the tokens that would repeat an n-gram of this size from the history."""
    if len(history) < size:
        return []
    runs = np.lib.stride_tricks.sliding_window_view(tokens := np.array(history), size)
    return list(runs[(runs[:, :-1] == tokens[len(tokens) + 1 - size :]).all(1), -1].tolist())


def _ranked(fields: NDArray[np.float32], log_sums: NDArray[np.float64], count: int) -> NDArray[np.float32]:
    """Merges the TP ranks' best tokens, from [TP rank, row, field and place] to [row, place, field], best first.

    The last of the `count` fields is the token. The others are logits, which become log-probabilities.
    """
    ranks, rows, width = fields.shape
    joined = fields.reshape(ranks, rows, count, width // count).transpose(1, 0, 3, 2).reshape(rows, -1, count)
    joined = np.take_along_axis(joined, np.lexsort((joined[:, :, -1], -joined[:, :, 0]))[:, :, None], 1)
    joined[:, :, :-1] = joined[:, :, :-1] - log_sums[:, None, None]
    return joined


def _combine(
    summaries: NDArray[np.float32], samplings: list[Sampling], processed: list[bool], most_likeliest: int
) -> Outputs:
    """Builds the outputs from `summaries` [TP rank, row, column]. A row with broken logits gets a NaN logprob."""
    winners = summaries[summaries[:, :, _SCORE].argmax(0), np.arange(len(samplings))]
    top_logprobs, candidates, end = {}, {}, _LIKELIEST + 2 * most_likeliest
    with np.errstate(invalid="ignore"):
        log_sums = np.logaddexp.reduce(summaries[:, :, _LOG_SUM].astype(np.float64))
        is_sound = np.isfinite(log_sums) & np.isfinite(winners[:, _SCORE])
        logprobs = np.where(is_sound, winners[:, _LOGIT] - log_sums, np.nan).astype(np.float32)
        for index, ranked in enumerate(_ranked(summaries[:, :, _LIKELIEST:end], log_sums, 2) if most_likeliest else ()):
            if samplings[index].top_logprobs and is_sound[index]:
                is_listed = ranked[:, 0] > -np.inf if processed[index] else ranked[:, 1] >= 0
                best = ranked[is_listed][: samplings[index].top_logprobs]
                top_logprobs[index] = {int(token): logprob for logprob, token in best.tolist()}
        for index, ranked in enumerate(_ranked(summaries[:, :, end:], log_sums, 3) if summaries.shape[2] > end else ()):
            if samplings[index].candidates:
                candidates[index] = ranked[ranked[:, 0] > -np.inf][: samplings[index].candidates]
    tokens = winners[:, _TOKEN].astype(np.int32)
    return Outputs(tokens=tokens, logprobs=logprobs, top_logprobs=top_logprobs, candidates=candidates)
