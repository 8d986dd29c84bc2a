"""A client of `manylora serve` that has LLM's methods. It imports torch only to upload tensors."""

import contextlib
import inspect
import json
import os
import random
import re
import time
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any, Self, TypeVar, Unpack
from urllib.parse import urlencode

import httpx

from manylora.errors import EngineError, ManyLoraError, UnknownAdapterError, show
from manylora.params import Adapters, ChatArguments, Messages, Params, Prompts, SamplingParams
from manylora.protocol.fields import integer, number
from manylora.protocol.uploads import CONFIG_KEY, SAFETENSORS_TYPES, UPLOAD_PATH, bytes_of, config_as_json
from manylora.results import Output, Piece, RankInfo, Result

T = TypeVar("T", bound=Output | RankInfo | Result)

_CONNECT_SECONDS = 10
_GENERATE = "manylora/v1/generate"
_PART_BYTES = 1 << 18


def connect(url: str, *, api_key: str | None = None, timeout: float | None = None) -> "Client":
    """Returns a client. `api_key` defaults to MANYLORA_API_KEY, and `timeout` is the seconds that a wait may last."""
    return Client(url, os.environ.get("MANYLORA_API_KEY") if api_key is None else api_key, timeout)


class Client:
    """A server's client, which threads may share. While the server's queue is full, calls wait and try again."""

    def __init__(self, url: str, api_key: str | None, timeout: float | None) -> None:
        if not isinstance(url, str) or not url.strip().startswith(("http://", "https://")):
            raise ManyLoraError(
                f"the URL is {show(_without_password(url))}; expected one such as http://127.0.0.1:8000"
            )
        if api_key and not (isinstance(api_key, str) and api_key.isascii() and api_key.isprintable()):
            raise ManyLoraError("the API key must be printable ASCII characters")
        url = url.strip().rstrip("/").removesuffix("/v1")  # users may paste OpenAI's base_url, which ends so
        self._url = _without_password(url)  # for messages
        self._timeout = None if timeout is None else number("timeout", timeout, 0, 1e9, above=True)
        try:
            self._http = httpx.Client(
                base_url=url,
                headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
                timeout=httpx.Timeout(self._timeout, connect=self._timeout or _CONNECT_SECONDS),
                limits=httpx.Limits(max_connections=None, max_keepalive_connections=64),
            )
        except httpx.InvalidURL as error:
            raise ManyLoraError(
                f"the URL is {show(self._url)}: {error if self._url == url else 'it is not valid'}"
            ) from None
        try:
            info = self._ask("manylora/v1/info")
        except BaseException:
            self.close()
            raise
        self.max_model_len: int = info["max_model_len"]
        self.kv_cache_tokens: int = info["kv_cache_tokens"]
        self.has_chat_template: bool = info["has_chat_template"]

    def generate(
        self,
        prompts: Prompts,
        sampling_params: Params = None,
        adapter: Adapters = None,
        *,
        language_task_uids: int | Sequence[int] | None = None,
    ) -> list[Result]:
        choice = {"adapter": adapter, "language_task_uids": language_task_uids}
        return _results(self._ask(_GENERATE, prompts=prompts, sampling_params=sampling_params, **choice))

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: Params = None,
        adapter: Adapters = None,
        **more: Unpack[ChatArguments],
    ) -> list[Result]:
        body = {"messages": messages, "sampling_params": sampling_params, "adapter": adapter, **more}
        return _results(self._ask(_GENERATE, **body))

    def stream(
        self, prompts: Prompts, sampling_params: Params = None, adapter: Adapters = None
    ) -> Generator[Piece, None, None]:
        """Yields a piece for each token. Closing or dropping the iterator cancels the rest."""
        body = {"prompts": prompts, "sampling_params": sampling_params, "adapter": adapter, "stream": True}
        with self._open("POST", _GENERATE, _as_json(body)) as response:
            for data in (line.removeprefix("data: ") for line in response.iter_lines() if line):
                if data == "[DONE]":
                    return
                if "error" in (values := json.loads(data)):
                    raise _error(values["error"])
                yield _output(Piece, values)
        raise EngineError(f"{self._url} ended the stream early")

    def score(self, prompts: Prompts, adapter: Adapters = None, *, targets: Prompts | None = None) -> list[list[float]]:
        return list(self._ask("manylora/v1/score", prompts=prompts, adapter=adapter, targets=targets)["logprobs"])

    def add_adapter(
        self,
        name: str,
        source: str | os.PathLike[str] | Mapping[str, Any],
        *,
        config: Any = None,
        alpha: float | None = None,
    ) -> str:
        """Loads an adapter and returns its version. `source` is tensors to upload, or a path or URL for the server."""
        if alpha is not None or (config is not None and not isinstance(source, Mapping)):
            raise ManyLoraError("a server takes tensors with their config, or a path whose files record all of that")
        if not isinstance(source, Mapping):
            loaded = self._ask("v1/load_lora_adapter", lora_name=name, lora_path=source, load_inplace=True)
        elif not isinstance(name, str):
            raise ManyLoraError(f"an adapter's name is {show(name)}; expected a text")
        else:
            query = urlencode({"name": name}, errors="replace")
            loaded = self._fetch("PUT", f"{UPLOAD_PATH}?{query}", _as_safetensors(source, config))
        return str(loaded["adapter_version"])

    def remove_adapter(self, name: str) -> None:
        self._ask("v1/unload_lora_adapter", lora_name=name)

    def sleep(self, level: int = 1) -> None:
        self._fetch("POST", f"sleep?level={integer('level', level, 1, 2)}")

    def wake_up(self) -> None:
        self._fetch("POST", "wake_up")

    @property
    def is_sleeping(self) -> bool:
        return bool(self._ask("is_sleeping")["is_sleeping"])

    @property
    def ranks(self) -> list[RankInfo]:
        return [
            _build(RankInfo, rank, layers=range(*rank["layers"])) for rank in self._ask("manylora/v1/info")["ranks"]
        ]

    @property
    def adapters(self) -> list[str]:
        return list(self._ask("manylora/v1/info")["adapters"])

    def close(self) -> None:
        """Closes the connections. The server keeps running."""
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _ask(self, path: str, **body: object) -> Any:
        return self._fetch("POST", path, _as_json(body)) if body else self._fetch("GET", path)

    def _fetch(self, method: str, path: str, content: bytes | None = None) -> Any:
        with self._open(method, path, content) as response:
            return json.loads(response.read())

    @contextlib.contextmanager
    def _open(self, method: str, path: str, content: bytes | None = None) -> Iterator[httpx.Response]:
        headers = {"Content-Type": "application/octet-stream" if method == "PUT" else "application/json"}
        parts = None
        if content is not None:  # httpx would copy all that is left of a large body after each write
            parts = [content[start : start + _PART_BYTES] for start in range(0, len(content), _PART_BYTES)]
            headers["Content-Length"] = str(len(content))
        if self._http.is_closed:
            raise EngineError("the client has been closed")
        started, pause = time.monotonic(), 0.05
        try:
            while True:
                with self._http.stream(method, path, content=parts, headers=headers) as response:
                    if response.status_code == 200:
                        yield response
                        return
                    refusal = self._refusal(response)
                asked = response.headers.get("retry-after", "")
                wait = int(asked) if asked.isdecimal() and asked != "1" else 0  # a full queue asks for 1, but may clear
                if response.status_code != 429 or (self._timeout and time.monotonic() + wait - started > self._timeout):
                    raise refusal
                time.sleep(wait + random.uniform(pause, pause := min(2 * pause, 2)))
        except httpx.HTTPError as error:
            raise EngineError(f"no answer from {self._url}: {error or type(error).__name__}") from None
        except (json.JSONDecodeError, UnicodeError):
            raise EngineError(f"{self._url} did not answer in JSON; is it a manylora server?") from None

    def _refusal(self, response: httpx.Response) -> ManyLoraError:
        try:
            return _error(json.loads(response.read())["error"])
        except (ValueError, KeyError, TypeError):
            return EngineError(f"{self._url} answered {response.status_code}, and not as manylora does")


