"""Decides for each adapter whether it is applied as it is, corrected for a rescaled base, or refused."""

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from manylora.errors import ManyLoraError, show, warn
from manylora.formats.canonical import Adapter, Checkpoint
from manylora.formats.detect import open_model, open_stored
from manylora.formats.rescaled.correction import corrected
from manylora.formats.rescaled.recovery import recover
from manylora.storage.files import Source
from manylora.storage.hub import HubId

_IN_HUB_CACHE = re.compile(r"models--([^/]+)/snapshots/[^/]+/?$")
_QUANTISED_NAME = re.compile(r"awq|smooth|quant|gptq|w\da\d|(int|fp)[48]|[48]-?bit")
_ADVICE = (
    "If the adapter was trained on the unquantised model, give that as original_model (--original-model), and the "
    "adapter is corrected. If it was trained on this checkpoint, set allow_rescaled_base (--allow-rescaled-base)"
)


class Binder:
    """Binds adapters to one model. With `original_model`, it recovers the factors at once."""

    def __init__(
        self, model: Checkpoint, original_model: Source | None = None, *, allow_rescaled_base: bool = False
    ) -> None:
        self._model = model
        self._is_allowed = allow_rescaled_base
        self._original = None if original_model is None else open_model(original_model)
        self._factors = self._original and recover(model, self._original)
        self._warned_of: set[str | None] = set()
        self.names = (*model.names, *(self._original.names if self._original else ()))  # of bases that are no surprise

    def open(self, source: Source) -> Adapter:
        stored = open_stored(source)
        return self.bind(stored.base_name, stored.bind)

    def bind(self, base_name: str | None, bind: Callable[[Checkpoint], Adapter]) -> Adapter:
        """Calls `bind` with the weights that the adapter was trained on. `base_name` is the base that it records."""
        model, rescaling = self._model, self._model.rescaling
        if not (rescaling or self._original) or (base_name and self._is_the_checkpoint(base_name)):
            return bind(model)
        if self._original and self._factors:
            adapter = bind(replace(model, tensors=self._original.tensors))
            return replace(adapter, changes=corrected(adapter.changes, model, self._factors))
        if rescaling and not self._is_allowed:
            name = show(model.names[0])
            trained = f"it was trained on {show(base_name)}" if base_name else "it does not record its base"
            if rescaling.is_certain:
                raise ManyLoraError(
                    f"{trained}, and {name} has rescaled channels ({rescaling.evidence}), on which an adapter for "
                    f"another checkpoint answers wrongly. {_ADVICE}"
                )
            if base_name not in self._warned_of:  # once is enough for a folder of thousands
                warn(
                    f"{name} may have rescaled channels ({rescaling.evidence}). If it has, an adapter answers "
                    f"wrongly, since {trained}. {_ADVICE}"
                )
                self._warned_of.add(base_name)
        return bind(model)

    def _is_the_checkpoint(self, recorded: str) -> bool:
        """Whether a recorded base is the model itself. The config's `_name_or_path` is no guide: it is the original."""
        model = self._model
        given = model.names[0]
        if self._original and self._original.folder and _is_folder(recorded, self._original.folder):
            return False
        if recorded == given or (model.folder and _is_folder(recorded, model.folder)):
            return True
        own_id, recorded_id = _hub_id(str(model.folder)), _hub_id(recorded) or _plain_hub_id(recorded)
        if own_id and recorded_id:
            return own_id == recorded_id
        # A copy in another place has only its last name in common. That could as well be the original's, unless it
        # speaks of quantisation.
        last = (recorded_id or recorded).rstrip("/").rpartition("/")[2].lower()
        own_lasts = {Path(name).name.lower() for name in (own_id or given, model.folder or given)}
        return last in own_lasts and bool(_QUANTISED_NAME.search(last))


def _is_folder(name: str, folder: Path) -> bool:
    try:
        return folder.samefile(name)
    except (OSError, ValueError):
        return False


def _hub_id(path: str) -> str | None:
    """Returns the repository of a folder in the hub's cache."""
    return found[1].replace("--", "/").lower() if (found := _IN_HUB_CACHE.search(path)) else None


def _plain_hub_id(name: str) -> str | None:
    return id_.repo.lower() if (id_ := HubId.parse(name)) and not id_.inside else None
