"""Finds where the base that an adapter's files describe differs from the model that it is applied to."""

import math
from contextlib import suppress
from typing import Any

from manylora.errors import ManyLoraError
from manylora.formats.canonical import Changes, Checkpoint
from manylora.formats.quantised.choice import without_quantisation
from manylora.formats.stored import Stored
from manylora.model.families import MULTIMODAL, parse_config, text_config
from manylora.protocol.fields import Fields


def _of_text_model(config: Fields) -> dict[str, Any]:
    """Returns the text model's fields, but for those that say how the base was stored during training."""
    is_known = str(config.get("model_type")) in MULTIMODAL
    text = text_config(config) if is_known else config.section("text_config")
    return without_quantisation(text if text.values else config)


def config_differences(own: Fields, model: Checkpoint, changes: Changes | None) -> list[str]:
    """Returns the fields of a model's config that make it compute otherwise than `model` with `changes`.

    Without `changes`, any difference that an adapter could account for is allowed.
    """
    base, values = _of_text_model(Fields(model.config or {}, "config.json")), _of_text_model(own)
    if "model_type" not in values:  # some overrides, or a trainer's own settings under this name
        values = {**base, **values} if base else {}
    if not values or values == base:
        return []
    spec = parse_config(fields := Fields(values, own.origin))
    allowed = {"family", "max_positions"}  # a request that is too long for the model is refused
    if changes is None or spec.vocab_size == changes.vocab_size:
        allowed.add("vocab_size")
    if changes is None or any(rows.module == "head" for rows in changes.rows):
        allowed.add("tied_head")
    found = spec.differences(model.spec) if spec.num_layers == model.spec.num_layers else ["layers"]
    if not (found := [name for name in found if name not in allowed]):
        return []
    # The config's own words are clearer than the spec's, but a difference may also come from a field that it lacks.
    return [key for key in values if base and key in fields.keys_read and values[key] != base.get(key)] or found


def has_other_rotary(stored: Stored, model: Checkpoint) -> bool:
    """Whether the base that the adapter's own config outlines, as NeMo's does, has other rotary frequencies."""
    with suppress(ManyLoraError):
        if stored.outline and (own := stored.outline().spec.layers[0].rotary) and (base := model.spec.layers[0].rotary):
            pairs = zip(own.frequencies, base.frequencies, strict=False)
            return not all(math.isclose(*pair, rel_tol=1e-4) for pair in pairs)
    return False
