"""`manylora doctor`"""

from typing import Annotated

import typer
from rich.console import Console

from manylora.cli.console import plain
from manylora.cli.flags import with_flags
from manylora.protocol.options import Options


@with_flags
def doctor(
    tp: int = 1,
    pp: int = 1,
    backend: str = "auto",
    network_interface: str | None = None,
    launcher: Annotated[
        str, typer.Option(help="auto; ray, to examine every node even with one rank; or threads.")
    ] = "auto",
) -> None:
    """Check the machines: their software, their kernels, and a tiny model at this TP x PP."""
    from manylora.doctor import examine

    options = Options(tp=tp, pp=pp, backend=backend, network_interface=network_interface, launcher=launcher)
    console, place, faults = Console(highlight=False, soft_wrap=True), None, 0
    for finding in examine(options):
        if finding.place != place:
            console.print(plain(place := finding.place, "bold"))
        console.print(plain("  ok    ", "green") if finding.is_fine else plain("  FAIL  ", "bold red"), end="")
        console.print(plain(f"{finding.subject}: {finding.detail}"))
        faults += not finding.is_fine
    console.print(f"{faults} of the checks failed." if faults else "All checks passed.")
    raise typer.Exit(int(faults > 0))
