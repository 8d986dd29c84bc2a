"""Brings up the ranks: launch, load the weights, then size and allocate the KV cache."""

import logging
import queue
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeVar

from manylora.cluster.budgets import Budgets, plan_budgets
from manylora.cluster.launcher import Launcher, ThreadLauncher
from manylora.cluster.ranks import Ranks
from manylora.errors import ManyLoraError, warn
from manylora.formats.canonical import Checkpoint
from manylora.layout import Layout
from manylora.options import Options
from manylora.plan import BLOCK_TOKENS, Allocate, Load, Loaded, Progress, Ready
from manylora.results import RankInfo

_BATCHED_TOKENS = {"cpu": 512, "cuda": 4096}
_log = logging.getLogger("manylora")

T = TypeVar("T")
OnProgress = Callable[[int, int], None]


@dataclass(frozen=True)
class Deployment:
    ranks: Ranks
    options: Options
    budgets: Budgets
    infos: list[RankInfo]


def _choose_launcher(options: Options) -> Launcher:
    if options.launcher == "threads" or (options.launcher == "auto" and options.world_size == 1):
        return ThreadLauncher(options)
    try:
        from manylora.cluster.ray_launcher import RayLauncher
    except ImportError as error:
        raise ManyLoraError(f"several ranks need Ray ({error}); pip install 'ray[default]'") from None
    return RayLauncher(options)


def deploy(model: Checkpoint, options: Options, layouts: list[Layout], on_progress: OnProgress | None) -> Deployment:
    if (options.max_model_len or 0) > model.spec.max_positions:
        raise ManyLoraError(
            f"max_model_len is {options.max_model_len}, but the model has {model.spec.max_positions} positions"
        )
    launcher = _choose_launcher(options)
    ranks = Ranks(launcher, layouts)
    try:
        ranks.start(options.start_timeout)
        device, patience = launcher.device, max(options.start_timeout, options.step_timeout)
        batched_tokens = options.max_num_batched_tokens or max(_BATCHED_TOKENS[device], options.max_batch_size)
        options = replace(options, max_num_batched_tokens=batched_tokens)
        layers_done = [0] * len(layouts)

        def ask(command: object, answer: type[T]) -> list[T]:
            """Loading may take long, so the clock restarts at every sign of progress."""
            ranks.broadcast(command, patience)
            answers: dict[int, T] = {}
            while len(answers) < len(layouts):
                try:
                    reply = ranks.receive(patience)
                except queue.Empty:
                    raise ranks.stall(f"loading made no progress for {patience:g} s") from None
                if isinstance(reply.message, answer):
                    answers[reply.rank] = reply.message
                elif isinstance(reply.message, Progress) and on_progress:
                    layers_done[reply.rank] = reply.message.layers
                    on_progress(sum(layers_done), options.tp * model.spec.num_layers)
            return [answers[rank] for rank in range(len(layouts))]

        load = Load(
            spec=model.spec,
            tensors=model.tensors,
            options=options,
            device=device,
            threads=launcher.threads,
            store=launcher.store,
        )
        loaded = ask(load, Loaded)
        for warning in dict.fromkeys(warning for rank in loaded for warning in rank.warnings):
            warn(warning)
        budgets = plan_budgets(options, model.spec.max_positions, device, loaded, launcher.places)
        ask(Allocate(budgets.num_blocks, budgets.max_model_len), Ready)
    except BaseException:
        ranks.close()
        raise
    _log.info(
        "the KV cache holds %d tokens; a request may have %d", budgets.num_blocks * BLOCK_TOKENS, budgets.max_model_len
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
        )
        for layout in layouts
    ]
    return Deployment(ranks, options, budgets, infos)
