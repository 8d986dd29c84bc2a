"""FP8 weights: transformers' `fp8`, and `fbgemm_fp8`. A weight is its code times its scale, whatever that is called."""

from dataclasses import replace

from manylora.formats.quantised.method import FLOATS, FP8, Form, Method, ModuleTensors, Tile, tile_in
from manylora.formats.sites import Site
from manylora.model.weight_format import WeightFormat
from manylora.protocol.fields import Fields
from manylora.storage.packed import Packed, PackedNumbers, ScaleGrid


def read_fp8(module: ModuleTensors, scale_name: str, tile: Tile, *, allows_exponents: bool = False) -> Packed:
    codes = module.take("weight", [FP8], module.site.shape)
    scales = module.take_grid(scale_name, [*FLOATS, *["uint8"] * allows_exponents], tile)
    format = WeightFormat("fp8", scales.dtype if scales.dtype in FLOATS else "float32")
    return module.packed(format, PackedNumbers(replace(codes, dtype="uint8")), ScaleGrid(scales, tile[0]), tile[1])


class Fp8(Method):
    name = "FP8"
    stacked = (("", "weight"), ("_scale_inv", "weight_scale_inv"))

    def __init__(self, settings: Fields) -> None:
        super().__init__(settings)
        settings.choice("fmt", "e4m3", ["e4m3"])
        settings.choice("scale_fmt", "float", ["float", "ue8m0"])
        self._block = tile_in(settings, "weight_block_size") if settings.get("weight_block_size") else None
        self.block_height = self._block[0] if self._block else 1

    def read(self, module: ModuleTensors) -> Packed | None:
        if module.is_plain("weight_scale_inv", "weight_scale"):
            return None
        name = "weight_scale" if module.get("weight_scale") else "weight_scale_inv"  # the first is AutoFP8's
        return read_fp8(module, name, self._block or (module.rows, module.columns), allows_exponents=True)

    def form(self, site: Site, dtype: str) -> Form | None:
        if self.skips(site, "modules_to_not_convert", "ignored_layers"):
            return None
        return Form(WeightFormat("fp8"), self._block[1] if self._block else None)


class FbgemmFp8(Method):
    name = "FBGEMM's FP8"

    def read(self, module: ModuleTensors) -> Packed | None:
        return None if module.is_plain("weight_scale") else read_fp8(module, "weight_scale", (1, module.columns))

    def form(self, site: Site, dtype: str) -> Form | None:
        return None if self.skips(site, "modules_to_not_convert") else Form(WeightFormat("fp8"))
