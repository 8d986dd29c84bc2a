"""One base model, many adapters in one batch."""

from importlib import import_module
from typing import TYPE_CHECKING

from manylora.errors import ManyLoraError, ManyLoraWarning
from manylora.params import SamplingParams
from manylora.protocol.processes import collector_paused
from manylora.results import Output, Piece, RankInfo, Result

__all__ = [
    "LLM",
    "AsyncLLM",
    "Described",
    "ManyLoraError",
    "ManyLoraWarning",
    "Output",
    "Piece",
    "RankInfo",
    "Result",
    "SamplingParams",
    "connect",
    "convert",
    "inspect",
    "merge",
]

if TYPE_CHECKING:
    from manylora.async_llm import AsyncLLM
    from manylora.client import connect
    from manylora.formats.described import Described
    from manylora.llm import LLM
    from manylora.tools import convert, inspect, merge
else:
    _MODULES = {
        "LLM": "llm",
        "AsyncLLM": "async_llm",
        "connect": "client",
        "Described": "formats.described",
        **dict.fromkeys(("inspect", "convert", "merge"), "tools"),
    }

    def __getattr__(name):  # on first use, since most of these bring in torch
        if name not in _MODULES:
            raise AttributeError(f"module 'manylora' has no attribute {name!r}")
        with collector_paused():
            return getattr(import_module(f"manylora.{_MODULES[name]}"), name)
