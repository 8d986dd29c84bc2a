"""The `manylora` command."""

import signal
import sys
import warnings
from importlib import import_module, metadata, util
from typing import Annotated

import typer

from manylora.cli.console import report
from manylora.errors import ManyLoraError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
for _name in ("generate", "batch", "serve", "inspect", "convert", "merge", "doctor"):
    if util.find_spec(f"manylora.cli.{_name}"):
        app.command()(getattr(import_module(f"manylora.cli.{_name}"), _name))


def _print_version(wanted: bool) -> None:
    if wanted:
        print(next((found.version for found in metadata.distributions(name="manylora")), "not installed"))
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", help="Print the version.", callback=_print_version)] = False,
) -> None:
    """One base model, many LoRA adapters in one batch."""


def main() -> None:
    warnings.showwarning = lambda message, *_, **__: report("warning", str(message))
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that the ranks are stopped in order
    try:
        app(prog_name="manylora")
    except ManyLoraError as error:
        report("error", str(error))
        sys.exit(1)
