"""The engine's knobs. docs/python.md explains each."""

import re
from dataclasses import dataclass

from manylora.errors import ManyLoraError, show
from manylora.protocol.fields import choice, flag, integer, number
from manylora.protocol.wire import record

DTYPES = ("float32", "float16", "bfloat16")
BACKENDS = ("cpu", "triton", "reference")
MAX_RANKS = 1024
_ADDRESS = re.compile(r"auto|local|([\w.-]+|\[[0-9a-fA-F:.]+\]):(?P<port>\d{1,5})", re.ASCII)


@record
@dataclass(frozen=True, kw_only=True)
class Options:
    tp: int = 1
    pp: int = 1
    dtype: str = "auto"
    backend: str = "auto"
    launcher: str = "auto"
    address: str | None = None
    network_interface: str | None = None
    layer_split: tuple[int, ...] | None = None
    max_batch_size: int = 256
    max_model_len: int | None = None
    max_num_batched_tokens: int | None = None
    gpu_memory_utilization: float = 0.9
    kv_cache_bytes: int | None = None
    adapter_cache_bytes: int | None = None
    host_cache_bytes: int | None = None
    step_timeout: float = 300
    start_timeout: float = 60
    max_restarts: int = 8
    enforce_eager: bool = False

    def __post_init__(self) -> None:
        def keep(name: str, value: object) -> None:  # as plain Python values, which the wire can carry
            object.__setattr__(self, name, value)

        for name, high in (("tp", MAX_RANKS), ("pp", MAX_RANKS), ("max_batch_size", 2**16)):
            keep(name, integer(name, getattr(self, name), high=high))
        for name, high in (
            ("max_model_len", 2**24),
            ("max_num_batched_tokens", 2**20),
            ("kv_cache_bytes", 2**50),
            ("adapter_cache_bytes", 2**50),
            ("host_cache_bytes", 2**50),
        ):
            if (value := getattr(self, name)) is not None:
                keep(name, integer(name, int(value) if isinstance(value, float) and value % 1 == 0 else value, 1, high))
        for name, high in (("gpu_memory_utilization", 1), ("step_timeout", 10**6), ("start_timeout", 10**6)):
            keep(name, number(name, getattr(self, name), 0, high, above=True))
        keep("max_restarts", integer("max_restarts", self.max_restarts, 0))
        choice("dtype", self.dtype, ("auto", *DTYPES))
        choice("backend", self.backend, ("auto", *BACKENDS))
        choice("launcher", self.launcher, ("auto", "ray", "threads"))
        flag("enforce_eager", self.enforce_eager)
        if self.address is not None:
            self._check_address()
        if not isinstance(self.network_interface, str | None):
            raise ManyLoraError(f"network_interface is {show(self.network_interface)}; expected a name such as 'eth0'")
        if self.layer_split is not None:
            if not isinstance(self.layer_split, list | tuple):
                raise ManyLoraError(f"layer_split is {show(self.layer_split)}; expected a list of layer counts")
            keep("layer_split", tuple(integer("a count in layer_split", count) for count in self.layer_split))

    def _check_address(self) -> None:
        found = _ADDRESS.fullmatch(self.address) if isinstance(self.address, str) else None
        if not found or int(found["port"] or 0) > 65535:
            raise ManyLoraError(
                f'address is {show(self.address)}; expected "auto", "local", or the HOST:PORT that `ray start --head` '
                "printed. The program must run on one of the cluster's nodes: from elsewhere, use `ray job submit`"
            )
        if self.launcher == "threads":
            raise ManyLoraError('address names a Ray cluster, but launcher is "threads"; leave one of them out')

    @property
    def world_size(self) -> int:
        return self.tp * self.pp
