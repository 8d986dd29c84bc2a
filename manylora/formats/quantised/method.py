"""What every method of quantisation provides, and the tensors of one module as a method sees them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path

import regex
import torch

from manylora.errors import ManyLoraError, show
from manylora.formats.canonical import Rescaling
from manylora.formats.sites import Site
from manylora.model.weight_format import ROUTERS, WeightFormat
from manylora.protocol.fields import Fields, integer
from manylora.storage.packed import Packed, PackedNumbers, ScaleGrid
from manylora.storage.tensors import FLOAT_TYPES, LazyTensor

FLOATS = FLOAT_TYPES[1:]
FP8 = "float8_e4m3fn"
# Safetensors' names, and torch's. An exponent of a scale is read as a plain byte.
_TYPES = {"I8": "int8", "U8": "uint8", "I32": "int32", "I64": "int64", "F8_E4M3": FP8}
_TYPES |= {"F8_E8M0": "uint8", "float8_e8m0fnu": "uint8"}
_PATTERN_SECONDS = 1

Tile = tuple[int, int]  # the rows and the columns that share a scale


@dataclass(frozen=True)
class Form:
    """How a matrix is quantised, as far as a config tells."""

    format: WeightFormat
    group_size: int | None = None  # None if a row is one group
    is_shuffled: bool = False


def with_known_type(tensor: LazyTensor) -> LazyTensor:
    """Returns the tensor with torch's name for its type."""
    return replace(tensor, dtype=_TYPES[tensor.dtype]) if tensor.dtype in _TYPES else tensor


