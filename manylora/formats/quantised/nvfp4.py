"""NVFP4, as compressed-tensors and ModelOpt store it: E2M1 codes, an FP8 scale a group, and one more a matrix."""

from dataclasses import replace

import torch

from manylora.errors import ManyLoraError
from manylora.formats.quantised.method import FP8, ModuleTensors
from manylora.formats.sites import Site
from manylora.model.weight_format import WeightFormat
from manylora.storage.packed import Packed, PackedNumbers, ScaleGrid

_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
# float16 holds every FP8 value exactly. The matrix's own scale goes into the table, so that no product is rounded.
FORMAT = WeightFormat("table4", "float16", table=tuple(sign * size for sign in (1.0, -1.0) for size in _MAGNITUDES))
# A layer's experts share one table, so there the matrix's scale goes into its groups' scales.
_OF_EXPERTS = replace(FORMAT, scale_type="float32")


def format_of(site: Site) -> WeightFormat:
    return _OF_EXPERTS if "." in site.name else FORMAT


def read_nvfp4(module: ModuleTensors, codes_name: str, group_size: int, factor: float) -> Packed:
    codes = module.take(codes_name, ["uint8"], (module.rows, -(-module.columns // 2)))
    scales = module.take_grid("weight_scale", [FP8], (1, group_size))
    table = (torch.tensor(FORMAT.table, dtype=torch.float64) * factor).float()
    if not table.isfinite().all():
        raise ManyLoraError(f"{codes.label} has a global scale that makes it infinite; the checkpoint is damaged")
    if "." in module.site.name:
        return module.packed(_OF_EXPERTS, PackedNumbers(codes, 4), ScaleGrid(scales, divisor=1 / factor), group_size)
    format = replace(FORMAT, table=tuple(table.tolist()))
    return module.packed(format, PackedNumbers(codes, 4), ScaleGrid(scales), group_size)
