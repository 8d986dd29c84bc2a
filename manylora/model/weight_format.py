"""The few forms in which a rank holds quantised weights. Each file format maps onto one of them, with no rounding."""

from typing import Literal

from manylora.protocol.wire import record

Codes = Literal["int8", "int4", "fp8", "table4"]
ROUTERS = ("router", "shared_router")  # tiny, and a small error in one changes the choice of experts


@record()
class WeightFormat:
    """A weight is its group's scale, times the value of its code. A group is some columns of one row.

    A code is an unsigned number. Its value is code - zero for int8 and int4, that byte as an E4M3 float for fp8, and
    table[code] for table4.
    """

    codes: Codes
    scale_type: str = "float32"  # or float16 or bfloat16
    has_zeros: bool = False  # each group has its own zero, in a byte. Otherwise the zero is `middle`
    table: tuple[float, ...] = ()

    @property
    def bits(self) -> int:
        return 8 if self.codes.endswith("8") else 4

    @property
    def is_integer(self) -> bool:
        return self.codes.startswith("int")

    @property
    def middle(self) -> int:
        return 1 << self.bits - 1

    @property
    def group_bytes(self) -> int:
        """The bytes of a group's scale and zero."""
        return (4 if self.scale_type == "float32" else 2) + self.has_zeros

    def size(self, rows: int, columns: int, groups: int) -> int:
        """Returns the bytes of a matrix whose rows have that many groups, without a back end's padding."""
        return rows * (-(-columns * self.bits // 8) + groups * self.group_bytes)
