"""Builds the Ray Serve application from the flags of `manylora serve`. launch/ray-serve.yaml names `build`."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import typer
from ray import serve

from manylora.cli.engine import start_engine
from manylora.cli.flags import with_flags
from manylora.cli.serve import ServerFlags
from manylora.cli.vllm_flags import Rewritten, ServeCommand
from manylora.errors import ManyLoraError, show
from manylora.server.logs import logging_to_stderr
from manylora.server.settings import Settings

if TYPE_CHECKING:
    from manylora.frontend.engine import Engine

_NOT_HERE = {
    "host": "set it under http_options",
    "port": "set it under http_options",
    "url_file": "the URL is that of Serve's proxy",
    "address": "the ranks run on Serve's own cluster",
    "help": "run `manylora serve --help`",
}


def build(args: dict[str, Any]) -> serve.Application:
    """`args` has the model, and the flags of `manylora serve` by name. Serve's config may override any option below."""
    from manylora.server.ray_serve.copies import Copy
    from manylora.server.ray_serve.ingress import Ingress

    words = _command_line(args)
    flags, rewritten = _parse(words)
    # The ingress needs only names and limits, and its node may lack the folders.
    limits = replace(flags, allow_adapters_from=None, api_key=None, metrics_key=None).settings(rewritten)
    common: dict[str, Any] = {
        "graceful_shutdown_timeout_s": limits.drain_timeout,
        "logging_config": {"enable_access_log": False},  # a copy logs each request itself
    }
    copies = serve.deployment(
        Copy,
        ray_actor_options={"num_cpus": 0.01},  # like a rank, which could not start if the copies held all the CPUs
        # Serve's queue knows no tenants, so the copy's must fill first.
        max_ongoing_requests=4 * limits.max_pending + 64,
        health_check_period_s=2,
        request_router_config={"request_router_class": "manylora.server.ray_serve.routing:AdapterRouter"},
        **common,
    ).bind(partial(_configure, words, flags.api_key is not None))
    ingress = serve.deployment(Ingress, ray_actor_options={"num_cpus": 0}, max_ongoing_requests=1 << 14, **common)
    return ingress.bind(copies, limits)


def _command_line(args: Mapping[str, Any]) -> list[str]:
    words = []
    for name, given in args.items():
        flag = f"--{name.replace('_', '-')}"
        if advice := _NOT_HERE.get(name.replace("-", "_")):
            raise ManyLoraError(f"args has {show(name)}, which does not apply under Ray Serve; {advice}")
        if isinstance(given, list) and flag == "--served-model-name":
            words += [flag, *map(str, given)]
            continue
        for value in (
            [",".join(map(str, given))] if flag == "--layer-split" and isinstance(given, list) else _all(given)
        ):
            if not isinstance(value, str | int | float | None):
                raise ManyLoraError(f"{name} in args must be a text, a number, true or false, or a list of those")
            if value is not None:
                words.append(flag if value is True else f"--no-{flag[2:]}" if value is False else f"{flag}={value}")
    return words


def _all(value: object) -> list[object]:
    return value if isinstance(value, list) else [value]


def _parse(words: list[str]) -> tuple[ServerFlags, Rewritten]:
    """Reads the flags with the parser of `manylora serve`, and the keys from this process's environment."""
    parsed, app = [], typer.Typer(add_completion=False)

    @app.command(cls=ServeCommand)
    @with_flags
    def keep(flags: ServerFlags, context: typer.Context) -> None:
        parsed.append((flags, context.obj))

    try:
        typer.main.get_command(app).main(words, standalone_mode=False)
    except Exception as error:
        if not hasattr(error, "format_message"):  # some releases of typer have their own copy of click's errors
            raise
        raise ManyLoraError(
            f"args holds the model and the flags of `manylora serve`: {error.format_message()}"
        ) from None
    flags, rewritten = parsed[0]
    if flags.options.launcher == "auto":  # only through Ray does a single rank reserve its GPU
        flags = replace(flags, launcher="ray")
    return flags, rewritten


def _configure(
    words: list[str], needs_key: bool, undo: contextlib.ExitStack
) -> tuple[Settings, Callable[[], "Engine"]]:
    flags, rewritten = _parse(words)
    if needs_key and flags.api_key is None:
        raise ManyLoraError("MANYLORA_API_KEY is set on another node, but not on this copy's; set it on every node")
    undo.enter_context(logging_to_stderr(as_json=flags.logs_json))
    flags.log_notes(rewritten)
    return flags.settings(rewritten), partial(start_engine, flags, core_in_own_process=True)
