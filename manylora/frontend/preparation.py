"""Checks what callers pass, tokenises it, and makes requests. Nothing reaches the core that it could trip over."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any, TypeVar, cast

from manylora.adapters.registry import MAX_MIXED, Registration, Registry
from manylora.errors import ManyLoraError, TooLongError, show
from manylora.formats.canonical import Checkpoint
from manylora.frontend import limits
from manylora.frontend.chat.harmony import is_harmony
from manylora.frontend.chat.options import PLAIN, ChatOptions, checked_messages
from manylora.frontend.chat.plans import Plan, harmony_plan, plan_for
from manylora.frontend.chat.rendering import render
from manylora.frontend.grammars.client import Grammars
from manylora.frontend.grammars.schemas import constraint_of
from manylora.frontend.prompts import Conversation, about_prompt, as_plain, as_prompts, is_list, per_prompt
from manylora.frontend.requests import Generation, Scoring
from manylora.frontend.tenant import OWNER, Tenant
from manylora.frontend.text import Tokenizer, Tokenizers
from manylora.model.spec import ModelSpec
from manylora.params import Adapters, ModelDefaults, SamplingParams, with_defaults
from manylora.protocol.fields import integer
from manylora.protocol.options import Options

MAX_CHARACTERS_PER_TOKEN = 256  # a longer text cannot fit, and is refused without being tokenised
_DEFAULTS = SamplingParams()

T = TypeVar("T")
Find = Callable[[str], Registration]  # an adapter's present version, by its name


def adapter_names(adapters: Any, count: int) -> list[str]:
    """Every name that making requests for these adapters would look up."""
    names: dict[object, None] = {}
    for choice in per_prompt("adapters", adapters, count):
        if isinstance(choice, Mapping) and len(choice) <= MAX_MIXED:
            names |= dict.fromkeys(choice)
        elif isinstance(choice, str):
            names[choice] = None
    return [name for name in names if isinstance(name, str)]


def _start_token(model: Checkpoint) -> int | None:
    if not model.spec.encoder_layers:
        return None
    own = model.defaults.decoder_start_token_id if isinstance(model.defaults, ModelDefaults) else None
    token = model.spec.start_token if own is None else own
    _check_positioned(model.spec, "the model's decoder_start_token_id", [token])
    return integer("the model's decoder_start_token_id", token, 0, model.spec.vocab_size - 1)


def _check_positioned(spec: ModelSpec, what: str, tokens: Sequence[int | None]) -> None:
    if spec.sinusoids and (pad := spec.sinusoids.skipped_token) is not None and pad in tokens:
        raise ManyLoraError(f"{what} holds the pad token, {pad}, which has no position in this model; remove it")


def _banned(model: Checkpoint) -> tuple[tuple[int, ...], ...]:
    """The runs of tokens that no answer may hold."""
    own = model.defaults.bad_words_ids if isinstance(model.defaults, ModelDefaults) else ()
    pad = model.spec.sinusoids.skipped_token if model.spec.sinusoids else None
    return own if pad is None else (*own, (pad,))


def _check_token_ids(params: SamplingParams, vocab_size: int) -> None:
    for name in ("stop_token_ids", "logit_bias", "allowed_token_ids"):
        for token in getattr(params, name) or ():
            integer(f"a token id in {name}", token, 0, vocab_size - 1)
    for name in ("forced_bos_token_id", "forced_eos_token_id"):
        integer(name, getattr(params, name) or 0, 0, vocab_size - 1)
    for name in ("logprobs", "prompt_logprobs"):
        integer(name, getattr(params, name) or 0, 0, vocab_size)


def _bad_words(params: SamplingParams, tokenizer: object, vocab_size: int) -> tuple[tuple[int, ...], ...]:
    """Each word's tokens, at the start of a text and after a space."""
    if not params.bad_words or not isinstance(tokenizer, Tokenizer):
        return ()
    limits.BAD_WORD_CHARACTERS.check(sum(map(len, params.bad_words)))
    texts = (space + word.lstrip() for word in params.bad_words for space in ("", " "))
    runs = (tuple(tokenizer.encode(text, add_special_tokens=False, is_target=True)) for text in texts)
    return tuple(dict.fromkeys(run for run in runs if run and max(run) < vocab_size))


class _Shared:
    """What one call's prompts have in common is made once, such as their schema."""

    def __init__(self, tenant: Tenant) -> None:
        self.tenant = tenant
        self._made: dict[object, object] = {}

    def once(self, key: object, make: Callable[[], T]) -> T:
        if key not in self._made:
            self._made[key] = make()
        return cast("T", self._made[key])


