"""The scheduler and its caches, against a simulated rank that checks what every row reads."""

import random
from collections import deque
from types import SimpleNamespace

import pytest

from manylora.adapters.registry import Registration
from manylora.cluster.scheduling.blocks import BlockPool
from manylora.cluster.scheduling.residency import Residency
from manylora.cluster.scheduling.scheduler import Scheduler
from manylora.cluster.scheduling.sequence import Group, Sequence
from manylora.protocol.commands import (
    BLOCK_TOKENS,
    LAST_SAMPLE,
    NO_ADAPTER,
    SAMPLE,
    Commit,
    Evict,
    Prepare,
    Prepared,
    Sampling,
)


def next_token(adapter_and_source, seed, context):
    return hash((adapter_and_source, seed, *context)) % 3


class SimulatedRank:
    """Its KV for a position is the adapter, the source and the whole prefix, so reading anything else shows."""

    def __init__(self):
        self.kv, self.tables, self.rows, self.slots, self.prepared = {}, {}, {}, {NO_ADAPTER: 0}, set()
        self.last_samples = {}

    def command(self, command):
        match command:
            case Prepare(adapter_id):
                assert adapter_id not in self.prepared
                self.prepared.add(adapter_id)
            case Commit(adapter_id, slot):
                assert slot not in self.slots
                self.slots[slot] = adapter_id
            case Evict(adapter_id, _):
                self.prepared.remove(adapter_id)
                self.slots = {slot: held for slot, held in self.slots.items() if held != adapter_id}

    def cell(self, row, position):
        return self.tables[row][position // BLOCK_TOKENS], position % BLOCK_TOKENS

    def step(self, step):
        for source, target in step.copies.tolist():
            self.kv |= {(target, i): self.kv.get((source, i)) for i in range(BLOCK_TOKENS)}
        for opened in step.opened:
            self.rows[opened.row], self.tables[opened.row] = opened, {}
        for row, index, block in step.new_blocks.tolist():
            self.tables[row][index] = block
        source_tokens = iter(step.source_tokens.tolist())
        for row, _, length, _ in step.sources.tolist():
            for position in range(length):
                self.kv[self.cell(row, position)] = (self.slots[self.rows[row].slot], next(source_tokens))
        tokens, targets, outputs = iter(step.tokens.tolist()), iter(step.targets.tolist()), []
        for row, start, length, count in step.segments.tolist():
            source_row, source_length = self.rows[row].source
            source = [self.kv[self.cell(source_row, i)] for i in range(source_length)]
            own = (self.slots[self.rows[row].slot], *source)
            context = self.kv[self.cell(row, start - 1)][1] if start else ()
            assert [self.kv[self.cell(row, i)] for i in range(start)] == [(own, context[: i + 1]) for i in range(start)]
            for position in range(start, start + length):
                token = next(tokens)
                context += (self.last_samples[row] if token == LAST_SAMPLE else token,)
                self.kv[self.cell(row, position)] = (own, context)
                if position >= start + length - count:
                    target = next(targets)
                    outputs.append(
                        next_token(own, self.rows[row].sampling.seed, context) if target == SAMPLE else target
                    )
            self.last_samples[row] = outputs[-1] if count else None
        return outputs


class Simulation:
    def __init__(self, blocks=64, rows=8, tokens=64, stages=1, budget=10, runs_ahead=False):
        self.pool, self.residency = BlockPool(blocks, blocks // 2), Residency(budget, 1)
        self.scheduler = Scheduler(self.pool, self.residency, rows, tokens, stages, runs_ahead=runs_ahead)
        self.rank, self.replies, self.loading, self.rng = SimulatedRank(), deque(), deque(), random.Random(0)
        self.limits, self.lengths, self.finished, self.steps, self.ids = (
            (rows, tokens, budget),
            {},
            [],
            [],
            iter(range(1, 9999)),
        )

    def adapter(self, size):
        return Registration(next(self.ids), "", SimpleNamespace(changes=None), size)

    def add(self, prompt, new_tokens, adapter=None, width=1, scored=False, source=(), beams=False):
        widest = self.scheduler.widest_group(len(prompt) + new_tokens + 2, len(source))
        group = Group(adapter, min(width, widest), source=list(source))
        sampling = Sampling(prompt_length=len(prompt), candidates=beams and not scored)
        group.sequences.append(
            Sequence(group, list(prompt), sampling, 0 if scored else len(prompt) - 1, len(prompt) + new_tokens + 2)
        )  # as if a stop token ends it
        self.lengths[group] = len(prompt) + new_tokens
        self.scheduler.add(group)
        return group

    def remove(self, group):
        self.scheduler.remove(group)
        del self.lengths[group]

    def dispatch(self):
        while True:
            plan = self.scheduler.schedule()
            for command in self.residency.commands:
                self.rank.command(command)
                self.loading += [command.adapter_id] * isinstance(command, Prepare)
            self.residency.commands.clear()
            assert self.residency.used_bytes <= self.limits[2]
            if plan is None:
                return
            assert len(plan.step().segments) <= self.limits[0]
            assert len(plan.tokens) <= self.limits[1]
            self.steps.append(plan)
            self.replies.append(self.rank.step(plan.step()))

    def load(self, error=None):
        adapter, error = self.residency.prepared(Prepared(self.loading.popleft(), error))
        for group in [group for group in self.lengths if group.adapter is adapter and error]:
            self.remove(group)

    def reply(self):
        for sequence, token in zip(self.scheduler.in_flight.popleft().outputs, self.replies.popleft(), strict=True):
            group, prompt_length, position = sequence.group, sequence.sampling.prompt_length, sequence.wanted
            if not self.scheduler.accept(sequence, token) or position < prompt_length - 1:
                continue
            adapter_id = group.adapter.id if group.adapter else 0
            own = (adapter_id, *((adapter_id, each) for each in group.source))
            assert token == next_token(own, sequence.sampling.seed, sequence.tokens[: position + 1])
            if sequence.sampling.candidates:
                self.steer(group, position + 2 == self.lengths[group])
                continue
            if position == prompt_length - 1 and sequence.sampling.seed == 0:
                for seed in range(1, group.width):
                    self.scheduler.fork(sequence, prompt_length, Sampling(prompt_length=prompt_length, seed=seed))
            if position + 2 == self.lengths[group]:
                self.scheduler.finish(sequence)
                if not group.sequences:
                    self.remove(group)
                    self.finished.append(group)

    def steer(self, group, is_last):
        """As a beam search does, once every beam has been heard: some end, some fork, and all get a token."""
        if any(beam.wanted < len(beam.tokens) for beam in group.sequences):
            return
        if is_last:
            self.remove(group)
            return
        parents = self.rng.choices(group.sequences, k=group.width)
        for beam in [beam for beam in group.sequences if beam not in parents]:
            self.scheduler.finish(beam)
        for index, parent in enumerate(parents):
            if parent in parents[:index]:
                parent = self.scheduler.fork(parent, len(parent.tokens), parent.sampling)
                parent.tokens.pop()
            parent.tokens.append(self.rng.randrange(3))

    def restart(self):
        self.scheduler.restart()
        self.residency.restart()
        self.rank, self.replies, self.loading = SimulatedRank(), deque(), deque()

    def advance(self):
        self.dispatch()
        assert self.loading or self.replies, "requests wait, and nothing is under way"
        self.load() if self.loading else self.reply()

    def drain(self):
        while self.lengths or self.replies or self.loading:
            self.advance()


@pytest.mark.parametrize("seed", range(150))
def test_every_row_reads_its_own_kv_and_nothing_leaks(seed):
    rng = random.Random(seed)
    blocks = rng.choice([6, 9, 20]) + 2 * (has_encoder := seed % 3 == 0)
    sim = Simulation(
        blocks,
        rows=rng.choice([1, 4, 9]),
        tokens=rng.choice([3, 20, 200]),
        stages=rng.choice([1, 1, 2, 4]),
        runs_ahead=seed % 2,
    )
    adapters, stem = [sim.adapter(rng.randint(1, 10)) for _ in range(4)], [rng.randrange(3) for _ in range(50)]
    for _ in range(300):
        action = rng.random()
        if action < 0.08:
            prompt = [*stem[: rng.randrange(50)], rng.randrange(3)]
            source = [rng.randrange(2)] * rng.choice([1, 30]) * has_encoder
            kind = {"scored": rng.random() < 0.2, "source": source, "beams": rng.random() < 0.3}
            sim.add(prompt, rng.randint(1, 43), rng.choice([None, *adapters]), rng.choice([1, 1, 3]), **kind)
        elif action < 0.1 and sim.lengths:
            sim.remove(rng.choice(list(sim.lengths)))
        elif action < 0.12:
            old = adapters.pop(rng.randrange(4))
            old.is_retired = True
            sim.residency.settle(old)
            adapters.append(sim.adapter(rng.randint(1, 10)))
        elif action < 0.13:
            sim.restart()
        elif action < 0.3 and sim.loading:
            sim.load("unreadable" if rng.random() < 0.1 else None)
        elif sim.replies:
            sim.reply()
        if rng.random() < 0.8:
            sim.dispatch()
    sim.drain()
    for adapter in adapters:
        adapter.is_retired = True
        sim.residency.settle(adapter)
    sim.dispatch()
    assert (sim.pool.free, sim.residency.used_bytes, sim.rank.prepared) == (blocks, 0, set())
    assert len(sim.scheduler._free_rows) == len(sim.scheduler._free_source_rows) == sim.limits[0]
    assert sorted(sim.residency._free_slots) == list(range(sim.residency._slots_made))


@pytest.mark.parametrize("runs_ahead", [False, True])
@pytest.mark.parametrize(("new_tokens", "cached"), [(43, 32), (44, 48)])
def test_the_next_turn_of_a_chat_finds_the_answer_in_the_cache(runs_ahead, new_tokens, cached):
    sim = Simulation(runs_ahead=runs_ahead)
    (first,) = sim.add([1] * 5, new_tokens).sequences
    sim.drain()
    (second,) = sim.add([*first.tokens[:-1], 7, 7], 3).sequences
    sim.drain()
    assert second.cached == cached


def test_the_stages_get_equal_work():
    sim = Simulation(blocks=999, rows=24, tokens=999, stages=3)
    for request in range(24):
        sim.add([request] * 20, 30)
    sim.drain()
    assert [len(plan.tokens) for plan in sim.steps] == [160] * 3 + [8] * 29 * 3


def test_a_long_prompt_fills_the_pipeline_and_decoding_goes_on_beside_it():
    sim = Simulation(stages=2)
    sim.add([1], 50)
    sim.advance()
    sim.add([2] * 500, 1)
    sim.dispatch()
    assert [len(plan.tokens) for plan in sim.scheduler.in_flight] == [64, 64]
    assert len(sim.scheduler.in_flight[0].outputs) == 1


def test_a_busy_pipeline_on_gpus_has_a_spare_plan_and_takes_prompts_in_evenly():
    sim = Simulation(blocks=999, rows=25, tokens=999, stages=2, runs_ahead=True)
    for request in range(24):
        sim.add([request] * 4, 60)
    for _ in range(9):
        sim.advance()
    sim.add([99] * 900, 1)
    before = len(sim.steps)
    for _ in range(6):
        sim.advance()
    sim.dispatch()
    assert len(sim.scheduler.in_flight) == 3
    assert [plan.prefill_tokens for plan in sim.steps[before : before + 4]] == [100, 88, 79, 70]


def test_the_wait_for_room_is_bounded():
    sim = Simulation(rows=4, budget=10)
    hot, cold = sim.adapter(10), sim.adapter(10)
    sim.add([1], 5, hot)
    waiting = sim.add([1], 5, cold)
    for _ in range(200):
        sim.add([1], 5, hot)
        sim.advance()
    assert 1 < sim.finished.index(waiting) <= 5


def test_loads_that_jump_the_queue_do_not_hide_the_request_that_they_wait_for():
    sim = Simulation(rows=1, budget=10)
    sim.add([1], 3)
    queued = sim.add([2], 3, sim.adapter(10))
    sim.advance()
    for _ in range(5):
        sim.scheduler.add(Group(sim.adapter(10), 0), first=True)
    while queued not in sim.finished:
        sim.advance()


def test_requests_do_not_wait_for_loads():
    sim = Simulation(rows=1)
    for _ in range(5):
        sim.scheduler.add(Group(sim.adapter(1), 0), first=True)
    sim.dispatch()
    sim.add([1], 3)
    sim.dispatch()
    assert (len(sim.loading), len(sim.steps)) == (5, 1)


def test_idle_prefixes_are_reused_ahead_of_untouched_memory():
    sim = Simulation(blocks=40)
    for request in range(30):
        sim.add([request] * 40, 1)
        sim.drain()
    assert len({block for block, _ in sim.rank.kv}) <= 20 + 3
