"""Accounts for every file in an adapter's folder: one that could change the answers is applied, or named."""

import filecmp
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from manylora.errors import ManyLoraError, show, some, warn
from manylora.formats import beside, extra_weights, tokenizer_files, torchtune
from manylora.formats.candidate import Candidate
from manylora.formats.canonical import Changes, Checkpoint, FileAction, FileUse
from manylora.formats.hf.generation import differing_options
from manylora.formats.other_base import config_differences, has_other_rotary
from manylora.formats.runs import left_in_run
from manylora.formats.stored import Stored
from manylora.formats.tokenizer_files import SETTINGS_FILE, SETTINGS_FILES, TEMPLATE_FILE, TokenizerFiles
from manylora.formats.tokenizer_loading import behaviour_and_end
from manylora.protocol.fields import Fields, integer
from manylora.storage.files import read_json, reading
from manylora.storage.tensors import LazyTensor

_CONFIG, _GENERATION = "config.json", "generation_config.json"
_PARSING = "response_template"  # in a tokenizer's settings
_DEFAULT_TEMPLATES = (TEMPLATE_FILE, SETTINGS_FILE, "additional_chat_templates/default.jinja", "chat_template.json")
# The files that each format's reader takes from a folder. Of each tuple it reads the first that is there.
_READ = {
    "peft": (("adapter_config.json",), ("adapter_model.safetensors", "adapter_model.bin")),
    "mlx": (("adapter_config.json",), ("adapters.safetensors",)),
    "torchtune": (("adapter_config.json",), ("adapter_model.pt",)),
    "raw": (("adapter_config.json",),),
    "trainer": (("adapter_config.json",),),
    "adapterhub": (("adapter_config.json",), ("adapter.safetensors", "pytorch_adapter.bin"), ("head_config.json",)),
    "trtllm": (("model.lora_config.npy",), ("model.lora_weights.npy",)),
}
_HEAD_FILES = ("model_head.safetensors", "pytorch_model_head.bin")  # AdapterHub's, read if head_config.json is there
_NEMO_FILES = re.compile(r"model_config\.yaml|model_weights.*|(mp|tp)_rank_.*")
_MAX_NAMED = 8  # files in one warning


def warn_of_ignored(uses: list[FileUse], folder: Path) -> None:
    if named := [f"{show(use.name)} {use.description}" for use in uses if use.action in ("ignored", "partial")]:
        more = [f"and {len(named) - _MAX_NAMED} more files"] if len(named) > _MAX_NAMED else []
        listed = "; ".join(named[:_MAX_NAMED] + more)
        warn(f"{folder} holds what may change the answers, but is not applied: {listed}")


def _listing(candidate: Candidate) -> list[str]:
    """Returns the folder's entries, with a slash after a subfolder's name. A tokenizer's subfolders are expanded."""
    names, others = [], ("/", ".p", ".gguf", ".nemo") if _is_among_others(candidate) else ()
    for name in _entries(candidate.folder):
        if name.endswith("/") and beside.kind_of(name)[0] == "tokenizer":
            names += [name + inner for inner in _entries(candidate.folder / name)]
        elif name == candidate.path.name or not name.endswith(others):
            names.append(name)
    return sorted(names)


def _is_packed(stored: Stored, candidate: Candidate) -> bool:
    """Whether the adapter is one file that holds its settings too: GGUF, or NeMo's archive."""
    is_file = not candidate.is_folder and not _NEMO_FILES.fullmatch(candidate.path.name)
    return is_file and stored.format in ("gguf", "nemo")


def _is_among_others(candidate: Candidate) -> bool:
    """Whether the adapter is a file such as tuned.p, which may lie among thousands of other adapters."""
    return not candidate.is_folder and candidate.path.stem != "adapter_model"


def _entries(folder: Path) -> list[str]:
    with reading(folder), os.scandir(folder) as entries:
        # Reading a pipe would hang. A link that leads nowhere is kept, since it stands for a file that is missing.
        kept = (each for each in entries if each.is_file() or each.is_dir() or not Path(each).exists())
        return [entry.name + "/" * entry.is_dir() for entry in kept if entry.name[0] != "."]