class RequestMaker:
    def __init__(
        self,
        model: Checkpoint,
        registry: Registry,
        tokenizers: Tokenizers,
        grammars: Grammars,
        options: Options,
        max_model_len: int,
    ) -> None:
        self._options = options
        self._model = model
        self._registry = registry
        self._tokenizers = tokenizers
        self._grammars = grammars
        self._max_length = max_model_len
        self._start_token = _start_token(model)
        self._banned = _banned(model)

    def _language(self, uid: object) -> str:
        """The name of the adapter at this position among the model's own."""
        if not (names := list(self._model.languages)):
            raise ManyLoraError("language_task_uids is for models that hold their own languages; name an adapter")
        if isinstance(uid, bool) or not isinstance(uid, Integral) or not 0 <= int(uid) < len(names):
            known = ", ".join(f"{index} ({name})" for index, name in enumerate(names))
            raise ManyLoraError(f"there is no language with the id {show(uid)}; the model has {known}")
        return names[int(uid)]

    def choose(self, adapter: Adapters, language_task_uids: Any) -> Adapters:
        if (uids := as_plain(language_task_uids)) is None:
            return adapter
        if adapter is not None:
            raise ManyLoraError("adapter and language_task_uids both choose the adapter; give one of them")
        return [self._language(uid) for uid in uids] if is_list(uids) else self._language(uids)

    def generations(
        self, prompts: list[Any], params: Any, adapters: Any, find: Find, *, streamed: bool, tenant: Tenant = OWNER
    ) -> Iterator[Generation]:
        count, shared, num_tokens = len(prompts), _Shared(tenant), 0
        each = zip(
            prompts, per_prompt("SamplingParams", params, count), self._adapters(adapters, count, find), strict=True
        )
        for index, (prompt, own_params, adapter) in enumerate(each):
            with about_prompt(index, count):
                request = self._generation(prompt, own_params, adapter, index if streamed else None, shared)
            if tenant is not OWNER:
                limits.PROMPT_TOKENS.check(num_tokens := num_tokens + len(request.prompt))
            yield request

    def scorings(self, prompts: list[Any], adapters: Any, targets: Any, find: Find) -> Iterator[Scoring]:
        if (targets is None) != (self._start_token is None):
            raise ManyLoraError("an encoder-decoder model scores `targets`, one per prompt; other models take none")
        count = len(prompts)
        targets = per_prompt("targets", None if targets is None else as_prompts(targets), count)
        each = zip(prompts, targets, self._adapters(adapters, count, find), strict=True)
        for index, (prompt, target, adapter) in enumerate(each):
            with about_prompt(index, count):
                tokens, source = self._tokens(prompt, adapter, self._max_length), []
                if self._start_token is not None:
                    target = self._tokens(target, adapter, self._max_length - 1, "target")
                    tokens, source = [self._start_token, *target], tokens
            yield Scoring(tokens, adapter, source)

    def _adapters(self, choices: Any, count: int, find: Find) -> Iterator[Registration | None]:
        """Each prompt's adapter. A name is looked up once, so that one call never gets two versions of it."""
        choices, find = per_prompt("adapters", choices, count), functools.cache(find)
        for choice in choices:
            if not isinstance(choice, str | Mapping | None):
                raise ManyLoraError(f"the adapter is {show(choice)}; expected its name, a dict of weights, or None")
        for choice in choices:
            if isinstance(choice, Mapping):
                yield self._registry.find_mix(choice, find)
            else:
                yield None if choice is None else find(choice)

    def _vocab_size(self, adapter: Registration | None) -> int:
        return adapter.contents.changes.vocab_size if adapter else self._model.spec.vocab_size

    def _generation(
        self, prompt: Any, given: Any, adapter: Registration | None, stream_as: int | None, shared: _Shared
    ) -> Generation:
        if given is not None and not isinstance(given, SamplingParams):
            raise ManyLoraError(f"the sampling parameters are {show(given)}; expected a SamplingParams")
        given, plan, is_chat = given or _DEFAULTS, None, isinstance(prompt, Conversation)
        vocab_size, has_encoder = self._vocab_size(adapter), self._start_token is not None
        longest, adds_special = self._max_length if has_encoder else self._max_length - 1, given.add_special_tokens
        if isinstance(prompt, Conversation):
            adds_special = bool(adds_special)
            conversation, prompt = prompt, self.render(prompt, adapter)
            plan = self._plan(conversation, prompt, adapter)
        kept = given.truncate_prompt_tokens
        if kept == -1:  # as much as leaves room for the answer, if its length is given
            answer = given.max_tokens
            kept = self._max_length - answer if answer and answer <= longest and not has_encoder else longest
        tokens = self._tokens(prompt, adapter, longest, adds_special=adds_special is not False, kept=kept, params=given)
        params = with_defaults(given, self._model.defaults, 1 if has_encoder else len(tokens), has_encoder=has_encoder)
        params, start_token = self._with_target_language(params, given, adapter)
        _check_token_ids(params, vocab_size)
        _check_positioned(self._model.spec, "forced_bos_token_id", [params.forced_bos_token_id])
        if params.prompt_logprobs is not None and (has_encoder or stream_as is not None):
            raise ManyLoraError("prompt_logprobs is not supported in a stream, or for an encoder-decoder model")
        tokenizer = self.require_tokenizer(adapter) if params.stop or params.bad_words else self._tokenizer(adapter)
        ends, grammar = self._tokenizers.end_tokens(adapter.contents if adapter else None), None
        if is_chat:
            ends = tuple(dict.fromkeys((*ends, *self._turn_ends(plan, adapter))))
        constraint = shared.once((id(given), "constraint"), lambda: constraint_of(params))
        if constraint := plan.constrain(constraint) if plan else constraint:
            if params.ignore_eos:
                raise ManyLoraError(
                    f"{constraint.field} ends an answer with the end-of-text token; leave out ignore_eos"
                )
            key = (constraint, self.require_tokenizer(adapter), vocab_size, ends)
            grammar = shared.once(key, lambda: self._grammars.compile(*key, shared.tenant.name)).for_another_request()
        assert params.max_tokens is not None
        return Generation(
            tokens,
            params,
            adapter,
            tokenizer=tokenizer if isinstance(tokenizer, Tokenizer) else None,
            start_token=start_token,
            stop_token_ids=frozenset((*(params.stop_token_ids or ()), *(() if params.ignore_eos else ends))),
            max_tokens=min(params.max_tokens, self._max_length - (0 if has_encoder else len(tokens))),
            grammar=grammar,
            stream_as=stream_as,
            plan=plan,
            bad_words=shared.once((id(given), tokenizer), lambda: _bad_words(params, tokenizer, vocab_size))
            + self._banned,
        )

    def _turn_ends(self, plan: Plan | None, adapter: Registration | None) -> list[int]:
        """The tokens that end an assistant's turn. Qwen3.5's configs may lack the one that its tokenizer names."""
        tokens = (self.require_tokenizer(adapter).eos_token_id, *(plan.end_tokens if plan else ()))
        return [token for token in tokens if token is not None and token < self._vocab_size(adapter)]

    def _plan(self, conversation: Conversation, prompt: str, adapter: Registration | None) -> Plan | None:
        """How a chat's answers are read, unless they are plain text."""
        chat, added_tokens = conversation.options or PLAIN, self.require_tokenizer(adapter).added_tokens
        if not chat.is_parsed:
            return None
        if is_harmony(self._chat_template(chat, adapter)):
            return harmony_plan(prompt, chat, added_tokens)
        if not (chat.callable or self._options.reasoning_parser):
            return None
        template = self._tokenizers.response_template(adapter.contents if adapter else None)
        begun = (conversation.messages[-1].get("content") or "") if chat.continue_final_message else ""
        return plan_for(prompt, begun, chat, template, self._options, added_tokens)

    def _with_target_language(
        self, params: SamplingParams, given: SamplingParams, adapter: Registration | None
    ) -> tuple[SamplingParams, int | None]:
        """Returns the parameters and the start token that make the decoder write the language that was asked for."""
        if params.target_language is None:
            return params, self._start_token
        languages = self.require_tokenizer(adapter).languages
        if (token := languages.first_token(params.target_language)) is None:
            return params, self._start_token
        integer(f"the token of the language {params.target_language}", token, 0, self._vocab_size(adapter) - 1)
        if self._model.spec.family == "mbart" and languages.mark_comes_last:  # the mBART of 25 languages
            return params, token
        if given.forced_bos_token_id not in (None, token):
            raise ManyLoraError("target_language and forced_bos_token_id both choose the first token; give one of them")
        return replace(params, forced_bos_token_id=token), self._start_token

    def _with_languages(
        self, tokens: list[int], text: str | None, adapter: Registration | None, params: SamplingParams
    ) -> list[int]:
        """Returns a prompt with the marks of the request's languages. `text` is None if it was given as ids."""
        is_asked = params.source_language or params.target_language
        if is_asked and self._start_token is None:
            raise ManyLoraError("source_language and target_language are for translation models; leave them out")
        if self._start_token is None or (text is None and not is_asked) or not tokens:
            return tokens
        if params.source_language and text is None:
            raise ManyLoraError("source_language is for a text; token ids must hold their language's token themselves")
        languages = self.require_tokenizer(adapter).languages
        languages.check_written_code(text or "")
        return languages.directed(languages.marked(tokens, "source", params.source_language), params.target_language)

    def _last(self, tokens: list[int], count: int, adapter: Registration | None) -> list[int]:
        """Returns so many of a prompt's last tokens. A source keeps the language's mark at its start."""
        tokenizer = None if self._start_token is None else self._tokenizer(adapter)
        if isinstance(tokenizer, Tokenizer) and 1 < count < len(tokens) and tokens[0] in tokenizer.languages.ids:
            return [tokens[0], *tokens[1 - count :]]
        return tokens[-count:]

    def _tokens(
        self,
        prompt: Any,
        adapter: Registration | None,
        longest: int,
        what: str = "prompt",
        *,
        adds_special: bool = True,
        kept: int | None = None,  # so many of its last tokens
        params: SamplingParams = _DEFAULTS,  # for the languages
    ) -> list[int]:
        prompt, text, is_target = as_plain(prompt), None, what == "target"
        if isinstance(prompt, str):
            if len(prompt) > MAX_CHARACTERS_PER_TOKEN * self._max_length and not kept:
                raise TooLongError(
                    f"the prompt has {len(prompt)} characters, but max_model_len is {self._max_length} tokens"
                )
            tokenizer = self.require_tokenizer(adapter)
            text = tokenizer.tail(prompt, min(kept, longest + 1)) if kept else prompt
            limit = None if kept else longest
            prompt = text and tokenizer.encode(
                text, add_special_tokens=adds_special, longest=limit, is_target=is_target
            )
            if prompt and is_target:
                prompt = tokenizer.languages.marked(prompt, "target", tokenizer.languages.usual_target)
        elif not is_list(prompt):
            raise ManyLoraError(f"the {what} is {show(prompt)}; expected a string or a list of token ids")
        if not prompt:
            raise ManyLoraError(f"the {what} is empty; it needs at least one token")
        if kept and len(prompt) > kept:  # a source's first token may be a language's mark
            prompt = prompt[-kept:] if self._start_token is None else [prompt[0], *prompt[-kept:]]
        highest = self._vocab_size(adapter) - 1
        if len(prompt) <= longest + 1:  # a longer one is refused below, without this work
            if not all(type(token) is int and 0 <= token <= highest for token in prompt):  # far quicker than `integer`
                prompt = [integer(f"the token id at position {at}", each, 0, highest) for at, each in enumerate(prompt)]
            prompt = list(prompt) if is_target else self._with_languages(list(prompt), text, adapter, params)
            prompt = self._last(prompt, kept, adapter) if kept else prompt
        if len(prompt) > longest:
            raise TooLongError(
                f"the {what} has {min(len(prompt), kept or len(prompt))} tokens, but max_model_len is "
                f"{self._max_length}, which leaves room for {longest}; shorten it"
            )
        _check_positioned(self._model.spec, f"the {what}", prompt)
        return list(prompt)

    def render(self, conversation: Conversation, adapter: Registration | None) -> str:
        """A conversation's text, by the adapter's chat template."""
        messages, chat = checked_messages(conversation.messages), conversation.options or PLAIN
        return render(self.require_tokenizer(adapter), self._chat_template(chat, adapter), messages, chat)

    def _chat_template(self, chat: ChatOptions, adapter: Registration | None) -> str:
        find = self._tokenizers.template_for_tools if chat.listed else self._tokenizers.chat_template
        if not (template := find(adapter.contents if adapter else None)):
            raise ManyLoraError("the tokenizer has no chat template; give one with chat_template=..., or use generate")
        return template

    def _tokenizer(self, adapter: Registration | None) -> Tokenizer | ManyLoraError:
        return self._tokenizers.find(adapter.contents if adapter else None)

    def require_tokenizer(self, adapter: Registration | None) -> Tokenizer:
        if isinstance(tokenizer := self._tokenizer(adapter), ManyLoraError):
            raise ManyLoraError(*tokenizer.args)
        return tokenizer
