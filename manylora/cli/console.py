"""Terminal output. Results go to standard output, and everything else to standard error."""

import re

from rich.console import Console
from rich.text import Text

messages = Console(stderr=True, highlight=False)
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def plain(text: str, style: str = "") -> Text:
    """Users' and models' text stays text: it holds neither markup nor terminal commands."""
    return Text(_CONTROL.sub(lambda found: ascii(found[0])[1:-1], text), style)


def report(level: str, message: str) -> None:
    messages.print(plain(f"{level}: ", "bold red" if level == "error" else "yellow"), end="")
    messages.print(plain(message), soft_wrap=True)
