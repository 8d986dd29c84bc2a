"""Whom the engine works for: a share under load, a prefix cache of its own, and the adapters that it may name."""

from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase

from manylora.errors import UnknownAdapterError, show
from manylora.model.spec import STACK_DEPTH


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Whether the patterns cover an adapter's name. For LANGUAGE+TASK they must cover both, or `*` would match both."""
    parts = name.split("+")
    names = parts if len(parts) == STACK_DEPTH and all(parts) else [name]
    return all(any(fnmatchcase(each, pattern) for pattern in patterns) for each in names)


def no_such_adapter(name: str) -> UnknownAdapterError:
    """The one error for an adapter that does not exist and for another tenant's."""
    return UnknownAdapterError(f"there is no adapter named {show(name)}; /v1/models lists what is served")


@dataclass(frozen=True, kw_only=True)
class Tenant:
    name: str = ""
    weight: float = 1
    adapters: tuple[str, ...] = ("*",)  # patterns

    def sees(self, name: str) -> bool:
        return matches(name, self.adapters)


OWNER = Tenant()  # the program that started the engine
