"""vLLM's offline API, with its defaults and its result shapes. docs/vllm.md lists what differs."""

import copy
import itertools
import logging
import os
import random
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, asdict, dataclass, fields, replace
from typing import Any, Self

from manylora import params as ours
from manylora.errors import ManyLoraError, show, some
from manylora.frontend.chat.options import chat_options
from manylora.frontend.engine import Engine
from manylora.frontend.prompts import Conversation, as_conversations, as_prompts, per_prompt
from manylora.frontend.requests import Generation, Request, with_scorings
from manylora.protocol.fields import choice, integer
from manylora.protocol.options import Options
from manylora.protocol.vllm_options import RULES, Translation
from manylora.results import Output, Piece

__all__ = [
    "LLM",
    "CompletionOutput",
    "EngineArgs",
    "LLMEngine",
    "LoRARequest",
    "Logprob",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
]

TextPrompt = TokensPrompt = dict
_STEP_SECONDS = 0.05  # the longest that `step` waits for a request to end


def _refuse(what: str, given: Mapping[str, Any], **harmless: Any) -> None:
    """Refuses arguments by name, unless they are None or have the value that changes nothing."""
    if names := [name for name, value in given.items() if value is not None and value != harmless.get(name)]:
        raise ManyLoraError(f"{what} does not support {some(names)}; docs/vllm.md lists what is missing")


@dataclass(frozen=True)
class LoRARequest:
    """An adapter. It is read on the first use of its id and path, and with `load_inplace`, at every call."""

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike[str] = ""
    _: KW_ONLY
    base_model_name: str | None = None
    load_inplace: bool = False

    def __post_init__(self) -> None:
        integer("lora_int_id", self.lora_int_id, high=2**64)
        if not isinstance(self.lora_path, str | os.PathLike) or not self.lora_path:
            raise ManyLoraError(f"lora_path is {show(self.lora_path)}; expected the adapter's path or hub id")

    name = property(lambda self: self.lora_name)
    adapter_id = property(lambda self: self.lora_int_id)
    path = property(lambda self: self.lora_path)


@dataclass
class StructuredOutputsParams:
    json: str | dict[str, Any] | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False
    whitespace_pattern: str | None = None
    structural_tag: str | None = None


@dataclass(init=False)
class SamplingParams:
    """As in vLLM, these defaults override the model's generation config, and a field may be changed later."""

    n: int = 1
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    max_tokens: int | None = 16  # None fills the context
    min_tokens: int = 0
    logprobs: int | None = None  # -1 is the whole vocabulary
    prompt_logprobs: int | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    truncate_prompt_tokens: int | None = None
    structured_outputs: StructuredOutputsParams | None = None
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None

    def __init__(self, **values: Any) -> None:
        vars(self).update(values)
        self._translate(2**24, 1)  # so that a bad value is refused where it is written

    def clone(self) -> Self:
        return copy.deepcopy(self)

    def _translate(self, max_model_len: int, vocab_size: int) -> ours.SamplingParams:
        values = {each.name: getattr(self, each.name) for each in fields(SamplingParams)}
        others = {name: value for name, value in vars(self).items() if name not in values}
        _refuse("SamplingParams", others, best_of=self.n, spaces_between_special_tokens=True, flat_logprobs=False)
        del values["detokenize"]
        values |= {name: vocab_size for name in ("logprobs", "prompt_logprobs") if values[name] == -1}
        values |= {"stop": self.stop or (), "max_tokens": max_model_len if self.max_tokens is None else self.max_tokens}
        if isinstance(self.structured_outputs, StructuredOutputsParams):
            values["structured_outputs"] = asdict(self.structured_outputs)
        return ours.SamplingParams(**values, num_beams=1, no_repeat_ngram_size=0)


@dataclass
class Logprob:
    logprob: float
    rank: int | None = None  # None for a token that is not among the likeliest ones that were asked for
    decoded_token: str | None = None


@dataclass
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None
    finish_reason: str | None = None
    stop_reason: int | str | None = None  # the stop string or the entry of stop_token_ids that ended it
    lora_request: LoRARequest | None = None

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    finished: bool
    metrics: None = None
    lora_request: LoRARequest | None = None
    num_cached_tokens: int | None = None


