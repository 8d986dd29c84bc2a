"""Requests for `manylora batch`, their expected results, and JSON Lines files."""

import json

from manylora import SamplingParams

REQUESTS = [
    {"id": "first", "prompt": "héllo 你好 🙂\u2028", "adapter": "wide", "max_tokens": 30, "temperature": 0},
    {"id": 7, "messages": [{"role": "user", "content": "Why?"}], "max_tokens": 5, "seed": 3},
    {"id": "mix", "prompt": [5, 6, 7], "adapter": {"one": 1, "late": 0.5}, "max_tokens": 8, "seed": 1, "top_k": 9},
    {"id": "last", "prompt": "abc", "adapter": "patterns", "max_tokens": 2, "temperature": 0},
]


def write(path, requests):
    path.write_text("".join(json.dumps(request, ensure_ascii=False) + "\n" for request in requests))
    return path


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def expected_results(llm):
    results = []
    for request in REQUESTS:
        params = SamplingParams(**{k: v for k, v in request.items() if k in SamplingParams.__dataclass_fields__})
        method, prompt = (llm.chat, request["messages"]) if "messages" in request else (llm.generate, request["prompt"])
        (result,) = method(prompt, params, request.get("adapter"))
        own = {name: getattr(result.outputs[0], name) for name in ("text", "token_ids", "finish_reason")}
        results.append(
            {"id": request["id"]} | own | ({"adapter_version": result.adapter_version} if result.adapter else {})
        )
    return results
