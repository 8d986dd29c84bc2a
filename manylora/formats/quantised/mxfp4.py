"""MXFP4, in which gpt-oss's experts are published: E2M1 codes, and a power of two for each 32 of them."""

from dataclasses import replace

from manylora.errors import ManyLoraError
from manylora.formats.quantised import nvfp4
from manylora.formats.quantised.method import Form, Method, ModuleTensors
from manylora.formats.sites import Site
from manylora.storage.packed import Packed, PackedNumbers, ScaleGrid

_GROUP_SIZE = 32
_FORMAT = replace(nvfp4.FORMAT, scale_type="bfloat16")  # which holds every power of two that a scale's byte can mean


class Mxfp4(Method):
    name = "MXFP4"
    stacked = (("_blocks", "blocks"), ("_scales", "scales"))

    def read(self, module: ModuleTensors) -> Packed | None:
        if module.is_plain("blocks", "scales"):
            return None
        groups, half = module.grid_shape((1, _GROUP_SIZE))[1], _GROUP_SIZE // 2
        blocks = module.take("blocks", ["uint8"], (module.rows, groups, half))
        if blocks.strides[1:] != (half, 1):
            raise ManyLoraError(f"{blocks.label} is not stored row by row; save it as a contiguous tensor")
        words = replace(blocks, shape=(module.rows, groups * half), strides=blocks.strides[::2])
        scales = module.take_grid("scales", ["uint8"], (1, _GROUP_SIZE))
        return module.packed(_FORMAT, PackedNumbers(words, 4), ScaleGrid(scales), _GROUP_SIZE)

    def form(self, site: Site, dtype: str) -> Form | None:
        return Form(_FORMAT, _GROUP_SIZE) if "." in site.name else None