class Account:
    """What is done with each file, and what the files that are applied add to the adapter."""

    _why_not_applied = "may belong to another adapter"

    def __init__(self, stored: Stored, candidate: Candidate, model: Checkpoint | None) -> None:
        """Without a model, files are only sorted by name."""
        self._stored = stored
        self._candidate = candidate
        self._folder = candidate.folder
        self._model = model
        self._may_apply = self._can_apply()
        self.uses: dict[str, FileUse] = {}
        self.weights: dict[str, LazyTensor] = {}
        self.tokenizer: TokenizerFiles | None = None
        self.template: str | None = None
        self.end_tokens: tuple[int, ...] = ()
        self._undecided: list[str] = []  # the files that could matter, and have not been decided on
        own = self._own_files(names := self._names())
        for name in names:
            kind, text = beside.kind_of(name)
            if name in own:
                self._record(name, "applied", text if kind == "adapter" else "an adapter's weights")
            elif kind == "adapter":
                self._record(name, "unneeded", "part of another adapter, or of a copy of this one")
            elif torchtune.is_merged_model(name, names):
                self._record(name, "unneeded", "the base with this adapter merged in, which torchtune saves too")
            elif name.endswith(".index.json"):
                self._record(name, "unneeded", "a list of other files")
            elif kind == "inert" and not (text == beside.OTHER_FOLDER and self._holds_loose_files(name)):
                self._record(name, "unneeded", text)
            else:
                self._record(name, "unchecked", text)
                self._undecided.append(name)
        self.trained_files = [name for name in self._undecided if self._may_apply and extra_weights.is_trained(name)]
        if model and self._undecided:
            self._take_weights(model)
            self._take_tokenizer(model)
            self._take_templates(model)
            self._take_end_tokens(model)

    def _can_apply(self) -> bool:
        """A packed file is complete, so the files beside one that the user named may well be another adapter's."""
        candidate = self._candidate
        return not (_is_packed(self._stored, candidate) and Path(candidate.facts).name == candidate.path.name)

    def _names(self) -> list[str]:
        return _listing(self._candidate)

    def _record(self, name: str, action: FileAction, description: str | None = None) -> None:
        if name in self._undecided:
            self._undecided.remove(name)
        self.uses[name] = FileUse(self._folder, name, action, description or self.uses[name].description)

    def _same(self, name: str) -> None:
        self._record(name, "unneeded", f"{self.uses[name].description}, which does what the base's does")

    def _apply(self, name: str) -> bool:
        """Records that a file differs from the base's. Returns whether it may be applied."""
        if self._may_apply:
            self._record(name, "applied")
        else:
            self._record(name, "ignored", f"differs from the base's, and {self._why_not_applied}")
        return self._may_apply

    @contextmanager
    def _unless_unusable(self, *names: str) -> Iterator[None]:
        """Names a damaged file, and goes on without it. The adapter's answers are not certainly wrong then."""
        try:
            yield
        except ManyLoraError as error:
            for name in names:
                self._record(name, "ignored", f"cannot be used ({error})")

    def _own_files(self, names: list[str]) -> set[str]:
        candidate = self._candidate
        format_, named = self._stored.format, () if candidate.is_folder else (candidate.path.name,)
        if format_ == "nemo" and not _is_packed(self._stored, candidate):
            return {*named, *filter(_NEMO_FILES.fullmatch, names)}
        groups = [*_READ.get(format_, ())]
        if format_ == "adapterhub" and "head_config.json" in names:
            groups.append(_HEAD_FILES)
        first = (next((name for name in (*named, *group) if name in group and name in names), "") for group in groups)
        tensors = candidate.tensors if format_ in ("raw", "trainer") else None
        return {*named, *first, *(Path(tensor.source.path).name for tensor in (tensors or {}).values())}

    def _holds_loose_files(self, name: str) -> bool:
        """Whether a subfolder has weights or a tokenizer, and is not an adapter or a model of its own."""
        with suppress(ManyLoraError):
            kinds = {beside.kind_of(entry)[0] for entry in _entries(self._folder / name)}
            return bool(kinds & {"weights", "tokenizer"}) and not kinds & {"adapter", "config"}
        return False

    def _take_weights(self, model: Checkpoint) -> None:
        files = [self._folder / name for name in self._undecided if beside.kind_of(name)[0] == "weights"]
        if not files or not model.tensors:
            return
        of_model = {tensor.source.path for tensor in model.tensors.values()}  # the two may share a folder
        files = [file for file in files if str(file) not in of_model]
        own = self._stored.as_peft(model).tensors if self._stored.as_peft else {}
        extras = extra_weights.read_extras(files, own, model, skips_adapters=_is_among_others(self._candidate))
        for file, extra in extras.items():
            if extra.applied and not self._apply(file.name):
                continue
            self.weights |= extra.applied
            if extra.problem:
                self._record(file.name, "partial" if extra.applied else "ignored", extra.problem)
            elif not extra.applied:
                self._record(file.name, "unneeded", "another adapter, or weights that this one or the base has too")

    def _take_tokenizer(self, model: Checkpoint) -> None:
        own = tokenizer_files.files_to_read(self._folder)
        names = [name for name in self._undecided if name in own and name != TEMPLATE_FILE]
        if not names:
            return
        if self._stored.as_peft and (files := tokenizer_files.read_tokenizer_files(self._folder)):
            self.tokenizer = files  # without the cost of comparing, since a Trainer saves one with every adapter
            for name in names:
                self._record(name, "applied")
            return
        with self._unless_unusable(*names):
            files, base = tokenizer_files.read_tokenizer_files(self._folder), model.tokenizer_files()
            names_an_end = True
            if not files:
                names = [name for name in names if name in SETTINGS_FILES]
                names_an_end = any(read_json(self._folder / name).values.get("eos_token") for name in names)
                files = tokenizer_files.with_settings_from(self._folder, base) if base and names else None
            if files is None:
                return
            behaviour, end = behaviour_and_end(files, model)
            parses_alike = files.settings().get(_PARSING) in (None, base and base.settings().get(_PARSING))
            if base and parses_alike and behaviour == behaviour_and_end(base, model)[0]:
                for name in names:
                    self._same(name)
                self._add_end_tokens(names[0], [end] if names_an_end and end is not None else [], model)
            elif all([self._apply(name) for name in names]):  # noqa: C419 (each is recorded)
                self.tokenizer = files

    def _take_templates(self, model: Checkpoint) -> None:
        """Applies the first default template, in the order of _DEFAULT_TEMPLATES. Another that differs is named."""
        chosen = None
        for name in [name for name in _DEFAULT_TEMPLATES if name in self.uses]:
            if name == TEMPLATE_FILE and self._stored.as_peft:
                chosen = self.template = tokenizer_files.read_chat_template(self._folder / name)
                self._record(name, "applied")
            elif name == SETTINGS_FILE and (chosen or (self.tokenizer and self.tokenizer.chat_template)):
                chosen = chosen or (self.tokenizer and self.tokenizer.chat_template) or None  # as transformers reads it
            elif not self._is_in_base(name, model):
                with self._unless_unusable(name):
                    chosen = self._take_template(name, chosen, model)

    def _take_template(self, name: str, chosen: str | None, model: Checkpoint) -> str | None:
        """Returns the default template, now that this file has been seen too."""
        if name.endswith(".json"):
            text = tokenizer_files.templates_in(read_json(self._folder / name).values).get("default")
        else:
            text = tokenizer_files.read_chat_template(self._folder / name)
        used = chosen or ((base := model.tokenizer_files()) and base.chat_template) or ""
        if not text or text.splitlines() == used.splitlines():
            if name in self._undecided:
                self._record(name, "unneeded", "holds no other chat template than the one that is used")
        elif chosen:
            self._record(name, "ignored", "holds another chat template than the one that is used")
        elif self._apply(name):
            self.template = text
        return chosen or text

    def _take_end_tokens(self, model: Checkpoint) -> None:
        """Takes the end tokens of the generation config, or else of the model config, as transformers does."""
        for name in [name for name in (_GENERATION, _CONFIG) if name in self._undecided]:
            with self._unless_unusable(name):
                fields = read_json(self._folder / name)
                if tokens := fields.listed("eos_token_id"):
                    if name == _GENERATION or tokens != Fields(model.config or {}, "").listed("eos_token_id"):
                        checked = [integer(fields.label("eos_token_id"), token, -1) for token in tokens]
                        self._add_end_tokens(name, checked, model)
                    return

    def _add_end_tokens(self, name: str, tokens: list[int], model: Checkpoint) -> None:
        new = [token for token in tokens if token >= 0 and token not in model.eos_token_ids]
        if new and self._apply(name):
            self.end_tokens = tuple(dict.fromkeys((*self.end_tokens, *new)))
            self._record(name, "applied", f"its end tokens, {some(new)}")

    def check_configs(self, changes: Changes | None) -> None:
        """Compares the configs with the base's, allowing for what `changes` does. Then names whatever is left."""
        if not (model := self._model):
            return
        for name in (_CONFIG, _GENERATION):
            if name in self.uses and self.uses[name].action != "ignored":
                with self._unless_unusable(name):
                    self._check_config(name, read_json(self._folder / name), changes, model)
        if has_other_rotary(self._stored, model):
            name = self._candidate.path.name if _is_packed(self._stored, self._candidate) else "model_config.yaml"
            self._record(name, "partial", "describes a base with other rotary frequencies")
        for name in list(self._undecided):
            if self._is_in_base(name, model):
                self._record(name, "unneeded", "a copy of the base's file")
            elif "tokenizer.json" in self.uses and re.fullmatch(r"[^/]*\.(model.*|tiktoken|spm|txt)", name):
                self._record(name, "unneeded", "another form of tokenizer.json")
            elif model.tensors:  # a base that is only a config has nothing to compare the file with
                self._record(name, "ignored", f"is {self.uses[name].description}, of which the base has no copy")

    def _check_config(self, name: str, own: Fields, changes: Changes | None, model: Checkpoint) -> None:
        keys = config_differences(own, model, changes) if name == _CONFIG else []
        if name == _GENERATION or _GENERATION not in self.uses:
            # A config may repeat options of the base's config, which the base's generation config has overridden.
            bases = [model.generation, model.config or {}] if name == _CONFIG else [model.generation]
            each = [differing_options(own.values, base, has_encoder=bool(model.spec.encoder_layers)) for base in bases]
            keys += [key for key in each[0] if key in each[-1]]
        if keys and not self._is_in_base(name, model):
            action: FileAction = "partial" if self.uses[name].action == "applied" else "ignored"
            self._record(name, action, f"differs from the base's in {some(keys)}")
        elif name in self._undecided:
            self._same(name)

    def _is_in_base(self, name: str, model: Checkpoint) -> bool:
        if not model.folder:
            return False
        own = self._folder / name
        for theirs in (name, own.name, re.sub(r"^[0-9a-f]{32}_", "", name)):  # NeMo puts a digest before the name
            with suppress(OSError):
                if own.samefile(model.folder / theirs) or filecmp.cmp(own, model.folder / theirs, shallow=False):
                    return True
        return False


class RunAccount(Account):
    """The files of a training run's folder that its served checkpoint lacks. They are compared, and never applied."""

    _why_not_applied = "lies outside the checkpoint; copy it there to apply it"

    def __init__(self, stored: Stored, run: Candidate, checkpoint: Path, model: Checkpoint) -> None:
        self._checkpoint = checkpoint
        super().__init__(replace(stored, as_peft=None, outline=None), run, model)

    def _can_apply(self) -> bool:
        return False

    def _names(self) -> list[str]:
        return left_in_run(super()._names(), _listing(Candidate(self._checkpoint, self._candidate.facts)))
