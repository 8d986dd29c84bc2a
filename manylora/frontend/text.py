"""Text to tokens and back."""

import functools
import json
import threading
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from manylora.errors import ManyLoraError, TooLongError, show, some, warn
from manylora.formats.canonical import Adapter, Checkpoint
from manylora.formats.tokenizer_files import TokenizerFiles, read_chat_template
from manylora.formats.tokenizer_loading import appends_end, behaviour_of, decoder_of, for_targets, load_tokenizer
from manylora.formats.vocabularies import holds_tokenizer, open_tokenizer
from manylora.frontend.languages import Languages
from manylora.storage.files import Source, read_json

_UNFINISHED = "\ufffd"  # what a decoder makes of the first bytes of a character
CONTEXT_TOKENS = 4  # decoders drop a text's leading space, so a token is decoded after some that came before it
_USUAL_CHARACTERS_PER_TOKEN = 5  # a text longer than this times its token limit is first counted in pieces
_PIECE_CHARACTERS = 1 << 16
_CUT_TOKENS = 256  # more than a cut between two pieces can add


class Tokenizer:
    def __init__(self, files: TokenizerFiles, model_config: bytes, *, keeps_end: bool = True) -> None:
        """`model_config` names the tokenizer's class where the tokenizer's own files do not.

        Without `keeps_end`, a text gets no end token, even if the tokenizer was saved to add one for training.
        """
        self._inner = load_tokenizer(files, model_config)
        self._for_targets = for_targets(self._inner)
        self._decode = decoder_of(self._inner)
        backend = getattr(self._inner, "backend_tokenizer", None)
        # Whether a text is just its tokens' bytes, one after another. Other decoders add or drop spaces.
        self.is_byte_level = type(getattr(backend, "decoder", None)).__name__ == "ByteLevel"
        self._texts: dict[int, str] = {}
        self.eos_token_id: int | None = self._inner.eos_token_id
        self.drops_end = not keeps_end and appends_end(self._inner)
        # The spelling of each token that `decode` skips.
        self.special_texts: dict[int, str] = {
            token: str(added) for token, added in self._inner.added_tokens_decoder.items() if not self.decode([token])
        }
        self._keeps_end = keeps_end
        self._inner.encode("")  # the first call may change the library's settings; later ones can run side by side

    def encode(
        self, text: str, *, add_special_tokens: bool = True, longest: int | None = None, is_target: bool = False
    ) -> list[int]:
        """A text that has far more than `longest` tokens is refused after the work for only that many."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ManyLoraError(f"the text is not valid Unicode at character {error.start}") from None
        if longest is not None and len(text) > max(_PIECE_CHARACTERS, _USUAL_CHARACTERS_PER_TOKEN * longest):
            self._check_length(text, longest)
        inner = self._for_targets if is_target else self._inner
        tokens = list(inner.encode(text, add_special_tokens=add_special_tokens, verbose=False))
        return tokens[:-1] if add_special_tokens and self.drops_end else tokens

    def tail(self, text: str, count: int) -> str:
        """An end of the text that has well over `count` tokens, so that the rest need not be tokenised."""
        for end in range(len(text), 0, -_PIECE_CHARACTERS):
            if (start := end - _PIECE_CHARACTERS) > 0:
                count -= len(self.encode(text[start:end], add_special_tokens=False)) - _CUT_TOKENS
                if count < 0:
                    return text[start:]
        return text

    def _check_length(self, text: str, longest: int) -> None:
        count = 0
        for start in range(0, len(text), _PIECE_CHARACTERS):
            count += len(self.encode(text[start : start + _PIECE_CHARACTERS], add_special_tokens=False)) - _CUT_TOKENS
            if count > longest:
                raise TooLongError(
                    f"the text has {len(text)} characters, and more than the {longest} tokens that max_model_len "
                    "leaves room for; shorten it"
                )

    def decode(self, tokens: list[int]) -> str:
        if len(tokens) != 1:
            return str(self._decode(tokens, skip_special_tokens=True))
        if (text := self._texts.get(tokens[0])) is None:  # a stream asks for each token's own text
            text = self._texts[tokens[0]] = self._decode(tokens, skip_special_tokens=True)
        return text

    @property
    def backend(self) -> Any:
        """The tokenizer object of transformers."""
        return self._inner

    @functools.cached_property
    def behaviour(self) -> bytes:
        """A digest that is equal for tokenizers that treat every text alike."""
        return behaviour_of(self._inner, keeps_end=self._keeps_end)

    @functools.cached_property
    def added_tokens(self) -> Mapping[str, int]:
        return {str(text): token for token, text in self._inner.added_tokens_decoder.items()}

    @functools.cached_property
    def languages(self) -> Languages:
        return Languages(self._inner)

    def decoder(self, shown: Collection[int]) -> tuple[Callable[[list[int]], str], Mapping[int, str]]:
        """A `decode` that spells out these special tokens, and the `special_texts` that it still skips."""
        if not shown:
            return self.decode, self.special_texts
        skipped = {token: text for token, text in self.special_texts.items() if token not in shown}
        return lambda tokens: self._decode([t for t in tokens if t not in skipped], skip_special_tokens=False), skipped


class Tokenizers:
    """Decides each adapter's tokenizer, chat template and end tokens, for serving and for merging.

    A tokenizer is loaded on first use, and freed with the last adapter that has its files.
    """

    def __init__(self, model: Checkpoint, chosen: Source | None, chat_template: Source | None) -> None:
        """`chosen` is a tokenizer that the user has named. It replaces the model's and every adapter's."""
        folder, self._model = model.folder if chosen is None else None, model
        self._chosen = chosen
        if chosen is None:
            self._files = model.tokenizer_files()
        else:
            self._files = open_tokenizer(chosen) if holds_tokenizer(chosen) else None
        self._chat_template = None if chat_template is None else read_chat_template(chat_template)
        has_config = folder is not None and (folder / "config.json").exists()
        self._config = json.dumps(read_json(folder / "config.json").values if folder and has_config else {}).encode()
        self._loaded: weakref.WeakKeyDictionary[TokenizerFiles, Tokenizer | str] = weakref.WeakKeyDictionary()
        self._lock = threading.Lock()

    def files(self, adapter: Adapter | None) -> TokenizerFiles | None:
        """The adapter's tokenizer, else the model's. A mix has the one that its parts share, else the model's."""
        if adapter is None or self._chosen is not None:
            return self._files
        if not adapter.parts:
            return adapter.tokenizer or self._files
        each = [self.files(part) for _, part in adapter.parts]
        if len({files and files.plain for files in each}) == 1:
            return each[0]
        loaded = [self.find(part) for _, part in adapter.parts]  # files that differ may still do the same
        if len({one.behaviour if isinstance(one, Tokenizer) else one for one in loaded}) == 1:
            return each[0]
        warn(f"{_names(adapter)} have different tokenizers, so together they use the model's")
        return self._files

    def find(self, adapter: Adapter | None) -> Tokenizer | ManyLoraError:
        """Loads the adapter's tokenizer. An error is returned, for callers that need text to raise."""
        if (whole := self.files(adapter)) is None:
            model = self._model
            place = self._chosen or model.folder or model.names[0]
            hint = f" (it was trained with {show(model.tokenizer_name)})" if model.tokenizer_name else ""
            return ManyLoraError(
                f"{place} holds no tokenizer{hint}; name one with --tokenizer (in Python, "
                "tokenizer=...), or give token ids"
            )
        if (files := whole.plain) not in self._loaded:
            is_source = bool(self._model.spec.encoder_layers)  # an encoder's input does end with the end token
            with self._lock:
                try:
                    self._loaded[files] = self._loaded.get(files) or Tokenizer(files, self._config, keeps_end=is_source)
                except ManyLoraError as error:
                    self._loaded[files] = str(error)
                    warn(f"{error}. Token ids still work, but answers will have no text")
        found = self._loaded[files]
        return ManyLoraError(found) if isinstance(found, str) else found

    def end_tokens(self, adapter: Adapter | None) -> tuple[int, ...]:
        """The model's end tokens, and those that the adapter's folder names: it was trained to end with them."""
        if adapter is None:
            return self._model.eos_token_ids
        own = [*adapter.end_tokens, *(token for _, part in adapter.parts for token in self.end_tokens(part))]
        if adapter.tokenizer and self._chosen is None and isinstance(tokenizer := self.find(adapter), Tokenizer):
            own += [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        possible = (token for token in own if token < adapter.changes.vocab_size)
        return tuple(dict.fromkeys((*self._model.eos_token_ids, *possible)))

    def response_template(self, adapter: Adapter | None) -> Any:
        """That of the adapter's tokenizer, else the model's, else None."""
        loaded = (each for each in map(self.find, (adapter, None)) if isinstance(each, Tokenizer))
        return next(filter(None, (getattr(each.backend, "response_template", None) for each in loaded)), None)

    def template_for_tools(self, adapter: Adapter | None) -> str | None:
        """Some tokenizers have a second chat template for that."""
        usual, files = self.chat_template(adapter), self.files(adapter)
        return (files.tool_template if files and files.chat_template == usual else None) or usual

    def has_chat_template(self) -> bool:
        return bool(self._chat_template or (self.chat_template(None) and isinstance(self.find(None), Tokenizer)))

    def chat_template(self, adapter: Adapter | None) -> str | None:
        """The user's template, else the adapter's, else the model's. A mix has its parts' if they share one."""
        if self._chat_template or adapter is None:
            return self._chat_template or (self._files.chat_template if self._files else None)
        if not adapter.parts:
            files = self.files(adapter)
            return adapter.chat_template or (files.chat_template if files else None) or self.chat_template(None)
        templates = [self.chat_template(part) for _, part in adapter.parts]
        if len({tuple((template or "").splitlines()) for template in templates}) == 1:
            return templates[0]
        warn(f"{_names(adapter)} have different chat templates, so together they use the model's")
        return self.chat_template(None)


def _names(mix: Adapter) -> str:
    return f"the adapters {some(name for name, _ in mix.parts)}"


class TextStream:
    """An answer's text, a token at a time. It holds back half a character, and what may become a stop string.

    The text skips special tokens. A stop string is looked for in that text, and also in the text with `special_texts`.
    """

    def __init__(
        self,
        decode: Callable[[list[int]], str],
        prompt: list[int],
        stop: Sequence[str],
        special_texts: Mapping[int, str] | None = None,
        *,
        is_byte_level: bool = False,
        keeps_stop: bool = False,
    ) -> None:
        self._decode, self._stop = decode, stop
        self._special_texts = special_texts or {}
        self._is_byte_level = is_byte_level
        self._keeps_stop = keeps_stop
        self._context = prompt[-CONTEXT_TOKENS:]
        if decode(self._context).endswith(_UNFINISHED):
            self._context = []
        self._pending: list[int] = []
        self._given = 0  # characters of the pending tokens' text that have been handled
        self._held = ""
        # From the first special token on: the end of the text with those spelled out, as far as it may become a stop
        # string; and for each of its characters, whether the answer's text has it too.
        self._spelled: tuple[str, list[bool]] | None = None
        self.has_stopped = False

    def add(self, tokens: list[int], *, is_last: bool, may_stop: bool = True) -> str:
        """Adds tokens, and returns the new text that is now certain."""
        if not self._stop:
            return self._decode_more(tokens, is_last)
        if len(tokens) > 1 and not self._special_texts.keys().isdisjoint(tokens):
            text = ""
            for count, token in enumerate(tokens, 1):
                if not self.has_stopped:
                    text += self.add([token], is_last=is_last and count == len(tokens), may_stop=may_stop)
            return text
        new = self._decode_more(tokens, is_last)
        text = self._held + new
        # Each search gives a number of characters at the end of `text`: to cut off, or else to hold back.
        searches = [self._search(text, len(self._held), may_stop)]
        special = self._special_texts.get(tokens[0], "") if tokens else ""
        if special or self._spelled:
            before, is_shown = self._spelled or (self._held, [True] * len(self._held))
            spelled, is_shown = before + new + special, is_shown + [True] * len(new) + [False] * len(special)
            is_found, count = self._search(spelled, len(before), may_stop)
            first = len(spelled) - count
            self._spelled = spelled[first:], is_shown[first:]
            searches.append((is_found, sum(is_shown[first:])))
        self.has_stopped, count = max(searches)
        if is_last and not self.has_stopped:
            count = 0
        self._held = text[len(text) - count :]
        return text[: len(text) - count]

    def _search(self, text: str, seen: int, may_stop: bool) -> tuple[bool, int]:
        """Returns whether a stop string ends after the first `seen` characters, and its start's distance from the end.

        With `keeps_stop`, the distance is measured from the stop string's end. The one that ends first wins.
        If there is none, the distance is that of the earliest possible start.
        """
        starts = [(text.find(stop, max(0, seen - len(stop) + 1)), stop) for stop in self._stop if may_stop]
        if found := [(start + len(stop), start) for start, stop in starts if start >= 0]:
            return True, len(text) - min(found)[0 if self._keeps_stop else 1]
        lengths = range(min(len(text), max(map(len, self._stop))), 0, -1)
        return False, next((n for n in lengths if any(stop.startswith(text[-n:]) for stop in self._stop)), 0)

    def _decode_more(self, tokens: list[int], is_last: bool) -> str:
        if self._is_byte_level and not self._pending and _UNFINISHED not in (text := self._decode(tokens)):
            return text  # whole characters, on which the context has no effect
        whole = self._decode(self._context + self._pending + tokens)
        if len(tokens) > 1 and _UNFINISHED in whole:  # some decoders let a stray byte spoil the characters beside it
            first = "".join([self._decode_more([token], False) for token in tokens[:-1]])
            return first + self._decode_more(tokens[-1:], is_last)
        self._pending += tokens
        text = whole[len(self._decode(self._context)) :]
        certain = text if is_last else text.rstrip(_UNFINISHED)
        new, self._given = certain[self._given :], max(self._given, len(certain))
        if text and certain == text:
            self._context, self._pending, self._given = self._pending, [], 0
        return new
