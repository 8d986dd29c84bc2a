"""Replicas of Llama-3-70B on simulated H100s: python benchmarks/replicas.py [--dp 16] [--adapters 10000]

The router and the cores are real. Each replica's ranks are the cost model of scale.py, at TP 8, and load one adapter at
a time. The front end and the cores take no time. Adapters are chosen by Zipf's law, in a closed loop that keeps as many
requests open as there are rows. Counting starts once the adapter caches have had time to fill.
"""

import argparse
import heapq
import itertools

import numpy as np
from scale import SPEC, TP, queue_step, random_outputs, random_request

from manylora.cluster.core import Core
from manylora.frontend.router import Demand, Router
from manylora.model.layout import Layout
from manylora.protocol import messages
from manylora.protocol.commands import Commit, Prepare, Prepared, Step

LOAD_SECONDS = 0.1  # a guess: a rank's 200 MB of an adapter of rank 16, at 2 GB/s


class Replica:
    def __init__(self, options, clock):
        blocks = 4 * options.rows * (options.input_len + options.output_len) // 16
        config = messages.CoreConfig(
            num_ranks=1,
            num_stages=1,
            max_rows=options.rows,
            max_step_tokens=4096,
            num_blocks=blocks,
            max_idle_blocks=blocks,
            adapter_bytes=options.room,
            step_timeout=300,
            is_asynchronous=True,
        )
        self.core = Core(config, clock)
        self.core.from_front_end(messages.Attach(0))
        self.free_at, self.loader_free_at, self.slots = [0], 0, {}


class Simulation:
    def __init__(self, dp, options, *, is_round_robin):
        self.options, self.rng, self.ids, self.now = options, np.random.default_rng(0), itertools.count(1), 0
        self.replicas = [Replica(options, lambda: self.now) for _ in range(dp)]
        self.router, self.turns = Router(dp, options.rows), itertools.cycle(range(dp)) if is_round_robin else None
        self.stages = [Layout(SPEC, TP, 1, 0)]
        self.odds = np.cumsum(1 / np.arange(1, options.adapters + 1))
        self.replies, self.open, self.tokens, self.finished = [], {}, 0, 0
        for _ in range(dp * options.rows):
            self.submit()
        for number in range(dp):
            self.run_core(number)

    def submit(self):
        adapter = 1 + int(self.odds.searchsorted(self.rng.random() * self.odds[-1]))
        request = random_request(self.rng, next(self.ids), adapter, 0, self.options)
        demand = Demand("", adapter, 1, request.tokens.tolist())
        number = self.router.place(demand, [next(self.turns)] if self.turns else range(len(self.replicas)))
        self.open[request.id] = (demand, number)
        self.replicas[number].core.from_front_end(messages.AddAdapter(adapter, "", 1, b""))
        self.replicas[number].core.from_front_end(messages.Submit((request,)))

    def run_core(self, number):
        replica = self.replicas[number]
        for command in replica.core.commands():
            if isinstance(command, Step):
                replica.slots |= {opened.row: opened.slot for opened in command.opened}
                adapters = len({replica.slots[row] for row in command.segments[:, 0].tolist()})
                when, _ = queue_step(self.stages, replica.free_at, command, adapters, self.now)
                reply = random_outputs(self.rng, command)
            elif isinstance(command, Prepare):
                when = replica.loader_free_at = max(self.now, replica.loader_free_at) + LOAD_SECONDS
                reply = Prepared(command.adapter_id, None)
            elif isinstance(command, Commit):
                when, reply = max(self.now, *replica.free_at), Prepared(command.adapter_id, None)
            else:
                continue
            heapq.heappush(self.replies, (when, next(self.ids), number, reply))
        report = replica.core.to_front_end[:]
        replica.core.to_front_end.clear()
        for message in report:
            if isinstance(message, messages.StepOutputs):
                self.tokens += len(message.tokens)
            elif isinstance(message, messages.AdapterState):
                self.router.note_adapter(number, message.id, is_held=message.state == "resident")
            elif isinstance(message, messages.Finished):
                self.router.release(*self.open.pop(message.request))
                self.finished += 1
                self.submit()

    def run_until(self, seconds):
        """Returns the tokens, the finished requests and the adapter loads so far."""
        while self.now < seconds:
            self.now, _, number, reply = heapq.heappop(self.replies)
            self.replicas[number].core.from_rank(reply)
            self.run_core(number)
        return np.array([self.tokens, self.finished, sum(each.core.stats().adapter_loads for each in self.replicas)])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--dp", type=int, default=16)
    parser.add_argument("--adapters", type=int, default=10000)
    parser.add_argument("--rows", type=int, default=256, help="of a replica")
    parser.add_argument("--room", type=int, default=256, help="the adapters that a replica holds")
    parser.add_argument("--input-len", type=int, default=512, help="the mean; lengths are a quarter to 7/4 of it")
    parser.add_argument("--output-len", type=int, default=256, help="likewise")
    parser.add_argument("--seconds", type=float, default=90, help="simulated, that are counted after as many again")
    options = parser.parse_args()
    print("Simulated.\nreplicas  routing       tokens/s  loads per request")
    for dp, routing in ((1, "router"), (options.dp, "router"), (options.dp, "round robin")):
        simulation = Simulation(dp, options, is_round_robin=routing != "router")
        before = simulation.run_until(options.seconds)
        tokens, requests, loads = simulation.run_until(2 * options.seconds) - before
        print(f"{dp:8}  {routing:12} {tokens / options.seconds:9.0f}  {loads / requests:17.3f}", flush=True)


if __name__ == "__main__":
    main()
