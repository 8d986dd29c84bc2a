"""The parts of a checkpoint that text never reaches: a vision tower, its projector, and Qwen's draft layers (MTP)."""

import re
from collections.abc import Iterable

from manylora.formats.sites import unwrapped
from manylora.model.families import MULTIMODAL
from manylora.model.spec import ModelSpec
from manylora.protocol.fields import Fields
from manylora.storage.tensors import LazyTensor

VISION, DRAFT = "vision tower", "layers for multi-token prediction"
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
_PARTS = {"vision_tower": VISION, "multi_modal_projector": VISION, "visual": VISION, "mtp": DRAFT}

Unserved = dict[str, list[LazyTensor]]  # by VISION or DRAFT


def split_off(config: Fields, spec: ModelSpec, stored: Iterable[LazyTensor]) -> tuple[list[LazyTensor], Unserved]:
    """Returns the text model's tensors, and the others. Qwen's text-only classes also pass over these parts."""
    parts = _PARTS if config.get("model_type") in MULTIMODAL or spec.delta_net else {}
    text: list[LazyTensor] = []
    others: Unserved = {}
    for tensor in stored:
        part = parts.get(unwrapped(tensor.name).partition(".")[0])
        (others.setdefault(part, []) if part else text).append(tensor)
    return text, others


def published_name(name: str, model_type: str) -> str:
    """Returns the name that a text model's tensor has in the published checkpoints of this class."""
    if model_type not in MULTIMODAL:
        return name
    if model_type.startswith("qwen"):
        return re.sub(r"^model\.", "model.language_model.", name)
    return f"language_model.{name}"
