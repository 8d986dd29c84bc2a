"""Groups of flags that commands share, each as a dataclass."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from typing import Annotated, Any

import typer

from manylora.protocol.fields import size
from manylora.protocol.options import Options


def with_units(flag: str) -> dict[str, Any]:
    """The settings of a flag that takes a size such as 4GiB or 32k."""
    return {"parser": lambda value: size(flag, value), "metavar": "SIZE"}


def engine_flag(text: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="Engine", **settings)


def _option_flag(name: str) -> Any:
    """The annotation that makes one of the engine's options a flag. A path or a list is given as text."""
    option = next(each for each in fields(Options) if each.name == name)
    kind = option.type if option.type in (int, float, bool, str, int | None) else str | None
    flag = f"--{name.replace('_', '-')}"  # naming a switch leaves it with no --no- form
    is_size = getattr(option.metadata["check"], "func", None) is size
    return Annotated[kind, engine_flag(option.metadata["help"], flag, **(with_units(flag) if is_size else {}))]


def _as_flag(parameter: inspect.Parameter) -> inspect.Parameter:
    """Annotates a parameter that has the name of one of the engine's options, unless it has its own annotation."""
    is_option = parameter.name in Options.__dataclass_fields__ and not hasattr(parameter.annotation, "__metadata__")
    annotation = _option_flag(parameter.name) if is_option else parameter.annotation
    return parameter.replace(kind=parameter.KEYWORD_ONLY, annotation=annotation)


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command its flags for the engine's options, and the fields of its first parameter if that is a dataclass.

    Fields with no default come before the command's own parameters.
    """
    own = list(inspect.signature(command).parameters.values())
    group: Any = own.pop(0).annotation if is_dataclass(own[0].annotation) else None
    flags = inspect.signature(group).parameters.values() if group else ()
    required, optional = ([each for each in flags if (each.default is each.empty) == kind] for kind in (True, False))
    parameters = [_as_flag(each) for each in (*required, *own, *optional)]

    @functools.wraps(command, assigned=("__name__", "__doc__"))
    def run(**values: Any) -> None:
        grouped = [group(**{each.name: values.pop(each.name) for each in flags})] if group else []
        command(*grouped, **values)

    run.__dict__["__signature__"] = inspect.Signature(parameters)
    run.__annotations__ = {each.name: each.annotation for each in parameters}
    return run


def listed(text: str | None) -> list[str]:
    """The items of a flag such as `q,v`."""
    return (text or "").replace(",", " ").split()
