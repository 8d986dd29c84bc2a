"""compressed-tensors, which llm-compressor writes: FP8, NVFP4, and integers in bytes or packed into words."""

from dataclasses import replace

from manylora.errors import ManyLoraError
from manylora.formats.canonical import Rescaling
from manylora.formats.quantised import nvfp4
from manylora.formats.quantised.fp8 import read_fp8
from manylora.formats.quantised.method import (
    FLOATS,
    FP8,
    Form,
    Method,
    ModuleTensors,
    Tile,
    all_values,
    bits_in,
    integers,
    lists,
    signed_bytes,
    tile_in,
)
from manylora.formats.sites import Site
from manylora.model.weight_format import Codes, WeightFormat
from manylora.protocol.fields import Fields
from manylora.storage.packed import Packed, PackedNumbers, ScaleGrid

_FORMATS = (
    *("dense", "float-quantized", "int-quantized", "naive-quantized", "pack-quantized", "nvfp4-pack-quantized"),
    "mixed-precision",
)
_STRATEGIES = ("tensor", "channel", "group", "tensor_group", "block")
_CODES: dict[tuple[str, int], Codes] = {
    ("int", 4): "int4",
    ("int", 8): "int8",
    ("float", 4): "table4",
    ("float", 8): "fp8",
}


class _Scheme:
    """How one of the config's groups quantises weights."""

    def __init__(self, group: Fields) -> None:
        self.group, weights = group, group.section("weights")
        group.choice("format", "dense", _FORMATS)
        self.bits = bits_in(weights, "num_bits", 8)
        self.codes = _CODES[weights.choice("type", "int", ["int", "float"]), self.bits]
        self.is_symmetric = weights.flag("symmetric", True)
        if not self.is_symmetric and not self.codes.startswith("int"):
            raise weights.refuse("symmetric", "manylora reads zero points only for integers")
        self.is_shuffled = weights.get("actorder") in (True, "group", "dynamic")
        size = weights.integer("group_size", 0, low=-1)
        strategy = weights.choice("strategy", "group" if size > 0 else "channel" if size else "tensor", _STRATEGIES)
        self._height: int | None = None if strategy == "tensor" else 1
        self.width = weights.integer("group_size") if strategy.endswith("group") else None
        if strategy == "block":
            self._height, self.width = tile_in(weights, "block_structure")

    def tile(self, module: ModuleTensors) -> Tile:
        return self._height or module.rows, self.width or module.columns