@dataclass
class _Job:
    """A request, and what its result repeats."""

    request_id: str
    prompt: object
    lora: LoRARequest | None
    detokenize: bool
    generation: Generation

    def output(self) -> RequestOutput:
        result, count = self.generation.result(), self.generation.params.prompt_logprobs or 0
        text = self.prompt if isinstance(self.prompt, str) else None
        if isinstance(self.prompt, Conversation):
            text = self._decode(result.prompt_token_ids)
        scores = None
        if result.prompt_logprobs is not None:
            positions = zip(result.prompt_token_ids, result.prompt_logprobs, strict=True)
            scores = [self._position(token, found, count) if found else None for token, found in positions]
        outputs = [self._completion(output) for output in result.outputs]
        return RequestOutput(
            self.request_id,
            text,
            result.prompt_token_ids,
            scores,
            outputs,
            finished=True,
            lora_request=self.lora,
            num_cached_tokens=result.num_cached_tokens,
        )

    def _completion(self, output: Output) -> CompletionOutput:
        total, positions, count = None, None, self.generation.params.logprobs or 0
        if output.logprobs is not None:
            tops = output.top_logprobs or [{}] * len(output.logprobs)
            steps = zip(output.token_ids, output.logprobs, tops, strict=True)
            positions = [self._position(token, {token: own} | top, count) for token, own, top in steps]
            total = sum(output.logprobs)
        text, reason = output.text if self.detokenize else "", self._stop_reason(output)
        return CompletionOutput(
            output.index, text, output.token_ids, total, positions, output.finish_reason, reason, self.lora
        )

    def _position(self, token: int, found: dict[int, float], count: int) -> dict[int, Logprob]:
        """`found` has the `count` likeliest tokens, and `token` whether or not it is one of them."""
        likeliest = [each for each in found if each != token or len(found) <= count]
        ranks = {each: rank for rank, each in enumerate(sorted(likeliest, key=lambda each: -found[each]), 1)}
        return {each: Logprob(value, ranks.get(each), self._decode([each])) for each, value in found.items()}

    def _stop_reason(self, output: Output) -> int | str | None:
        params, last = self.generation.params, output.token_ids[-1]
        if output.finish_reason != "stop":
            return None
        if last in (params.stop_token_ids or ()):
            return last
        if not params.stop or not (tokenizer := self.generation.tokenizer):
            return None
        if params.include_stop_str_in_output:
            return next(filter(output.text.endswith, params.stop), None)
        whole = tokenizer.decode(output.token_ids) if params.skip_special_tokens else self._decode(output.token_ids)
        return next((stop for stop in params.stop if (output.text + stop).removeprefix(" ") in (whole or "")), None)

    def _decode(self, tokens: list[int]) -> str | None:
        tokenizer = self.generation.tokenizer
        return str(tokenizer.backend.decode(tokens)) if tokenizer and self.detokenize else None


class EngineArgs:
    """vLLM's arguments for an engine, and any of our options."""

    def __init__(self, model: str | os.PathLike[str], **arguments: Any) -> None:
        self.model = model
        vars(self).update(arguments)


def _options(arguments: Mapping[str, Any]) -> Options:
    translation = Translation()
    for name, value in arguments.items():
        if value is None or name in ("enable_sleep_mode", "served_model_name"):  # these two matter only to a server
            continue
        if name in RULES:
            translation.add(name, RULES[name], str(value).removeprefix("torch.") if name == "dtype" else value)
        elif name in Options.__dataclass_fields__ and name != "reasoning_parser":  # here an answer's text stays whole
            translation.options[name] = value
        else:
            translation.refusals.append(f"{name} is not supported")
    translation.check()
    for note in translation.notes:
        logging.getLogger(__name__).warning(note)
    options: dict[str, Any] = translation.options
    return Options(**options)


