"""What a step costs a GPU, counted at Llama-3-8B's shape: launches, operations, blocks and bytes."""

import math
import threading
import weakref
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import triton.language as tl
from stub_gpu import H100_PROCESSORS, LLAMA_3_8B, StubKernels, make_runner, make_step
from torch.utils._python_dispatch import TorchDispatchMode

from manylora.adapters.slices import largest_slice
from manylora.formats.canonical import Changes, Lora, Term
from manylora.kernels.batching import cut
from manylora.kernels.interface import StepShape
from manylora.kernels.reference import ReferenceKernels
from manylora.kernels.stream import Stream
from manylora.kernels.triton import lora, sampling, sampling_ops
from manylora.kernels.triton.backend import TritonKernels
from manylora.model.budgets import LOADING_BYTES
from manylora.storage.tensors import LazyTensor, Noise
from manylora.worker import warmup
from manylora.worker.adapters.host_cache import HostCache
from manylora.worker.adapters.loading import read_slice
from manylora.worker.comm.groups import ThreadFabric
from manylora.worker.comm.handover import for_residuals

pytestmark = pytest.mark.long
VOCAB = LLAMA_3_8B["vocab_size"]
NARROW = LLAMA_3_8B | {"vocab_size": 512}  # for the counts that the head has no part in


class Operations(TorchDispatchMode):
    """Counts torch's operations, and the most bytes that their results have held at once."""

    def __init__(self):
        super().__init__()
        self.count = self.bytes = self.peak = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        self.count += not op.is_view
        if isinstance(result, torch.Tensor) and not op.is_view and not op._schema.is_mutable:
            self.hold(size := result.nbytes)
            weakref.finalize(result.untyped_storage(), self.hold, -size)
        return result

    def hold(self, size):
        self.bytes += size
        self.peak = max(self.peak, self.bytes)


def with_adapters(config, count, **options):
    kernels = StubKernels()
    runner, layout, _ = make_runner(kernels, config, slots=256, **{"max_num_batched_tokens": 2048} | options)
    for slot in range(count):
        runner.tables.install(slot, replace(warmup.empty_adapter(layout), entries={}))
    runner.tables.current.ranks[:, :, :count] = 16
    return kernels, runner


def test_steps_with_prompts_replay_what_was_recorded_at_the_start():
    kernels, runner = with_adapters(NARROW | {"hidden_size": 512, "intermediate_size": 512}, 0, max_batch_size=64)
    runner.warm_up(lambda: None, record=True)
    kernels.recordings = 0
    for prompt in (2, 5, 128, 700, 961, 1985):
        for slots in (-1, range(64)):
            kernels.launches, kernels.replays = [], 0
            runner.step(make_step([1] * 63 + [min(prompt, 512)], slots) if prompt < 512 else mixed(prompt, slots))
            names = [launch.kernel.__name__ for launch in kernels.launches]
            assert (kernels.recordings, kernels.replays, names) == (0, 1, ["embed", "norm", "log_sum_exp", "pick"])
    for tokens in range(256, 2049):  # from where a step's time grows with its tokens, padding adds little
        assert tokens <= kernels.bucket(tokens, 4096, has_prompts=True) <= 1.125 * tokens


