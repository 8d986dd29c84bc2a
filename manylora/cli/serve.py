"""`manylora serve`"""

import contextlib
import logging
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from manylora.cli.console import messages
from manylora.cli.engine import EngineFlags, start_engine
from manylora.cli.flags import with_flags, with_units
from manylora.cli.vllm_flags import Rewritten
from manylora.errors import ManyLoraError
from manylora.protocol.fields import choice
from manylora.server.logs import log, logging_to_stderr
from manylora.server.settings import Settings
from manylora.storage.urls import is_url

if TYPE_CHECKING:
    from manylora.frontend.engine import Engine


_RAY_COPY = "runtime_resources/working_dir_files"  # where Ray unpacks a job's folder


@dataclass(frozen=True, kw_only=True)
class ServerFlags(EngineFlags):
    """The flags that `manylora serve` shares with the Ray Serve application."""

    served_model_name: Annotated[
        str | None, typer.Option(help="What requests call the base model: one name or several.")
    ] = None
    api_key: Annotated[
        str | None,
        typer.Option(
            help="Required of all but health checks. With --tenants, the administrator's.", envvar="MANYLORA_API_KEY"
        ),
    ] = None
    tenants: Annotated[
        Path | None, typer.Option(help="Each customer's keys, adapters and limits. SIGHUP reloads it.", metavar="FILE")
    ] = None
    metrics_key: Annotated[
        str | None, typer.Option(help="A key that opens /metrics alone.", envvar="MANYLORA_METRICS_KEY")
    ] = None
    pin_adapter: Annotated[
        list[str] | None, typer.Option(help="Never evict this adapter to make room. Repeatable.", metavar="NAME")
    ] = None
    allow_adapters_from: Annotated[
        list[str] | None,
        typer.Option(
            help="Let clients load adapters from this folder or URL, and unload any. Repeatable.", metavar="DIR"
        ),
    ] = None
    keep_adapters: Annotated[
        Path | None,
        typer.Option(help="Record clients' loads and uploads, and repeat them at the start.", metavar="FILE"),
    ] = None
    max_pending: Annotated[int, typer.Option(help="Answers running or waiting, past which requests get 429.")] = (
        Settings.max_pending
    )
    max_body_bytes: Annotated[int, typer.Option(help="The largest request.", **with_units("--max-body-bytes"))] = (
        Settings.max_body_bytes
    )
    max_pending_bytes: Annotated[
        int | None,
        typer.Option(
            help="Memory for open requests and their output; 2GiB by default.", **with_units("--max-pending-bytes")
        ),
    ] = None
    client_timeout: Annotated[
        float, typer.Option(help="Seconds after which a client that does not send, or does not read, is dropped.")
    ] = Settings.client_timeout
    allow_adapter_uploads: Annotated[
        bool, typer.Option("--allow-adapter-uploads", help="Let clients send adapters as tensors, and unload any.")
    ] = False
    max_upload_bytes: Annotated[
        int, typer.Option(help="The largest such adapter.", **with_units("--max-upload-bytes"))
    ] = Settings.max_upload_bytes
    enable_sleep_mode: Annotated[
        bool, typer.Option("--enable-sleep-mode", help="Let clients put the engine to sleep, and wake it.")
    ] = False
    drain_timeout: Annotated[float, typer.Option(help="Seconds that open requests get to finish after SIGTERM.")] = (
        Settings.drain_timeout
    )
    log_format: Annotated[str, typer.Option(help="text or json.")] = "text"

    @property
    def logs_json(self) -> bool:
        return choice("--log-format", self.log_format, ("text", "json")) == "json"

    def settings(self, rewritten: Rewritten) -> Settings:
        if "" in (allowed := self.allow_adapters_from or []):
            raise ManyLoraError("--allow-adapters-from is empty; expected a folder")
        return Settings(
            model_name=self.model if self.served_model_name is None else self.served_model_name,
            other_model_names=tuple(rewritten.other_model_names),
            api_key=self.api_key,
            adapter_folders=tuple(Path(os.path.realpath(folder)) for folder in allowed if not is_url(folder)),
            adapter_urls=tuple(filter(is_url, allowed)),
            max_pending=self.max_pending,
            max_body_bytes=self.max_body_bytes,
            drain_timeout=self.drain_timeout,
            allows_uploads=self.allow_adapter_uploads,
            max_upload_bytes=self.max_upload_bytes,
            allows_sleep=self.enable_sleep_mode,
            tenants_file=self.tenants,
            metrics_key=self.metrics_key,
            max_pending_bytes=self.max_pending_bytes,
            client_timeout=self.client_timeout,
            pinned_adapters=tuple(self.pin_adapter or ()),
            kept_file=self.keep_adapters,
        )

    def log_notes(self, rewritten: Rewritten) -> None:
        """Logs what may not be as the user meant."""
        for note in rewritten.notes:
            log(note)
        if self.api_key is None and os.environ.get("VLLM_API_KEY"):
            log("VLLM_API_KEY is not read; set MANYLORA_API_KEY to require that key", logging.WARNING)
        for folder in filter(None, (self.adapters, *(self.allow_adapters_from or ()))):
            if not is_url(folder) and _RAY_COPY in os.path.realpath(folder):
                message = "this folder is Ray's copy, so changes to yours will not be seen; give an absolute path"
                log(message, logging.WARNING, folder=folder)


@with_flags
def serve(
    flags: ServerFlags,
    context: typer.Context,
    host: Annotated[str, typer.Option(help="The address to listen on; 0.0.0.0 for all.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="0 takes a free one.")] = 8000,
    url_file: Annotated[Path | None, typer.Option(help="Holds the server's URL while it is ready.")] = None,
) -> None:
    """Serve OpenAI's API. A request's `model` names the adapter.

    It also takes the flags of `vllm serve`, as docs/vllm.md lists them.
    """
    rewritten: Rewritten = context.obj
    as_json, settings = flags.logs_json, flags.settings(rewritten)
    if as_json:
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    from manylora.server.running import Server, bind, is_loopback, url_writer

    with logging_to_stderr(as_json=as_json), contextlib.ExitStack() as stack:
        stack.enter_context(_only_the_log() if as_json else contextlib.nullcontext())
        flags.log_notes(rewritten)
        listener, write_url = stack.enter_context(bind(host, port)), stack.enter_context(url_writer(url_file))
        if flags.api_key is None and flags.tenants is None and not is_loopback(listener):
            log("anyone who can reach this port may use it; set MANYLORA_API_KEY", logging.WARNING)

        def load() -> "Engine":
            running = stack.enter_context(start_engine(flags, core_in_own_process=True))
            for rank in running.ranks if as_json else ():
                log("rank ready", logging.INFO, **asdict(rank) | {"layers": [rank.layers[0], rank.layers[-1]]})
            return running

        Server(load, settings, listener, write_url).serve_until_stopped()


@contextlib.contextmanager
def _only_the_log() -> Iterator[None]:
    messages.quiet = True
    try:
        yield
    except ManyLoraError as error:
        log(str(error), logging.ERROR)
        raise typer.Exit(1) from None
    finally:
        messages.quiet = False
