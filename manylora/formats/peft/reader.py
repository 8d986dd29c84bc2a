"""Reads a PEFT adapter. Every tensor in the file ends up in a change, or in an error that names it."""

from dataclasses import replace

import torch

from manylora.errors import ManyLoraError, show, some, warn
from manylora.formats.candidate import Candidate
from manylora.formats.canonical import Adapter, Changes, Checkpoint, Lora, Offset, Replacement, Rows, Term
from manylora.formats.derived import changed_rows, initial_factors
from manylora.formats.peft.config import LoraConfig
from manylora.formats.peft.experts import read_stacks
from manylora.formats.peft.keys import SiteTensors, require_pair, sort_tensors
from manylora.formats.peft.survey import entries_of, survey
from manylora.formats.sites import Site, sites_of
from manylora.formats.stored import FOR_THIS_MODEL, PeftState, Stored
from manylora.model.families.family import MAX_VOCAB_SIZE
from manylora.model.spec import stack_of
from manylora.protocol.fields import Fields
from manylora.storage.containers import open_tensors
from manylora.storage.files import read_json
from manylora.storage.tensors import LazyTensor, commonest_type

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
_LORA_ROLES = {"A", "B", "magnitude", "lora bias"}
_TABLES = ("embedding", "head")


def has_config(candidate: Candidate) -> bool:
    """Whether the folder has an adapter's config, and is not to be read as the model that it also holds."""
    return candidate.has(CONFIG_FILE) and not (candidate.prefers_model and candidate.has("config.json"))


def has_config_and_weights(candidate: Candidate) -> bool:
    return has_config(candidate) and any(candidate.path.glob("adapter_model.*"))


def is_weights_file(candidate: Candidate) -> bool:
    return candidate.path.stem == "adapter_model" and candidate.lies_beside(CONFIG_FILE)


def open_peft(candidate: Candidate) -> Stored:
    folder = candidate.folder
    config = LoraConfig(read_json(folder / CONFIG_FILE))
    file = folder / WEIGHTS_FILE if candidate.is_folder else candidate.path
    if not file.exists() and file.with_suffix(".bin").exists():
        file = file.with_suffix(".bin")
    if not (tensors := open_tensors(file)):
        raise ManyLoraError(f"{file} holds no tensors, so the adapter would do nothing; save it again")
    state = PeftState(tensors, config.fields)
    pairs, others = survey(tensors)
    return Stored(
        format="peft",
        description=f"a {'DoRA' if config.is_dora else 'LoRA'} adapter from Hugging Face's PEFT",
        dtype=commonest_type([pair.a for pair in pairs] or others),
        entries=entries_of(pairs, config.scale),
        others=tuple(tensor.name for tensor in others),
        base_name=config.base_name,
        bind=lambda model: bind_state(state, model),
        as_peft=lambda _: state,
    )


def make_adapter(tensors: dict[str, LazyTensor], fields: Fields, model: Checkpoint) -> Adapter:
    """Makes an adapter from tensors under PEFT's keys and the fields of adapter_config.json."""
    if not tensors:
        raise ManyLoraError(f"{fields.origin} comes with no tensors, so the adapter would do nothing")
    config = LoraConfig(fields)
    found, pairs = sort_tensors(tensors, model.spec, config)
    changes = replace(_Reader(model, config, found).read(), stacks=tuple(read_stacks(pairs, model.spec, config)))
    _refuse_repeats(changes)
    _report_absent(next(iter(tensors.values())).source.path, model, config, found)
    return Adapter(changes=changes, base_name=config.base_name)


def bind_state(state: PeftState, model: Checkpoint) -> Adapter:
    return make_adapter(state.tensors, state.config, model)


def _refuse_repeats(changes: Changes) -> None:
    """Refuses a file that adapts one expert or router in two layouts."""
    seen = {stack.module: stack.a.first for stack in changes.stacks}
    for lora in changes.loras:
        (layer, name), own = lora.module, lora.terms[0].a
        if other := seen.get(lora.module) or seen.get((layer, stack_of(name))):
            raise ManyLoraError(f"{own.label} and {show(other.name)} name the same tensor")
        seen[lora.module] = own


