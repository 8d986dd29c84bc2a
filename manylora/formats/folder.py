"""Joins an adapter of any format with the files that lie beside it."""

from dataclasses import replace
from pathlib import Path

from manylora.errors import ManyLoraError
from manylora.formats.accounting import Account, RunAccount, warn_of_ignored
from manylora.formats.candidate import Candidate
from manylora.formats.canonical import Adapter, Changes, Checkpoint, FileUse
from manylora.formats.described import UnrecordedError
from manylora.formats.peft.reader import make_adapter
from manylora.formats.peft.writer import state_of
from manylora.formats.stored import PeftState, Stored


def with_folder(stored: Stored, candidate: Candidate) -> Stored:
    """Returns the adapter together with the files beside it. They are read only once it is bound or inspected."""
    trained = Account(stored, candidate, None).trained_files

    def whole_state(found: Account, model: Checkpoint) -> PeftState:
        if stored.format == "adapterhub":
            first = next(iter(found.weights.values()))
            raise ManyLoraError(f"{first.label} was trained, but cannot be applied together with bottleneck layers")
        origin = str(candidate.path)
        state = stored.as_peft(model) if stored.as_peft else state_of(stored.bind(model).changes, model, origin)
        return replace(state, tensors=state.tensors | found.weights)

    def need_weights(model: Checkpoint | None) -> Checkpoint:
        if not (model and model.tensors):
            raise UnrecordedError(
                f"{candidate.folder / trained[0]} holds weights that were trained beside the adapter, which have to be "
                "compared with the base's; give the whole model as --base"
            )
        return model

    def as_peft(model: Checkpoint | None) -> PeftState:
        return whole_state(Account(stored, candidate, model := need_weights(model)), model)

    def bind(model: Checkpoint) -> Adapter:
        found = Account(stored, candidate, need_weights(model) if trained else model)
        if found.weights:
            state = whole_state(found, model)
            adapter = make_adapter(state.tensors, state.config, model)
        else:
            adapter = stored.bind(model)
        found.check_configs(adapter.changes)
        warn_of_ignored(list(found.uses.values()), candidate.folder)
        return replace(adapter, tokenizer=found.tokenizer, chat_template=found.template, end_tokens=found.end_tokens)

    def files(model: Checkpoint | None, changes: Changes | None) -> list[FileUse]:
        found = Account(stored, candidate, model)
        found.check_configs(changes)
        return list(found.uses.values())

    has_state = trained and stored.format != "adapterhub"
    return replace(stored, bind=bind, as_peft=as_peft if has_state else stored.as_peft, files=files)


def with_run(stored: Stored, run: Candidate, checkpoint: Path) -> Stored:
    """Returns a checkpoint's adapter, which names the files of its run's folder that could change the answers."""

    def bind(model: Checkpoint) -> Adapter:
        adapter, found = stored.bind(model), RunAccount(stored, run, checkpoint, model)
        found.check_configs(adapter.changes)
        warn_of_ignored(list(found.uses.values()), run.path)
        return adapter

    return replace(stored, bind=bind)