class LLMEngine:
    """Requests run in the background from when they are added. `step` collects those that have ended."""

    def __init__(self, engine_args: EngineArgs) -> None:
        arguments = dict(vars(engine_args))
        model, seed = arguments.pop("model"), arguments.pop("seed", None)
        self._seeds = None if seed is None else random.Random(integer("seed", seed, -(2**63), 2**64))
        source = choice("generation_config", arguments.pop("generation_config", "auto"), ("auto", "vllm"))
        self._defaults = SamplingParams() if source == "vllm" else None
        self._engine = Engine(model, None, _options(arguments))
        self._adapters: dict[tuple[int, str], str] = {}  # each one's name in the engine, by its id and path
        self._adapter_numbers = itertools.count(1)
        self._call = self._engine.call()
        self._jobs: dict[str, _Job] = {}  # until `step` has returned them
        self._running: dict[Request, _Job] = {}
        self._ended: list[_Job] = []
        self._has_new_request = False

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        return cls(engine_args)

    def add_request(
        self,
        request_id: str,
        prompt: Any,
        params: SamplingParams,
        arrival_time: float | None = None,
        lora_request: LoRARequest | None = None,
        *,
        priority: int = 0,
        **others: Any,
    ) -> None:
        _refuse("add_request", others)
        if not isinstance(request_id, str) or request_id in self._jobs:
            raise ManyLoraError(f"request_id is {show(request_id)}; expected a string that no open request has")
        (job,) = self._prepare([request_id], [prompt], params, lora_request, priority)
        requests = with_scorings([job.generation])
        self._call.submit(requests)
        self._running |= dict.fromkeys(requests, job)
        self._jobs[request_id] = job
        self._has_new_request = True

    def step(self) -> list[RequestOutput]:
        """Returns the requests that have ended. If one failed, raises its error, and the others go on."""
        events = self._call.wait(0 if self._has_new_request or self._ended or not self._jobs else _STEP_SECONDS)
        self._has_new_request, error = False, None
        for event in events:
            if isinstance(event, Piece) or not (job := self._running.pop(event, None)):
                continue
            if event.error:
                error = type(event.error)(f"request {show(job.request_id)}: {event.error}")
                self.abort_request(job.request_id)
            elif not any(each in self._running for each in with_scorings([job.generation])):
                self._ended.append(job)
        if error:
            raise error
        ended, self._ended = self._ended, []
        return [self._jobs.pop(job.request_id).output() for job in ended]

    def abort_request(self, request_ids: str | Iterable[str]) -> None:
        names = [request_ids] if isinstance(request_ids, str) else request_ids
        jobs = [self._jobs.pop(name) for name in names if name in self._jobs]
        self._ended = [job for job in self._ended if job.request_id in self._jobs]
        with self._engine.call() as aborted:  # a call cancels its unfinished requests as it ends
            requests = with_scorings(job.generation for job in jobs)
            aborted.unfinished.update(each for each in requests if self._running.pop(each, None))
            self._call.unfinished -= aborted.unfinished

    def get_num_unfinished_requests(self) -> int:
        return len(self._jobs)

    def has_unfinished_requests(self) -> bool:
        return bool(self._jobs)

    def get_tokenizer(self) -> Any:
        """The model's tokenizer, as transformers' object."""
        (request,) = self._engine.generations([[0]], None, None, streamed=False)
        if request.tokenizer is None:
            raise ManyLoraError("the model has no tokenizer; give one with tokenizer=...")
        return request.tokenizer.backend

    def sleep(self, level: int = 1) -> None:
        self._engine.sleep(level)

    def wake_up(self, tags: None = None) -> None:
        _refuse("wake_up", {"tags": tags})
        self._engine.wake_up()

    def close(self) -> None:
        self._engine.close()

    def _prepare(self, ids: list[str], prompts: list[Any], params: Any, loras: Any, priorities: Any) -> list[_Job]:
        count = len(prompts)
        params = [self._defaults if each is None else each for each in per_prompt("SamplingParams", params, count)]
        loras = per_prompt("LoRARequests", loras, count)
        for kind, given in ((SamplingParams, params), (LoRARequest, loras)):
            if wrong := [each for each in given if each is not None and not isinstance(each, kind)]:
                raise ManyLoraError(f"found {show(wrong[0])}; expected manylora.vllm's {kind.__name__}, or None")
        distinct = {id(each): each for each in params}  # so that prompts share one compiled grammar
        translated = {key: self._translate(each) for key, each in distinct.items()}
        inputs, chosen = [], []
        for prompt, own, priority in zip(prompts, params, per_prompt("priorities", priorities, count), strict=True):
            content, salt = _unwrap(prompt)
            merged, changes = translated[id(own)], {"priority": priority or None, "cache_salt": salt}
            if self._seeds and merged.seed is None and (own or not self._engine.has_encoder):
                changes["seed"] = self._seeds.getrandbits(63)
            changes = {name: value for name, value in changes.items() if value is not None}
            inputs.append(content)
            chosen.append(replace(merged, **changes) if changes else merged)
        names = {lora: self._load(lora) for lora in dict.fromkeys(loras) if lora}
        generations = self._engine.generations(inputs, chosen, [names.get(lora) for lora in loras], streamed=False)
        detokenize = [each is None or each.detokenize for each in params]
        return [_Job(*each) for each in zip(ids, inputs, loras, detokenize, generations, strict=True)]

    def _translate(self, params: SamplingParams | None) -> ours.SamplingParams:
        if params is None:
            return ours.SamplingParams(max_tokens=SamplingParams.max_tokens)
        return params._translate(self._engine.max_model_len, self._engine.vocab_size)

    def _load(self, lora: LoRARequest) -> str:
        """Returns the adapter's name in the engine. vLLM lets different adapters have one name."""
        key = (lora.lora_int_id, os.fspath(lora.lora_path))
        name = self._adapters.get(key) or f"{lora.lora_name!s:.100} #{next(self._adapter_numbers)}"
        if lora.load_inplace or key not in self._adapters:
            self._engine.add_adapter(name, lora.lora_path)
            self._adapters[key] = name
        return name


