"""The results that the public API returns."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Output:
    """One answer. `token_ids` includes a final stop token. `text` leaves out that token, or the stop string."""

    index: int
    text: str
    token_ids: list[int]
    finish_reason: str | None  # "stop", "length" or "tool_calls"; None only in a piece that is not the last
    logprobs: list[float] | None
    top_logprobs: list[dict[int, float]] | None
    score: float | None = None  # for a beam: its log-probability / its length ** length_penalty
    reasoning: str | None = None  # with a reasoning parser: the thinking, which `text` then leaves out
    tool_calls: list[dict[str, Any]] | None = None  # in OpenAI's shape; `text` leaves them out


@dataclass(frozen=True, kw_only=True)
class Piece(Output):
    """What one step added to answer `index` of prompt `prompt_index`. Joined, the pieces give the whole Output."""

    prompt_index: int
    adapter_version: str | None = None


@dataclass(frozen=True, kw_only=True)
class Result:
    """The answers to one prompt."""

    prompt_token_ids: list[int]
    adapter: str | dict[str, float] | None
    outputs: list[Output]
    num_cached_tokens: int  # the prompt's tokens that the prefix cache already held
    adapter_version: str | None = None  # a digest of the adapter's contents
    # If asked for, by token: its own log-probability and the top alternatives', by token id. The first is None.
    prompt_logprobs: list[dict[int, float] | None] | None = None


@dataclass(frozen=True, kw_only=True)
class RankInfo:
    rank: int  # within its replica
    stage: int
    tp_rank: int
    host: str
    pid: int
    layers: range
    backend: str
    replica: int = 0
