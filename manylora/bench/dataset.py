"""TensorRT-LLM's benchmark datasets: gptManagerBenchmark's one object, or a line for each request."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from manylora.bench.workload import Request
from manylora.errors import ManyLoraError, show
from manylora.protocol.fields import Fields, integer
from manylora.storage.files import reading, refuse_pointer

MAX_BYTES = 1 << 30
_NO_TASK = -1
_BLANK = re.compile(r"[\s\ufeff\0\x1a]*")  # joining files leaves byte order marks inside them


def read_dataset(path: Path, vocab_size: int) -> list[Request]:
    """An adapter's name is its task id. In the form with lines that id only numbers the requests, and is not read."""
    requests = []
    for line, value in _values(path):
        if isinstance(value, dict) and "samples" in value:
            for index, each in enumerate(Fields(value, str(path)).listed("samples")):
                sample = _object(each, f"{path}, sample {index}")
                task = sample.integer("task_id", _NO_TASK, _NO_TASK)
                requests.append(_request(sample, "output_len", None if task == _NO_TASK else str(task), vocab_size))
        else:
            requests.append(_request(_object(value, f"{path}, line {line}"), "output_tokens", None, vocab_size))
    if not requests:
        raise ManyLoraError(f'{path} holds no requests; expected {{"samples": [...]}}, or a JSON object on each line')
    return requests


def _values(path: Path) -> Iterator[tuple[int, Any]]:
    """Each with the line on which it starts."""
    with reading(path), path.open("rb") as file:
        if path.stat().st_size > MAX_BYTES or len(data := file.read(MAX_BYTES + 1)) > MAX_BYTES:
            raise ManyLoraError(f"{path} is over {MAX_BYTES >> 20} MiB, which is too large for a dataset")
    refuse_pointer(data, path)
    try:
        text, decoder, line, start, end = data.decode(json.detect_encoding(data)), json.JSONDecoder(), 1, 0, 0
        while (blank := _BLANK.match(text, end)) and blank.end() < len(text):
            line, start = line + text.count("\n", start, blank.end()), blank.end()
            value, end = decoder.raw_decode(text, start)
            yield line, value
    except (ValueError, RecursionError) as error:
        raise ManyLoraError(f"{path} is not valid JSON: {error}") from None


def _object(value: object, place: str) -> Fields:
    if not isinstance(value, dict):
        raise ManyLoraError(f"{place} is {show(value)}; expected an object with input_ids")
    return Fields(value, place)


def _request(sample: Fields, length_key: str, adapter: str | None, vocab_size: int) -> Request:
    if not isinstance(tokens := sample.get("input_ids"), list) or not tokens:
        raise sample.refuse("input_ids", "expected a list of token ids")
    if sample.integer("input_len", len(tokens)) != len(tokens):
        raise sample.refuse("input_len", f"input_ids has {len(tokens)} tokens")
    label = f"{sample.origin}: a token id"
    return Request([integer(label, token, 0, vocab_size - 1) for token in tokens], sample.integer(length_key), adapter)
