"""Applies biases, bans, penalties and grammars' masks to logits, in the same few operations for any number of rows."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from manylora.kernels.interface import Kernels
from manylora.protocol.commands import SAMPLE, Ints, Sampling, Step
from manylora.worker.comm.groups import TPGroup
from manylora.worker.sampling.counts import TokenCounts
from manylora.worker.sampling.rules import Rules


@dataclass(frozen=True)
class Positions:
    """The positions of a step that give outputs, with an entry for each row of their logits."""

    rows: Ints
    positions: Ints
    tokens: Tensor  # the input at each position
    targets: Ints  # a token to force, or SAMPLE
    masks: dict[int, bytes]  # a grammar's allowed tokens, by index


class _Biases:
    """One row's biases and bans, as arrays of tokens and of the values that they add."""

    def __init__(self, sampling: Sampling, history: Ints) -> None:
        biases = sampling.logit_bias or {}
        self._own = (np.array(list(biases), np.int64), np.array(list(biases.values()), np.float32))
        self._stop_tokens = np.array(sampling.stop_token_ids, np.int64)
        self._ngram_size = sampling.no_repeat_ngram_size
        self.history: list[int] = history.tolist() if sampling.bans_runs else []
        self._prompt_length = sampling.prompt_length
        self._last_tokens: dict[tuple[int, ...], list[int]] = {}  # of bad words, by the tokens before
        for *start, last in sampling.bad_words:
            self._last_tokens.setdefault(tuple(start), []).append(last)
        self._start_lengths = set(map(len, self._last_tokens))

    def listed(self, position: int, *, bans_stopping: bool) -> list[tuple[NDArray[np.int64], NDArray[np.float32]]]:
        bans = [self._stop_tokens] if bans_stopping else []
        history = self.history[: position + 1] if len(self.history) > position + 1 else self.history  # within a draft
        if self._ngram_size and len(history) >= self._ngram_size:
            runs = np.lib.stride_tricks.sliding_window_view(tokens := np.array(history), self._ngram_size)
            bans.append(runs[(runs[:, :-1] == tokens[len(tokens) + 1 - self._ngram_size :]).all(1), -1])
        for length in self._start_lengths:
            start = len(history) - length
            if start >= self._prompt_length and (found := self._last_tokens.get(tuple(history[start:]))):
                bans.append(np.array(found, np.int64))
        return [self._own, *((tokens, np.full(len(tokens), -np.inf, np.float32)) for tokens in bans)]


