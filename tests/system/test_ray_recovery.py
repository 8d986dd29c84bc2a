"""Signals to real Ray actors. One engine goes through all twelve cases, since starting ranks is what takes time."""

import itertools
import json
import os
import signal

import pytest
from pids import assert_gone
from safetensors.torch import load_file
from tiny import prompts, sampled

from manylora.cluster.deploy import ranks
from manylora.cluster.loop import CoreLoop
from manylora.protocol.commands import Prepare, Step

MOMENTS = {
    "prefill": lambda command: isinstance(command, Step) and command.segments[:, 2].max() > 1,
    "decode": lambda command: isinstance(command, Step) and command.segments[:, 1].min() > 30,
    "load": lambda command: isinstance(command, Prepare),
}
QUICK_CASE = (signal.SIGKILL, -1, "decode")


@pytest.fixture(scope="module")
def engine(zoo, ray_cluster):
    with zoo.engine(launcher="ray", pp=2, step_timeout=2, max_restarts=50) as engine:
        config = json.loads((zoo.adapters["wide"] / "adapter_config.json").read_text())
        engine.add_adapter("memory", load_file(zoo.adapters["wide"] / "adapter_model.safetensors"), config=config)
        yield engine


@pytest.mark.parametrize(
    ("number", "victim", "moment"),
    [
        pytest.param(*case, marks=() if case == QUICK_CASE else pytest.mark.thorough)
        for case in itertools.product([signal.SIGKILL, signal.SIGSTOP], [0, -1], MOMENTS)
    ],
    ids=str,
)
def test_streams_go_on_with_no_token_lost_or_repeated(zoo, llm, engine, monkeypatch, caplog, number, victim, moment):
    pids, broadcast, sent = [rank.pid for rank in engine.ranks], CoreLoop._broadcast, []

    def signal_first(self, command):
        if not sent and MOMENTS[moment](command):
            sent.append(os.kill(pids[victim], number))
        broadcast(self, command)

    inputs, params = prompts(25, 20, 28), sampled(24, top_p=0.9)
    expected = llm.generate(inputs, params, ["wide", None, "one"])
    monkeypatch.setattr(ranks, "_PROBE_SECONDS", 1)
    monkeypatch.setattr(CoreLoop, "_broadcast", signal_first)
    engine.add_adapter("file", zoo.adapters["one"])
    pieces = list(engine.stream(inputs, params, ["memory", None, "file"]))
    for index, result in enumerate(expected):
        own = [(*piece.token_ids, *piece.logprobs) for piece in pieces if piece.prompt_index == index]
        assert own == list(zip(result.outputs[0].token_ids, result.outputs[0].logprobs, strict=True))
    assert f"pid {pids[victim]} {'died' if number == signal.SIGKILL else 'does not answer'}" in caplog.text
    assert number == signal.SIGKILL or f"pid {pids[-1 - victim]}; last collective" in caplog.text
    assert not set(pids) & {rank.pid for rank in engine.ranks}
    assert_gone(set(pids))
