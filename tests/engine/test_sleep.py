"""Lending the engine's memory to a trainer. test_gpu_logic.py has what differs on a GPU."""

import asyncio
import gc
import json
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file
from serving import held_steps, wait_until
from tiny import assert_matches, prompts, sampled

from manylora import LLM, AsyncLLM, ManyLoraError
from manylora.cluster.deploy import ranks
from manylora.errors import EngineError
from manylora.kernels.cpu.backend import CpuKernels

REQUESTS = (prompts(40, 9, 33, 20), sampled(), [None, "wide", "own", {"one": 1, "own": 0.5}])


def tensors_of(folder):
    return load_file(folder / "adapter_model.safetensors"), json.loads((folder / "adapter_config.json").read_text())


def add(llm, name, folder):
    tensors, config = tensors_of(folder)
    return llm.add_adapter(name, tensors, config=config)


@pytest.mark.parametrize("topology", [{}, {"tp": 2, "pp": 2}], ids=str)
def test_answers_have_the_same_bits_after_sleep(zoo, topology):
    with zoo.engine(**topology) as llm:
        add(llm, "own", zoo.adapters["five"])
        expected = llm.generate(*REQUESTS)
        assert_matches(expected[2], zoo.model, zoo.adapters["five"])
        for levels in ([1], [2], [1, 2, 1], []):
            for level in levels:
                llm.sleep(level)
                assert (llm.is_sleeping, llm._engine.stats().state) == (True, "sleeping")
                with pytest.raises(EngineError, match="asleep; call wake_up"):
                    llm.generate(*REQUESTS)
            assert bool(llm._engine.stats().adapter_bytes_used) == (2 not in levels)
            llm.wake_up()
            results = llm.generate(*REQUESTS)
            assert [result.outputs for result in results] == [result.outputs for result in expected]
            assert (results[0].num_cached_tokens, llm.is_sleeping) == (0 if levels else 32, False)
        with pytest.raises(ManyLoraError, match="level is 3"):
            llm.sleep(3)


def test_the_memory_goes_without_the_garbage_collector(zoo, monkeypatch):
    """The server freezes the collector's view of a rank that is a thread."""
    mappings, frombuffer = [], torch.frombuffer
    monkeypatch.setattr(
        torch, "frombuffer", lambda own, **as_: mappings.append(weakref.ref(own)) or frombuffer(own, **as_)
    )
    gc.disable()
    try:
        with zoo.engine(backend=CpuKernels.name) as llm:
            llm.generate(prompts(9), sampled(), "wide")
            llm.sleep(1)
            assert sum(each() is not None for each in mappings) == 2  # the weights and the adapter
            llm.sleep(2)
            assert not any(each() for each in mappings)
            llm.wake_up()
            assert any(each() for each in mappings)
        assert not any(each() for each in mappings)
    finally:
        gc.enable()


def test_requests_under_way_finish_first(zoo, llm, monkeypatch):
    expected = llm.generate(prompts(9), sampled(), "one")[0].outputs
    with zoo.engine() as engine, ThreadPoolExecutor() as pool:
        with held_steps(monkeypatch, 2) as asked:
            running = pool.submit(engine.generate, prompts(9), sampled(), "one")
            wait_until(lambda: len(asked) > 2)
            sleeping = pool.submit(engine.sleep, 2)
            wait_until(lambda: engine.is_sleeping)
            with pytest.raises(EngineError, match="asleep"):
                engine.score(prompts(9))
            assert not sleeping.done()
        sleeping.result()
        assert running.result()[0].outputs == expected


def test_adapters_change_during_sleep(zoo):
    async def main():
        async with AsyncLLM(zoo.model, {"own": zoo.adapters["one"], "gone": zoo.adapters["three"]}) as llm:
            await llm.sleep()
            await llm.remove_adapter("gone")
            tensors, config = tensors_of(zoo.adapters["five"])
            version = await llm.add_adapter("own", tensors, config=config)
            tensors[name := max(tensors)][0, 0] = torch.nan
            with pytest.raises(ManyLoraError, match=f"{name}.* holds NaN"):
                await llm.add_adapter("own", tensors, config=config)
            await llm.wake_up()
            (result,) = await llm.generate(prompts(9), sampled(), "own")
            assert (llm.adapters, result.adapter_version) == (["own"], version)
            assert_matches(result, zoo.model, zoo.adapters["five"])

    asyncio.run(main())


def test_a_failed_wake_up_can_be_repeated(zoo, tmp_path):
    model = zoo.copy("tiny", tmp_path)
    with LLM(model, launcher="threads", tp=2, pp=2) as llm:
        llm.sleep(2)
        shard = max(model.glob("*.safetensors"))
        shard.rename(tmp_path / "away")
        with pytest.raises(EngineError, match=f"still asleep.*{shard.name} is missing"):
            llm.wake_up()
        assert llm.is_sleeping
        (tmp_path / "away").rename(shard)
        llm.wake_up()
        assert_matches(llm.generate(prompts(9), sampled())[0], zoo.model, None)
        assert llm._engine.stats().restarts == 0


def test_ranks_that_die_asleep_start_again_only_at_wake_up(zoo, monkeypatch):
    monkeypatch.setattr(ranks, "_GRACE_SECONDS", 0.01)
    with zoo.engine() as llm:
        llm.sleep(2)
        supervisor = llm._engine._core.replicas[0].supervisor
        (old := supervisor.deployment).ranks._channels[0].shut_down()
        wait_until(lambda: old.ranks._is_closed)
        supervisor._thread.join(0.5)
        assert (supervisor.deployment is old, llm._engine.stats().state) == (True, "sleeping")
        llm.wake_up()
        assert supervisor.deployment is not old
        assert_matches(llm.generate(prompts(9), sampled(), "one")[0], zoo.model, zoo.adapters["one"])
