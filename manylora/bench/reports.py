"""A benchmark's figures as a table and as a plot, and its ranks' timelines as a trace."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich import box
from rich.table import Table

from manylora.bench.measuring import PERCENTILES, Figures
from manylora.results import RankInfo

if TYPE_CHECKING:
    from manylora.protocol.commands import Span

PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def table(figures: list[Figures]) -> Table:
    places = "/".join(map(str, PERCENTILES))
    result = Table("Mix", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True, show_edge=False)
    headings = ("Adapters", "Tokens/s", "Of base", f"First token ms {places}", f"Per token ms {places}", "Cache hits")
    has_drafts = any(each.drafted_tokens for each in figures)
    for heading in (*headings, "Drafts right") if has_drafts else headings:
        result.add_column(heading, justify="right", overflow="fold")
    for each in figures:
        asked = each.adapter_hits + each.adapter_loads
        latencies = (each.first_token_ms, each.per_token_ms)
        result.add_row(
            each.mix,
            f"{each.adapters_used} of " * (each.adapters_used < each.num_adapters) + str(each.num_adapters),
            f"{each.tokens_per_s:,.1f}",
            f"{each.share_of_base:.0%}",
            *("/".join(f"{ms:.{int(ms < 10)}f}" for ms in latency.values()) or "-" for latency in latencies),
            f"{each.adapter_hits / asked:.0%}" if asked else "-",
            *([f"{each.accepted_tokens / each.drafted_tokens:.0%}" if each.drafted_tokens else "-"] * has_drafts),
        )
    return result


def plot(path: Path, kind: str, title: str, lines: Mapping[str, Mapping[int, float]]) -> None:
    """Throughput by the number of adapters, of which 0 is the base model."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure((7, 4), 150, layout="constrained")
    axes, counts = figure.subplots(), sorted({count for line in lines.values() for count in line})
    for name, line in lines.items():
        own = sorted(line)
        axes.plot([counts.index(count) for count in own], [line[count] for count in own], marker="o", label=name)
    axes.set_xticks(range(len(counts)), [str(count or "none") for count in counts])
    axes.set(xlabel="Adapters", ylabel="Generated tokens a second", ylim=(0, None))
    axes.set_title(title.encode(errors="replace").decode(), parse_math=False)
    axes.grid(alpha=0.3)
    axes.legend()
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, format=kind)


def lines_by_mix(figures: list[Figures]) -> dict[str, dict[int, float]]:
    base, *others = figures
    lines: dict[str, dict[int, float]] = {}
    for each in others or figures:
        lines.setdefault(each.mix, {0: base.tokens_per_s})[each.num_adapters] = each.tokens_per_s
    return lines


def trace(ranks: Sequence[RankInfo], timelines: Sequence[Sequence["Span"]]) -> dict[str, Any]:
    """In Chrome's format, which Perfetto opens: a process for each rank, and times in microseconds."""
    zero, events = min(span.start for spans in timelines for span in spans), list[dict[str, Any]]()
    for pid, (rank, spans) in enumerate(zip(ranks, timelines, strict=True), 1):  # Perfetto takes 0 for the idle task
        label = f"rank {rank.rank} (stage {rank.stage}, TP rank {rank.tp_rank}) on {rank.host}"
        label = f"replica {rank.replica}, {label}" if ranks[-1].replica else label
        threads = {name: 10 * pid + index for index, name in enumerate(sorted({span.thread for span in spans}))}
        events.append({"ph": "M", "pid": pid, "name": "process_name", "args": {"name": label}})
        for name, tid in threads.items():
            events.append({"ph": "M", "pid": pid, "tid": tid, "name": "thread_name", "args": {"name": name}})
        for span in sorted(spans, key=lambda span: (span.start, -span.end)):
            times = {"ts": (span.start - zero) / 1000, "dur": (span.end - span.start) / 1000}
            events.append(
                {"ph": "X", "pid": pid, "tid": threads[span.thread], "name": span.name, "args": span.facts} | times
            )
    return {"traceEvents": events, "displayTimeUnit": "ms"}