def mixed(prompt_tokens, slots):
    return make_step([1] * 60 + [prompt_tokens // 4] * 4, slots)


def test_the_samplers_operations_do_not_grow_with_the_batch():
    def operations(rows):
        kernels, runner = with_adapters(NARROW, 0)
        every = {"temperature": 1, "top_p": 0.9, "top_k": 9, "min_tokens": 5, "stop_token_ids": (3,)}
        every |= {"repetition_penalty": 1.2, "frequency_penalty": 1, "logit_bias": {1: 2}}
        step = replace(make_step([1] * rows, -1, 2, **every), masks=dict.fromkeys(range(rows), b"\xff" * 64))
        opened = (replace(each, sampling=replace(each.sampling, top_logprobs=1 + each.row % 4)) for each in step.opened)
        with Operations() as counted:
            runner.step(replace(step, opened=tuple(opened)))
        return counted.count + len(kernels.launches)

    assert operations(4) == operations(32) == operations(256)


def in_tp_ranks(tp, work):
    fabric, results = ThreadFabric(tp, 1), [None] * tp

    def run(rank):
        try:
            results[rank] = work(rank, fabric.communicator(rank).group)
        except BaseException:
            fabric.abort()
            raise

    threads = [threading.Thread(target=run, args=(rank,)) for rank in range(tp)]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    return results


def test_top_p_searches_a_whole_row_only_if_its_candidates_hold_too_little_mass(monkeypatch):
    noise, widths, logits_at = (
        torch.randn(1, VOCAB, generator=torch.Generator().manual_seed(0)),
        [],
        sampling._logits_at,
    )

    def reading(row, columns, width):
        widths.append(min(columns.shape[0].value, int(width.handle.data.item() - columns.handle.data[0])))
        return logits_at(row, columns, width)

    def passes(logits):
        widths.clear()
        filters = np.array([[1, 0, 0.9, 0]], np.float32)
        ours, theirs = (
            kind(Stream(), torch.float32).cutoff(logits, filters) for kind in (TritonKernels, ReferenceKernels)
        )
        assert (logits >= ours).sum() == (logits >= theirs).sum()
        return sum(widths) / logits.shape[1]

    monkeypatch.setattr(sampling, "_logits_at", reading)
    assert 1 <= passes(noise * 6) < 1.05  # for the total mass; torch makes one more, for the candidates
    assert passes(noise[:, :4000]) > 8


def test_tp_ranks_exchange_candidates_and_not_whole_rows():
    runner, _, peers = make_runner(StubKernels(), LLAMA_3_8B, tp=8, max_num_batched_tokens=256)
    runner.step(make_step([1] * 256, -1, temperature=1, top_p=0.9))
    assert sum(peers.gathered) < 0.03 * 256 * VOCAB // 8 * 4


@pytest.mark.parametrize("tp", [1, pytest.param(3, marks=pytest.mark.thorough)])
def test_candidates_and_the_search_give_the_cutoff_of_whole_rows(monkeypatch, tp):
    monkeypatch.setattr(sampling_ops, "CANDIDATES", 8)
    monkeypatch.setattr(sampling_ops, "GATHERED_BYTES", 0)
    logits = torch.randn(9, 900, generator=torch.Generator().manual_seed(0))
    logits[0] *= 9  # its candidates decide
    logits[4:6] = logits[4:6].clamp(max=2)  # more tokens tie with the k-th than there are candidates
    logits[6, 5:], logits[7, :600] = -torch.inf, -torch.inf  # as a grammar leaves them; some ranks have no token
    filters = [[1, 0, 0.9, 0], [1, 0, 0.9, 0], [0.5, 8, 0.7, 0], [3, 0, 0.99, 0.3], [1, 3, 0.5, 0], [1, 3, 1, 0]]
    filters = np.array([*filters, [1, 7, 0.9, 0], [1, 0, 0.8, 0], [1, 0, 1, 0.01]], np.float32)
    expected = ReferenceKernels(Stream(), torch.float32).cutoff(logits, filters)

    def cutoff(rank, group):
        kernels, own = TritonKernels(Stream(), torch.float32), logits.chunk(tp, 1)[rank].contiguous()
        return kernels.cutoff(own, filters) if tp == 1 else kernels.sharded_cutoff(own, filters, 300, group.all_gather)

    for found in in_tp_ranks(tp, cutoff):
        assert torch.equal(*((logits >= each[:, None]) & logits.isfinite() for each in (found, expected)))


def lora_work(monkeypatch, kernels):
    """Runs LoRA's launches without their arithmetic. Returns the blocks, those with work, and each (tile, tokens)."""
    launches = [each for each in kernels.launches if each.kernel in (lora.shrink, lora.expand)]
    working, tiles = set(), set()

    def note(rows, length):
        working.add((number, tl.program_id(0).handle.data.item()))
        tiles.add((tl.constexpr(rows).value, length.handle.data.item()))

    monkeypatch.setattr(lora, "_shrink_tile", lambda job, stride, depth, rows, *_: note(rows, job[2]))
    monkeypatch.setattr(
        lora, "_expand_tiles", lambda job, sums, bias, first, count, kind, rows, *_: note(rows, sums[4])
    )
    for number, each in enumerate(launches):  # noqa: B007 (`note` reads it)
        TritonKernels.launch(kernels, each.kernel, each.grid, *each.arguments, **each.constants)
    return sum(math.prod(each.grid) for each in launches), len(working), tiles


@pytest.mark.thorough
@pytest.mark.parametrize("slots", [0, range(256)], ids=["one adapter", "distinct"])
def test_most_lora_blocks_have_work(monkeypatch, slots):
    kernels, runner = with_adapters(NARROW, 256)
    runner.step(make_step([1] * 256, slots))
    blocks, working, _ = lora_work(monkeypatch, kernels)
    assert blocks <= 1.5 * working
    assert blocks <= 8 * 4 * H100_PROCESSORS  # a layer's eight launches, each no more than the GPU runs at once


def test_each_chunk_gets_the_smallest_tile_that_holds_it(monkeypatch):
    kernels, runner = with_adapters(NARROW | {"hidden_size": 128, "intermediate_size": 128}, 3)
    kernels.processors = 1
    runner.step(make_step([1, 9, 488, 64], [0, 1, 2, 2]))
    # Only the expand has a tile of one row.
    assert lora_work(monkeypatch, kernels)[2] == {(1, 1), (16, 1), (16, 9), (64, 64), (64, 40)}


def test_no_attention_block_has_over_three_times_the_mean_work():
    kernels, rng = StubKernels(), np.random.default_rng(0)
    for rows in (1, 2, 33, 64, 256, 1024):
        for usual in (1, 100, 1024, 8000):
            for longest in (1, 4000, 32000):
                contexts = np.append(rng.integers(1, usual + 1, rows - 1), longest).astype(np.int32)
                tiles = cut(np.ones(rows, np.int32), 1, contexts, np.arange(rows))
                (table,) = kernels.attention_tasks(tiles, contexts, StepShape(rows, rows, False, 32, 8, 128))
                token, _, context, _, split, splits, first_partial, _ = table[1 : 1 + table[0, 0]].T
                steps = -(-context // 64)
                work = steps * (split + 1) // splits - steps * split // splits
                assert np.array_equal(np.bincount(token, work), -(-contexts // 64))
                assert work.max() <= 3 * work.mean()
                assert 8 * len(work) >= min(8 * work.sum(), 2 * H100_PROCESSORS)  # enough to fill the GPU
                partials = (first_partial + split)[splits > 1]
                assert sorted(partials) == list(range(len(partials)))
                assert Counter(split[: table[0, 1]]) == Counter([0] * len(set(token[splits > 1])))


def test_a_short_prompt_after_a_long_context_is_split_too():
    tiles = np.array([[0, 32, 32000, 0]], np.int32)
    _, table = StubKernels().attention_tasks(tiles, tiles[:, 2], StepShape(32, 256, True, 32, 8, 128))
    assert 0.9 * H100_PROCESSORS <= 8 * table[0, 0] <= 2 * H100_PROCESSORS


@pytest.mark.parametrize(("dtype", "bytes_each"), [(torch.bfloat16, 2), (torch.float16, 4)], ids=str)
def test_a_rank_sends_only_its_share_to_the_next_stage(dtype, bytes_each):
    runner, _, peers = make_runner(StubKernels(dtype), NARROW, tp=4, pp=2, max_num_batched_tokens=256)
    runner.step(make_step([1, 99], -1))
    assert peers.sent == [100 * 4096 // 4 * bytes_each]


def test_uneven_shares_arrive_whole():
    residual, fabric, arrived = torch.randn(1, 10), ThreadFabric(4, 2), torch.zeros(4, 1, 10)

    def hand_over(rank, _):
        peers = for_residuals(fabric.communicator(rank), SimpleNamespace(tp=4, tp_rank=rank % 4), torch.bfloat16)
        peers.following.send(residual) if rank < 4 else peers.previous.receive(arrived[rank - 4])

    in_tp_ranks(8, hand_over)
    assert torch.equal(arrived, residual.bfloat16().float().expand(4, 1, 10))


@pytest.mark.parametrize(("rank", "tp"), [(16, 1), pytest.param(1000, 2, marks=pytest.mark.thorough)])
def test_loading_stays_within_the_budget(rank, tp):
    """An adapter is charged for all that it keeps, its own scratch included. DoRA's temporaries have their own room."""
    config = NARROW | {"hidden_size": 512}
    runner, layout, peers = make_runner(StubKernels(), config, tp=tp, max_num_batched_tokens=4096)
    scratch, before = runner.tables.lora_scratch, runner.tables.current

    def tensor(*shape):
        return LazyTensor.at("random", Noise("random", "bfloat16", 0, 0.02), "bfloat16", 0, shape)

    dora = Lora((0, "down"), (Term(tensor(rank, 14336), tensor(512, rank), 2),), tensor(512))
    changes, kernels = Changes(vocab_size=512, loras=(dora,)), ReferenceKernels(Stream(), torch.bfloat16)
    tensor(1).read()  # makes the pool of noise, which stands for a file and is no part of the count
    size = largest_slice(changes, [layout], torch.bfloat16)
    charged = size.bytes + scratch.own_bytes(size.rank)
    with Operations() as counted:
        adapter = read_slice(1, changes, layout, kernels, runner._decoder._weights, HostCache(0), scratch, lambda: None)
        assert counted.bytes == charged
        assert counted.peak <= charged + LOADING_BYTES // 2  # cuBLAS's workspace takes up to the other half
        adapter.finish(peers)
        assert counted.bytes == adapter.memory.nbytes + scratch.own_bytes(rank)
        runner.tables.install(0, adapter)
        assert runner.tables.current is before  # so the recorded steps stay valid
        del adapter
        runner.tables.clear(0)
        assert counted.bytes == 0
