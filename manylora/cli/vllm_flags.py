"""Rewrites a `vllm serve` command line as one of ours, so that vLLM's flags stay out of `--help`."""

import contextlib
import json
import re
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from typer.core import TyperCommand, TyperOption

from manylora.errors import ManyLoraError
from manylora.protocol.vllm_options import RULES, Translation

_SHORT = {
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-q": "--quantization",
    "-O": "--optimization-level",
    "-cc": "--compilation-config",
}
# The flags that take several values, each with a test for a further value.
_LISTS: dict[str, Callable[[str], bool]] = {
    "--api-key": lambda word: True,
    "--served-model-name": lambda word: True,
    "--lora-modules": lambda word: "=" in word or word.startswith(("{", "[")),
}
_FIRST_IN_HELP = (
    *("adapters", "adapter", "host", "port", "served_model_name", "api_key"),
    *("tp", "pp", "max_model_len", "dtype", "quantization", "tool_call_parser", "reasoning_parser"),
)


@dataclass
class Rewritten:
    arguments: list[str]
    other_model_names: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # for the log


class ServeCommand(TyperCommand):
    """Takes vLLM's flags too, and lists the flags that most people need first."""

    def __init__(self, *arguments: Any, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        order = {name: index for index, name in enumerate(_FIRST_IN_HELP)}
        self.params.sort(key=lambda each: order.get(each.name or "", len(order)))
        self._options = [each for each in self.params if isinstance(each, TyperOption)]
        for each in self._options:
            each.rich_help_panel = None if each.name in order else each.rich_help_panel or "Server"

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.obj = rewrite(args, {flag: bool(each.is_flag) for each in self._options for flag in each.opts})
        return super().parse_args(ctx, ctx.obj.arguments)


def rewrite(arguments: list[str], own: Mapping[str, bool]) -> Rewritten:
    """`own` says of each of our flags whether it is a switch. Unknown flags are left for the parser to refuse."""
    words, translation = deque(arguments), Translation()
    flags: list[str] = []
    models: list[str] = []
    lists: dict[str, list[str]] = {flag: [] for flag in _LISTS}
    spare: dict[str, int] = {}  # by flag, where its last value lies, if that may be the model instead
    while words:
        word = words.popleft()
        if word == "--":
            models += words
            break
        if not word.startswith("-"):
            models.append(word)
            continue
        spelled, equals, value = re.sub(r"^-O(\d)$", r"-O=\1", word).partition("=")
        flag, dot, _ = spelled.replace("_", "-").partition(".")  # vLLM takes a JSON value's keys as --flag.key
        flag = _SHORT.get(flag, flag)
        positive = flag.replace("--no-", "--", 1)
        rule = RULES.get(positive.removeprefix("--").replace("-", "_"))
        is_switch = rule.is_switch if rule else own.get(positive, False)
        is_known = rule or positive in own or flag in ("--model", *_LISTS)
        if not is_known or (is_switch and equals) or (flag != positive and not is_switch) or (dot and flag in own):
            flags.append(word)
        elif is_switch:
            if rule:
                translation.add(spelled, rule, flag == positive)
            elif flag == positive:
                flags.append(flag)
        elif not equals and (not words or (flag not in own and words[0].startswith("--"))):
            if flag in own:
                return Rewritten([*flags, flag])  # the parser says what is missing
            raise ManyLoraError(f"{spelled} needs a value" + (f"; {rule.why}" if rule and rule.why else ""))
        else:
            values = [value if equals else words.popleft()]
            if flag in _LISTS:
                while not equals and words and not words[0].startswith("-") and _LISTS[flag](words[0]):
                    values.append(words.popleft())
                lists[flag] = lists[flag] + values if flag == "--lora-modules" else values
                spare.pop(flag, None)
                if len(values) > 1:
                    spare[flag] = len(lists[flag]) - 1
            elif rule:
                translation.add(spelled, rule, values[0])
            elif flag == "--model":
                models += values
            else:
                flags += [flag, *values]
    if not models:  # as in `--served-model-name x MODEL`
        models = next(([lists[flag].pop(spare[flag])] for flag in _LISTS if flag in spare), [])
    keys, names = lists["--api-key"], lists["--served-model-name"]
    if len(keys) > 1:
        translation.refusals.append("--api-key takes one key; list several in the file of --tenants")
    translation.check()
    flags += [f"--{name.replace('_', '-')}={value}" for name, value in translation.options.items()]
    flags += [f"--api-key={key}" for key in keys] + [f"--served-model-name={name}" for name in names[:1]]
    flags += [f"--adapter={adapter}" for module in lists["--lora-modules"] for adapter in _adapters(module)]
    return Rewritten([*flags, "--", *models], names[1:], translation.notes)


def _adapters(module: str) -> list[str]:
    """One value of --lora-modules, as values of --adapter. An error does not quote it: a URL may hold a password."""
    entries: Any = [dict(zip(("name", "path"), module.split("=", 1), strict=False))]
    if module.lstrip().startswith(("{", "[")):
        entries = [None]
        with contextlib.suppress(ValueError, RecursionError):
            entries = parsed if isinstance(parsed := json.loads(module), list) else [parsed]
    for entry in entries:
        if not (
            isinstance(entry, dict)
            and entry.keys() <= {"name", "path", "base_model_name"}
            and all(isinstance(entry.get(key), str) and entry[key] for key in ("name", "path"))
            and "=" not in entry["name"]
        ):
            raise ManyLoraError(
                '--lora-modules takes NAME=PATH, or JSON with only "name", "path" and "base_model_name"; '
                "a name may not hold ="
            )
    return [f"{entry['name']}={entry['path']}" for entry in entries]
