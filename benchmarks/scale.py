"""Llama-3-70B on simulated H100s: python benchmarks/scale.py [--pp 2 4 8] [--streamed]

The controller, its scheduler and its sockets are real, and their time on this machine is added to the simulated clock.
The ranks are a cost model. The requests are a closed loop, and only the time when all places are taken is counted.
"""

import argparse
import heapq
import itertools
import queue
import random
import socket
import statistics
import threading
import time
from types import SimpleNamespace

import numpy as np

from manylora import SamplingParams
from manylora.adapters.registry import Registration
from manylora.cluster.controller import Controller
from manylora.cluster.decoding.jobs import Job
from manylora.cluster.deploy.ranks import Ranks, Reply
from manylora.cluster.deploy.startup import Deployment
from manylora.formats.canonical import Changes, Checkpoint
from manylora.formats.vocabularies import open_tokenizer
from manylora.frontend.requests import JobMaker
from manylora.frontend.text import Tokenizers
from manylora.model.budgets import Budgets
from manylora.model.families import parse_config
from manylora.model.layout import Layout
from manylora.protocol.commands import Outputs, Prepare, Prepared, Step
from manylora.protocol.fields import Fields
from manylora.protocol.options import Options
from manylora.protocol.wire import Channel

LLAMA_3_70B = {"model_type": "llama", "hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
LLAMA_3_70B |= {"num_attention_heads": 64, "num_key_value_heads": 8, "vocab_size": 128256}
LLAMA_3_70B |= {"max_position_embeddings": 8192}
SPEC = parse_config(Fields(LLAMA_3_70B, "Llama-3-70B"))
TOKENIZER, KNOWN_TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 49000  # only to make decoding cost what it does
TP, ADAPTERS, ADAPTER_RANK = 8, 64, 16

# An H100 SXM's published peaks, times a guess at the share that kernels reach.
FLOPS, MEMORY, NVLINK, NETWORK = 0.6 * 989e12, 0.8 * 3.35e12, 0.7 * 450e9, 0.8 * 50e9
LAYER_LATENCY, COLLECTIVE_LATENCY, MESSAGE_LATENCY = 40e-6, 12e-6, 100e-6


def stage_seconds(layout, step, adapters):
    _, starts, lengths, _ = step.segments.T.astype(np.int64)
    tokens, hidden = len(step.tokens), SPEC.hidden_size
    q, kv, ffn, vocab = (len(layout.axes[axis]) for axis in ("q", "kv", "ffn", "vocab"))

    def product(elements, rows):
        return max(2 * elements * rows / FLOPS, 2 * elements / MEMORY)

    linears = product(hidden * (2 * q + 2 * kv + 3 * ffn), tokens)
    factors = ADAPTER_RANK * (7 * hidden + 2 * q + 2 * kv + 3 * ffn)
    lora = max(2 * factors * tokens / FLOPS, 2 * factors * adapters / MEMORY)
    pairs, context = (lengths * (starts + lengths / 2)).sum(), (starts + lengths).sum()
    attention = max(4 * q * pairs / FLOPS, 4 * kv * context / MEMORY)
    all_reduces = 2 * (COLLECTIVE_LATENCY + 2 * (TP - 1) / TP * 2 * tokens * hidden / NVLINK)
    head = product(hidden * vocab, len(step.targets)) + 8 * vocab * len(step.targets) / MEMORY
    return len(layout.layers) * (LAYER_LATENCY + linears + lora + attention + all_reduces) + head * layout.is_last_stage


class SimulatedRanks(Ranks):
    """The clock stands still while this class works, and runs at this machine's speed while the controller does."""

    def __init__(self, layouts, words, running, steps):
        super().__init__(SimpleNamespace(stop=lambda: None), layouts)
        pairs = [socket.socketpair() for _ in layouts]
        self._channels = {rank: Channel(ours) for rank, (ours, _) in enumerate(pairs)}
        self._far_ends, self._stages = [theirs for _, theirs in pairs], layouts[::TP]
        self._replies, self._order, self._slots, self._rng = [], itertools.count(), {}, np.random.default_rng(0)
        self._now, self._resumed, self._free_at = 0, None, [0] * len(self._stages)
        self._words = np.array(words, np.int32)
        self._spent, self._running, self._wanted = 0, running, steps
        self.top_up, self.records, self.done = lambda: None, [], threading.Event()

    def _pause(self):
        if self._resumed is not None:
            spent = time.thread_time() - self._resumed
            self._now, self._spent = self._now + spent, self._spent + spent

    def broadcast(self, message, timeout):
        super().broadcast(message, timeout)
        self._pause()
        for connection in self._far_ends:
            connection.recv(1 << 20)
        if isinstance(message, Step):
            self._run(message)
        elif isinstance(message, Prepare):
            for rank in self._channels:
                self._reply_at(self._now, Reply(rank, Prepared(message.adapter_id, None)))
        self._resumed = time.thread_time()

    def _run(self, step):
        self._slots |= {opened.row: opened.slot for opened in step.opened}
        adapters = len({self._slots[row] for row in step.segments[:, 0].tolist()})
        arrives, busy = self._now + MESSAGE_LATENCY, 0
        for stage, layout in enumerate(self._stages):
            seconds = stage_seconds(layout, step, adapters)
            self._free_at[stage], busy = max(arrives, self._free_at[stage]) + seconds, busy + seconds
            arrives = self._free_at[stage] + COLLECTIVE_LATENCY + 4 * len(step.tokens) * SPEC.hidden_size / NETWORK
        tokens = self._rng.choice(self._words, len(step.targets))
        outputs = Outputs(tokens=tokens, logprobs=np.zeros(len(tokens), np.float32), top_logprobs={})
        self._reply_at(self._free_at[-1] + MESSAGE_LATENCY, Reply(0, outputs))
        if not self.done.is_set():
            self.records.append((self._free_at[-1], busy, self._spent, len(tokens), self._running()))
        self._spent = 0
        if len(self.records) == self._wanted:
            self.done.set()

    def _reply_at(self, when, reply):
        heapq.heappush(self._replies, (when, next(self._order), reply))

    def receive(self, timeout):
        self._pause()
        if self._inbox.empty() and self._replies:
            self.top_up()
            when, _, event = heapq.heappop(self._replies)
            self._now = max(self._now, when)
        else:
            event = self._inbox.get()
        self._resumed = time.thread_time()
        return event


def simulate(pp, options):
    settings = Options(tp=TP, pp=pp, max_batch_size=options.running, max_num_batched_tokens=4096)
    layouts = [Layout(SPEC, TP, pp, rank) for rank in range(TP * pp)]
    model = Checkpoint(spec=SPEC, tensors={}, dtype="bfloat16", tokenizer=open_tokenizer(TOKENIZER))
    contents = SimpleNamespace(changes=Changes(vocab_size=SPEC.vocab_size), tokenizer=None)
    adapters = {str(number): Registration(number + 1, str(number), contents, 1) for number in range(ADAPTERS)}
    tokenizers = Tokenizers(model, None, None)
    maker = JobMaker(model, SimpleNamespace(find=adapters.get), tokenizers, SPEC.max_positions)
    words = [token for token in range(KNOWN_TOKENS) if tokenizers.find(None).decode([token]).isascii()]
    rng, ended = random.Random(0), queue.SimpleQueue()
    events = SimpleNamespace(put=lambda event: isinstance(event, Job) and ended.put(None))

    def submit(count):
        def about(mean):
            return rng.randint(mean // 4, mean * 7 // 4)

        prompts = [rng.choices(words, k=about(options.input_len)) for _ in range(count)]
        params = [SamplingParams(max_tokens=about(options.output_len), ignore_eos=True) for _ in prompts]
        names = rng.choices(list(adapters), k=count)
        if count:
            controller.submit(maker.generations(prompts, params, names, events, streamed=options.streamed))

    settling = 2 * options.output_len * pp  # steps, until the first requests have all been replaced
    ranks = SimulatedRanks(layouts, words, lambda: controller.scheduler.num_running, settling + options.steps)
    blocks = 4 * options.running * (options.input_len + options.output_len) // 16
    budgets = Budgets(blocks, blocks, SPEC.max_positions, ADAPTERS)
    controller = Controller(Deployment(model, layouts, ranks, settings, budgets, [], is_asynchronous=True))
    ranks.top_up = lambda: submit(len([ended.get() for _ in range(ended.qsize())]))
    submit(2 * options.running)
    finished = ranks.done.wait(1200)
    controller.close()
    assert finished, "the simulation stalled"
    ends, busy, spent, outputs, running = zip(*ranks.records[settling:], strict=True)
    seconds, spent = ends[-1] - ends[0], [1000 * each for each in spent]
    return (
        f"{pp:2} {statistics.mean(running):8.0f} {1000 * seconds / (len(ends) - 1):8.1f} "
        f"{1 - sum(busy[1:]) / (pp * seconds):6.1%} {statistics.mean(spent):9.2f} {statistics.median(spent):7.2f} "
        f"{sum(outputs[1:]) / seconds:9.0f}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--pp", type=int, nargs="+", default=[2, 4, 8])
    parser.add_argument("--running", type=int, default=1024)
    parser.add_argument("--input-len", type=int, default=512, help="the mean; lengths are a quarter to 7/4 of it")
    parser.add_argument("--output-len", type=int, default=256, help="likewise")
    parser.add_argument("--steps", type=int, default=1000, help="that are counted")
    parser.add_argument("--streamed", action="store_true", help="decode and send every token as it comes")
    options = parser.parse_args()
    print("Simulated. A step and the controller's time for it are in ms.")
    print("PP  running     step   idle controller  median  tokens/s")
    for pp in options.pp:
        print(simulate(pp, options), flush=True)


if __name__ == "__main__":
    main()
