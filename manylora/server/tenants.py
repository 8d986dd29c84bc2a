"""The tenants file, and which account a key belongs to."""

import hashlib
import logging
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from pydantic import SkipValidation

from manylora.errors import ManyLoraError, show
from manylora.frontend.openai.body import Body
from manylora.frontend.openai.errors import Refusal
from manylora.frontend.tenant import Tenant, matches
from manylora.protocol.fields import flag, integer, number
from manylora.server.logs import log
from manylora.server.settings import Settings, check_key
from manylora.storage.files import reading

MAX_FILE_BYTES = 16 << 20
_NAME = re.compile(r"\w[\w.@ -]{0,127}")
_HASHED = "sha256:"
_LIMITS = ("max_pending", "tokens_per_minute", "max_adapters", "max_upload_bytes")


@dataclass(frozen=True, kw_only=True)
class Account(Tenant):
    """What the holder of a key may do."""

    managed: tuple[str, ...] = ()  # patterns of the adapters that it may load, upload and unload
    max_pending: int | None = None
    tokens_per_minute: int | None = None
    max_adapters: int = 1000  # that have been loaded or uploaded under the names that it manages
    max_upload_bytes: int = 8 << 30  # of those together, which stay in memory

    def manages(self, name: str) -> bool:
        return self.sees(name) and matches(name, self.managed)


# No tenant can have these names.
ADMINISTRATOR = Account(name="(default)", managed=("*",))  # has --api-key; or is everyone, if there are no keys
MONITOR = Account(name="(metrics)", adapters=())  # has --metrics-key
STRANGER = Account(name="(none)", adapters=())


class Tenants:
    """The accounts that are in force."""

    def __init__(self, settings: Settings) -> None:
        self._path = settings.tenants_file
        self._is_open = settings.api_key is None and self._path is None
        own = ((settings.metrics_key, MONITOR), (settings.api_key, ADMINISTRATOR))
        self._own_keys = {_digest(key): account for key, account in own if key}
        self._read()

    def reload(self) -> None:
        """Reads the file again. If it is bad, the accounts stay as they were."""
        try:
            self._read()
        except ManyLoraError as error:
            log("the tenants stay as they were", logging.ERROR, error=str(error))
        else:
            log("tenants reloaded", tenants=len(self.accounts))

    def identify(self, authorization: str) -> Account:
        """The account of a request with this header. Only digests are compared, so timing reveals no key."""
        scheme, _, key = authorization.partition(" ")
        if scheme.lower() == "bearer" and (account := self._by_key.get(_digest(key.strip()))):
            return account
        if self._is_open:
            return ADMINISTRATOR
        raise Refusal("the API key is missing or wrong; send the header Authorization: Bearer KEY", 401)

    def _read(self) -> None:
        accounts, by_key = {}, dict(self._own_keys)
        for name, entry in _entries(self._path).items() if self._path else ():
            try:
                accounts[name], digests = _account(name, entry)
                for digest in digests:
                    if (holder := by_key.setdefault(digest, accounts[name])) is not accounts[name]:
                        whose = f"tenant {show(holder.name)}" if holder.name in accounts else "the server itself"
                        raise ManyLoraError(f"one of its keys belongs to {whose}; give each its own")
            except ManyLoraError as error:
                raise ManyLoraError(f"{self._path}: tenant {show(name)}: {error}") from None
        self._by_key = by_key
        self.accounts = accounts  # by name


class _Entry(Body):
    api_keys: SkipValidation[list[str]]
    adapters: SkipValidation[list[str]] = []  # noqa: RUF012 (pydantic copies it)
    weight: SkipValidation[float] = 1
    max_pending: SkipValidation[int | None] = None
    tokens_per_minute: SkipValidation[int | None] = None
    max_adapters: SkipValidation[int | None] = None
    max_upload_bytes: SkipValidation[int | None] = None
    manage_adapters: SkipValidation[bool | list[str]] = False


def _account(name: Any, values: object) -> tuple[Account, Collection[str]]:
    """Returns the account and its keys' digests. An error never quotes a key."""
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise ManyLoraError("expected a name of up to 128 letters, digits and ._@-, in quotes if it reads as a number")
    if not isinstance(values, dict) or not all(isinstance(field, str) for field in values):
        raise ManyLoraError("expected fields such as api_keys and adapters")
    entry = _Entry.read(values, "it")
    adapters, managed = _texts("adapters", entry.adapters), entry.manage_adapters
    limits = {field: getattr(entry, field) for field in _LIMITS}
    account = Account(
        name=name,
        weight=number("weight", entry.weight, 1e-3, 1e6),
        adapters=adapters,
        managed=_texts("manage_adapters", managed)
        if isinstance(managed, list)
        else adapters * flag("manage_adapters", managed),
        **{field: integer(field, value, high=2**53) for field, value in limits.items() if value is not None},
    )
    return account, [_stored_digest(key) for key in _texts("api_keys", entry.api_keys)]


def _texts(name: str, value: object) -> tuple[str, ...]:
    if not isinstance(value, list) or not all(isinstance(each, str) and each for each in value):
        raise ManyLoraError(f'{name} must be a list of texts, such as ["first", "second"]')
    return tuple(value)


def _digest(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()


def _stored_digest(key: str) -> str:
    if not (lowered := key.lower()).startswith(_HASHED):
        return _digest(check_key("a key in api_keys", key))
    if not re.fullmatch("[0-9a-f]{64}", digest := lowered.removeprefix(_HASHED)):
        raise ManyLoraError(f"a key in api_keys starts with {_HASHED}; expected 64 hexadecimal digits after that")
    if digest == _digest(""):  # as a script makes it from a variable that is not set
        raise ManyLoraError("a key in api_keys is the hash of an empty text")
    return digest


class _Loader(yaml.SafeLoader):
    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """Refuses a name that is given twice, where YAML would drop the first."""
        node, seen = super().compose_mapping_node(anchor), set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{show(key.value)} is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return node


def _entries(path: Path) -> dict[Any, Any]:
    with reading(path), path.open("rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise ManyLoraError(f"{path} is over {MAX_FILE_BYTES >> 20} MiB, which is too large for a tenants file")
    try:
        values = yaml.load(data, _Loader)  # from bytes, which takes care of a byte order mark and of UTF-16
    except yaml.MarkedYAMLError as error:  # whose own text quotes the line, and so perhaps a key
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ManyLoraError(f"{path} is not valid YAML at line {line}: {error.problem}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise ManyLoraError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(values, dict) or list(values) != ["tenants"] or not isinstance(values["tenants"], dict):
        raise ManyLoraError(f"{path} must have the one field `tenants`, with the tenants by name; see docs/tenants.md")
    return values["tenants"]
