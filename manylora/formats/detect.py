"""Opens a model or an adapter, whatever its format."""

from manylora.formats.hf import open_model
from manylora.formats.peft import open_adapter

__all__ = ["open_adapter", "open_model"]
