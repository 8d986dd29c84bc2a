"""Checks what callers pass, and turns it into jobs. Nothing reaches the controller that it could trip over."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from manylora.adapters.registry import Registration, Registry
from manylora.cluster.decoding.beams import BeamSearch
from manylora.cluster.decoding.jobs import Events, Generation, Scoring
from manylora.errors import ManyLoraError, show
from manylora.formats.canonical import Checkpoint
from manylora.frontend.grammar import compile_format
from manylora.frontend.text import TextStream, Tokenizer, Tokenizers
from manylora.params import Adapters, ModelDefaults, SamplingParams, with_defaults
from manylora.protocol.fields import integer

MAX_CHARACTERS_PER_TOKEN = 256  # a longer text cannot fit, and is refused without being tokenised


@dataclass(frozen=True)
class Conversation:
    messages: Any


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value  # arrays and tensors


def _is_list(value: object) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def as_prompts(prompts: Any) -> list[Any]:
    prompts = list(prompts) if isinstance(prompts, Iterator) else _plain(prompts)
    if not isinstance(prompts, str) and not _is_list(prompts):
        raise ManyLoraError(f"the prompts are {show(prompts)}; expected strings, or lists of token ids")
    return [prompts] if isinstance(prompts, str) or (prompts and isinstance(prompts[0], Integral)) else list(prompts)


def as_conversations(messages: Any) -> list[Conversation]:
    if not _is_list(messages):
        raise ManyLoraError(f"the messages are {show(messages)}; expected a list of dicts, or a list of such lists")
    return [Conversation(each) for each in ([messages] if messages and not _is_list(messages[0]) else messages)]


def _per_prompt(what: str, value: Any, count: int) -> list[Any]:
    if not _is_list(value):
        return [value] * count
    if len(value) != count:
        raise ManyLoraError(f"there are {count} prompts and {len(value)} {what}; give one, or one per prompt")
    return list(value)


@contextmanager
def _about_prompt(index: int, count: int) -> Iterator[None]:
    try:
        yield
    except ManyLoraError as error:
        raise type(error)(f"prompt {index}: {error}" if count > 1 else str(error)) from None


def _start_token(model: Checkpoint) -> int | None:
    if not model.spec.encoder_layers:
        return None
    own = model.defaults.decoder_start_token_id if isinstance(model.defaults, ModelDefaults) else None
    token = model.spec.start_token if own is None else own
    return integer("the model's decoder_start_token_id", token, 0, model.spec.vocab_size - 1)


class JobMaker:
    def __init__(self, model: Checkpoint, registry: Registry, tokenizers: Tokenizers, max_model_len: int) -> None:
        self._model, self._registry, self._tokenizers, self._max_length = model, registry, tokenizers, max_model_len
        self._start_token = _start_token(model)

    def language(self, uid: object) -> str:
        """The name of the adapter at this position among the model's own."""
        if not (names := list(self._model.languages)):
            raise ManyLoraError("language_task_uids is for models that hold their own languages; name an adapter")
        if isinstance(uid, bool) or not isinstance(uid, Integral) or not 0 <= int(uid) < len(names):
            known = ", ".join(f"{index} ({name})" for index, name in enumerate(names))
            raise ManyLoraError(f"there is no language with the id {show(uid)}; the model has {known}")
        return names[int(uid)]

    def choose(self, adapter: Adapters, language_task_uids: Any) -> Adapters:
        if (uids := _plain(language_task_uids)) is None:
            return adapter
        if adapter is not None:
            raise ManyLoraError("adapter and language_task_uids both choose the adapter; give one of them")
        return [self.language(uid) for uid in uids] if _is_list(uids) else self.language(uids)

    def generations(
        self, prompts: list[Any], params: Any, adapters: Any, events: Events, *, streamed: bool
    ) -> list[Generation]:
        each = zip(
            prompts, _per_prompt("SamplingParams", params, len(prompts)), self._adapters(adapters, prompts), strict=True
        )
        jobs = []
        for index, (prompt, own_params, adapter) in enumerate(each):
            with _about_prompt(index, len(prompts)):
                jobs.append(self._generation(prompt, own_params, adapter, events, index if streamed else None))
        return jobs

    def scorings(self, prompts: list[Any], adapters: Any, events: Events, targets: Any = None) -> list[Scoring]:
        if (targets is None) != (self._start_token is None):
            raise ManyLoraError("an encoder-decoder model scores `targets`, one per prompt; other models take none")
        targets = (
            [None] * len(prompts) if targets is None else _per_prompt("targets", as_prompts(targets), len(prompts))
        )
        jobs = []
        for index, (prompt, target, adapter) in enumerate(
            zip(prompts, targets, self._adapters(adapters, prompts), strict=True)
        ):
            with _about_prompt(index, len(prompts)):
                tokens, source = self._tokens(prompt, adapter, self._max_length), []
                if self._start_token is not None:
                    target = self._tokens(target, adapter, self._max_length - 1, "target")
                    tokens, source = [self._start_token, *target], tokens
                jobs.append(Scoring(tokens, adapter, events, source))
        return jobs

    def _adapters(self, names: Any, prompts: list[Any]) -> list[Registration | None]:
        """A name is looked up once, so that one call never gets two versions of it."""
        names = _per_prompt("adapters", names, len(prompts))
        for name in names:
            if not isinstance(name, str | Mapping | None):
                raise ManyLoraError(f"the adapter is {show(name)}; expected its name, a dict of weights, or None")
        found = {name: self._registry.find(name) for name in dict.fromkeys(n for n in names if isinstance(n, str))}
        return [self._registry.find_mix(name) if isinstance(name, Mapping) else found.get(name) for name in names]

    def _vocab_size(self, adapter: Registration | None) -> int:
        return adapter.contents.changes.vocab_size if adapter else self._model.spec.vocab_size

    def _eos_token_ids(self, tokenizer: Tokenizer | ManyLoraError) -> tuple[int, ...]:
        """An adapter that brings another end-of-text token has been trained to end with it."""
        base, own = self._tokenizer(None), tokenizer.eos_token_id if isinstance(tokenizer, Tokenizer) else None
        is_new = own is not None and not (isinstance(base, Tokenizer) and base.eos_token_id == own)
        return (*self._model.eos_token_ids, own) if own is not None and is_new else self._model.eos_token_ids

    def _generation(
        self, prompt: Any, params: Any, adapter: Registration | None, events: Events, stream_as: int | None
    ) -> Generation:
        if params is not None and not isinstance(params, SamplingParams):
            raise ManyLoraError(f"the sampling parameters are {show(params)}; expected a SamplingParams")
        vocab_size, has_encoder = self._vocab_size(adapter), self._start_token is not None
        tokens = self._tokens(prompt, adapter, self._max_length - (not has_encoder))
        params = with_defaults(
            params or SamplingParams(), self._model.defaults, 1 if has_encoder else len(tokens), has_encoder=has_encoder
        )
        for name in ("stop_token_ids", "logit_bias"):
            for token in getattr(params, name) or ():
                integer(f"a token id in {name}", token, 0, vocab_size - 1)
        for name in ("forced_bos_token_id", "forced_eos_token_id"):
            integer(name, getattr(params, name) or 0, 0, vocab_size - 1)
        integer("logprobs", params.logprobs or 0, 0, vocab_size)
        tokenizer = self._require_tokenizer(adapter) if params.stop else self._tokenizer(adapter)
        decode = tokenizer.decode if isinstance(tokenizer, Tokenizer) else None
        ends, constraint = self._eos_token_ids(tokenizer), None
        if params.response_format and params.response_format["type"] != "text":
            if params.ignore_eos:
                raise ManyLoraError("response_format ends an answer with the end-of-text token; leave out ignore_eos")
            constraint = compile_format(params.response_format, self._require_tokenizer(adapter), vocab_size, ends)
        assert params.max_tokens is not None
        return (BeamSearch if (params.num_beams or 1) > 1 else Generation)(
            tokens,
            params,
            adapter,
            events,
            start_token=self._start_token,
            stop_token_ids=frozenset((*(params.stop_token_ids or ()), *(() if params.ignore_eos else ends))),
            max_tokens=min(params.max_tokens, self._max_length - (0 if has_encoder else len(tokens))),
            new_stream=lambda before: TextStream(decode, before, params.stop or ()) if decode else None,
            constraint=constraint,
            stream_as=stream_as,
        )

    def _tokens(self, prompt: Any, adapter: Registration | None, longest: int, what: str = "prompt") -> list[int]:
        prompt = _plain(prompt)
        if isinstance(prompt, Conversation):
            prompt = self._encode_chat(prompt.messages, adapter)
        elif isinstance(prompt, str):
            self._check_characters(len(prompt))
            prompt = self._require_tokenizer(adapter).encode(prompt) if prompt else []
        elif not _is_list(prompt):
            raise ManyLoraError(f"the {what} is {show(prompt)}; expected a string or a list of token ids")
        if not prompt:
            raise ManyLoraError(f"the {what} is empty; it needs at least one token")
        if len(prompt) > longest:
            raise ManyLoraError(
                f"the {what} has {len(prompt)} tokens, but max_model_len is {self._max_length}, which leaves room for "
                f"{longest}; shorten it"
            )
        highest = self._vocab_size(adapter) - 1
        if all(type(token) is int and 0 <= token <= highest for token in prompt):  # far quicker than `integer`
            return list(prompt)
        return [integer(f"the token id at position {at}", token, 0, highest) for at, token in enumerate(prompt)]

    def _check_characters(self, count: int) -> None:
        if count > MAX_CHARACTERS_PER_TOKEN * self._max_length:
            raise ManyLoraError(f"the prompt has {count} characters, but max_model_len is {self._max_length} tokens")

    def _encode_chat(self, messages: Any, adapter: Registration | None) -> list[int]:
        if not _is_list(messages) or not messages:
            raise ManyLoraError(f"the conversation is {show(messages)}; expected a list of at least one message")
        for message in messages:
            if not isinstance(message, Mapping) or not all(
                isinstance(message.get(k), str) for k in ("role", "content")
            ):
                raise ManyLoraError(
                    f'a message is {show(message)}; expected a dict with strings as "role" and "content"'
                )
        self._check_characters(sum(len(message["content"]) for message in messages))
        tokenizer = self._require_tokenizer(adapter)
        return tokenizer.encode_chat(
            messages, self._tokenizers.chat_template(adapter.contents if adapter else None, tokenizer)
        )

    def _tokenizer(self, adapter: Registration | None) -> Tokenizer | ManyLoraError:
        return self._tokenizers.find(adapter.contents if adapter else None)

    def _require_tokenizer(self, adapter: Registration | None) -> Tokenizer:
        if isinstance(tokenizer := self._tokenizer(adapter), ManyLoraError):
            raise ManyLoraError(*tokenizer.args)
        return tokenizer
