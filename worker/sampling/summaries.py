"""Builds a step's outputs on the host, from the TP ranks' summaries of their shares of each row."""

import numpy as np
from numpy.typing import NDArray

from manylora.protocol.commands import Outputs
from manylora.worker.sampling.rules import Rules

# A summary's columns. From LIKELIEST on come the top logits and their tokens, and then the candidates for beam search.
SCORE, TOKEN, LOGIT, LOG_SUM, LIKELIEST = range(5)


def combine(summaries: NDArray[np.float32], rules: Rules, is_processed: NDArray[np.bool_], likeliest: int) -> Outputs:
    """Takes `summaries` as [TP rank, row, column]. A row with broken logits gets a NaN log-probability."""
    winners = summaries[summaries[:, :, SCORE].argmax(0), np.arange(len(rules))]
    top_logprobs, candidates, end = {}, {}, LIKELIEST + 2 * likeliest
    with np.errstate(invalid="ignore"):
        log_sums = np.logaddexp.reduce(summaries[:, :, LOG_SUM].astype(np.float64))
        is_sound = np.isfinite(log_sums) & np.isfinite(winners[:, SCORE])
        logprobs = np.where(is_sound, winners[:, LOGIT] - log_sums, np.nan).astype(np.float32)
        for index, ranked in enumerate(_ranked(summaries[:, :, LIKELIEST:end], log_sums, 2) if likeliest else ()):
            if (count := rules["top_logprobs"][index]) and is_sound[index]:
                is_listed = ranked[:, 0] > -np.inf if is_processed[index] else ranked[:, 1] >= 0
                top_logprobs[index] = {int(token): logprob for logprob, token in ranked[is_listed][:count].tolist()}
        for index, ranked in enumerate(_ranked(summaries[:, :, end:], log_sums, 3) if summaries.shape[2] > end else ()):
            if count := rules["candidates"][index]:
                candidates[index] = ranked[ranked[:, 0] > -np.inf][:count]
    tokens = winners[:, TOKEN].astype(np.int32)
    return Outputs(tokens=tokens, logprobs=logprobs, top_logprobs=top_logprobs, candidates=candidates)


def _ranked(fields: NDArray[np.float32], log_sums: NDArray[np.float64], count: int) -> NDArray[np.float32]:
    """Merges the TP ranks' best tokens, from [TP rank, row, field and place] to [row, place, field], best first.

    The last of the `count` fields is the token. The others are logits, which become log-probabilities.
    """
    ranks, rows, width = fields.shape
    joined = fields.reshape(ranks, rows, count, width // count).transpose(1, 0, 3, 2).reshape(rows, -1, count)
    joined = np.take_along_axis(joined, np.lexsort((joined[:, :, -1], -joined[:, :, 0]))[:, :, None], 1)
    joined[:, :, :-1] = joined[:, :, :-1] - log_sums[:, None, None]
    return joined
