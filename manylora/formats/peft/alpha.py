"""Takes the user's alpha for a PEFT adapter whose config has a placeholder for it."""

from dataclasses import replace

from manylora.formats.candidate import Candidate
from manylora.formats.canonical import Checkpoint
from manylora.formats.peft import reader
from manylora.formats.peft.config import LoraConfig
from manylora.formats.peft.survey import entries_of, survey
from manylora.formats.stored import PeftState, Stored


def open_with_stated_alpha(candidate: Candidate) -> Stored:
    stored = reader.open_peft(candidate)
    assert stored.as_peft
    state = stored.as_peft(None)
    if (recorded := LoraConfig(state.config)).records_alpha:
        return stored
    config, pairs = recorded.with_alpha(candidate.facts.alpha), survey(state.tensors)[0]

    def as_peft(_: Checkpoint | None) -> PeftState:
        if pairs:
            config.require_alpha()
        return replace(state, config=config.fields)

    return replace(
        stored,
        entries=entries_of(pairs, config.scale),
        records_scale=False,
        bind=lambda model: reader.bind_state(as_peft(model), model),
        as_peft=as_peft,
    )
