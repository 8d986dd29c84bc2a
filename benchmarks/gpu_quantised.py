"""Quantised weights and an FP8 cache beside bfloat16, for gpu.py. Each mode gets an engine of its own."""

import statistics

from gpu_setup import seconds
from gpu_traffic import Traffic, params

MODES = {
    "bfloat16": {},
    **{mode: {"quantization": mode} for mode in ("fp8", "w8a16", "w4a16")},
    "FP8 KV": {"kv_cache_dtype": "fp8"},
}


def rates(traffic):
    """Returns the base model's tokens a second: in decode alone, in decode at a full batch, and in a long prompt."""
    sizes, length = traffic.sizes, traffic.sizes.long[0]
    decodes = [
        1000 * rows / traffic.step_ms([sizes.context] * rows, names=[None] * rows)[0] for rows in (1, sizes.rows)
    ]
    took = min(seconds(lambda: traffic.llm.generate([traffic.model.prompt(length)], params(1))) for _ in range(2))
    return *decodes, length / took


def gap(scores, others):
    return statistics.mean(abs(one - other) for one, other in zip(scores, others, strict=True))


def lines(model, sizes):
    """A mode must pass the check of `traffic`, and be closer to bfloat16 than a wrong adapter is."""
    text, table = model.prompt(sizes.context), {}
    for mode, options in MODES.items():
        with model.engine([sizes.adapters[:8]], sizes.rows, sizes.long[0] + sizes.answer, **options) as llm:
            traffic = Traffic(llm, model, sizes)
            yield from (f"{mode}: {line}" for line in traffic.check())
            (scores,) = llm.score([text], traffic.names[0])
            if not options:
                exact, wrong = scores, gap(scores, llm.score([text], traffic.names[1])[0])
            else:
                yield f"{mode}: differs from bfloat16 by {gap(scores, exact):.3f}, and a wrong adapter by {wrong:.3f}"
                if not gap(scores, exact) < wrong:
                    raise SystemExit(f"the answers are wrong with {mode}, so their speed means nothing")
            table[mode] = rates(traffic)
    titles = (f"1 decode at {sizes.context}", f"{sizes.rows} decodes", f"a prompt of {sizes.long[0]}")
    yield f"{'tokens/s':10}" + "".join(f"{title:>20}" for title in titles)
    for mode, own in table.items():
        yield f"{mode:10}" + "".join(f"{a:13.0f}{a / b:6.2f}x" for a, b in zip(own, table["bfloat16"], strict=True))
    yield "the goals for 1 decode are 1.5x with fp8, and 2x with w4a16"
