"""What the scheduler schedules: sequences of tokens, in groups."""

from collections.abc import Set
from dataclasses import dataclass, field
from itertools import takewhile

from manylora.cluster.scheduling.blocks import Tokens, chain_hash
from manylora.cluster.scheduling.shares import Claim
from manylora.protocol.commands import BLOCK_TOKENS, SAMPLE, Sampling
from manylora.protocol.messages import BASE, Draft

NO_ROW = NO_STATE = -1


@dataclass(eq=False, slots=True, kw_only=True)
class SequenceGroup(Claim):
    """Sequences of one request that are admitted and preempted together."""

    max_length: int  # a sequence ends at this many tokens
    source: Tokens  # for the encoder; its KV is computed anew at each admission
    stop_token_ids: frozenset[int] = frozenset()
    forced: dict[int, int] = field(default_factory=dict)  # tokens by position
    has_grammar: bool = False
    sequences: list["Sequence"] = field(default_factory=list)
    source_blocks: list[int] = field(default_factory=list)
    source_row: int = NO_ROW
    is_removed: bool = False
    admission: int = 0  # counts up, so the youngest running group has the highest
    num_paid_tokens: int = 0  # computed before it was preempted, which its tenant does not pay for again
    num_cached_tokens: int | None = None  # found in the prefix cache at its first admission

    @property
    def first_hash(self) -> bytes:
        """The start of its hash chain. An adapter's id is never reused, so a new version cannot meet old KV."""
        return chain_hash(
            (self.adapter.id if self.adapter else BASE).to_bytes(16) + self.owner.salt.ljust(16), self.source
        )

    def before_stop(self, draft: tuple[int, ...]) -> tuple[int, ...]:
        """Cuts a draft at its first stop token. The core looks for those only at the end of a step's new tokens."""
        return tuple(takewhile(lambda token: token not in self.stop_token_ids, draft))


@dataclass(eq=False, slots=True)
class Sequence:
    """A list of known tokens. While it runs, its row counts how many of them have been computed."""

    group: SequenceGroup
    index: int  # among its request's answers or beams
    tokens: Tokens  # until its first admission, it shares the prompt with its request
    sampling: Sampling
    mask: bytes | None = None  # of the tokens that its grammar allows next; None until the front end has sent it
    num_scored: int | None = None  # where every position gives an output: how many of those have arrived
    is_watched: bool = False  # its request handles each of its outputs, and not just the last
    draft: Draft | None = None
    draft_states: list[int] = field(default_factory=list)  # for a draft in flight: the state before each of its tokens
    row: int = NO_ROW
    tables: list[list[int]] = field(default_factory=list)  # of blocks
    window_position: int = 0  # the blocks that lie behind this position's windows have been freed
    state: int = NO_STATE  # of recurrent layers
    save_points: Set[int] = frozenset()  # after so many tokens, the prefix cache gets a copy of its state
    hashes: list[bytes] = field(default_factory=list)
    num_blocks_published: int = 0

    @property
    def first_output(self) -> int:
        """The first position whose output is still needed."""
        return len(self.tokens) - 1 if self.num_scored is None else self.num_scored

    @property
    def is_beam(self) -> bool:
        return self.sampling.candidates > 0

    def target(self, position: int) -> int:
        """The token that must follow this position, or SAMPLE."""
        if position + 1 < len(self.tokens):
            return self.tokens[position + 1]
        return self.group.forced.get(position + 1, SAMPLE)

    def mask_at(self, position: int) -> bytes | None:
        """Its grammar's mask for the token after this position, which may be that of a drafted token."""
        drafted = position - len(self.tokens)
        return self.draft.masks[drafted] if self.mask and self.draft and drafted >= 0 else self.mask

    def block_hash(self, index: int) -> bytes:
        while (known := len(self.hashes)) <= index:
            previous = self.hashes[-1] if known else self.group.first_hash
            self.hashes.append(chain_hash(previous, self.tokens[known * BLOCK_TOKENS : (known + 1) * BLOCK_TOKENS]))
        return self.hashes[index]
