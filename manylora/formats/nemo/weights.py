"""Opens NeMo's weights from pickles, zarr or torch_dist, as a list of TP shards for each layer and name."""

import itertools
import re
from dataclasses import dataclass
from pathlib import Path

from manylora.errors import ManyLoraError, show, some
from manylora.formats.nemo.chunks import Chunk, Chunked, open_torch_dist, open_zarr
from manylora.model.families.family import MAX_EXPERTS, MAX_LAYERS
from manylora.protocol.fields import Fields
from manylora.storage.archives import Member
from manylora.storage.containers import open_pickle
from manylora.storage.files import parse_json
from manylora.storage.tensors import LazyTensor

_RANK_FILE = re.compile(r"((?:mp|tp)_rank_(?P<tp>\d{2,3})(_pp_rank_(?P<pp>\d{3}))?/)?model_weights\.ckpt")
_KEY = re.compile(
    r"(model_?(?P<chunk>\d{1,3})\.)?((model|module|language_model)\.)*"
    r"((?P<stack>decoder|encoder)\.(?P<layers>layers\.((?P<layer>\d{1,9})\.)?)?)?(?P<name>.*)",
    re.DOTALL,
)
_STACKED_EXPERTS = ".experts.experts."
_NOT_WEIGHTS = re.compile(r"optimizer\.|.*(_extra_state|rotary_pos_emb\.inv_freq)")

Shards = dict[tuple[int | None, str], list[LazyTensor]]  # by global layer and the rest of the name


@dataclass(frozen=True)
class Weights:
    shards: Shards
    assumed_layers: int | None = None  # the layer count that was assumed to number the stages, if the config has none


def open_weights(path: Path, members: dict[str, Member], config: Fields) -> Weights:
    top = "model_weights/"
    if not (inner := {name.removeprefix(top): member for name, member in members.items() if name.startswith(top)}):
        return _open_ranks(path, members, config)
    storage = "torch_dist" if ".metadata" in inner else "zarr"
    if described := inner.get("metadata.json"):
        fields = parse_json(described.read(), described.label)
        storage = fields.choice("sharded_backend", storage, ("zarr", "torch_dist"))
    opened = (open_zarr if storage == "zarr" else open_torch_dist)(f"{path}/{top}", inner, _NOT_WEIGHTS)
    return Weights({key: [tensor] for each in opened for key, tensor in _unstacked(each).items()})


def _open_ranks(path: Path, members: dict[str, Member], config: Fields) -> Weights:
    files = {
        (int(found["pp"] or 0), int(found["tp"] or 0)): member
        for name, member in members.items()
        if (found := _RANK_FILE.fullmatch(name))
    }
    if not files:
        raise ManyLoraError(f"{path} holds neither model_weights.ckpt nor a model_weights folder: {some(members, 4)}")
    pp, tp = (max(numbers) + 1 for numbers in zip(*files, strict=True))
    if any(name.startswith("tp_rank_") for name in members):
        pp = max(pp, config.integer("pipeline_model_parallel_size", 1, high=MAX_LAYERS))
    if missing := [rank for rank in itertools.product(range(pp), range(tp)) if rank not in files]:
        raise ManyLoraError(f"{path} lacks the weights of these (PP rank, TP rank): {some(missing)}")
    found_keys = [
        (rank, key, tensor)
        for rank, member in sorted(files.items())
        for name, tensor in open_pickle(member).items()
        if not _NOT_WEIGHTS.match(name) and (key := _KEY.fullmatch(name))
    ]
    # Each stage numbers its layers from 0, and so does each chunk of a virtual pipeline.
    runs = pp * (1 + max((int(key["chunk"] or 0) for _, key, _ in found_keys), default=0))
    longest = 1 + max((int(key["layer"] or 0) for _, key, _ in found_keys), default=0)
    layers = config.integer("num_layers", longest * runs)
    is_numbered_locally = runs > 1 and longest <= layers // runs
    if is_numbered_locally and layers % runs:
        raise config.refuse("num_layers", f"the weights are in {runs} stages, which cannot be equal")
    shards: Shards = {}
    for (stage, _), key, tensor in found_keys:
        first = (int(key["chunk"] or 0) * pp + stage) * (layers // runs) if is_numbered_locally else 0
        shards.setdefault((first + int(key["layer"]) if key["layer"] else None, key["name"]), []).append(tensor)
    for (layer, _), parts in shards.items():
        if len(parts) != tp and (layer is not None or len(parts) % tp):
            raise ManyLoraError(f"{parts[0].label} has {len(parts)} shards; expected one for each of {tp} TP ranks")
        del parts[tp:]  # a tied embedding is at both ends of the pipeline
    return Weights(shards, layers if runs > 1 and config.get("num_layers") is None else None)


def _unstacked(tensor: Chunked) -> dict[tuple[int | None, str], LazyTensor]:
    """Splits a tensor by layer and expert. Distributed checkpoints stack those along the first axes."""
    key = _KEY.fullmatch(tensor.name)
    assert key is not None
    by_layer, by_expert = bool(key["layers"] and not key["layer"]), _STACKED_EXPERTS in key["name"]
    limits = ([MAX_LAYERS] if by_layer else []) + ([MAX_EXPERTS] if by_expert else [])
    depth = len(limits)
    if len(tensor.shape) - depth not in (1, 2) or any(map(int.__gt__, tensor.shape, limits)):
        raise ManyLoraError(f"{tensor.origin}: {show(tensor.name)} has shape {show(tensor.shape)}, unlike any weight")
    by_index: dict[tuple[int, ...], list[Chunk]] = {}
    for chunk in tensor.chunks:
        for within in itertools.product(*map(range, chunk.values.shape[:depth])):
            values = chunk.values
            for position in within:
                values = values.item(position)
            index = tuple(map(int.__add__, chunk.offsets, within))
            by_index.setdefault(index, []).append(Chunk(chunk.offsets[depth:], values))
    return {
        (
            index[0] if by_layer else int(key["layer"]) if key["layer"] else None,
            key["name"].replace(_STACKED_EXPERTS, f".experts.local_experts.{index[-1]}.") if by_expert else key["name"],
        ): _assembled(chunks, tensor.shape[depth:])
        for index, chunks in by_index.items()
    }


def _assembled(chunks: list[Chunk], shape: tuple[int, ...], axis: int = 0) -> LazyTensor:
    if axis == len(shape):
        return chunks[0].values
    parts, end = [], 0
    for start, group in itertools.groupby(sorted(chunks, key=lambda c: c.offsets), lambda c: c.offsets[axis]):
        parts.append(_assembled(list(group), shape, axis + 1))
        end = end + parts[-1].shape[axis] if start == end else -1
    if end != shape[axis]:
        raise ManyLoraError(f"{chunks[0].values.label} has chunks that do not fill its shape, {list(shape)}")
    return LazyTensor.joining(parts, axis)


def join_halves(shards: list[LazyTensor]) -> tuple[LazyTensor, LazyTensor]:
    """Returns the gate and "up" of a gated MLP. Each TP shard holds its slice of the gate, then its slice of "up"."""
    if any(not shard.shape or shard.shape[0] % 2 for shard in shards):
        raise ManyLoraError(f"{shards[0].label} has shape {list(shards[0].shape)}; expected two equal halves")
    gates, ups = zip(*(shard.unfuse([shard.shape[0] // 2] * 2, 1) for shard in shards), strict=True)
    return LazyTensor.joining(gates, 0), LazyTensor.joining(ups, 0)
