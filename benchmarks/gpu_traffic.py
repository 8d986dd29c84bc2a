"""The traffic that a server meets, for gpu.py: arrivals, long and mixed contexts, sampling, and a check of answers."""

import itertools
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from gpu_setup import name_of, seconds

from manylora import SamplingParams

SAMPLINGS = {
    "greedy": {},
    "top-p 0.9": {"temperature": 1, "top_p": 0.9},  # random weights spread the mass, which is top-p's worst case
    "a penalty": {"frequency_penalty": 0.5},
}


@dataclass(frozen=True)
class Sizes:
    rows: int = 64
    short: int = 128
    context: int = 1024
    long: tuple[int, int] = (4000, 32000)
    answer: int = 128

    @property
    def adapters(self):
        return [(number, 16) for number in range(self.rows)]


TINY = Sizes(rows=4, short=4, context=16, long=(40, 70), answer=24)


def params(tokens, **rules):
    return SamplingParams(**{"max_tokens": tokens, "temperature": 0, "ignore_eos": True} | rules)


class Traffic:
    def __init__(self, llm, model, sizes):
        self.llm, self.model, self.sizes = llm, model, sizes
        self.names = list(map(name_of, sizes.adapters))

    def step_ms(self, contexts, prompt_at_every=0, names=None, **rules):
        """Returns the mean time of a step in which all these requests decode, by default each with its own adapter.

        With `prompt_at_every`, a short prompt joins every so many steps. Their number is returned too.
        """
        sizes, names, times, joined = self.sizes, names or self.names[: len(contexts)], [], []
        prompts = [self.model.prompt(length) for length in contexts]
        self.llm.generate(prompts, params(1), names)  # with the prompts cached, all start to decode together
        started = set()
        with ThreadPoolExecutor(sizes.answer) as pool:
            for piece in self.llm.stream(prompts, params(sizes.answer, **rules), names):
                started.add(piece.prompt_index)
                if piece.prompt_index == 0 and len(started) == len(prompts):
                    times.append(time.perf_counter())
                    if prompt_at_every and len(times) % prompt_at_every == 1 and len(times) < sizes.answer * 3 // 4:
                        prompt = [self.model.prompt(sizes.short)]
                        joined.append(pool.submit(self.llm.generate, prompt, params(1), self.names[-1]))
        return 1000 * (times[-1] - times[0]) / (len(times) - 1), len([each.result() for each in joined]) / len(times)

    def staggered(self, names):
        """Returns the tokens a second of one client per name, each of which sends two requests, one after the other."""
        sizes, rng = self.sizes, random.Random(0)
        lengths = [[rng.randint(sizes.answer // 4, 2 * sizes.answer) for _ in range(2)] for _ in names]
        prompts = [[self.model.prompt(sizes.context) for _ in own] for own in lengths]

        def client(name, prompts, lengths):
            for prompt, length in zip(prompts, lengths, strict=True):
                self.llm.generate([prompt], params(length), name)

        with ThreadPoolExecutor(len(names)) as pool:
            return sum(map(sum, lengths)) / seconds(lambda: list(pool.map(client, names, prompts, lengths)))

    def gaps(self):
        """Scores a mixed batch's answers again, each alone. Returns the mean gap in log-probability by the right
        adapter, and by a wrong one."""
        sizes = self.sizes
        lengths = itertools.islice(itertools.cycle((sizes.short, sizes.context, 3, sizes.long[0])), min(sizes.rows, 8))
        prompts, rules = [self.model.prompt(length) for length in lengths], {"logprobs": 0, "seed": 0}
        samplings = [params(16, **rules | each) for each, _ in zip(itertools.cycle(SAMPLINGS.values()), prompts)]
        names = self.names[: len(prompts)]
        results = self.llm.generate(prompts, samplings, names)

        def gap(result, name):
            (output,) = result.outputs
            (scores,) = self.llm.score([[*result.prompt_token_ids, *output.token_ids]], name)
            return statistics.mean(abs(a - b) for a, b in zip(output.logprobs, scores[-16:], strict=True))

        return [statistics.mean(map(gap, results, each)) for each in (names, [*names[1:], names[0]])]

    def check(self):
        """Yields a line about the answers, and then ends the program if they are wrong."""
        right, wrong = self.gaps()
        yield f"answers scored again: log-probabilities differ by {right:.3f}, and by {wrong:.3f} with a wrong adapter"
        if not right < wrong / 3:
            raise SystemExit("the answers are wrong, so their speed means nothing")

    def lines(self):
        sizes = self.sizes
        yield from self.check()
        usual = [sizes.context] * (sizes.rows - 1)
        times = {name: self.step_ms(usual, **rules)[0] for name, rules in SAMPLINGS.items()}
        for name, ms in times.items():
            yield f"{len(usual)} decodes at {sizes.context} tokens, {name}: {ms:.2f} ms a step"
        mean, share = self.step_ms(usual, prompt_at_every=4)
        ratio = 1 + (mean / times["greedy"] - 1) / share
        yield f"the same with a prompt of {sizes.short} in the step: {ratio:.2f} times as long; the goal is 1.5"
        mixed = [*sizes.long, *(random.Random(row).randint(2, 2 * sizes.context) for row in range(len(usual) - 2))]
        yield f"{len(mixed)} decodes at {min(mixed)} to {max(mixed)} tokens: {self.step_ms(mixed)[0]:.2f} ms a step"
        for length in sizes.long:
            took = seconds(lambda n=length: self.llm.generate([self.model.prompt(n)], params(1), self.names[0]))
            yield f"a prompt of {length}: {1000 * took:.0f} ms, {length / took:.0f} tokens/s"
        base, distinct = self.staggered([None] * sizes.rows), self.staggered(self.names)
        yield (
            f"staggered arrivals at {sizes.context} tokens: {base:.0f} tokens/s with no adapter, and {distinct:.0f} "
            f"with {sizes.rows}, which is {distinct / base:.0%}; the goal is 75%"
        )