def _without_password(url: Any) -> Any:
    """Hides the user and password that a URL may have for a proxy in front of the server."""
    return re.sub(r"^(\s*\w+://)?.*@", r"\1***@", url, flags=re.DOTALL) if isinstance(url, str) else url


def _as_json(value: object) -> bytes:
    try:
        return json.dumps(value, default=_plain).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise ManyLoraError(f"the arguments cannot be sent: {error}") from None


def _as_safetensors(tensors: Mapping[str, Any], config: Any) -> bytes:
    """Writes the file by hand. The library's writer takes as long as the whole rest of an upload."""
    header: dict[str, Any] = {"__metadata__": {CONFIG_KEY: _as_json(config_as_json(config)).decode()}}
    codes, parts, end = {f"torch.{name}": code for code, name in SAFETENSORS_TYPES.items()}, [], 0
    for name, values in bytes_of(tensors):
        if not (code := codes.get(dtype := str(tensors[name].dtype))):
            raise ManyLoraError(f"the tensors cannot be sent: {show(name)} is {dtype}; expected floating-point values")
        header[name] = {"dtype": code, "shape": tensors[name].shape, "data_offsets": [end, end := end + len(values)]}
        parts.append(values)
    text = json.dumps(header).encode()
    return b"".join([len(text).to_bytes(8, "little"), text, *parts])


def _plain(value: Any) -> object:
    if isinstance(value, SamplingParams):
        return {name: each for name, each in vars(value).items() if each is not None}
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if inspect.isroutine(value):  # a tool
        from transformers.utils import get_json_schema

        return get_json_schema(value)
    if hasattr(value, "tolist"):  # arrays and tensors
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Sequence | Iterator) and not isinstance(value, bytes):
        return list(value)
    raise TypeError(f"{show(value)} is not a text, a number, a list or a dict")


def _error(fields: Mapping[str, Any]) -> ManyLoraError:
    if fields["code"] == "model_not_found":
        return UnknownAdapterError(fields["message"])
    return (EngineError if fields["type"] in ("server_error", "rate_limit_error") else ManyLoraError)(fields["message"])


def _build(kind: type[T], values: Mapping[str, Any], **converted: object) -> T:
    """Makes a `kind` from JSON. Unknown fields are dropped, since a newer server may send some."""
    return kind(**{name: value for name, value in {**values, **converted}.items() if name in kind.__dataclass_fields__})


def _output(kind: type[T], values: Mapping[str, Any]) -> T:
    return _build(kind, values, top_logprobs=_by_token(values["top_logprobs"]))


def _by_token(logprobs: Any) -> Any:
    """JSON's keys are always strings."""
    return logprobs and [each and {int(token): p for token, p in each.items()} for each in logprobs]


def _results(body: Mapping[str, Any]) -> list[Result]:
    return [
        _build(
            Result,
            result,
            outputs=[_output(Output, each) for each in result["outputs"]],
            prompt_logprobs=_by_token(result.get("prompt_logprobs")),
        )
        for result in body["results"]
    ]
