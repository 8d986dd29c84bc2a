"""What the front end and the core say to each other. The messages hold tokens and ids, never text to be processed."""

from dataclasses import field
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from manylora.protocol.commands import Ints, Sampling
from manylora.protocol.wire import record

BASE = 0  # as an adapter's id: the base model

# A sequence under a grammar, its parent, and some tokens: its text is now the parent's former text and those tokens.
Move = tuple[int, int, tuple[int, ...]]

# From the front end to the core


@record(kw_only=True)
class CoreConfig:
    """The first message. It holds for the engine's whole life, through every restart of the ranks."""

    num_ranks: int
    num_stages: int
    max_rows: int
    max_step_tokens: int
    num_blocks: int
    max_idle_blocks: int
    adapter_bytes: int
    step_timeout: float
    is_asynchronous: bool  # a rank can queue a step while the one before still runs
    max_adapters: int | None = None  # the slots in the ranks' tables, where those cannot grow
    windows: tuple[int, ...] = (0,)  # of each of a sequence's block tables, in tokens; 0 for the whole context
    num_states: int = 0  # of recurrent layers; more than max_rows in a model that has any
    max_idle_states: int = 0
    max_draft_tokens: int = 0  # for one row in one step; 0 turns speculation off
    match_lengths: tuple[int, int] = (1, 16)  # the fewest and the most tokens that a drafter compares


@record()
class Attach:
    """New ranks are ready, and hold no KV and no adapters."""

    restarts: int  # so far, which tells one group of ranks from the next
    token: str | None = None  # with which they have connected to the core. Without one, their sockets follow


@record()
class Detach:
    """The ranks have failed, and all that they held is lost."""

    cause: str


@record()
class AddAdapter:
    """Makes one version of an adapter known, so that requests can name it by id."""

    id: int
    name: str  # for error messages
    size: int  # bytes, on the rank that holds most of it
    changes: bytes  # packed for the ranks; the core only passes it on
    vocab_size: int = 0  # versions share their drafts only if this is the same


@record()
class RetireAdapter:
    """The core may forget this version once the requests that use it have ended."""

    id: int


@record()
class PinAdapter:
    """Once it has been loaded, this version is not evicted to make room."""

    id: int


@record(kw_only=True)
class Owner:
    """Whose request it is, for sharing the engine."""

    tenant: str = ""
    weight: float = 1  # the tenant's, from now on
    call: int = 0  # the same for one caller's requests
    priority: int = 0  # among the tenant's requests; the lowest goes first
    salt: bytes = b""  # requests share cached prefixes only if they share this


@record(kw_only=True)
class BeamOptions:
    width: int
    num_answers: int
    length_penalty: float
    early_stopping: bool | Literal["never"]
    has_stop_strings: bool


def candidates_per_beam(width: int, num_stop_tokens: int, *, has_stop_strings: bool) -> int:
    """How many of its best continuations a beam must list, so that the search misses none that could go on."""
    return width * max(2, 1 + num_stop_tokens) if has_stop_strings else width + num_stop_tokens


@record(kw_only=True)
class Generate:
    """Continue `tokens`: by sampling one answer for each seed, or by beam search."""

    id: int
    adapter: int
    tokens: Ints
    source: Ints  # for the encoder
    max_length: int  # of the tokens and an answer together
    sampling: Sampling
    seeds: tuple[int, ...]
    forced: dict[int, int]  # tokens by position
    mask: bytes | None  # with a grammar: the tokens that an answer may begin with
    beams: BeamOptions | None
    owner: Owner = Owner()
    # Where another replica has done part of the work: the tokens of the answers that go on, and those that have ended.
    begun: dict[int, Ints] = field(default_factory=dict)
    ended: tuple[int, ...] = ()


@record(kw_only=True)
class Score:
    """Report the log-probability of each of `tokens` after the first."""

    id: int
    adapter: int
    tokens: Ints
    source: Ints
    top_logprobs: int
    owner: Owner = Owner()
    num_scored: int = 0  # by another replica


