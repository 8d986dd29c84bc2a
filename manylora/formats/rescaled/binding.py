"""Decides for each adapter whether it is applied as it is, corrected for a rescaled base, or refused."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from manylora.errors import ManyLoraError, show, warn
from manylora.formats.canonical import Adapter, Checkpoint
from manylora.formats.detect import open_model, open_stored
from manylora.formats.rescaled.correction import corrected
from manylora.formats.rescaled.recovery import recover
from manylora.storage.files import Source
from manylora.storage.hub import HubId

_IN_HUB_CACHE = re.compile(r"models--([^/]+)/snapshots/([^/]+)/?$")
_QUANTISED_NAME = re.compile(
    r"(?<![a-z])(awq|gptq|(smooth)?quant(i[sz]ed)?|w\da\d+|(int|(nv)?fp)[48]|[48]-?bits?)(?![a-z])"
)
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
        model = self._model
        if self._original and self._factors and not (base_name and self._is_the_checkpoint(base_name)):
            adapter = bind(replace(model, tensors=self._original.tensors))
            return replace(adapter, changes=corrected(adapter.changes, model, self._factors))
        self.check(base_name)
        return bind(model)

    def check(self, base_name: str | None, advice: str = _ADVICE) -> None:
        """Refuses to take an adapter for another base as it is, or warns if the model is not certainly rescaled."""
        rescaling = self._model.rescaling
        if not rescaling or self._is_allowed or (base_name and self._is_the_checkpoint(base_name)):
            return
        name = show(self._model.names[0])
        trained = f"it was trained on {show(base_name)}" if base_name else "it does not record its base"
        if rescaling.is_certain:
            raise ManyLoraError(
                f"{trained}, and {name} has rescaled channels ({rescaling.evidence}), on which an adapter for "
                f"another checkpoint answers wrongly. {advice}"
            )
        if base_name not in self._warned_of:  # once is enough for a folder of thousands
            warn(
                f"{name} may have rescaled channels ({rescaling.evidence}). If it has, an adapter answers "
                f"wrongly, since {trained}. {advice}"
            )
            self._warned_of.add(base_name)

    def _is_the_checkpoint(self, recorded: str) -> bool:
        """Whether a recorded base is the model itself. The config's `_name_or_path` is no guide: it is the original."""
        model, original = self._model, self._original
        if original and original.folder and _is_folder(recorded, original.folder):
            return False
        if model.folder and _is_folder(recorded, model.folder):
            return True
        (own_id, own_commit), (recorded_id, commit) = _in_hub_cache(model.folder), _in_hub_cache(recorded)
        recorded_id = recorded_id or _plain_hub_id(recorded)
        if own_id and recorded_id:
            if own_id != recorded_id:
                return False
            if own_commit == (commit or _main_commit(model)):  # another branch may well hold the original
                return True
        elif recorded == model.names[0]:
            return True
        # A copy in another place has only its last name in common. That could as well be the original's, unless it
        # speaks of quantisation.
        last = (recorded_id or recorded).rstrip("/").rpartition("/")[2].lower()
        is_originals = original and last in _last_names(original)
        return last in _last_names(model) and not is_originals and bool(_QUANTISED_NAME.search(last))


def _last_names(model: Checkpoint) -> set[str]:
    given = model.names[0]
    return {Path(name).name.lower() for name in (_in_hub_cache(model.folder)[0] or given, model.folder or given)}


def _is_folder(name: str, folder: Path) -> bool:
    try:
        return folder.samefile(name)
    except (OSError, ValueError):
        return False


def _in_hub_cache(path: str | Path | None) -> tuple[str | None, str | None]:
    """Returns the repository and the commit of a folder in the hub's cache."""
    found = _IN_HUB_CACHE.search(str(path))
    return (found[1].replace("--", "/").lower(), found[2]) if found else (None, None)


def _main_commit(model: Checkpoint) -> str | None:
    """Returns the commit that a bare hub id means, as the hub's cache has recorded it."""
    assert model.folder
    with suppress(OSError):
        return (model.folder.parents[1] / "refs" / "main").read_text(errors="replace").strip()
    return None


def _plain_hub_id(name: str) -> str | None:
    return id_.repo.lower() if (id_ := HubId.parse(name)) and not id_.inside else None
