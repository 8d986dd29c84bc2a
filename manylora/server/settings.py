"""What the operator chooses."""

from dataclasses import dataclass, field
from pathlib import Path

from manylora.errors import ManyLoraError, show
from manylora.protocol.fields import integer, number
from manylora.storage.stores import Place
from manylora.storage.urls import check_prefix


@dataclass(frozen=True, kw_only=True)
class Settings:
    model_name: str
    api_key: str | None = field(default=None, repr=False)
    adapter_folders: tuple[Path, ...] = ()  # resolved; clients may load and unload adapters only if there is one
    adapter_urls: tuple[str, ...] = ()  # prefixes, which allow the same
    max_pending: int = 1024  # answers, running or waiting
    max_body_bytes: int = 16 << 20
    drain_timeout: float = 60
    allows_uploads: bool = False
    max_upload_bytes: int = 2 << 30
    allows_sleep: bool = False

    def __post_init__(self) -> None:
        integer("--max-pending", self.max_pending)
        integer("--max-body-bytes", self.max_body_bytes)
        integer("--max-upload-bytes", self.max_upload_bytes, high=2**50)
        number("--drain-timeout", self.drain_timeout, 0, 1e9)
        if not self.model_name:
            raise ManyLoraError("--served-model-name is empty; expected a name for the base model")
        key = self.api_key
        if key is not None and not (key and all("!" <= character <= "~" for character in key)):
            raise ManyLoraError("the API key must be one or more printable ASCII characters, without spaces")
        for folder in self.adapter_folders:
            if not folder.is_dir():
                raise ManyLoraError(f"--allow-adapters-from is {show(str(folder))}, which is not a folder")
        for prefix in self.adapter_urls:
            check_prefix("--allow-adapters-from", prefix)
            Place.at(prefix)  # so that a missing back end shows at the start
