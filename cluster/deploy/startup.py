"""Brings up the ranks: launch, load the weights, then size and allocate the KV cache."""

import logging
import socket
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial

from manylora.cluster.deploy.cpus import cpu_shortages
from manylora.cluster.deploy.launcher import Launcher, ThreadLauncher, uses_child_process, uses_ray
from manylora.cluster.deploy.process_launcher import ProcessLauncher
from manylora.cluster.deploy.ranks import Ranks
from manylora.cluster.deploy.shipping import Shipper
from manylora.errors import ManyLoraError, warn
from manylora.formats.canonical import Checkpoint
from manylora.model.budgets import AdaptersAtHand, Budgets, compute_budgets, step_tokens
from manylora.model.layout import Layout
from manylora.protocol.commands import Allocate, Load, Loaded, Progress, Ready
from manylora.protocol.options import Options
from manylora.results import RankInfo

_log = logging.getLogger("manylora")

OnProgress = Callable[[int, int], None]


@dataclass(frozen=True)
class Deployment:
    """Ranks that are ready for steps, and all that is needed to start them again."""

    model: Checkpoint
    layouts: list[Layout]
    ranks: Ranks
    options: Options
    budgets: Budgets
    infos: list[RankInfo]
    is_asynchronous: bool
    device: str
    shipper: Shipper

    def close(self) -> None:
        """Ends the ranks for good, and with them a core that was to outlive them."""
        try:
            self.ranks.close()
        finally:
            if core := self.ranks.launcher.core:
                core.close()


def _choose_launcher(options: Options, replica: int | None = None) -> Launcher:
    if uses_child_process(options):
        return ProcessLauncher.on_current_gpu(options)
    if not uses_ray(options):
        return ThreadLauncher(options, replica=replica)
    try:
        from manylora.cluster.deploy.ray_core import RayCore
        from manylora.cluster.deploy.ray_launcher import RayLauncher
    except ImportError as error:
        raise ManyLoraError(f"several ranks need Ray ({error}); pip install 'ray[default]'") from None
    return RayLauncher(options, replica=replica, core=None if replica is None else RayCore(options))


def hold_cluster(options: Options) -> AbstractContextManager[None]:
    """Keeps the connection to Ray, and a local cluster, between one group of ranks and the next."""
    if not uses_ray(options) or "ray" not in sys.modules:
        return nullcontext()
    from manylora.cluster.deploy.ray_session import ray_session

    return ray_session(options.address)


def deploy_replicas(
    options: Options, start: Callable[..., Deployment], on_progress: OnProgress | None
) -> list[Deployment]:
    """Calls `start`, which is `deploy` with its first arguments, for all replicas at once.

    If one fails, none is left running.
    """
    if options.dp == 1:
        return [start(on_progress)]
    launchers = [_choose_launcher(options, replica) for replica in range(options.dp)]
    layers_done, is_abandoned = [0] * options.dp, threading.Event()

    def report(replica: int, done: int, total: int) -> None:
        if is_abandoned.is_set():
            raise ManyLoraError("another replica did not start")
        layers_done[replica] = done
        if on_progress:
            on_progress(sum(layers_done), options.dp * total)

    with hold_cluster(options), ThreadPoolExecutor(options.dp, "manylora-start") as pool:
        starts = [pool.submit(start, partial(report, replica), launcher=each) for replica, each in enumerate(launchers)]
        try:
            for started in as_completed(starts):
                started.result()
        except BaseException:
            is_abandoned.set()
            for started, launcher in zip(starts, launchers, strict=True):
                if not started.exception():
                    started.result().ranks.close()
                if launcher.core:
                    launcher.core.close()
            raise
    return [started.result() for started in starts]


def deploy(
    model: Checkpoint,
    options: Options,
    layouts: list[Layout],
    on_progress: OnProgress | None,
    previous: Deployment | None = None,
    at_hand: AdaptersAtHand | None = None,
    launcher: Launcher | None = None,
) -> Deployment:
    """Starts the ranks. A restart keeps the `previous` deployment's device and budgets, on which the core relies."""
    if (options.max_model_len or 0) > model.spec.max_positions:
        raise ManyLoraError(
            f"max_model_len is {options.max_model_len}, but the model has {model.spec.max_positions} positions"
        )
    launcher = previous.ranks.launcher.successor() if previous else launcher or _choose_launcher(options)
    shipper = previous.shipper if previous else Shipper()
    ranks = Ranks(launcher, layouts, shipper)
    try:
        ranks.start(options.start_timeout)
        device, patience = launcher.device, max(options.start_timeout, options.step_timeout)
        if device == "cuda" and not previous:
            for shortage in cpu_shortages(ranks.hellos.values(), socket.gethostname()):
                warn(shortage)
        batched_tokens = step_tokens(options, device)
        is_shared = len(set(launcher.places)) < options.world_size or launcher.device_share < 1
        shares_a_gpu = device == "cuda" and is_shared  # then one cannot capture
        options = replace(
            options, max_num_batched_tokens=batched_tokens, enforce_eager=options.enforce_eager or shares_a_gpu
        )
        layers_done = [0] * len(layouts)

        def report(rank: int, progress: Progress) -> None:
            layers_done[rank] = progress.layers
            if on_progress:
                on_progress(sum(layers_done), options.tp * model.spec.num_layers)

        load = Load(
            spec=model.spec,
            tensors=model.tensors,
            options=replace(options, tokenizer=None, chat_template=None, original_model=None),  # these may be paths
            devices=launcher.devices,
            threads=launcher.threads,
            store=launcher.store,
        )
        loaded = [_own_share(rank, launcher) for rank in ranks.ask(load, Loaded, patience, report)]
        for warning in dict.fromkeys(warning for rank in loaded for warning in rank.warnings):
            warn(warning)
        hosts = [ranks.hellos[layout.rank].host for layout in layouts]
        budgets = (
            previous.budgets
            if previous
            else compute_budgets(options, model.spec, device, loaded, launcher.places, hosts, at_hand)
        )
        sizes = Allocate(
            budgets.num_blocks, budgets.max_model_len, budgets.host_bytes, budgets.num_slots, budgets.num_states
        )
        ranks.ask(sizes, Ready, patience, report)
    except BaseException:
        ranks.close()
        raise
    _log.info("the KV cache holds %d tokens; a request may have %d", budgets.kv_tokens, budgets.max_model_len)
    _log.info("the adapter cache has %s", budgets.describe_adapter_room())
    if budgets.max_rows < options.max_batch_size and not previous:
        warn(
            f"the KV cache has room for the recurrent states of {budgets.max_rows} sequences at once, so "
            f"max_batch_size is lowered from {options.max_batch_size}; raise kv_cache_bytes for more"
        )
    infos = [
        RankInfo(
            rank=layout.rank,
            stage=layout.stage,
            tp_rank=layout.tp_rank,
            host=ranks.hellos[layout.rank].host,
            pid=ranks.hellos[layout.rank].pid,
            layers=layout.layers,
            backend=loaded[layout.rank].backend,
            replica=launcher.replica or 0,
        )
        for layout in layouts
    ]
    return Deployment(
        model, layouts, ranks, options, budgets, infos, all(rank.is_asynchronous for rank in loaded), device, shipper
    )


def _own_share(rank: Loaded, launcher: Launcher) -> Loaded:
    """Leaves the other replicas their part of the memory that a rank found free."""
    free, free_host = int(rank.free_bytes * launcher.device_share), int(rank.free_host_bytes * launcher.node_share)
    return replace(rank, free_bytes=free, free_host_bytes=free_host)
