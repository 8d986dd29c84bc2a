"""The forms in which callers may give prompts, and values that go with each prompt."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Integral
from typing import TYPE_CHECKING, Any

from manylora.errors import ManyLoraError, show

if TYPE_CHECKING:
    from manylora.frontend.chat.options import ChatOptions


@dataclass(frozen=True)
class Conversation:
    """A prompt that goes through the chat template."""

    messages: Any
    options: "ChatOptions | None" = None


def as_plain(value: Any) -> Any:
    """Turns an array or a tensor into lists."""
    return value.tolist() if hasattr(value, "tolist") else value


def is_list(value: object) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def as_prompts(prompts: Any) -> list[Any]:
    """A list of prompts, from one or several."""
    prompts = list(prompts) if isinstance(prompts, Iterator) else as_plain(prompts)
    if not isinstance(prompts, str) and not is_list(prompts):
        raise ManyLoraError(f"the prompts are {show(prompts)}; expected strings, or lists of token ids")
    return [prompts] if isinstance(prompts, str) or (prompts and isinstance(prompts[0], Integral)) else list(prompts)


def as_conversations(messages: Any, options: "ChatOptions | None" = None) -> list[Conversation]:
    """A list of conversations, from one or several."""
    if not is_list(messages):
        raise ManyLoraError(f"the messages are {show(messages)}; expected a list of dicts, or a list of such lists")
    return [Conversation(each, options) for each in ([messages] if messages and not is_list(messages[0]) else messages)]


def per_prompt(what: str, value: Any, count: int) -> list[Any]:
    """A value for each of `count` prompts, from one for all or a list."""
    if not is_list(value):
        return [value] * count
    if len(value) != count:
        raise ManyLoraError(f"there are {count} prompts and {len(value)} {what}; give one, or one per prompt")
    return list(value)


@contextmanager
def about_prompt(index: int, count: int) -> Iterator[None]:
    """Makes an error say which of several prompts it is about."""
    try:
        yield
    except ManyLoraError as error:
        raise type(error)(f"prompt {index}: {error}" if count > 1 else str(error)) from None
