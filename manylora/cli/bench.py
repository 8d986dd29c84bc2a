"""`manylora bench`"""

import itertools
import json
import os
import shutil
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console

from manylora.bench.settings import Settings
from manylora.bench.workload import Request
from manylora.cli.bench_flags import BenchFlags, numbers
from manylora.cli.console import messages
from manylora.cli.described import progress_bar
from manylora.cli.engine import start_engine
from manylora.cli.flags import listed, with_flags
from manylora.errors import ManyLoraError, show
from manylora.protocol.fields import choice, integer
from manylora.protocol.options import DTYPES

if TYPE_CHECKING:
    from manylora.formats.canonical import Checkpoint
    from manylora.frontend.engine import Engine


@with_flags
def bench(
    flags: BenchFlags,
    runs: Annotated[int, typer.Option(help="Of each case. They take turns, and the median counts.")] = 3,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Write that JSON to a file.")] = None,
    plot: Annotated[Path | None, typer.Option(help="Draw throughput against adapters: .png, .svg or .pdf.")] = None,
    trace: Annotated[Path | None, typer.Option(help="Write a Perfetto timeline of one more run.")] = None,
) -> None:
    """Measure what many adapters cost, against the same requests on the base model."""
    from manylora.bench import reports
    from manylora.bench.measuring import Bench
    from manylora.bench.targets import InProcess, OverHttp, Target
    from manylora.client import connect
    from manylora.tools.output import staged

    flags, runs = flags.resolved(), integer("--runs", runs, high=1000)
    settings, engine = Settings(**flags.workload), None
    if plot and plot.suffix.lower() not in reports.PLOT_SUFFIXES:
        raise ManyLoraError(f"--plot is {show(str(plot))}; expected a name that ends in .png, .svg or .pdf")
    if flags.is_remote and trace:
        raise ManyLoraError("--trace needs the engine in this process; give the model in place of the URL")
    files = _output_files(flags, {"bench.json": output, "plot": plot, "trace.json": trace})

    def write(name: str, writer: Callable[[Path], object]) -> None:
        with staged(files[name], 0, force=True, is_file=True) as place:
            writer(place)

    with ExitStack() as stack:
        target: Target
        if flags.is_remote:
            target = OverHttp(stack.enter_context(connect(flags.model)))
            requests = settings.requests(target.vocab_size)
        else:
            engine, requests = _start(flags, settings, stack)
            target = InProcess(engine)
        chosen = [name.partition("=")[0] for name in flags.adapter or ()]
        cases, benchmark = settings.cases(requests, chosen or target.adapters), Bench(target)
        with progress_bar("Measuring") as on_progress:
            figures = benchmark.measure(cases, runs, on_progress)
        given = {name: value for name, value in asdict(flags).items() if value is not None}
        report = json.dumps({"format": 1, "flags": given, "cases": list(map(asdict, figures))}, indent=2, default=str)
        print(report) if as_json else Console(highlight=False).print(reports.table(figures))
        if output:
            write("bench.json", lambda place: place.write_text(report + "\n"))
        if plot:
            kind, lines = plot.suffix[1:].lower(), reports.lines_by_mix(figures)
            write("plot", lambda place: reports.plot(place, kind, flags.model, lines))
        if trace and engine:
            engine.trace(is_on=True)
            benchmark.run(cases[-1].requests)
            events = reports.trace(engine.ranks, engine.trace(is_on=False))
            write("trace.json", lambda place: place.write_text(json.dumps(events)))
            messages.print("Open the trace at https://ui.perfetto.dev")


def _output_files(flags: BenchFlags, asked: dict[str, Path | None]) -> dict[str, Path]:
    """By the name that each gets in a folder. They replace earlier reports, but nothing that may be an input."""
    from manylora.tools.output import free_target

    files = {name: free_target(path, [], force=True, file_name=name) for name, path in asked.items() if path}
    sources = [flags.model, flags.dataset, flags.adapters, flags.tokenizer, flags.chat_template]
    sources += [each.partition("=")[2] for each in flags.adapter or ()]
    for file, source in itertools.product(files.values(), filter(None, sources)):
        if file.exists() and file.is_relative_to(os.path.realpath(os.path.expanduser(source))):  # noqa: PTH111
            raise ManyLoraError(f"{file} exists, and lies in the input {source}; choose another place")
    places = [*files.values(), *([flags.save_adapters.resolve()] if flags.save_adapters else [])]
    if len(set(places)) < len(places):
        raise ManyLoraError("--output, --plot, --trace and --save-adapters must each name a place of its own")
    return files


def _start(flags: BenchFlags, settings: Settings, stack: ExitStack) -> tuple["Engine", list[Request]]:
    from manylora.formats.detect import open_model
    from manylora.formats.random_weights import random_model

    source = flags.describe(flags.model)
    if flags.random_weights:
        model = random_model(source, flags.revision)
    else:
        model = open_model(source, flags.revision, flags.tokenizer)
    requests = settings.requests(model.spec.vocab_size)
    if not flags.has_real_adapters:
        folder = flags.save_adapters or Path(stack.enter_context(tempfile.TemporaryDirectory()), "adapters")
        flags = _with_random_adapters(flags, model, settings.random_names(requests), folder)
        stack.push(lambda failure, *_: shutil.rmtree(folder) if failure else None)  # or it would block the next try
    return stack.enter_context(start_engine(flags, model)), requests


def _with_random_adapters(flags: BenchFlags, model: "Checkpoint", names: list[str], folder: Path) -> BenchFlags:
    """They go through files, so that a cold one costs what a real one would."""
    from manylora.tools.random_adapters import MAX_RANK, bytes_on_a_rank, write_random_loras

    ranks, modules = numbers("--ranks", flags.ranks or "8,16,32,64", 1, MAX_RANK), listed(flags.modules)
    if not ranks:
        raise ManyLoraError(f"--ranks is {show(flags.ranks)}; expected numbers such as 8,16")
    dtype = choice("dtype", flags.dtype, ("auto", *DTYPES))
    model = model if dtype == "auto" else replace(model, dtype=dtype)
    if flags.cached_adapters is not None:
        size = bytes_on_a_rank(model, max(ranks[: len(names) or 1]), modules, flags.options)
        flags = replace(flags, adapter_cache_bytes=integer("--cached-adapters", flags.cached_adapters) * size)
    with progress_bar("Writing adapters") as on_progress:
        write_random_loras(folder, model, names, ranks, modules, on_progress)
    return replace(flags, adapters=str(folder), allow_rescaled_base=True)  # they are as random on any base
