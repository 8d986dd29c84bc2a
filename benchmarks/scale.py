"""Llama-3-70B on simulated H100s: python benchmarks/scale.py [--pp 2 4 8]

The core, its loop and its sockets are real, and their time on this machine is added to the simulated clock. Every token
is sent on to the front end, as for a stream. The ranks are a cost model. The requests are a closed loop, and only the
time after the first of them have all been replaced is counted.
"""

import argparse
import heapq
import itertools
import select
import socket
import statistics
import time

import numpy as np

from manylora.cluster.loop import CoreLoop
from manylora.model.families import parse_config
from manylora.model.layout import Layout
from manylora.protocol import messages
from manylora.protocol.commands import Commit, Outputs, Prepare, Prepared, Sampling, Step
from manylora.protocol.fields import Fields
from manylora.protocol.wire import Channel

LLAMA_3_70B = {"model_type": "llama", "hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
LLAMA_3_70B |= {"num_attention_heads": 64, "num_key_value_heads": 8, "vocab_size": 128256}
LLAMA_3_70B |= {"max_position_embeddings": 8192}
SPEC = parse_config(Fields(LLAMA_3_70B, "Llama-3-70B"))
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


def queue_step(stages, free_at, step, adapters, sent):
    """Queues a step behind those that the stages have. Returns when its outputs are back, and its busy time."""
    arrives, busy = sent + MESSAGE_LATENCY, 0
    for stage, layout in enumerate(stages):
        seconds = stage_seconds(layout, step, adapters)
        free_at[stage], busy = max(arrives, free_at[stage]) + seconds, busy + seconds
        arrives = free_at[stage] + COLLECTIVE_LATENCY + 4 * len(step.tokens) * SPEC.hidden_size / NETWORK
    return free_at[-1] + MESSAGE_LATENCY, busy


def random_request(rng, key, adapter, tenant, options):
    def about(mean):
        return int(rng.integers(mean // 4, mean * 7 // 4 + 1))

    length = about(options.input_len)
    return messages.Generate(
        id=key,
        owner=messages.Owner(tenant=str(tenant), weight=1 + tenant % 3, call=key, salt=tenant.to_bytes(16)),
        adapter=adapter,
        tokens=rng.integers(1, SPEC.vocab_size, length, np.int32),
        source=np.zeros(0, np.int32),
        max_length=length + about(options.output_len),
        sampling=Sampling(prompt_length=length, stop_token_ids=(0,)),  # which is looked for, and never comes
        seeds=(0,),
        forced={},
        mask=None,
        beams=None,
    )


def random_outputs(rng, step):
    tokens = rng.integers(1, SPEC.vocab_size, len(step.targets), np.int32)
    return Outputs(tokens=tokens, logprobs=np.zeros(len(tokens), np.float32), top_logprobs={})


def available(channel):
    """All the messages that have been sent to it."""
    received = []
    while select.select([channel.socket], [], [], 0)[0]:
        received += channel.receive_available()
    return received


class Simulation:
    """The clock jumps to the ranks' next reply, and runs at this machine's speed while the core works."""

    def __init__(self, pp, options):
        blocks = 4 * options.running * (options.input_len + options.output_len) // 16
        config = messages.CoreConfig(
            num_ranks=TP * pp,
            num_stages=pp,
            max_rows=options.running,
            max_step_tokens=4096,
            num_blocks=blocks,
            max_idle_blocks=blocks,
            adapter_bytes=ADAPTERS,
            step_timeout=300,
            is_asynchronous=True,
        )
        self.front_end, theirs = map(Channel, socket.socketpair())
        self.loop, self.ranks = CoreLoop(theirs, config), []
        adapters = [messages.AddAdapter(1 + number, str(number), 1, b"") for number in range(ADAPTERS)]
        self.front_end.send([*adapters, messages.Attach(0)])
        for _ in range(config.num_ranks):
            ours, theirs = socket.socketpair()
            self.front_end.send_socket(theirs)
            self.ranks.append(Channel(ours))
        self.options, self.rng, self.ids = options, np.random.default_rng(0), itertools.count(1)
        self.stages = [Layout(SPEC, TP, pp, TP * stage) for stage in range(pp)]
        self.now, self.free_at, self.spent = 0, [0] * pp, 0
        self.replies, self.slots, self.records = [], {}, []
        self.unsent, self.running = 2 * options.running, 0

    def request(self):
        tenant, adapter = int(self.rng.integers(self.options.tenants)), int(self.rng.integers(ADAPTERS)) + 1
        return random_request(self.rng, next(self.ids), adapter, tenant, self.options)

    def turn(self):
        if count := min(self.unsent, 16):  # few enough for the socket's buffer
            self.unsent -= count
            self.front_end.send([messages.Submit(tuple(self.request() for _ in range(count)))])
        elif self.replies:
            when, _, reply = heapq.heappop(self.replies)
            self.now = max(self.now, when)
            self.ranks[-TP].send(reply)
        started = time.thread_time()
        self.loop.turn(0)
        seconds = time.thread_time() - started
        self.now, self.spent = self.now + seconds, self.spent + seconds

        for message in itertools.chain(*available(self.front_end)):
            self.unsent += isinstance(message, messages.Finished)
            self.running = message.running if isinstance(message, messages.Stats) else self.running
        for channel in self.ranks[1:]:
            while select.select([channel.socket], [], [], 0)[0]:
                channel.socket.recv(1 << 20)
        for command in available(self.ranks[0]):
            if isinstance(command, Step):
                self.run_step(command)
            elif isinstance(command, Prepare | Commit):
                for channel in self.ranks:
                    channel.send(Prepared(command.adapter_id, None))

    def run_step(self, step):
        self.slots |= {opened.row: opened.slot for opened in step.opened}
        adapters = len({self.slots[row] for row in step.segments[:, 0].tolist()})
        back, busy = queue_step(self.stages, self.free_at, step, adapters, self.now)
        heapq.heappush(self.replies, (back, len(self.records), random_outputs(self.rng, step)))
        self.records.append((self.free_at[-1], busy, self.spent, len(step.targets), self.running))
        self.spent = 0


def simulate(pp, options):
    simulation, settling = Simulation(pp, options), 2 * options.output_len * pp
    while len(simulation.records) < settling + options.steps:
        simulation.turn()
    ends, busy, spent, outputs, running = zip(*simulation.records[settling:], strict=True)
    seconds, spent = ends[-1] - ends[0], [1000 * each for each in spent]
    return (
        f"{pp:2} {statistics.mean(running):8.0f} {1000 * seconds / (len(ends) - 1):8.1f} "
        f"{1 - sum(busy[1:]) / (pp * seconds):6.1%} {statistics.mean(spent):6.2f} {statistics.median(spent):7.2f} "
        f"{sum(outputs[1:]) / seconds:9.0f}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--pp", type=int, nargs="+", default=[2, 4, 8])
    parser.add_argument("--running", type=int, default=1024)
    parser.add_argument("--tenants", type=int, default=1, help="of weights 1 to 3. Each request is a call of its own")
    parser.add_argument("--input-len", type=int, default=512, help="the mean; lengths are a quarter to 7/4 of it")
    parser.add_argument("--output-len", type=int, default=256, help="likewise")
    parser.add_argument("--steps", type=int, default=1000, help="that are counted")
    options = parser.parse_args()
    print("Simulated. A step and the core's time for it are in ms.")
    print("PP  running     step   idle   core  median  tokens/s")
    for pp in options.pp:
        print(simulate(pp, options), flush=True)


if __name__ == "__main__":
    main()
