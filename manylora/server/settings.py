"""What the operator chooses."""

from dataclasses import dataclass, field
from pathlib import Path

from manylora.errors import ManyLoraError, show
from manylora.protocol.fields import integer, number
from manylora.storage.stores import Place
from manylora.storage.urls import check_prefix

ALONE_ONLY = (
    "a client's load, upload, unload or order to sleep would reach only one of several copies. "
    "Change the copies' shared adapters folder instead, or run one copy with dp replicas"
)


def check_key(name: str, key: str) -> str:
    if not (key and all("!" <= character <= "~" for character in key)):
        raise ManyLoraError(f"{name} must be one or more printable ASCII characters, without spaces")
    return key


@dataclass(frozen=True, kw_only=True)
class Settings:
    model_name: str
    other_model_names: tuple[str, ...] = ()  # by which requests may also call the base model
    api_key: str | None = field(default=None, repr=False)
    adapter_folders: tuple[Path, ...] = ()  # resolved; clients may load and unload adapters only if there is one
    adapter_urls: tuple[str, ...] = ()  # prefixes, which allow the same
    max_pending: int = 1024  # answers, running or waiting
    max_body_bytes: int = 16 << 20
    drain_timeout: float = 60
    allows_uploads: bool = False
    max_upload_bytes: int = 2 << 30
    allows_sleep: bool = False
    tenants_file: Path | None = None
    metrics_key: str | None = field(default=None, repr=False)
    max_pending_bytes: int | None = None
    client_timeout: float = 60
    pinned_adapters: tuple[str, ...] = ()
    kept_file: Path | None = None
    has_peers: bool = False  # it is one of several copies under Ray Serve, or may come to be

    @property
    def model_names(self) -> tuple[str, ...]:
        return self.model_name, *self.other_model_names

    @property
    def pending_bytes(self) -> int:
        """The memory that open requests may hold. By default, any body that is allowed fits."""
        return self.max_pending_bytes or max(2 << 30, 128 * self.max_body_bytes)

    def how_to_allow(self, flag: str) -> str:
        """The advice for a client whose change is refused because this flag is off."""
        return ALONE_ONLY if self.has_peers else f"start the server with {flag}"

    def __post_init__(self) -> None:
        integer("--max-pending", self.max_pending)
        integer("--max-body-bytes", self.max_body_bytes)
        integer("--max-upload-bytes", self.max_upload_bytes, high=2**50)
        number("--drain-timeout", self.drain_timeout, 0, 1e9)
        number("--client-timeout", self.client_timeout, 0, 1e9, above=True)
        if self.max_pending_bytes is not None:
            integer("--max-pending-bytes", self.max_pending_bytes, high=2**50)
        if not all(self.model_names):
            raise ManyLoraError("--served-model-name is empty; expected a name for the base model")
        for name, key in (("the API key", self.api_key), ("the metrics key", self.metrics_key)):
            if key is not None:
                check_key(name, key)
        if self.metrics_key and self.metrics_key == self.api_key:
            raise ManyLoraError("the metrics key is the API key, which opens every route; give it one of its own")
        changing = {
            "allow_adapters_from": self.adapter_folders or self.adapter_urls,
            "allow_adapter_uploads": self.allows_uploads,
            "keep_adapters": self.kept_file,
            "enable_sleep_mode": self.allows_sleep,
        }
        if self.has_peers and (given := [name for name, value in changing.items() if value]):
            raise ManyLoraError(f"{', '.join(given)} needs num_replicas: 1 and no autoscaling above that: {ALONE_ONLY}")
        for folder in self.adapter_folders:
            if not folder.is_dir():
                raise ManyLoraError(f"--allow-adapters-from is {show(str(folder))}, which is not a folder")
        for prefix in self.adapter_urls:
            check_prefix("--allow-adapters-from", prefix)
            Place.at(prefix)  # so that a missing back end shows at the start