class Editor:
    def __init__(self, kernels: Kernels, group: TPGroup, max_rows: int, vocab: range) -> None:
        self._kernels = kernels
        self._group = group
        self._upload = kernels.stream.upload
        self._counts = TokenCounts(kernels, max_rows, vocab)
        self._biases: dict[int, _Biases] = {}  # by row
        self._banning_runs: set[int] = set()
        self._is_penalised = np.zeros(2 * max_rows, bool)  # an encoder's sources have rows too
        self._allowed: dict[int, bytes] = {}  # by row
        bits = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
        self._byte_of_a_mask = self._upload(np.where(bits, 0, -np.inf).astype(np.float32))  # as 8 values to add

    def update_rows(self, step: Step) -> None:
        """Notes the rows that the step opens, and adds its tokens to the histories of those that ban runs."""
        for opened in step.opened:
            row, sampling = opened.row, opened.sampling
            self._counts.open(opened)
            self._is_penalised[row] = sampling.is_penalised
            self._biases.pop(row, None)
            if sampling.logit_bias or sampling.min_tokens or sampling.bans_runs:
                self._biases[row] = _Biases(sampling, opened.history)
            self._banning_runs.add(row) if sampling.bans_runs else self._banning_runs.discard(row)
            self._allowed.pop(row, None)
            if sampling.allowed_tokens:
                self._allowed[row] = sampling.allowed_tokens
        end = 0
        drafts: dict[int, Ints] = {}
        has_drafts = len(step.tokens) > len(step.segments) and step.segments[:, 3].max() > 1
        for row, start, length, num_outputs in step.segments.tolist() if self._banning_runs or has_drafts else ():
            end += length
            if row in self._banning_runs and num_outputs:
                self._biases[row].history[start:] = step.tokens[end - length : end].tolist()
            if num_outputs > 1 and self._is_penalised[row]:
                drafts[row] = step.tokens[end - length + 1 : end]
        self._counts.note_segments(step.segments, drafts)

    def edit(self, logits: Tensor, log_sums: Tensor, vocab: range, at: Positions, rules: Rules) -> Tensor:
        """Returns the edited logits of this rank's `vocab`. `logits` stays as it is, for the log-probabilities."""
        counted = np.flatnonzero(rules["is_penalised"])
        is_free, bans_stopping = at.targets == SAMPLE, at.positions < rules["first_stop"]
        biased = np.flatnonzero(is_free & (rules["has_biases"] | bans_stopping))
        masked = [index for index in at.masks if 0 <= index < len(logits) and is_free[index]]
        rows = at.rows.tolist() if self._allowed else []
        limited = [index for index, row in enumerate(rows) if row in self._allowed and is_free[index]]
        if not (len(biased) or len(counted) or masked or limited):
            return logits
        if masked == list(range(len(logits))) and not (len(biased) or len(counted) or limited):
            return self._mask_values(vocab, [at.masks[index] for index in masked]).add_(logits).contiguous()  # one pass
        edited = logits.clone()
        if len(biased):
            self._add_biases(edited, vocab, biased, at, bans_stopping)
        while len(counted):  # in a draft, each position's penalties count the tokens before it
            is_first = np.diff(at.rows[counted], prepend=-1) != 0
            now, counted = counted[is_first], counted[~is_first]
            self._counts.update(at.rows[now], at.positions[now], at.tokens[self._upload(now)], vocab)
            if len(penalised := now[is_free[now]]):
                self._penalise(edited, log_sums, penalised, at.rows[penalised], rules[penalised])
        if masked:
            self._add_masks(edited, vocab, masked, [at.masks[index] for index in masked])
        if limited:
            self._add_masks(edited, vocab, limited, [self._allowed[rows[index]] for index in limited])
        return edited

    def _penalise(self, logits: Tensor, log_sums: Tensor, indices: NDArray[np.intp], rows: Ints, rules: Rules) -> None:
        penalties = self._upload(rules["penalties"].copy())
        # transformers penalises a beam's log-probabilities, and elsewhere the logits.
        if len(beams := np.flatnonzero(rules["candidates"])):
            whole_sums = self._group.all_gather(log_sums).logsumexp(0)
            penalties[self._upload(beams), 3] = whole_sums[self._upload(indices[beams])]
        where = self._upload(np.stack([indices, rows], 1).astype(np.int32))
        self._kernels.penalise(logits, self._counts.table, where, penalties)

    def _add_biases(
        self, logits: Tensor, vocab: range, indices: NDArray[np.intp], at: Positions, bans_stopping: NDArray[np.bool_]
    ) -> None:
        facts = (each[indices].tolist() for each in (at.rows, at.positions, bans_stopping))
        parts = [
            (index, *part)
            for index, row, position, bans in zip(indices.tolist(), *facts, strict=True)
            for part in self._biases[row].listed(position, bans_stopping=bans)
        ]
        owners, tokens, values = zip(*parts, strict=True)
        columns = np.concatenate(tokens) - vocab.start
        is_here = (columns >= 0) & (columns < len(vocab))
        places = np.repeat(owners, list(map(len, tokens))) * len(vocab) + columns
        # A token is listed twice only if it is banned, so the order of these sums does not matter.
        logits.view(-1).index_add_(0, self._upload(places[is_here]), self._upload(np.concatenate(values)[is_here]))

    def _add_masks(self, logits: Tensor, vocab: range, indices: list[int], masks: list[bytes]) -> None:
        logits.index_add_(0, self._upload(np.array(indices)), self._mask_values(vocab, masks))

    def _mask_values(self, vocab: range, masks: list[bytes]) -> Tensor:
        """0 for each allowed token, and -inf for the others."""
        first, end = vocab.start // 8, -(-vocab.stop // 8)
        joined = bytearray().join(mask[first:end].ljust(end - first, b"\0") for mask in masks)
        values = self._byte_of_a_mask.index_select(0, self._upload(np.frombuffer(joined, np.uint8)).int())
        return values.view(len(masks), -1)[:, vocab.start % 8 :][:, : len(vocab)]
