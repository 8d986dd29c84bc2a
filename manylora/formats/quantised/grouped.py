"""What GPTQ and AWQ share: `qweight`, and `scales` and `qzeros` for each group, all with the outputs last."""

from manylora.errors import ManyLoraError
from manylora.formats.quantised.method import FLOATS, ModuleTensors, integers
from manylora.protocol.fields import Fields
from manylora.storage.packed import Packed, PackedNumbers, ScaleGrid

TENSORS = ("qweight", "qzeros", "scales")


def group_size_in(settings: Fields) -> int | None:
    """Returns None if a row is one group."""
    return None if settings.get("group_size") == -1 else settings.integer("group_size", 128)


def read_grouped(
    module: ModuleTensors, codes: PackedNumbers, group_size: int | None, *, is_symmetric: bool, zero_offset: int = 0
) -> Packed:
    """Takes the tensors that go with `codes`. `zero_offset` is what the writer has subtracted from each zero."""
    size, bits = group_size or module.columns, codes.bits
    count, why = -(-module.columns // size), f"a group_size of {size}"
    scales = module.take("scales", FLOATS, (count, module.rows), why)
    words = module.take("qzeros", ["int32"], (count, -(-module.rows * bits // 32)), why)
    zeros = PackedNumbers(words.transposed(), bits, axis=0, places=codes.places, add=zero_offset)
    # The stored zeros decide, as in the tools' own kernels. One group shows whether they vary; the rest are checked
    # as they are read.
    first, middle = zeros.read(range(module.rows), range(1)).unique().tolist(), 1 << bits - 1
    if is_symmetric and first in ([middle - 1], [middle + 1]):
        raise ManyLoraError(
            f"{words.label} means a zero of {first[0]}, but symmetric quantisation has {middle}. "
            "Is checkpoint_format in config.json right? gptq stores each zero less 1, and gptq_v2 does not"
        )
    format = integers(bits, scales.dtype, has_zeros=not is_symmetric or first != [middle])
    index = module.take_group_index("g_idx", size)
    return module.packed(format, codes, ScaleGrid(scales.transposed()), size, zeros, index)
