"""One base model, many adapters in one batch."""

from typing import TYPE_CHECKING

from manylora.errors import ManyLoraError, ManyLoraWarning
from manylora.params import SamplingParams
from manylora.results import Output, Piece, RankInfo, Result

__all__ = ["LLM", "ManyLoraError", "ManyLoraWarning", "Output", "Piece", "RankInfo", "Result", "SamplingParams"]

if TYPE_CHECKING:
    from manylora.llm import LLM
else:

    def __getattr__(name):
        if name != "LLM":
            raise AttributeError(f"module 'manylora' has no attribute {name!r}")
        from manylora.llm import LLM  # on first use, since it brings in torch

        return LLM
