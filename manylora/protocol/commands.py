"""The commands that ranks carry out, and their replies.

The supervisor sends Load, Allocate and Measure while the ranks start. After that, every change to a rank's state is a
command from the core, in one ordered stream that all ranks see. So a block, a row or a slot that one command frees is
free for the next, however many steps are still in the pipeline.
"""

from dataclasses import field
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from manylora.protocol.options import Options
from manylora.protocol.wire import record

if TYPE_CHECKING:
    from manylora.model.spec import ModelSpec, TensorKey
    from manylora.storage.tensors import LazyTensor

BLOCK_TOKENS = 16
NO_ADAPTER = -1  # as a slot: the base model
SAMPLE = -1  # as a target: the rank chooses the token
LAST_SAMPLE = -1  # as a token: the one that the row sampled last, which the core has not seen yet

Ints = NDArray[np.int32]


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


def most_blocks(tokens: int, windows: tuple[int, ...], step_tokens: int) -> int:
    """Returns the most blocks that a sequence of this length holds at once, in block tables with these windows."""
    whole = blocks_for(tokens)
    return sum(min(whole, blocks_for(window + step_tokens) + 1) if window else whole for window in windows)


@record(kw_only=True)
class Load:
    """Read this rank's slice of the weights, and answer with Loaded."""

    spec: "ModelSpec"
    tensors: "dict[TensorKey, LazyTensor]"
    options: Options  # with dtype and max_num_batched_tokens resolved
    devices: tuple[str, ...]  # by rank
    threads: tuple[int, ...]  # by rank
    store: tuple[str, int] | None  # where torch.distributed's ranks meet; None for threads


@record()
class Progress:
    """A sign of life during a long load."""

    layers: int  # of the model, read so far


@record(kw_only=True)
class Loaded:
    backend: str
    is_asynchronous: bool  # it can queue a step while the one before still runs
    block_bytes: int
    free_bytes: int  # on this rank's device, which other ranks may share
    warnings: tuple[str, ...]
    free_host_bytes: int = 0  # within the job's limit
    slot_bytes: int = 0  # of one adapter's column in the pointer tables
    state_bytes: int = 0  # of one sequence, in a model with recurrent layers


@record()
class Allocate:
    """Allocate the KV cache, and answer with Ready."""

    num_blocks: int
    max_model_len: int
    host_bytes: int = 0  # for adapters, where the device is not the host
    num_slots: int = 0  # of the pointer tables; with 0, they grow as adapters arrive
    num_states: int = 0  # of recurrent layers: one for each row, and the rest for prefixes


@record()
class Ready:
    """The rank can take steps."""


@record()
class Measure:
    """Check and time the paths to the peers, and answer with Measured."""

    floats: int


@record(kw_only=True)
class Measured:
    group: str  # how the TP group communicates
    all_reduce_seconds: float | None
    transfer_seconds: float | None  # from the stage before
    is_exact: bool
    nccl_network: str | None


@record()
class Trace:
    """Start or stop keeping a timeline, and answer with Traced."""

    is_on: bool


@record()
class Span:
    """One bar of a rank's timeline."""

    name: str
    thread: str
    start: int  # in nanoseconds since 1970
    end: int
    facts: dict[str, int]


@record()
class Traced:
    rank: int
    spans: tuple[Span, ...]


@record()
class Prepare:
    """Read an adapter's slice in the background, and answer with Prepared."""

    adapter_id: int
    changes: bytes  # the adapter's Changes, packed


@record()
class Prepared:
    adapter_id: int
    error: str | None


@record()
class Commit:
    """Fill a column of the pointer tables with a prepared adapter, and answer with a second Prepared."""

    adapter_id: int
    slot: int


@record()
class Evict:
    """Drop an adapter, whether it was committed or only prepared."""

    adapter_id: int
    may_return: bool = False  # so a GPU's rank may keep its slice in host memory


@record()
class Sleep:
    """Free the KV, and at level 2 the weights too. At level 1, a GPU's weights move to the host. Answer with Done."""

    level: int


