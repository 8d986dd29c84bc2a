"""The speed of 32 constrained answers beside that of free ones: python benchmarks/constrained.py [--runs N]

Every answer has 64 tokens, since no constraint can be met in fewer. The cases take turns.
"""

import argparse
import statistics
import time

from workloads import download

from manylora import LLM, SamplingParams

ROWS, TOKENS = 32, 64
PERSON = {"type": "object", "properties": {"name": {"type": "string"}, "age": {"type": "integer"}}}
PERSON |= {"required": ["name", "age"], "additionalProperties": False}
PEOPLE = {"type": "object", "properties": {"people": {"type": "array", "items": PERSON, "minItems": 30}}}
PEOPLE |= {"required": ["people"], "additionalProperties": False}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": PEOPLE}} for name in ("invite", "remind")]
TEMPLATE = "{{ messages[0].content }}{% if tools %}:{% endif %}"
CASES = {  # sampling fields, and a chat's
    "free": ({"ignore_eos": True}, {}),
    "schema": ({"structured_outputs": {"json": PEOPLE}}, {}),
    "required call": ({}, {"tools": TOOLS, "tool_choice": "required"}),
}


def tokens_per_second(llm, case, seed):
    sampling, chat = CASES[case]
    params = [SamplingParams(max_tokens=TOKENS, seed=seed * ROWS + row, **sampling) for row in range(ROWS)]
    begun = time.perf_counter()
    results = llm.chat([[{"role": "user", "content": "Our guests"}]] * ROWS, params, **chat)
    assert {len(result.outputs[0].token_ids) for result in results} == {TOKENS}
    return ROWS * TOKENS / (time.perf_counter() - begun)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=5)
    runs = parser.parse_args().runs
    with LLM(download(), chat_template=TEMPLATE, tool_call_parser="hermes") as llm:
        _, *rounds = ({case: tokens_per_second(llm, case, seed) for case in CASES} for seed in range(1 + runs))
    for case in CASES:
        share = statistics.median(each[case] / each["free"] for each in rounds)
        print(f"{case:14}{share:5.0%} {[round(each[case]) for each in rounds]} tokens/s")


if __name__ == "__main__":
    main()
