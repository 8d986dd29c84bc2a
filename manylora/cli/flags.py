"""Groups of flags that commands share, each as a dataclass."""

import functools
import inspect
from collections.abc import Callable
from typing import Any


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Replaces a command's first parameter, a dataclass, by its fields. Those with no default come first."""
    first, *own = inspect.signature(command).parameters.values()
    flags = inspect.signature(first.annotation).parameters.values()
    required, optional = ([each for each in flags if (each.default is each.empty) == kind] for kind in (True, False))
    parameters = [each.replace(kind=each.KEYWORD_ONLY) for each in (*required, *own, *optional)]

    @functools.wraps(command, assigned=("__name__", "__doc__"))
    def run(**values: Any) -> None:
        command(first.annotation(**{each.name: values.pop(each.name) for each in flags}), **values)

    run.__dict__["__signature__"] = inspect.Signature(parameters)
    run.__annotations__ = {each.name: each.annotation for each in parameters}
    return run


def listed(text: str | None) -> list[str]:
    """The items of a flag such as `q,v`."""
    return (text or "").replace(",", " ").split()