def _unwrap(prompt: Any) -> tuple[Any, Any]:
    """A prompt's text or tokens, and its cache salt."""
    if not isinstance(prompt, Mapping):
        return prompt, None
    others = dict(prompt)
    text, tokens, salt = (others.pop(key, None) for key in ("prompt", "prompt_token_ids", "cache_salt"))
    _refuse("a prompt", others)
    return text if tokens is None else tokens, salt


class LLM:
    """Takes the arguments of `EngineArgs`."""

    def __init__(self, model: str | os.PathLike[str], **arguments: Any) -> None:
        self.llm_engine = engine = LLMEngine(EngineArgs(model, **arguments))
        self.get_tokenizer = engine.get_tokenizer
        self.sleep = engine.sleep
        self.wake_up = engine.wake_up
        self.close = engine.close
        self._request_numbers = itertools.count()

    def generate(
        self,
        prompts: Any,
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: object = True,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
        priority: Sequence[int] | None = None,
        **others: Any,
    ) -> list[RequestOutput]:
        """One result per prompt. There is no progress bar."""
        _refuse("generate", others, tokenization_kwargs={})
        prompts = [prompts] if isinstance(prompts, Mapping) else as_prompts(prompts)
        ids = [str(next(self._request_numbers)) for _ in prompts]
        jobs = self.llm_engine._prepare(ids, prompts, sampling_params, lora_request, priority)
        self.llm_engine._engine.call().finish(with_scorings(job.generation for job in jobs))
        return [job.output() for job in jobs]

    def chat(
        self,
        messages: ours.Messages | Sequence[ours.Messages],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        use_tqdm: object = True,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: list[dict[str, Any]] | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        **others: Any,
    ) -> list[RequestOutput]:
        """As in vLLM, `tools` go to the chat template, and calls stay in the answer's text."""
        _refuse("chat", others, chat_template_content_format="auto", tokenization_kwargs={})
        options = chat_options(
            tools=tools,
            tool_choice="none" if tools else None,
            chat_template_kwargs=chat_template_kwargs,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
        )
        conversations = as_conversations(messages, replace(options, is_parsed=False))
        return self.generate(conversations, sampling_params, lora_request=lora_request)