def _report_absent(file: str, model: Checkpoint, config: LoraConfig, found: list[SiteTensors]) -> None:
    held, sites = {module for each in found for module in each.site.modules}, sites_of(model.spec).values()
    if unsaved := [site.path for site in sites if site.modules[0] not in held and config.saves_whole(site.path)]:
        raise ManyLoraError(f"{file} lacks {some(unsaved)}, which modules_to_save says were trained; save it again")
    adapted = {module for each in found if "A" in each.tensors for module in each.site.modules}
    names = {stack_of(name) for name in {name for _, name in adapted}}
    # In transformers 5, routers and experts are not linears, so a name such as up_proj may select only the dense MLPs.
    unmeant = {kind for kinds in ({"router"}, {"gate.*", "up.*", "down.*"}) if not kinds & names for kind in kinds}
    left = (site for site in sites if site.columns and site.modules[0] not in adapted)
    adaptable = [site for site in left if stack_of(site.name) not in unmeant]
    if absent := [site for site in adaptable if config.targets(site) and not config.saves_whole(site.path)]:
        layers = sorted({site.layer for site in absent if site.layer is not None})
        warn(
            f"{file} has no tensors for targeted modules {f'in layers {some(layers, 200)} ' if layers else ''}(such as "
            f"{absent[0].path}), which stay as in the base. Is it one pipeline stage's file, or for a smaller model?"
        )


