"""The flags that start an engine, and starting it."""

from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from manylora.cli.console import messages, plain
from manylora.cli.described import DescribedFlags
from manylora.cli.flags import engine_flag, listed
from manylora.errors import ManyLoraError, show
from manylora.protocol.options import Options
from manylora.protocol.processes import collector_paused
from manylora.storage.urls import is_url, without_credentials

if TYPE_CHECKING:
    from manylora.formats.canonical import Checkpoint
    from manylora.frontend.engine import Engine


@dataclass(frozen=True, kw_only=True)
class EngineFlags(DescribedFlags, Options):
    """The model, its adapters, and a flag for each of the engine's options."""

    model: Annotated[str, typer.Argument(help="A hub id or a path.", show_default=False)]
    adapters: Annotated[str | None, engine_flag("A folder of adapters, or its URL.", metavar="DIR")] = None
    adapter: Annotated[
        list[str] | None,
        engine_flag("A path, URL or hub id; or NAME alone, from --adapters. Repeatable.", metavar="NAME=SOURCE"),
    ] = None

    def __post_init__(self) -> None:
        """Leaves the checks to `options`, since a command may not need an engine."""

    @property
    def options(self) -> Options:
        values: dict[str, Any] = {option.name: getattr(self, option.name) for option in fields(Options)}
        if values["layer_split"] is not None:
            counts = listed(values["layer_split"])
            values["layer_split"] = [int(each) if each.isdecimal() and len(each) < 12 else each for each in counts]
        return Options(**values)

    @property
    def sources(self) -> dict[str, str | None]:
        """The sources that --adapter gives, by name. None means the entry of that name in the folder."""
        sources: dict[str, str | None] = {}
        for flag in self.adapter or ():
            name, equals, source = flag.partition("=")
            if not name or is_url(name) or not (source if equals else self.adapters):
                shown = without_credentials(flag) if is_url(flag) else name + equals + without_credentials(source)
                raise ManyLoraError(
                    f"--adapter is {show(shown)}; expected NAME=SOURCE, or NAME together with --adapters DIR"
                )
            if name in sources:
                raise ManyLoraError(f"--adapter names {show(name)} twice; give each adapter a name of its own")
            sources[name] = source or None
        return sources


def start_engine(
    flags: EngineFlags, model: "Checkpoint | None" = None, *, core_in_own_process: bool = False
) -> "Engine":
    """Starts an engine under a progress bar, and describes its ranks. `model` is the flags' model, if already open."""
    folder = flags.describe(flags.adapters) if flags.adapters else None
    named = {name: flags.describe(source) for name, source in flags.sources.items() if source}
    options = flags.options
    columns = (TextColumn("Loading"), BarColumn(), TaskProgressColumn(), TimeElapsedColumn())
    with Progress(*columns, console=messages) as progress:
        with collector_paused():
            from manylora.frontend.engine import Engine

        task = progress.add_task("", total=None)
        try:
            engine = Engine(
                model or flags.describe(flags.model),
                folder or named,
                options,
                lambda done, total: progress.update(task, completed=done, total=total),
                core_in_own_process=core_in_own_process,
            )
            for name, source in named.items() if folder else ():
                engine.add_adapter(name, source)
        except BaseException:
            progress.remove_task(task)
            raise
    for rank in engine.ranks:
        name = f"rank {rank.rank}" if options.dp == 1 else f"replica {rank.replica}, rank {rank.rank}"
        where = f"stage {rank.stage}, TP rank {rank.tp_rank}, {rank.backend} kernels, pid {rank.pid} on {rank.host}"
        messages.print(plain(f"{name}: layers {rank.layers[0]}-{rank.layers[-1]} ({where})"), soft_wrap=True)
    messages.print(f"KV cache: {engine.kv_cache_tokens:,} tokens; longest request: {engine.max_model_len:,}")
    messages.print(f"Adapter cache: {engine.adapter_room}", soft_wrap=True)
    return engine
