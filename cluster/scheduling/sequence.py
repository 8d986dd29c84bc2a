"""What the scheduler schedules."""

from dataclasses import dataclass, field

from manylora.adapters.registry import Registration
from manylora.cluster.scheduling.blocks import chain_hash
from manylora.protocol.commands import BLOCK_TOKENS, LAST_SAMPLE, Sampling, blocks_for

NO_ROW = -1


@dataclass(eq=False, slots=True)
class Group:
    """Sequences that are admitted, stepped and preempted together, on one version of one adapter."""

    adapter: Registration | None
    width: int  # the most sequences that it will ever have at once; so many rows are kept for it
    sequences: list["Sequence"] = field(default_factory=list)
    source: list[int] = field(default_factory=list)  # for the encoder; its KV is computed anew at each admission
    forced: dict[int, int] = field(default_factory=dict)  # tokens by position
    source_blocks: list[int] = field(default_factory=list)
    source_row: int | None = None
    steady: "Sequence | None" = None  # its one sequence, while each step just takes its newest token and samples
    is_pinned: bool = False  # has room for its adapter, which may still be loading
    times_overtaken: int = 0
    faults: int = 0  # how often in a row the ranks have failed in a step that it was part of

    @property
    def first_hash(self) -> bytes:
        """From the adapter's id, which is never reused: a replaced adapter cannot meet its old KV."""
        return chain_hash((self.adapter.id if self.adapter else 0).to_bytes(16), self.source)


@dataclass(eq=False, slots=True)
class Sequence:
    """Known tokens and a count of computed ones. Prefill, decode and recomputation all close that gap."""

    group: Group
    tokens: list[int]  # ends in LAST_SAMPLE where steps run ahead of their results
    sampling: Sampling
    wanted: int  # the first position whose output has not arrived
    max_length: int  # it ends there at the latest
    mask: bytes | None = None  # of the tokens that may come next
    computed: int = 0  # counts steps that are still in flight: every later step runs after them
    cached: int | None = None  # tokens found in the prefix cache when it was first admitted
    blocks: list[int] = field(default_factory=list)
    row: int = NO_ROW
    blocks_sent: int = 0
    blocks_published: int = 0
    outputs_due: int = 0
    is_finished: bool = False
    hashes: list[bytes] = field(default_factory=list)
    # Its job need not hear of tokens before this position, unless one stops it, as `tokens` has them all.
    quiet_until: int = 0
    stop_tokens: frozenset[int] = frozenset()

    @property
    def gap(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def known(self) -> int:
        return self.wanted + 1 if self.tokens[-1] == LAST_SAMPLE else len(self.tokens)

    @property
    def awaits_results(self) -> bool:
        """Its next step cannot be planned before the host has seen the last."""
        return self.sampling.needs_history or self.sampling.candidates > 0 or self.mask is not None

    @property
    def blocks_missing(self) -> int:
        return blocks_for(len(self.tokens)) - len(self.blocks)

    def block_hash(self, index: int) -> bytes:
        while (known := len(self.hashes)) <= index:
            previous = self.hashes[-1] if known else self.group.first_hash
            self.hashes.append(chain_hash(previous, self.tokens[known * BLOCK_TOKENS : (known + 1) * BLOCK_TOKENS]))
        return self.hashes[index]