class CompressedTensors(Method):
    name = "compressed-tensors"
    rescaling = Rescaling("it has no recipe.yaml that rules out SmoothQuant and AWQ", is_certain=False)

    def __init__(self, settings: Fields) -> None:
        super().__init__(settings)
        self.refuse_if_set("manylora does not apply rotations of weights and activations", "transform_config")
        self.refuse_if_set("manylora does not read sparse weights", "moe_sparsity_config")
        if settings.section("sparsity_config").get("format", "dense") != "dense":
            raise settings.section("sparsity_config").refuse("format", "manylora does not read sparse weights")
        settings.choice("format", "dense", _FORMATS)
        groups = settings.section("config_groups")
        self._schemes = [_Scheme(group) for group in map(groups.section, groups.values) if group.get("weights")]
        cache = settings.section("kv_cache_scheme")
        self.has_fp8_cache = (cache.get("type"), cache.get("num_bits")) == ("float", 8)

    def _by_precedence(self, site: Site) -> list[_Scheme]:
        """Returns the schemes that name the module, then those for any linear, and then the rest."""
        return sorted(
            self._schemes,
            key=lambda each: (not lists(each.group, "targets", site), "Linear" not in each.group.listed("targets")),
        )

    def read(self, module: ModuleTensors) -> Packed | None:
        if module.is_plain("weight_packed", "weight_scale"):
            return None
        scheme = self._scheme_of(module)
        tile = scheme.tile(module)
        if scheme.codes.startswith("int"):
            return _read_integers(module, scheme)
        if module.get("weight_zero_point"):  # old releases saved it for symmetric schemes too
            zeros = module.take("weight_zero_point", [*FLOATS, FP8, "int8"], None)
            if all_values(zeros).float().any():
                raise ManyLoraError(f"{zeros.label} is not 0, but manylora reads zero points only for integers")
        if scheme.codes == "fp8":
            return read_fp8(module, "weight_scale", tile)
        return nvfp4.read_nvfp4(module, "weight_packed", tile[1], 1 / module.take_number("weight_global_scale"))

    def _scheme_of(self, module: ModuleTensors) -> _Scheme:
        """Returns the scheme that the module's tensors fit; or else the nearest, whose reader will name the misfit."""
        codes = module.get("weight_packed") or module.peek("weight")
        if module.is_conv1d:
            raise ManyLoraError(f"{codes.label} is a Conv1D, which compressed-tensors groups along the wrong axis")
        kinds = {FP8: ["fp8"], "uint8": ["table4"], "int8": ["int8", "int4"], "int32": ["int8", "int4"]}
        if not (own := [each for each in self._by_precedence(module.site) if each.codes in kinds.get(codes.dtype, ())]):
            raise ManyLoraError(f"{codes.label} has type {codes.dtype}, which none of the config_groups is stored in")
        scales = module.peek("weight_scale")

        def misfits(scheme: _Scheme) -> tuple[bool, bool]:
            has_width = codes.dtype != "int32" or codes.shape[1:] == (_words(module.columns, scheme.bits),)
            return not has_width, not module.fits(scales, scheme.tile(module))

        return min(own, key=misfits)

    def form(self, site: Site, dtype: str) -> Form | None:
        scheme = next(iter(self._by_precedence(site)), None)
        if not scheme or site.name == "router" or lists(self.settings, "ignore", site):
            return None
        if not lists(scheme.group, "targets", site) and "Linear" not in scheme.group.listed("targets"):
            return None
        format = WeightFormat(scheme.codes, dtype, not scheme.is_symmetric)
        return Form(nvfp4.format_of(site) if scheme.codes == "table4" else format, scheme.width, scheme.is_shuffled)


def _words(count: int, bits: int) -> int:
    return -(-count * bits // 32)


def _read_integers(module: ModuleTensors, scheme: _Scheme) -> Packed:
    tile, bits = scheme.tile(module), scheme.bits
    if module.get("weight_packed"):  # its numbers are already offset by half their range
        words = module.take("weight_packed", ["int32"], (module.rows, _words(module.columns, bits)), f"{bits} bits")
        codes = PackedNumbers(words, bits)
        if module.get("weight_shape"):
            shape = module.take("weight_shape", ["int64", "int32"], (2,))
            if (stated := shape.read().tolist()) != list(module.site.shape):
                raise ManyLoraError(f"{shape.label} is {stated}, but config.json calls for {list(module.site.shape)}")
    else:  # a byte each, even for 4 bits
        codes, bits = signed_bytes(module.take("weight", ["int8"], module.site.shape)), 8
    scales = module.take_grid("weight_scale", FLOATS, tile)
    zeros = _read_zeros(module, tile, bits) if module.get("weight_zero_point") or not scheme.is_symmetric else None
    if scheme.is_shuffled:
        module.peek("weight_g_idx")
    index = module.take_group_index("weight_g_idx", tile[1])
    format = integers(bits, scales.dtype, has_zeros=not scheme.is_symmetric)
    return module.packed(format, codes, ScaleGrid(scales, tile[0]), tile[1], zeros, index)


def _read_zeros(module: ModuleTensors, tile: Tile, bits: int) -> PackedNumbers:
    name, (height, groups) = "weight_zero_point", module.grid_shape(tile)
    if module.peek(name).dtype == "int32":
        return PackedNumbers(module.take(name, ["int32"], (_words(module.rows, bits), groups)), bits, axis=0)
    zeros = module.take_grid(name, ["int8"], tile)
    if height not in (1, module.rows):
        raise ManyLoraError(f"{zeros.label} has a zero for each block of rows, which manylora does not read")
    if height == 1:  # every row reads the same bytes
        zeros = replace(zeros, shape=(module.rows, groups), strides=(0, zeros.strides[1]))
    return PackedNumbers(replace(zeros, dtype="uint8"), add=1 << bits - 1)
