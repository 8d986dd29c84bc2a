"""The real core between a simulated front end and a simulated rank, which checks what every row reads."""

import itertools
from collections import deque
from dataclasses import dataclass, field, replace

import numpy as np

from manylora.cluster.core import Core
from manylora.cluster.decoding.speculation import Guess
from manylora.protocol import messages
from manylora.protocol.commands import (
    BLOCK_TOKENS,
    LAST_SAMPLE,
    NO_ADAPTER,
    SAMPLE,
    Commit,
    Done,
    Evict,
    Outputs,
    Prepare,
    Prepared,
    Sampling,
    Sleep,
    Wake,
    WarmUp,
)

VOCAB = 30
STOP = VOCAB - 1


def ranking(adapter, source, seed, context, mask):
    """The model: the allowed tokens, best first, with log-probabilities that depend on all that a real one reads."""
    scores = [(-(hash((adapter, *source, seed, *context, token)) % 1000) / 128, token) for token in range(VOCAB)]
    return sorted((each for each in scores if mask is None or mask[each[1] // 8] >> each[1] % 8 & 1), reverse=True)


def mask_after(text):
    """The grammar: about half of the tokens, by the text so far."""
    return (hash(tuple(text)) % 2**VOCAB | 0b111).to_bytes(4, "little")


def with_masks(text, draft):
    masks = tuple(mask_after([*text, *draft.tokens[:end]]) for end in range(1, len(draft.tokens) + 1))
    return messages.Draft(draft.tokens, masks=masks)


class Oracle:
    """A drafter that knows the model, and makes a mistake at every fourth token or so."""

    def guess(self, sequence, limit):
        group, tokens, known = sequence.group, sequence.tokens.tolist(), len(sequence.tokens)
        while len(tokens) < known + limit:
            mask = mask_after(tokens[sequence.sampling.prompt_length :]) if group.has_grammar else None
            facts = (group.adapter.id if group.adapter else 0, group.source, sequence.sampling.seed, tokens, mask)
            tokens.append(ranking(*facts)[hash((*tokens, known)) % 4 == 0][1])
        return Guess(tuple(tokens[known:]), 50)

    def remember(self, sequence):
        pass


def has_stop_string(text):
    return len(text) > 1 and (text[-2] + text[-1]) % 11 == 0


class SimulatedRank:
    """Its KV for a position is the adapter, the source and the whole prefix, so reading anything else shows."""

    def __init__(self, windows=(0,), is_recurrent=False):
        self.windows, self.is_recurrent, self.states = windows, is_recurrent, {}
        self.kv, self.tables, self.rows, self.slots, self.prepared = {}, {}, {}, {NO_ADAPTER: 0}, set()
        self.last_samples, self.is_awake = {}, True

    def command(self, command):
        match command:
            case Prepare(adapter_id):
                assert self.is_awake
                assert adapter_id not in self.prepared
                self.prepared.add(adapter_id)
            case Commit(adapter_id, slot):
                assert slot not in self.slots
                self.slots[slot] = adapter_id
            case Evict(adapter_id, _):
                self.prepared.remove(adapter_id)
                self.slots = {slot: held for slot, held in self.slots.items() if held != adapter_id}
            case Sleep(level):
                assert level == 1 or not self.prepared
                self.kv, self.states, self.tables, self.rows, self.is_awake = {}, {}, {}, {}, False
            case WarmUp():
                self.is_awake = True

    def cell(self, row, position, table=0):
        return self.tables[row][table, position // BLOCK_TOKENS], position % BLOCK_TOKENS

    def context_before(self, row, start):
        if not start:
            return ()
        own, context, _ = self.kv[self.cell(row, start - 1)]
        assert not self.is_recurrent or self.states[self.rows[row].state] == (own, context)
        return context

    def step(self, step):
        assert self.is_awake
        for source, target in step.copies.tolist():
            self.kv |= {(target, i): self.kv.get((source, i)) for i in range(BLOCK_TOKENS)}
        for source, target in step.state_copies:
            self.states[target] = self.states.get(source)
        for opened in step.opened:
            self.rows[opened.row], self.tables[opened.row] = opened, {}
        for table, row, index, block in step.new_blocks.tolist():
            assert (table, index) not in self.tables[row]
            self.tables[row][table, index] = block
        source_tokens = iter(step.source_tokens.tolist())
        for row, _, length, _ in step.sources.tolist():
            for position in range(length):
                self.kv[self.cell(row, position)] = (self.slots[self.rows[row].slot], next(source_tokens))
        tokens, written = iter(step.tokens.tolist()), []
        for row, start, length, _ in step.segments.tolist():  # all of a step's KV is stored before any is read
            own = self.adapter_and_source(row)
            context = self.context_before(row, start)
            for position, token in zip(range(start, start + length), tokens, strict=False):
                context += (self.last_samples[row] if token == LAST_SAMPLE else token,)
                self.kv |= {self.cell(row, position, n): (own, context, n) for n in range(len(self.windows))}
                self.states |= {state: (own, context) for *at, state in step.state_saves if at == [row, position]}
            self.states[self.rows[row].state] = (own, context)
            written.append((own, context))
        used = [self.rows[row].state for row in step.segments[:, 0]] + [state for *_, state in step.state_saves]
        assert not self.is_recurrent or len(set(used)) == len(used)
        chosen, candidates = [], {}
        for (row, start, _, count), (own, context) in zip(step.segments.tolist(), written, strict=True):
            for table, window in enumerate(self.windows):
                read = range(max(0, start + 1 - window) if window else 0, len(context))
                assert all(self.kv[self.cell(row, i, table)] == (own, context[: i + 1], table) for i in read)
            sampling = self.rows[row].sampling
            for end in range(len(context) - count + 1, len(context) + 1):
                ranked = ranking(*own, sampling.seed, context[:end], step.masks.get(len(chosen)))
                if sampling.candidates:
                    best = [(score, score, token) for score, token in ranked[: sampling.candidates]]
                    candidates[len(chosen)] = np.array(best, np.float32)
                target = step.targets[len(chosen)]
                chosen.append(next(each for each in ranked if target in (SAMPLE, each[1])))
            self.last_samples[row] = chosen[-1][1] if count else None
        logprobs, picked = np.array(chosen, np.float32).reshape(-1, 2).T
        return Outputs(tokens=picked.astype(np.int32), logprobs=logprobs, top_logprobs={}, candidates=candidates)

    def adapter_and_source(self, row):
        adapter, (source_row, length) = self.slots[self.rows[row].slot], self.rows[row].source
        cells = [self.kv[self.cell(source_row, i)] for i in range(length)]
        assert all(writer == adapter for writer, _ in cells)
        return adapter, tuple(token for _, token in cells)


@dataclass(eq=False)
class Request:
    message: object
    has_stop_strings: bool = False
    answers: dict = field(default_factory=dict)  # by index: (token, log-probability) pairs
    texts: dict = field(default_factory=dict)  # by sequence, as the grammar knows them
    finished: messages.Finished | None = None

    def is_stopped(self, answer):
        return self.has_stop_strings and has_stop_string([token for token, _ in answer])


class Simulation:
    def __init__(
        self,
        blocks=64,
        rows=8,
        tokens=64,
        stages=1,
        budget=10,
        is_asynchronous=False,
        windows=(0,),
        spare_states=0,
        drafts=0,
    ):
        self.config = messages.CoreConfig(
            num_ranks=1,
            num_stages=stages,
            max_rows=rows,
            max_step_tokens=tokens,
            num_blocks=blocks,
            max_idle_blocks=blocks // 2,
            adapter_bytes=budget,
            step_timeout=100,
            is_asynchronous=is_asynchronous,
            windows=windows,
            num_states=spare_states and rows + spare_states,
            max_idle_states=spare_states,
            max_draft_tokens=drafts,
        )
        self.now, self.ids = 0, itertools.count(1)
        self.core = Core(self.config, lambda: self.now)
        if drafts:
            self.core._speculator.drafter = Oracle()
        self.open, self.finished, self.steps, self.stalls = {}, [], [], []
        self.submitted = []
        self.words = deque()  # from the front end, on their way to the core
        self.wake_error = self.owner = None
        self.attach()

    def attach(self):
        self.rank = SimulatedRank(self.config.windows, bool(self.config.num_states))
        self.replies, self.loading = deque(), deque()
        self.core.from_front_end(messages.Attach(0))

    def restart(self):
        self.core.from_front_end(messages.Detach("a fault"))
        self.attach()

    def adapter(self, size):
        self.core.from_front_end(messages.AddAdapter(adapter := next(self.ids), "", size, b""))
        return adapter

    def generate(self, prompt, new_tokens, adapter=0, n=1, source=(), beams=0, grammar=False, stops=False, eos=False):
        options = {"length_penalty": 1, "early_stopping": False, "has_stop_strings": stops}
        message = messages.Generate(
            id=next(self.ids),
            adapter=adapter,
            tokens=np.array(prompt, np.int32),
            source=np.array(source, np.int32),
            max_length=len(prompt) + new_tokens,
            sampling=Sampling(prompt_length=len(prompt), stop_token_ids=(STOP,) if eos else ()),
            seeds=tuple(range(n)),
            forced={},
            mask=mask_after([]) if grammar else None,
            beams=messages.BeamOptions(width=beams, num_answers=beams, **options) if beams else None,
        )
        return self.submit(message, stops)

    def score(self, tokens, adapter=0, source=()):
        arrays = {"tokens": np.array(tokens, np.int32), "source": np.array(source, np.int32)}
        return self.submit(messages.Score(id=next(self.ids), adapter=adapter, top_logprobs=0, **arrays))

    def preload(self, adapter):
        key = next(self.ids)
        return self.submit(messages.Preload(key, adapter, messages.Owner(call=key, priority=-1)))

    def set_sleep(self, level):
        return self.submit(messages.SetSleep(next(self.ids), level))

    def as_caller(self, tenant="", weight=1, **more):
        """Makes the requests that follow those of a new call."""
        self.owner = messages.Owner(tenant=tenant, weight=weight, call=next(self.ids), **more)

    def submit(self, message, has_stop_strings=False):
        if self.owner and hasattr(message, "owner"):
            message = replace(message, owner=self.owner)
        self.submitted.append(message)
        request = self.open[message.id] = Request(message, has_stop_strings)
        self.core.from_front_end(messages.Submit((message,)))
        return request

    def dispatch(self):
        """Carries out the core's commands, and reads its report."""
        for command in self.core.commands():
            if hasattr(command, "segments"):
                assert len(command.segments) <= self.config.max_rows
                assert len(command.tokens) <= self.config.max_step_tokens
                self.steps.append(command)
                self.replies.append(self.rank.step(command))
            else:
                self.rank.command(command)
                self.loading += [command.adapter_id] if isinstance(command, Prepare) else []
                self.replies += [Prepared(command.adapter_id, None)] if isinstance(command, Commit) else []
                if isinstance(command, Sleep | Wake | WarmUp):
                    self.replies.append(Done(self.wake_error if isinstance(command, Wake) else None))
        assert self.core.stats().adapter_bytes_used <= self.config.adapter_bytes
        for message in self.core.to_front_end:
            self.hear(message)
        self.core.to_front_end.clear()

    def hear(self, message):
        match message:
            case messages.StepOutputs():
                columns = (message.requests, message.answers, message.tokens, message.logprobs)
                for key, index, token, logprob in zip(*(column.tolist() for column in columns), strict=True):
                    request = self.open[key]
                    if not request.is_stopped(answer := request.answers.setdefault(index, [])):
                        answer.append((token, logprob))
                        if request.is_stopped(answer):
                            self.words.append(messages.StopAnswer(key, index))
            case messages.NeedMasks(key, moves, drafts):
                texts = self.open[key].texts
                texts |= {index: [*texts.get(parent, []), *tokens] for index, parent, tokens in moves}
                masks = {index: mask_after(texts[index]) for index, _, _ in moves}
                self.words.append(messages.Masks(key, masks, {i: with_masks(texts[i], drafts[i]) for i in drafts}))
            case messages.CheckStops(key, tails):
                self.words.append(messages.StopsFound(key, tuple(map(has_stop_string, tails))))
            case messages.Finished(key) if key:
                self.finished.append(self.open.pop(key))
                self.finished[-1].finished = message
            case messages.Stalled(_, what):
                self.stalls.append(what)

    def load(self, error=None):
        self.core.from_rank(Prepared(self.loading.popleft(), error))

    def reply(self):
        self.core.from_rank(self.replies.popleft())

    def speak(self):
        self.core.from_front_end(self.words.popleft())

    def advance(self):
        self.dispatch()
        if self.words:
            self.speak()
        elif self.loading:
            self.load()
        elif self.replies:
            self.reply()
        else:
            assert not self.open, "requests wait, and nothing is under way"

    def drain(self):
        while self.open or self.replies or self.loading:
            self.advance()
