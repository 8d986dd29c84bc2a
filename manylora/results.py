"""What the engine hands back."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Output:
    """One answer. `token_ids` includes the token that stopped it; `text` leaves that token or stop string out."""

    index: int
    text: str
    token_ids: list[int]
    finish_reason: str | None  # "stop" or "length"; None only in a piece that is not the last
    logprobs: list[float] | None
    top_logprobs: list[dict[int, float]] | None
    score: float | None = None  # of a beam: its log-probability over its length to the power of length_penalty


@dataclass(frozen=True, kw_only=True)
class Piece(Output):
    """What one step added to answer `index` of prompt `prompt_index`. The pieces join to the unstreamed Output."""

    prompt_index: int
    adapter_version: str | None = None


@dataclass(frozen=True, kw_only=True)
class Result:
    prompt_token_ids: list[int]
    adapter: str | dict[str, float] | None
    outputs: list[Output]
    num_cached_tokens: int  # of the prompt, found in the prefix cache
    adapter_version: str | None = None  # a digest of its content


@dataclass(frozen=True, kw_only=True)
class RankInfo:
    rank: int
    stage: int
    tp_rank: int
    host: str
    pid: int
    layers: range
    backend: str