@record()
class Wake:
    """Get the weights back and allocate the KV, and answer with Done. This needs no peer, so it may fail alone."""


@record()
class WarmUp:
    """Record a GPU's steps again, together with the peers, and answer with Done."""


@record()
class Done:
    error: str | None = None


@record(kw_only=True)
class Sampling:
    """How the last stage chooses one sequence's tokens."""

    prompt_length: int
    seed: int = 0
    temperature: float = 0
    top_k: int = 0
    top_p: float = 1
    min_p: float = 0
    top_logprobs: int = 0
    follows_logprobs_mode: bool = False  # its log-probabilities are read, and are not those of a scoring or a beam
    logit_bias: dict[int, float] | None = None
    repetition_penalty: float = 1
    presence_penalty: float = 0
    frequency_penalty: float = 0
    min_tokens: int = 0
    stop_token_ids: tuple[int, ...] = ()  # they end the sequence, and are banned until there are min_tokens
    no_repeat_ngram_size: int = 0
    bad_words: tuple[tuple[int, ...], ...] = ()  # a word's last token is banned where the answer ends with the others
    allowed_tokens: bytes = b""  # a bit per token, as in a grammar's mask; empty allows all
    candidates: int = 0  # a beam's output also lists so many of its best continuations
    renormalises: bool = False  # the candidates' scores are log-probabilities among the edited logits

    @property
    def is_penalised(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty)

    @property
    def bans_runs(self) -> bool:
        """Whether the tokens that are banned depend on those just before."""
        return self.no_repeat_ngram_size > 0 or bool(self.bad_words)

    @property
    def needs_history(self) -> bool:
        return self.is_penalised or self.bans_runs

    @property
    def is_filtered(self) -> bool:
        return self.temperature > 0 and (self.top_k > 0 or self.top_p < 1 or self.min_p > 0)


@record()
class OpenRow:
    """Gives a row to a sequence, with its adapter's slot."""

    row: int
    slot: int
    sampling: Sampling
    history: Ints  # the tokens so far, where penalties and n-gram bans need them
    source: tuple[int, int] = (0, 0)  # with an encoder: the row whose blocks hold the source's KV, and its length
    state: int = 0  # with recurrent layers: the row's state, which counts as empty at position 0


@record(kw_only=True)
class Step:
    """Run one forward pass. It lists only what has changed since the step before.

    A segment that samples several outputs ends in a draft. The row's next segment starts where that draft went wrong.
    """

    opened: tuple[OpenRow, ...]
    copies: Ints  # [n, 2]: source block and target block, to be done in order
    new_blocks: Ints  # [n, 4]: block table, row, index in the row, block
    segments: Ints  # [n, 4]: row, first position, tokens, how many of the last of them give an output
    tokens: Ints
    targets: Ints  # per output: the token whose log-probability is wanted, or SAMPLE
    masks: dict[int, bytes] = field(default_factory=dict)  # by output: a bit per token, set where it is allowed
    # Whole sources for the encoder, as segments from position 0 with no outputs. Their rows follow the decoder's.
    sources: Ints = field(default_factory=lambda: np.zeros((0, 4), np.int32))
    source_tokens: Ints = field(default_factory=lambda: np.zeros(0, np.int32))
    state_copies: tuple[tuple[int, int], ...] = ()  # source state and target state, to be done first and in order
    state_saves: tuple[tuple[int, int, int], ...] = ()  # row, position, and the state that gets the row's after it


@record()
class Busy:
    """The time that a stage has spent on steps since it last said so, without its waits for the stage before."""

    stage: int
    seconds: float


@record(kw_only=True)
class Outputs:
    """The last stage's answer to a Step, per output. A log-probability is NaN where the logits were not finite."""

    tokens: Ints
    logprobs: NDArray[np.float32]
    top_logprobs: dict[int, dict[int, float]]  # for the outputs that asked
    # For beams, [n, 3]: the log-probability after penalties and bans, the model's own, and the token. Best first.
    candidates: dict[int, NDArray[np.float32]] = field(default_factory=dict)
