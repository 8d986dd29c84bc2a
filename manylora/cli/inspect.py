"""`manylora inspect`"""

import json
from dataclasses import asdict
from typing import Annotated

import typer

from manylora.cli.console import plain
from manylora.cli.described import DescribedFlags, Tokenizer
from manylora.cli.flags import with_flags


@with_flags
def inspect(
    facts: DescribedFlags,
    path: Annotated[str, typer.Argument(help="A file, a folder or a hub id.", show_default=False)],
    base: Annotated[str | None, typer.Option(help="Check an adapter against this model.", metavar="MODEL")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    tokenizer: Tokenizer = None,
) -> None:
    """Say what a file or folder is, whether it fits a base, and what to run next."""
    from manylora import tools

    found = tools.inspect(facts.describe(path, tokenizer), facts.describe(base, tokenizer) if base else None)
    values = asdict(found) | {"module_count": len(found.modules)}
    print(json.dumps(values, indent=2) if as_json else plain(str(found)).plain)
    raise typer.Exit(int(found.fits is False))
