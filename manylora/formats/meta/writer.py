"""Writes a model for Meta's own code, and for programs that read its files, such as pyllama."""

import math
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from manylora.errors import ManyLoraError, some
from manylora.formats.described import Described
from manylora.formats.merged import Merged
from manylora.formats.meta import reader
from manylora.model.families import parse_config
from manylora.model.spec import TensorKey
from manylora.protocol.fields import Fields
from manylora.storage.tensors import raw_bytes
from manylora.storage.writing import Progress, rounded, write_json


class MetaWriter:
    def __init__(self, merged: Merged, dtype: str, shards: int | None) -> None:
        self._merged = merged
        self._dtype = dtype
        self._shards = shards or 1
        self._params = _params(merged)
        spec = merged.spec
        counts = {"KV heads": spec.num_kv_heads, "MLP rows": spec.ffn_size, "tokens": spec.vocab_size}
        for what, count in counts.items():
            if count % self._shards:
                raise ManyLoraError(f"Meta's shards are equal, and {shards} of them cannot share {count} {what}")
        size = sum(math.prod(merged.shape(key)) for key in merged.keys) * getattr(torch, dtype).itemsize
        self.size = size + size // self._shards

    def write(self, folder: Path, progress: Progress) -> list[str]:
        """Writes the model and returns notes. torch.save needs whole tensors, so each is spilled and then mapped."""
        write_json(folder / reader.PARAMS_FILE, self._params)
        places = [folder / str(shard) for shard in range(self._shards)]
        for place in places:
            place.mkdir()
        shapes = {reader.tensor_name(key[:2]): self._spill(key, places, progress) for key in self._merged.keys}
        for shard, place in enumerate(places):
            state = {name: self._mapped(place / name, shape) for name, shape in shapes.items()}
            with (folder / f"consolidated.{shard:02}.pth").open("wb") as file:
                torch.save(state, file)
            del state
            shutil.rmtree(place)
        factor, context = self._params.get("rope_scaling_factor", 8), self._merged.spec.max_positions
        notes = [f"Meta's format has no context length; this model's is {context} (--context-length)."]
        if "rope_theta" not in self._params:
            notes.append(f"As in the source, {reader.NO_THETA_NOTE}")
        elif self._params["rope_theta"] == 1e4:
            notes.append("For LLaMA 1's or 2's code, such as pyllama, delete rope_theta from params.json.")
        if factor != 8:
            notes.append(f"Its rotary scaling factor is {factor:g}. Meta's own code ignores that, and uses 8.")
        return notes

    def _mapped(self, file: Path, shape: list[int]) -> Tensor:
        return torch.from_file(str(file), size=math.prod(shape), dtype=getattr(torch, self._dtype)).view(shape)

    def _spill(self, key: TensorKey, places: list[Path], progress: Progress) -> list[int]:
        """Writes each shard's part of a tensor to a scratch file, and returns the shape of one part."""
        merged, name, shape = self._merged, reader.tensor_name(key[:2]), list(self._merged.shape(key))
        axis = reader.shard_axis(key[1], splits_vocabulary=self._params.get("rope_theta") == reader.LLAMA_3_THETA)
        if axis is not None:
            shape[axis] //= len(places)

        def append(place: Path, values: Tensor) -> None:
            with (place / name).open("ab") as file:
                file.write(raw_bytes(rounded(values, self._dtype, name)))
            progress.advance(values.numel())

        if axis == 1:
            for band in merged.stream(key):
                for place, part in zip(places, band.chunk(len(places), 1), strict=True):
                    append(place, part)
            return shape
        for shard, place in enumerate(places):
            first = shard * shape[0] if axis == 0 else 0
            rows = range(first, first + shape[0])
            if key[1] in ("q", "k"):
                append(place, paired(merged.read(key, rows), merged.spec.head_size))
            else:
                for band in merged.stream(key, rows):
                    append(place, band)
        return shape


def paired(rows: Tensor, head_size: int) -> Tensor:
    """Reorders rows to Meta's rotary order, in which the two rows that rotate together are neighbours."""
    return torch.unflatten(rows, 0, (-1, 2, head_size // 2)).transpose(1, 2).flatten(0, 2)


def _params(merged: Merged) -> dict[str, Any]:
    """Builds params.json. Fields at their default are left out, since LLaMA 1's code refuses the later ones."""
    spec, config = merged.spec, Fields(merged.model.config or {}, "config.json")
    if spec.layers[0].rotary is None:
        raise ManyLoraError(f"Meta's format holds only a plain LLaMA, and this is a {spec.family} model; use --to hf")
    scaling = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    params: dict[str, Any] = {"dim": spec.hidden_size, "n_layers": spec.num_layers, "n_heads": spec.num_heads}
    params |= {"norm_eps": spec.norm_epsilon, "vocab_size": spec.vocab_size}
    params |= _ffn_fields(spec.hidden_size, spec.ffn_size)
    if spec.num_kv_heads != spec.num_heads:
        params["n_kv_heads"] = spec.num_kv_heads
    # Meta's newer code assumes 500,000, and its older code refuses the field. A source without it ran in the older.
    if reader.NO_THETA_NOTE not in merged.model.notes:
        params["rope_theta"] = float(scaling.get("rope_theta", config.get("rope_theta", 1e4)))
    if scaling.get("rope_type") == "llama3":
        params |= {"use_scaled_rope": True, "rope_scaling_factor": scaling.get("factor")}

    facts = Described("", context_length=spec.max_positions)
    as_read = reader.to_config(Fields(params, reader.PARAMS_FILE), spec.vocab_size, facts)
    held = parse_config(Fields(as_read, reader.PARAMS_FILE))
    windows = [layer.window if layer.window < spec.max_positions else 0 for layer in spec.layers]
    wanted = replace(spec.with_layers(window=windows), family="llama", tied_head=False)
    if different := held.differences(wanted):
        raise ManyLoraError(
            f"Meta's format holds only a plain LLaMA, and this {spec.family} model differs in {some(different)}; "
            "use --to hf"
        )
    return params


def _ffn_fields(hidden: int, ffn: int) -> dict[str, Any]:
    """Returns the fields from which Meta's code computes an MLP of size `ffn`, which params.json cannot state."""
    for multiple in (256, ffn):
        if reader.ffn_size(hidden, multiple, 1) == ffn:
            return {"multiple_of": multiple}
    return {"multiple_of": ffn, "ffn_dim_multiplier": (ffn + 0.5) / reader.ffn_size(hidden, 1, 1)}