class ModuleTensors:
    """The stored tensors of one linear. Taking one removes it from `found`, so that those left over can be named."""

    def __init__(self, folder: Path, found: dict[str, LazyTensor], path: str, site: Site, *, is_conv1d: bool) -> None:
        self._folder = folder
        self._found = found
        self._path = path
        self.site = site
        self.is_conv1d = is_conv1d
        self.rows, self.columns = site.shape

    def get(self, name: str) -> LazyTensor | None:
        tensor = self._found.get(f"{self._path}.{name}")
        return tensor and with_known_type(tensor)

    def drop(self, *names: str) -> None:
        for name in names:
            self._found.pop(f"{self._path}.{name}", None)

    def is_plain(self, *companions: str) -> bool:
        """Whether the module has no weight in a quantised type, and none of these other tensors."""
        weight = self.get("weight")
        return (not weight or weight.dtype in FLOAT_TYPES) and not any(map(self.get, companions))

    def peek(self, name: str) -> LazyTensor:
        if not (tensor := self.get(name)):
            missing = show(f"{self.site.path}.{name}")
            raise ManyLoraError(f"{self._folder}: the weights lack {missing}, which that quantised module needs")
        return tensor

    def take(self, name: str, types: Collection[str], shape: tuple[int, ...] | None, why: str = "") -> LazyTensor:
        """Returns a tensor of one of `types`. `why` says what its shape follows from, beside the model's sizes."""
        tensor = self.peek(name)
        if tensor.dtype not in types:
            raise ManyLoraError(f"{tensor.label} has type {tensor.dtype}; expected {' or '.join(types)}")
        if shape is not None and tensor.shape != shape:
            raise self._misshapen(tensor, shape, why)
        self.drop(name)
        return tensor

    def take_number(self, name: str) -> float:
        """Returns a scale that holds for the whole module."""
        tensor = self.take(name, FLOATS, None)
        if math.prod(tensor.shape) != 1:
            raise self._misshapen(tensor, (1,), "")
        return largest_scale(tensor)

    def grid_shape(self, tile: Tile) -> tuple[int, int]:
        return -(-self.rows // tile[0]), -(-self.columns // tile[1])

    def fits(self, tensor: LazyTensor, tile: Tile) -> bool:
        """Whether the tensor has a value for each tile. Writers differ in the axes of length 1 that they keep."""
        return [size for size in tensor.shape if size != 1] == [size for size in self.grid_shape(tile) if size != 1]

    def take_grid(self, name: str, types: Collection[str], tile: Tile) -> LazyTensor:
        """Returns a matrix with a value for each tile."""
        tensor, shape = self.take(name, types, None), self.grid_shape(tile)
        if not self.fits(tensor, tile):
            raise self._misshapen(tensor, shape, f"a scale for each {tile[0]} by {tile[1]}")
        strides = iter(stride for size, stride in zip(tensor.shape, tensor.strides, strict=True) if size != 1)
        return replace(tensor, shape=shape, strides=tuple(1 if size == 1 else next(strides) for size in shape))

    def take_group_index(self, name: str, group_size: int) -> LazyTensor | None:
        """Returns each column's group; or None if the module has no such tensor, or its groups are in order."""
        if not self.get(name):
            return None
        index = self.take(name, ["int32", "int64"], (self.columns,))
        if (groups := index.read()).equal(torch.arange(self.columns, dtype=groups.dtype) // group_size):
            return None
        (low, high), count = map(int, groups.aminmax()), -(-self.columns // group_size)
        if low < 0 or high >= count:
            raise ManyLoraError(f"{index.label} names groups from {low} to {high}, but there are {count} scales a row")
        return index

    def _misshapen(self, tensor: LazyTensor, shape: tuple[int, ...], why: str) -> ManyLoraError:
        return ManyLoraError(
            f"{tensor.label} has shape {list(tensor.shape)}, but config.json calls for {list(shape)}: "
            f"the matrix is {self.rows} by {self.columns}{f', with {why}' if why else ''}"
        )

    def packed(
        self,
        format: WeightFormat,
        codes: PackedNumbers,
        scales: ScaleGrid,
        group_size: int,
        zeros: PackedNumbers | None = None,
        group_index: LazyTensor | None = None,
    ) -> Packed:
        return Packed(
            path=codes.words.source.path,
            shape=(self.rows, self.columns),
            format=format,
            codes=codes,
            scales=scales,
            group_size=group_size,
            zeros=zeros,
            group_index=group_index,
        )


class Method(ABC):
    """One `quant_method`. Making it checks the settings, and refuses by name those that would not be applied."""

    name: str
    rescaling: Rescaling | None = None
    has_fp8_cache = True  # whether any KV scales in the checkpoint are meant for FP8
    # For experts that are stored as stacks: what follows a stack's name, and what `read` calls one expert's part of it.
    stacked: tuple[tuple[str, str], ...] = ()
    block_height = 1  # the rows of a stack that share a scale

    def __init__(self, settings: Fields) -> None:
        self.settings = settings

    @abstractmethod
    def read(self, module: ModuleTensors) -> Packed | None:
        """Takes a module's tensors. Returns None if they show that it is not quantised, whatever the config says."""

    @abstractmethod
    def form(self, site: Site, dtype: str) -> Form | None:
        """Predicts a linear's form from the config alone. `dtype` is the model's."""

    def skips(self, site: Site, *keys: str) -> bool:
        """Whether a linear is left as it is by default, or by the lists of modules under these keys."""
        return site.layer is None or site.name in ROUTERS or any(lists(self.settings, key, site) for key in keys)

    def refuse_if_set(self, reason: str, *keys: str) -> None:
        for key in keys:
            if self.settings.get(key):
                raise self.settings.refuse(key, reason)


def lists(settings: Fields, key: str, site: Site) -> bool:
    """Whether a list names a module in any tool's way: by a part of its path, a glob, or a pattern after "re:"."""
    # A multimodal model has the same module under one of two longer paths.
    paths = (site.path, f"language_model.{site.path}", site.path.replace("model.", "model.language_model.", 1))
    try:
        return any(
            regex.match(entry[3:], path, timeout=_PATTERN_SECONDS)
            if entry.startswith("re:")
            else f".{entry}." in f".{path}." or fnmatchcase(path, entry)
            for entry in map(str, settings.listed(key))
            for path in paths
        )
    except (regex.error, TimeoutError, RecursionError) as error:
        raise settings.refuse(key, f"not a usable regular expression ({error})") from None


def tile_in(settings: Fields, key: str) -> Tile:
    if len(sizes := settings.listed(key)) != 2:
        raise settings.refuse(key, "expected the rows and the columns of a block")
    return integer(settings.label(key), sizes[0]), integer(settings.label(key), sizes[1])


def bits_in(settings: Fields, key: str, default: int | None, allowed: Collection[int] = (4, 8)) -> int:
    if (bits := settings.get(key, default)) not in tuple(allowed):
        raise settings.refuse(key, f"manylora reads this method's weights in {' or '.join(map(str, allowed))} bits")
    return int(bits)


def integers(bits: int, scale_type: str, *, has_zeros: bool = False) -> WeightFormat:
    return WeightFormat("int4" if bits == 4 else "int8", scale_type, has_zeros)


def signed_bytes(tensor: LazyTensor) -> PackedNumbers:
    """Returns int8 values as codes whose zero is 128."""
    return PackedNumbers(replace(tensor, dtype="uint8"), add=128)


def all_values(tensor: LazyTensor) -> torch.Tensor:
    """Reads a small tensor of any shape as a vector."""
    if len(tensor.shape) in (1, 2):
        return tensor.read().flatten()
    return LazyTensor.at(tensor.name, tensor.source, tensor.dtype, tensor.offset, (math.prod(tensor.shape),)).read()


def largest_scale(tensor: LazyTensor) -> float:
    values = all_values(tensor).float()
    if not len(values) or not (values.isfinite() & (values > 0)).all():
        raise ManyLoraError(f"{tensor.label} is {show(values.tolist())}; expected a finite scale above 0")
    return float(values.max())