@record()
class Preload:
    """Bring an adapter to the ranks."""

    id: int
    adapter: int
    owner: Owner = Owner()


@record()
class SetSleep:
    """Once all requests have ended, put the ranks to sleep at this level; or with 0, wake them.

    A request that arrives while the ranks sleep waits until they have woken.
    """

    id: int
    level: int


Work = Generate | Score | Preload | SetSleep


@record()
class Submit:
    """Requests that arrive together, and so can share their first step. Each is answered by one Finished."""

    requests: tuple[Work, ...]


@record()
class Cancel:
    requests: tuple[int, ...]


@record()
class StopAnswer:
    """Ends one answer, whose text has met a stop string."""

    request: int
    answer: int


@record()
class Draft:
    """A guess at a sequence's next tokens. A step checks them all at once."""

    tokens: tuple[int, ...]
    limit: int = 0  # a grammar may make it this long, with the tokens that it forces
    masks: tuple[bytes, ...] = ()  # with a grammar: what may follow each of the tokens


@record()
class Masks:
    """The reply to a NeedMasks: by sequence, a bit for each token, set where the grammar allows it next."""

    request: int
    masks: dict[int, bytes]
    drafts: dict[int, Draft] = field(default_factory=dict)  # as far as the grammar allows them


@record()
class StopsFound:
    """The reply to a CheckStops: for each answer, whether its last token completes a stop string."""

    request: int
    found: tuple[bool, ...]


# From the core to the front end


@record(kw_only=True)
class StepOutputs:
    """The tokens of one step. The four arrays have an entry per token, and an answer may have several."""

    requests: NDArray[np.int64]
    answers: Ints  # the index of the answer within its request
    tokens: Ints
    logprobs: NDArray[np.float32]  # NaN where no token had a finite score, which ends that answer
    top_logprobs: dict[int, dict[int, float]]  # by entry, for the requests that asked


@record()
class NeedMasks:
    """Sequences under a grammar have new tokens, and wait for their next masks."""

    request: int
    moves: tuple[Move, ...]
    drafts: dict[int, Draft] = field(default_factory=dict)  # by sequence


@record()
class CheckStops:
    """A beam search asks which of these answers end in a stop string."""

    request: int
    answers: tuple[tuple[int, ...], ...]


@record()
class Beam:
    score: float
    tokens: tuple[int, ...]
    logprobs: tuple[float, ...]
    top_logprobs: tuple[dict[int, float], ...]


@record()
class Finished:
    """A request's last message, whether it succeeded, failed or was cancelled."""

    request: int
    error: str | None = None
    num_cached_tokens: int = 0
    beams: tuple[Beam, ...] = ()  # a beam search's answers, best first


@record()
class AdapterState:
    id: int
    state: Literal["resident", "evicted", "failed"]


@record()
class Stalled:
    """The ranks owe a reply that is overdue. The core sends them nothing more."""

    restarts: int  # as in the Attach of these ranks
    what: str


@record()
class RestartsExplained:
    """A step has succeeded since a request or an adapter was failed for causing this many restarts."""

    count: int


@record(kw_only=True)
class Stats:
    """What a monitor may read. Restarts, preemptions, hits, loads, evictions and busy time are totals.

    An engine's numbers are sums over its replicas.
    """

    state: Literal["ready", "sleeping", "recovering", "stopped"]
    replicas: int = 1
    replicas_ready: int = 0
    restarts: int = 0
    waiting: int = 0  # requests
    running: int = 0
    preemptions: int = 0
    kv_blocks: int
    kv_blocks_used: int = 0
    adapter_bytes: int  # the budget on a rank
    adapter_bytes_used: int = 0
    adapter_hits: int = 0
    adapter_loads: int = 0
    adapter_evictions: int = 0
    adapter_limited_steps: int = 0  # a total: steps with rows to spare, while requests waited for room for adapters
    drafted_tokens: int = 0  # a total of those that steps have checked
    accepted_tokens: int = 0
    busy_seconds: tuple[float, ...]  # by stage
