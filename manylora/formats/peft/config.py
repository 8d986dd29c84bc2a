"""Reads adapter_config.json: which modules PEFT would adapt, and with what rank and scale."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import regex

from manylora.errors import ManyLoraError, show
from manylora.formats.described import UnrecordedError
from manylora.formats.sites import Site, without_inner_wrappers
from manylora.protocol.fields import Fields, integer, number

_APPLIED = {
    *("peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "init_lora_weights", "bias"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "base_model_name_or_path"),
    *("use_dora", "lora_bias", "modules_to_save", "trainable_token_indices", "target_parameters"),
    *("ensure_weight_tying", "lora_B_layout", "unsloth_fused_expert_lora"),
}
# These describe training or the base's storage. Any other field that is set may change the arithmetic.
_WITHOUT_EFFECT = {
    *("lora_dropout", "inference_mode", "task_type", "revision", "auto_mapping", "peft_version", "fan_in_fan_out"),
    *("megatron_core", "megatron_config", "qalora_group_size", "eva_config", "merge_weights", "runtime_config"),
    *("modules_to_tie", "target_modules_to_tie"),
    *("corda_config", "astra_config", "lora_ga_config", "loftq_config"),  # init_lora_weights is checked instead
    *("velora_config", "monteclora_config"),  # they change only the backward pass, or add noise while training
    *("unsloth_training_method", "unsloth_load_in_4bit"),  # Unsloth Studio's
    *("lora_dtype", "lorap_lr_ratio", "lorap_emb_lr"),  # ms-swift's
}
_SELECTIONS = ("target_modules", "exclude_modules", "modules_to_save", "target_parameters")
_PATTERNS = ("rank_pattern", "alpha_pattern")
_INITS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal", "nora", "mica")
_INITS_THAT_CAN_BE_REBUILT = ("pissa", "olora")
_PATTERN_SECONDS = 1


class LoraConfig:
    def __init__(self, fields: Fields) -> None:
        self.fields = fields = _without_inner_wrappers(fields)
        # The path of the text model in the multimodal class that was trained, which the config's patterns refer to.
        self.text_model = ""
        fields.choice("peft_type", None, ["LORA"])
        fields.choice("bias", "none", ["none", "all", "lora_only"])
        for key, value in fields.values.items():
            if value and key not in _APPLIED | _WITHOUT_EFFECT:
                raise fields.refuse(key, "manylora does not apply this option, so it cannot serve the adapter exactly")
        init = fields.get("init_lora_weights", True)
        self.rebuilt_init = str(init).lower() if str(init).lower() in _INITS_THAT_CAN_BE_REBUILT else ""
        if init not in _INITS_THAT_KEEP_THE_BASE and not self.rebuilt_init:
            raise self.refuse_init("that base cannot be rebuilt")
        self.is_dora, self.has_lora_bias = fields.flag("use_dora", False), fields.flag("lora_bias", False)
        self.ties_head_lora = fields.flag("ensure_weight_tying", False)
        self._rank = fields.get("r", 8)
        self._alpha = number(fields.label("lora_alpha"), fields.values.get("lora_alpha", 8))
        self._rank_stabilised = fields.flag("use_rslora", False)
        self._ranks, self._alphas = self._patterns("rank_pattern"), self._patterns("alpha_pattern")
        layers_label = fields.label("layers_to_transform")
        self._layers = [integer(layers_label, layer, 0) for layer in fields.listed("layers_to_transform")]
        for key in _SELECTIONS:
            if not all(isinstance(entry, str) for entry in fields.listed(key)):
                raise fields.refuse(key, "expected a regular expression or a list of module names")
        self._listed = {key: frozenset(fields.listed(key)) for key in _SELECTIONS}  # a list may name every expert

    @property
    def base_name(self) -> str | None:
        return str(self.fields.get("base_model_name_or_path", "")) or None

    @property
    def records_alpha(self) -> bool:
        """False if alpha is 0 for every module, which is a placeholder. PEFT would then serve the base."""
        return bool(self._alpha or any(alpha for _, alpha in self._alphas))

    def with_alpha(self, alpha: float | None) -> "LoraConfig":
        """Returns the config with the user's alpha, if it records none."""
        if self.records_alpha or alpha is None:
            return self
        return LoraConfig(Fields({**self.fields.values, "lora_alpha": alpha}, self.fields.origin))

    def require_alpha(self) -> None:
        if not self.records_alpha:
            raise UnrecordedError(
                f"{self.fields.label('lora_alpha')} is 0, so LoRA would have no effect. verl's model merger writes 0 "
                "when it does not know the value. Put the lora_alpha of the training run there, or give it as --alpha "
                "(in Python, Described(path, alpha=...))",
                "--alpha ALPHA",
            )

    def groups_b_by_expert(self, parameter: str) -> bool:
        """Whether each expert's columns of a stacked B are neighbours, as Unsloth long had them. PEFT's alternate."""
        marks = self.fields.section("auto_mapping")
        for source in (self.fields, marks):
            detail = source.section("unsloth_fused_expert_lora").section("parameters").section(parameter)
            for own in (detail, source):
                if own.get("lora_B_layout"):
                    return own.choice("lora_B_layout", None, ["rank_major", "grouped_by_expert"]) != "rank_major"
        return bool(marks.get("unsloth_fixed"))  # saved before Unsloth recorded the layout, as its own loader assumes

    def refuse_init(self, reason: str) -> ManyLoraError:
        return self.fields.refuse(
            "init_lora_weights",
            f"this adapter was trained on a modified base, and {reason}. Merge it into that base, or "
            "(except for LoftQ) save it as plain LoRA, with path_initial_model_for_weight_conversion in PEFT's "
            "save_pretrained",
        )

    def is_before(self, *version: int) -> bool:
        """Whether a PEFT older than `version` wrote the config. Releases before 0.18 record no version."""
        return tuple(map(int, regex.findall(r"\d{1,6}", str(self.fields.get("peft_version", "0")))[:2])) < version

    def targets(self, site: Site) -> bool:
        targets, path = self.fields.get("target_modules", []), site.path
        if self._selects("exclude_modules", path):
            return False
        if isinstance(targets, str):
            return site.layer is not None if targets.lower() == "all-linear" else self._selects("target_modules", path)
        in_layers = (
            not self._layers or site.number in self._layers or self._as_trained(path) in self._listed["target_modules"]
        )
        return in_layers and self._selects("target_modules", path)

    def may_target(self, site: Site) -> bool:
        is_tied = self.ties_head_lora and site.layer is None
        return is_tied or not self.fields.get("target_modules") or self.targets(site)

    def targets_parameter(self, path: str) -> bool:
        return self._selects("target_parameters", path)

    def saves_whole(self, path: str) -> bool:
        """Whether modules_to_save names this module, or a module that holds it."""
        return any(f".{entry}." in f".{self._as_trained(path)}." for entry in self._listed["modules_to_save"])

    def trainable_tokens(self, path: str, *, is_input: bool) -> list[int]:
        """Returns the tokens trained in this module. A list applies to the input embedding; a dict names modules."""
        key = "trainable_token_indices"
        if isinstance(self.fields.get(key), dict):
            by_module, path = self.fields.section(key), self._as_trained(path)
            tokens = next((by_module.listed(name) for name in by_module.values if path.endswith(name)), [])
        else:
            tokens = self.fields.listed(key) if is_input else []
        return [integer(self.fields.label(key), token, 0) for token in tokens]

    def scale(self, path: str, rank: int) -> float:
        """Returns the module's scale. Refuses if `rank`, which is the tensors', differs from the config's."""
        self.require_alpha()
        stated = self._look_up("rank_pattern", self._ranks, path, self._rank)
        if stated != rank or isinstance(stated, bool):
            raise ManyLoraError(
                f"{self.fields.origin} gives {path} a rank (r) of {show(stated)}, but its tensors have rank {rank}"
            )
        alpha = self._look_up("alpha_pattern", self._alphas, path, self._alpha)
        if self._alphas:
            alpha = number(self.fields.label("alpha_pattern"), alpha)
        return float(alpha) / (math.sqrt(rank) if self._rank_stabilised else rank)

    def _as_trained(self, path: str) -> str:
        """Returns the path that a module of the text model had in the class that was trained."""
        if not self.text_model:
            return path
        if path.startswith("model."):
            return self.text_model + path.removeprefix("model.")
        # Before transformers 4.52, a multimodal class held the whole text model, and so its head.
        return self.text_model.removesuffix("model.") + path if self.text_model.endswith(".model.") else path

    def _selects(self, key: str, path: str) -> bool:
        if not (selection := self.fields.get(key)):
            return False
        path = self._as_trained(path)
        if isinstance(selection, str):
            with self._matching(key):
                return bool(regex.fullmatch(selection, path, timeout=_PATTERN_SECONDS))
        while path and path not in self._listed[key]:
            path = path.partition(".")[2]
        return bool(path)

    def _patterns(self, key: str) -> list[tuple[regex.Pattern[str], Any]]:
        with self._matching(key):
            by_tail = self.fields.section(key).values
            return [(regex.compile(rf"(.*\.)?({tail})"), value) for tail, value in by_tail.items()]

    def _look_up(self, key: str, patterns: list[tuple[regex.Pattern[str], Any]], path: str, default: Any) -> Any:
        if not patterns:
            return default
        path = self._as_trained(path)
        with self._matching(key):
            return next((value for tail, value in patterns if tail.fullmatch(path, timeout=_PATTERN_SECONDS)), default)

    @contextmanager
    def _matching(self, key: str) -> Iterator[None]:
        try:
            yield
        except (regex.error, TimeoutError, RecursionError) as error:
            raise self.fields.refuse(key, f"not a usable regular expression ({error})") from None


def _without_inner_wrappers(fields: Fields) -> Fields:
    """Removes names such as _orig_mod from the config's paths, as they are removed from the tensors' keys."""

    def plain(value: Any) -> Any:
        return without_inner_wrappers(value) if isinstance(value, str) else value

    values = dict(fields.values)
    for key in values.keys() & {*_SELECTIONS, *_PATTERNS}:
        if isinstance(value := values[key], dict):
            values[key] = {plain(path): each for path, each in value.items()}
        else:
            values[key] = list(map(plain, value)) if isinstance(value, list) else plain(value)
    return Fields(values, fields.origin)
