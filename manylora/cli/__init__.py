"""The `manylora` command."""

import signal
import sys
import warnings
from typing import Annotated

import typer

from manylora.cli import batch, bench, convert, doctor, generate, inspect, launch_files, merge, plan, serve
from manylora.cli.console import report
from manylora.cli.vllm_flags import ServeCommand
from manylora.errors import ManyLoraError
from manylora.protocol.version import installed_version

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
for _module in (generate, batch, serve, inspect, convert, merge, plan, bench, doctor, launch_files):
    _command = getattr(_module, _module.__name__.rpartition(".")[2])  # each has a function of its own name
    app.command(cls=ServeCommand if _module is serve else None)(_command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(installed_version())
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
