"""Checked values, for arguments and for the fields of configuration files."""

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from numbers import Integral, Real
from typing import Any

from manylora.errors import ManyLoraError, show, some

LARGEST_COUNT = 2**31 - 1
_SIZE = re.compile(r"(\d{1,18}(?:\.\d{1,18})?) ?(?:([KMGT])(i?)(B?)|B)?", re.IGNORECASE | re.ASCII)


def integer(name: str, value: object, low: int = 1, high: int = LARGEST_COUNT) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise ManyLoraError(f"{name} is {show(value)}; expected a whole number from {low} to {high}")
    return int(value)


def size(name: str, value: object, high: int = 2**50) -> int:
    """Checks a number of bytes or tokens. It may be a float such as 4e9, or a text with a unit.

    GB is decimal and GiB is binary. A lone letter is read as vLLM reads it: 2k is 2000, and 2K is 2048.
    """
    amount: object = value
    if isinstance(value, str):
        if not (found := _SIZE.fullmatch(value.strip().replace("_", ""))):
            raise ManyLoraError(f"{name} is {show(value)}; expected a whole number, or a size such as 32k or 4GiB")
        digits, prefix, binary_mark, byte_mark = found.groups("")
        base = 1024 if binary_mark or (prefix.isupper() and not byte_mark) else 1000
        if prefix or digits.isdecimal():
            amount = int(Fraction(digits) * base ** " KMGT".index(prefix.upper()))
    elif isinstance(value, float) and value % 1 == 0:
        amount = int(value)
    return integer(name, amount, 1, high)


def number(name: str, value: Any, low: float = -1e30, high: float = 1e30, *, above: bool = False) -> float:
    """Checks a real number. With `above`, `low` itself is refused."""
    is_real = isinstance(value, Real) and not isinstance(value, bool)
    if not is_real or not (math.nextafter(low, math.inf) if above else low) <= value <= high:
        span = f"above {low:g}, up to {high:g}" if above else f"from {low:g} to {high:g}"
        raise ManyLoraError(f"{name} is {show(value)}; expected a number {span}")
    return float(value)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise ManyLoraError(f"{name} is {show(value)}; expected true or false")
    return value


def choice(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ManyLoraError(f"{name} is {show(value)}, which is not supported; expected one of {some(choices, 40)}")
    return value


@dataclass(frozen=True)
class Fields:
    """A JSON object from a file. A null field counts as absent, and errors name the file and the field."""

    values: Mapping[str, Any]
    origin: str
    aliases: Mapping[str, str] = field(default_factory=dict)  # a key's other name, used where the key is absent
    keys_read: set[str] = field(default_factory=set)

    def _name(self, key: str) -> str:
        return self.aliases[key] if self.values.get(key) is None and key in self.aliases else key

    def label(self, key: str) -> str:
        return f"{self.origin}: {show(self._name(key))}"

    def get(self, key: str, default: Any = None) -> Any:
        self.keys_read.add(key)
        value = self.values.get(self._name(key))
        return default if value is None else value

    def integer(self, key: str, default: int | None = None, low: int = 1, high: int = LARGEST_COUNT) -> int:
        value = self.get(key, default)  # JSON has one kind of number, so some writers spell 12 as 12.0
        return integer(self.label(key), int(value) if isinstance(value, float) and value % 1 == 0 else value, low, high)

    def positive(self, key: str, default: float | None = None) -> float:
        return number(self.label(key), self.get(key, default), 0, above=True)

    def flag(self, key: str, default: bool) -> bool:
        return flag(self.label(key), self.get(key, default))

    def choice(self, key: str, default: str | None, choices: Collection[str]) -> str:
        return choice(self.label(key), self.get(key, default), choices)

    def section(self, key: str) -> "Fields":
        values = self.get(key, {})
        if not isinstance(values, Mapping):
            raise ManyLoraError(f"{self.label(key)} is {show(values)}; expected an object")
        return Fields(values, self.label(key))

    def listed(self, key: str) -> list[Any]:
        """A field that may hold one value or a list of them."""
        value = self.get(key, [])
        return value if isinstance(value, list) else [value]

    def refuse(self, key: str, reason: str) -> ManyLoraError:
        return ManyLoraError(f"{self.label(key)} is {show(self.get(key))}: {reason}")
