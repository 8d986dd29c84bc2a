"""Speculative decoding on real text: python benchmarks/speculation.py [--runs N]

Two engines, with and without it, take turns on the same requests, and must give the same answers. Each round has new
texts and its own `cache_salt`, so that no earlier answer helps. Times include the prompt.
"""

import argparse
import random
import statistics
import sys
import time
from pathlib import Path

from workloads import download

from manylora import LLM, SamplingParams

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from train_adapters import THINGS
from train_spelling import FOLDER, paragraphs, question


def rewriting(rng):
    return (
        [question(rng.choice(paragraphs(80, 140, held_out=True)), rng)],
        {"temperature": 0, "max_tokens": 256},
        "spelling",
    )


def prose(count):
    def requests(rng):
        questions = [f"Write a story about {thing.strip()}." for thing in rng.sample(THINGS.split(","), count)]
        return questions, {"temperature": 0.8, "max_tokens": 64, "seed": rng.randrange(1000)}, None

    return requests


CASES = {"one rewrite": rewriting, "one story": prose(1), "32 stories": prose(32)}


def answer(llm, case, seed):
    """Returns the answers, the tokens a second, and the drafted and accepted tokens."""
    questions, fields, adapter = CASES[case](random.Random(seed))
    chats = [[{"role": "user", "content": each}] for each in questions]
    before, started = llm._engine.stats(), time.perf_counter()
    results = llm.chat(chats, SamplingParams(logprobs=0, cache_salt=f"{case} {seed}", **fields), adapter)
    seconds, after = time.perf_counter() - started, llm._engine.stats()
    outputs = [result.outputs[0] for result in results]
    counts = (after.drafted_tokens - before.drafted_tokens, after.accepted_tokens - before.accepted_tokens)
    return outputs, sum(len(output.token_ids) for output in outputs) / seconds, *counts


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--runs", type=int, default=7)
    parser.add_argument("--speculative-config", default='{"method": "ngram"}')
    options, adapters = parser.parse_args(), {"spelling": FOLDER}
    with (
        LLM(download(), adapters) as plain,
        LLM(download(), adapters, speculative_config=options.speculative_config) as fast,
    ):
        for case in options.cases:
            _, *rounds = ([answer(llm, case, seed) for llm in (plain, fast)] for seed in range(1 + options.runs))
            assert all(without[0] == own[0] for without, own in rounds)
            rates = [statistics.median(each[side][1] for each in rounds) for side in (0, 1)]
            drafted, accepted = (sum(own[column] for _, own in rounds) for column in (2, 3))
            print(
                f"{case:12} {rates[0]:6.1f} tokens/s without, {rates[1]:6.1f} with: {rates[1] / rates[0]:.2f} times. "
                f"{accepted} of {drafted} drafted tokens were right"
            )


if __name__ == "__main__":
    main()
