"""What the kinds of request have in common."""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from manylora.cluster.scheduling.adapter_cache import CachedAdapter
from manylora.cluster.scheduling.batch import Batch
from manylora.cluster.scheduling.sequence import Sequence, SequenceGroup
from manylora.protocol.commands import Sampling
from manylora.protocol.messages import Beam, CheckStops, Draft, Generate, Masks, NeedMasks


class Sample(NamedTuple):
    """One output of a step."""

    position: int  # of the token that it follows
    token: int
    logprob: float
    top_logprobs: dict[int, float]
    candidates: NDArray[np.float32] | None  # of a beam
    is_last: bool  # the sequence has reached a stop token or its longest
    num_tokens: int = 1  # that the step gave the sequence. This is the last of them


class CoreRequest(ABC):
    """A request in the core. It owns groups, and has ended once all their sequences have finished."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self.groups: list[SequenceGroup] = []
        self.beams: tuple[Beam, ...] = ()

    @abstractmethod
    def take(self, sequence: Sequence, sample: Sample) -> None:
        """Handles a sequence's last output, or any output of a watched sequence."""


class GeneratingRequest(CoreRequest):
    """A request whose sequences grow, perhaps under a grammar. `ask` sends a question to the front end."""

    def __init__(
        self,
        request: Generate,
        adapter: CachedAdapter | None,
        batch: Batch,
        ask: Callable[[NeedMasks | CheckStops], None],
    ) -> None:
        super().__init__(batch)
        self._request = request
        self._adapter = adapter
        self._ask = ask
        self._prompt = array("i", request.tokens.tobytes())
        self._source = array("i", request.source.tobytes())
        self._stop_token_ids = frozenset(request.sampling.stop_token_ids)
        self.sequences: dict[int, Sequence] = {}  # those that have begun and not finished, by index
        self._start()

    @abstractmethod
    def _start(self) -> None:
        """Makes the groups."""

    def set_masks(self, reply: Masks) -> None:
        for index, mask in reply.masks.items():
            if sequence := self.sequences.get(index):
                draft = reply.drafts.get(index)  # the grammar may have added the tokens that it forces
                sequence.mask = mask
                sequence.draft = draft and Draft(sequence.group.before_stop(draft.tokens), masks=draft.masks)
                self._batch.rows.update(sequence)

    def finish(self, sequence: Sequence) -> None:
        del self.sequences[sequence.index]
        self._batch.finish(sequence)

    def _add_group(self, width: int, index: int, sampling: Sampling) -> Sequence:
        """Makes a group, and returns its first sequence. The others will be forks of that one."""
        request = self._request
        group = SequenceGroup(
            request=request.id,
            owner=request.owner,
            adapter=self._adapter,
            width=width,
            max_length=request.max_length,
            source=self._source,
            stop_token_ids=self._stop_token_ids,
            forced=request.forced,
            has_grammar=request.mask is not None,
        )
        self.groups.append(group)
        group.sequences.append(Sequence(group, index, self._prompt, sampling, request.mask))
        self.sequences[index] = group.sequences[0]
        return group.sequences[0]

    def _ask_for_masks(self, parents: dict[Sequence, int], count: int = 1) -> None:
        """Makes these sequences wait for masks. Each has `count` more tokens than its parent, by index, had."""
        moves, markers = [], self._request.forced  # a marker, such as a language, is no part of the text
        drafts = {sequence.index: sequence.draft for sequence in parents if sequence.draft}
        for sequence, parent in parents.items():
            sequence.mask = sequence.draft = None
            self._batch.rows.update(sequence)
            new = range(len(sequence.tokens) - count, len(sequence.tokens))
            moves.append((sequence.index, parent, tuple(sequence.tokens[at] for at in new if at not in markers)))
        self._ask(NeedMasks(self._request.id, tuple(moves), drafts))
