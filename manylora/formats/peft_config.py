"""adapter_config.json: which modules PEFT would adapt, and with what rank and scale."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import regex

from manylora.errors import ManyLoraError, show
from manylora.fields import Fields, integer, number

_APPLIED = {
    *("peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "init_lora_weights", "bias"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "base_model_name_or_path"),
}
# These describe training or the base's storage. Any other field that is set may change the arithmetic.
_WITHOUT_EFFECT = {
    *("lora_dropout", "inference_mode", "task_type", "revision", "auto_mapping", "peft_version", "fan_in_fan_out"),
    *("megatron_core", "megatron_config", "qalora_group_size", "eva_config", "merge_weights", "runtime_config"),
    "ensure_weight_tying",
}
_INITS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal", "nora", "mica")
_PATTERN_SECONDS = 1


class LoraConfig:
    def __init__(self, fields: Fields) -> None:
        self.fields = fields
        fields.choice("peft_type", None, ["LORA"])
        fields.choice("bias", "none", ["none"])
        for key, value in fields.values.items():
            if value and key not in _APPLIED | _WITHOUT_EFFECT:
                raise fields.refuse(key, "manylora does not apply this option, so it cannot serve the adapter exactly")
        if fields.get("init_lora_weights", True) not in _INITS_THAT_KEEP_THE_BASE:
            raise fields.refuse(
                "init_lora_weights",
                "this adapter was trained on a modified base. Save it as plain LoRA, with PEFT's "
                "save_pretrained(..., path_initial_model_for_weight_conversion=...)",
            )
        self._rank = fields.get("r", 8)
        self._alpha = number(fields.label("lora_alpha"), fields.values.get("lora_alpha", 8))
        self._rank_stabilised = fields.flag("use_rslora", False)
        self._ranks, self._alphas = self._patterns("rank_pattern"), self._patterns("alpha_pattern")
        self._layers = [
            integer(fields.label("layers_to_transform"), layer, 0) for layer in fields.listed("layers_to_transform")
        ]
        for key in ("target_modules", "exclude_modules"):
            if not all(isinstance(entry, str) for entry in fields.listed(key)):
                raise fields.refuse(key, "expected a regular expression or a list of module names")

    @property
    def base_name(self) -> str | None:
        return str(self.fields.get("base_model_name_or_path", "")) or None

    @property
    def lists_targets(self) -> bool:
        return bool(self.fields.get("target_modules"))

    def targets(self, path: str, layer: int) -> bool:
        targets = self.fields.get("target_modules", [])
        if self._selects("exclude_modules", path):
            return False
        if isinstance(targets, str):
            return targets.lower() == "all-linear" or self._selects("target_modules", path)
        in_layers = path in targets or not self._layers or layer in self._layers
        return in_layers and self._selects("target_modules", path)

    def scale(self, path: str, rank: int) -> float:
        """`rank` is the tensors', and must be the one that the config gives this module."""
        stated = self._look_up("rank_pattern", self._ranks, path, self._rank)
        if stated != rank or isinstance(stated, bool):
            raise ManyLoraError(
                f"{self.fields.origin} gives {path} a rank (r) of {show(stated)}, but its tensors have rank {rank}"
            )
        alpha = number(
            self.fields.label("alpha_pattern"), self._look_up("alpha_pattern", self._alphas, path, self._alpha)
        )
        return alpha / (math.sqrt(rank) if self._rank_stabilised else rank)

    def _selects(self, key: str, path: str) -> bool:
        selection = self.fields.get(key, [])
        if isinstance(selection, str):
            with self._matching(key):
                return bool(regex.fullmatch(selection, path, timeout=_PATTERN_SECONDS))
        return f".{path}".endswith(tuple(f".{entry}" for entry in selection))

    def _patterns(self, key: str) -> list[tuple[regex.Pattern[str], Any]]:
        with self._matching(key):
            return [
                (regex.compile(rf"(.*\.)?({tail})"), value) for tail, value in self.fields.section(key).values.items()
            ]

    def _look_up(self, key: str, patterns: list[tuple[regex.Pattern[str], Any]], path: str, default: Any) -> Any:
        with self._matching(key):
            return next((value for tail, value in patterns if tail.fullmatch(path, timeout=_PATTERN_SECONDS)), default)

    @contextmanager
    def _matching(self, key: str) -> Iterator[None]:
        try:
            yield
        except (regex.error, TimeoutError, RecursionError) as error:
            raise self.fields.refuse(key, f"not a usable regular expression ({error})") from None