class _Reader:
    def __init__(self, model: Checkpoint, config: LoraConfig, found: list[SiteTensors]) -> None:
        self._model = model
        self._config = config
        self._found = found
        self._tables = {each.site.name: each.tensors for each in found if each.site.name in _TABLES}
        self._saved = self._saved_tables()
        self._vocab_size = next(iter(self._saved.values())).shape[0] if self._saved else model.spec.vocab_size
        self._loras: list[Lora] = []
        self._offsets: list[Offset] = []
        self._replacements: list[Replacement] = []

    def read(self) -> Changes:
        for found in self._found:
            site, left = found.site, dict(found.tensors)
            if site.name in _TABLES:  # _rows reads the tables themselves
                left = {role: tensor for role, tensor in left.items() if role != "tokens" and "weight" not in role}
            if not site.columns:
                self._read_norm(site, left)
            elif site.name != "positions":
                self._read_linear(found, left)
            if left:
                raise ManyLoraError(
                    f"{next(iter(left.values())).label} cannot be applied. An adapter may replace the embedding, the "
                    "head, norms and the biases that the model has, and may put LoRA on linears and the token embedding"
                )
        return Changes(
            vocab_size=self._vocab_size,
            loras=tuple(self._loras),
            offsets=tuple(self._offsets),
            replacements=tuple(self._replacements),
            rows=tuple(rows for table in _TABLES for rows in self._rows(table)),
        )

    def _read_norm(self, site: Site, left: dict[str, LazyTensor]) -> None:
        for kind in ("weight", "bias"):
            if kind in left and (key := (site.layer, site.name, kind)) in self._model.tensors:
                self._replacements.append(Replacement(key, left.pop(kind).require(site.shape, FOR_THIS_MODEL)))

    def _read_linear(self, found: SiteTensors, left: dict[str, LazyTensor]) -> None:
        site, biases = found.site, []
        if left.keys() & _LORA_ROLES:
            scale = self._read_lora(found, left)
            if self._config.has_lora_bias and site.name != "embedding":
                biases.append((self._take(left, "lora bias", found, "lora_bias"), scale))
        if "bias" in left and (site.layer, site.name, "bias") in self._model.tensors:
            biases.append((left.pop("bias"), 1.0))
        if not biases:
            return
        size = self._vocab_size if site.name == "head" else site.shape[0]
        parts = [site.unfuse(bias.require((size,), FOR_THIS_MODEL)) for bias, _ in biases]
        for index, module in enumerate(site.modules):
            terms = [(each[index][1], scale) for each, (_, scale) in zip(parts, biases, strict=True)]
            if "bias" in found.tensors:  # a trained bias replaces the base's
                terms.append((self._model.tensors[*module, "bias"], -1.0))
            self._offsets.append(Offset(module, tuple(terms)))

    def _take(self, left: dict[str, LazyTensor], role: str, found: SiteTensors, option: str) -> LazyTensor:
        if role not in left:
            raise ManyLoraError(f"{found.tensors['A'].label} comes without the {role} that {option} calls for")
        return left.pop(role)

    def _read_lora(self, found: SiteTensors, left: dict[str, LazyTensor]) -> float:
        """Adds the site's LoRAs, removes their tensors from `left`, and returns their scale."""
        site, config = found.site, self._config
        a, b = require_pair(left)
        del left["A"], left["B"]
        shape = (self._vocab_size, *site.columns) if site.name in _TABLES else site.shape
        outputs, inputs = shape[::-1] if site.name == "embedding" else shape
        rank = max(a.shape[0], 1) if a.shape else 1
        a.require((rank, inputs), FOR_THIS_MODEL)
        b.require((outputs, rank), FOR_THIS_MODEL)
        if not (found.parameter or config.may_target(site)):
            raise ManyLoraError(
                f"{a.label} is on a module that adapter_config.json does not target, so PEFT would ignore it; "
                "correct target_modules, or remove the tensor"
            )
        scale = config.scale(found.parameter or site.path, rank)
        terms = [Term(a, b, scale)]
        if config.rebuilt_init:
            terms.append(self._initial_term(found, rank, scale))
        magnitudes: list[LazyTensor | None] = [None] * len(site.modules)
        if config.is_dora:
            magnitude = self._take(left, "magnitude", found, "use_dora").require((outputs,), FOR_THIS_MODEL)
            magnitudes = [part for _, part in site.unfuse(magnitude)]
        for index, module in enumerate(site.modules):
            own = tuple(Term(term.a, site.unfuse(term.b)[index][1], term.scale) for term in terms)
            self._loras.append(Lora(module, own, magnitudes[index]))
        return scale

    def _initial_term(self, found: SiteTensors, rank: int, scale: float) -> Term:
        """Returns the term that PiSSA or OLoRA added to the base before training, which serving must add too."""
        site, method, a = found.site, self._config.rebuilt_init, found.tensors["A"]
        if self._model.quantisation:
            raise self._config.refuse_init("that base cannot be rebuilt from a quantised checkpoint")
        if found.parameter or site.name in _TABLES or rank > min(site.shape):
            raise self._config.refuse_init(f"its start cannot be rebuilt for {show(a.name)}")
        parts = [self._model.tensors[*module, "weight"].read() for module in site.modules]
        weight = torch.cat([part.unflatten(0, (site.groups if len(parts) > 1 else 1, -1)) for part in parts], 1)
        b0, a0 = map(a.with_values, initial_factors(method, weight.flatten(0, 1), rank))
        return Term(a0, b0, -scale if method == "olora" else -1.0)

    def _saved_tables(self) -> dict[str, LazyTensor]:
        spec, saved, shared = self._model.spec, {}, None
        for name, tensors in self._tables.items():
            if table := tensors.get("trained weight") or tensors.get("weight"):
                saved[name] = table
            # PEFT gives a table in modules_to_save its own copy. Any other table overwrites a tied model's shared one.
            is_copy = self._config.saves_whole(next(f.site.path for f in self._found if f.tensors is tensors))
            shared = shared or tensors.get("untrained weight") or (None if is_copy else table)
        if spec.tied_head and shared:
            saved = dict.fromkeys(_TABLES, shared) | saved
        size = next((table.shape[0] for table in saved.values() if table.shape), 0)
        for table in saved.values():
            table.require((min(max(size, 1), MAX_VOCAB_SIZE), spec.hidden_size), FOR_THIS_MODEL)
        if len(saved) == 1 and size != spec.vocab_size:
            ((name, table),) = saved.items()
            raise ManyLoraError(
                f"{table.label} has {size} tokens where the model has {spec.vocab_size}, but the file holds only the "
                f"{name}; save both the embedding and the head (save_embedding_layers=True)"
            )
        return saved

    def _rows(self, name: str) -> list[Rows]:
        tensors, rows = self._tables.get(name, {}), []
        if name in self._saved:
            base = self._model.tensors[None, name, "weight"]
            rows = changed_rows(name, self._saved[name], base, has_lora="A" in tensors)
        paths = {site.name: site.path for site in sites_of(self._model.spec).values() if site.name in _TABLES}
        tokens, values = self._config.trainable_tokens(paths[name], is_input=name == "embedding"), tensors.get("tokens")
        if name == "head" and self._model.spec.tied_head:  # it shares the embedding's tokens, unless it lists others
            of_embedding = self._config.trainable_tokens(paths["embedding"], is_input=True)
            if tokens in ([], of_embedding):
                tokens, values = of_embedding, values or self._tables.get("embedding", {}).get("tokens")
        if not tokens and not values:
            return rows
        if not values or "A" in tensors or max(tokens, default=0) >= self._vocab_size:
            raise self._config.fields.refuse(
                "trainable_token_indices",
                f"expected ids below {self._vocab_size}, their rows for {paths[name]} in the file, and no LoRA there",
            )
        values.require((len(tokens), self._model.spec.hidden_size), "trainable_token_indices calls for {}")
        place_of = dict(sorted((token, place) for place, token in enumerate(tokens)))
        ordered = LazyTensor.holding(values.name, values.source.path, values.read()[list(place_of.values())])
        return [*rows, Rows(name, tuple(place_of), ordered)]
