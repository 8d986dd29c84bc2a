"""bitsandbytes: NF4 and FP4, with or without double quantisation, and LLM.int8's weights."""

import math

from manylora.errors import ManyLoraError
from manylora.formats.quantised.method import FLOATS, Form, Method, ModuleTensors, all_values, integers, signed_bytes
from manylora.formats.sites import Site
from manylora.model.weight_format import WeightFormat
from manylora.protocol.fields import Fields, number
from manylora.storage.files import MAX_JSON_BYTES, parse_json
from manylora.storage.packed import FlatScales, NestedScales, Packed, PackedNumbers, ScaleGrid
from manylora.storage.tensors import LazyTensor

_KINDS = ("nf4", "fp4")
_STATE = "weight.quant_state.bitsandbytes__{}"
_USUAL_BLOCK = 64


class Bitsandbytes(Method):
    def __init__(self, settings: Fields) -> None:
        super().__init__(settings)
        self._has_4_bits = bool(settings.get("load_in_4bit") or settings.get("_load_in_4bit"))
        self._kind = settings.choice("bnb_4bit_quant_type", "fp4", _KINDS)
        self.name = f"bitsandbytes' {self._kind.upper() if self._has_4_bits else 'int8'}"

    def read(self, module: ModuleTensors) -> Packed | None:
        states = [_STATE.format(kind) for kind in _KINDS]
        if module.is_plain("SCB", "weight.absmax", *states):
            return None
        if module.get("SCB") or module.peek("weight").dtype == "int8":
            return _read_int8(module)
        return _read_4_bits(module, next(filter(module.get, states), _STATE.format(self._kind)))

    def form(self, site: Site, dtype: str) -> Form | None:
        if self.skips(site, "llm_int8_skip_modules"):
            return None
        if self._has_4_bits:
            return Form(WeightFormat("table4"), math.gcd(site.shape[1], _USUAL_BLOCK))
        return Form(integers(8, "float32"))


def _read_int8(module: ModuleTensors) -> Packed:
    if module.get("weight_format") and all_values(order := module.take("weight_format", ["uint8"], None)).any():
        raise ManyLoraError(f"{order.label} says that the weight is in a GPU's own order; expected 0, for plain rows")
    codes = signed_bytes(module.take("weight", ["int8"], module.site.shape))
    scales = ScaleGrid(module.take_grid("SCB", FLOATS, (1, module.columns)), divisor=127)
    return module.packed(integers(8, "float32"), codes, scales, module.columns)


def _read_4_bits(module: ModuleTensors, state_name: str) -> Packed:
    rows, columns = module.rows, module.columns
    stored = module.take(state_name, ["uint8"], None)
    if math.prod(stored.shape) > MAX_JSON_BYTES:
        raise ManyLoraError(f"{stored.label} is too large for a module's settings")
    state = parse_json(all_values(stored).numpy().tobytes(), stored.label)
    if state.get("shape") != [rows, columns]:
        raise state.refuse("shape", f"config.json calls for {[rows, columns]}")
    block_size = state.integer("blocksize")
    weight = module.take("weight", ["uint8", "int8", *FLOATS], None)  # bnb_4bit_quant_storage may be any of these
    if columns % 2 or math.prod(weight.shape) * weight.itemsize * 2 != rows * columns:
        raise ManyLoraError(
            f"{weight.label} is {weight.dtype} {list(weight.shape)}; expected {rows} rows of {columns} 4-bit codes, "
            "each in whole bytes"
        )
    words = LazyTensor.at(weight.name, weight.source, "uint8", weight.offset, (rows, columns // 2))
    table = module.take("weight.quant_map", ["float32"], (16,))
    if not (values := table.read()).isfinite().all():
        raise ManyLoraError(f"{table.label} holds NaN or infinite values; the checkpoint is damaged")
    blocks, group_size = -(-rows * columns // block_size), math.gcd(columns, block_size)
    nested = _nested(module, state, blocks) if state.get("nested_blocksize") else None
    scales = module.take("weight.absmax", ["uint8" if nested else "float32"], (blocks,), f"blocks of {block_size}")
    return Packed(
        path=weight.source.path,
        shape=(rows, columns),
        format=WeightFormat("table4", table=tuple(values.tolist())),
        codes=PackedNumbers(words, 4, places=(1, 0)),
        scales=FlatScales(scales, columns // group_size, block_size // group_size, nested),
        group_size=group_size,
    )


def _nested(module: ModuleTensors, state: Fields, blocks: int) -> NestedScales:
    size = state.integer("nested_blocksize")
    return NestedScales(
        module.take("weight.nested_quant_map", ["float32"], (256,)),
        module.take("weight.nested_absmax", ["float32"], (-(-blocks // size),), f"nested blocks of {size}"),
        size,
        number(state.label("nested_offset"), state.get("nested_offset")),
    )
