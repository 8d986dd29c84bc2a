"""Opens the base model that an adapter is checked or converted against. Most adapters need only its config."""

from typing import NoReturn

from manylora.formats.canonical import Checkpoint
from manylora.formats.described import UnrecordedError
from manylora.formats.detect import find_source, open_model
from manylora.formats.hf import reader as hf
from manylora.formats.meta import reader as meta
from manylora.formats.quantised.choice import method_of, without_quantisation
from manylora.formats.rescaled.evidence import rescaling_of
from manylora.model.families import parse_config
from manylora.model.spec import ModelSpec, TensorKey
from manylora.storage.files import Source, read_json
from manylora.storage.selection import model_files
from manylora.storage.tensors import LazyTensor


class _NoWeights(dict[TensorKey, LazyTensor]):
    def __init__(self, source: Source, spec: ModelSpec) -> None:
        self._source, self._keys = source, spec.tensors()

    def __contains__(self, key: object) -> bool:
        return key in self._keys

    def __missing__(self, key: TensorKey) -> NoReturn:
        raise UnrecordedError(
            f"this adapter depends on its base's {key[1]}, but {self._source} has no weights; give the whole model"
        )


def open_base(source: Source) -> Checkpoint:
    path, _ = find_source(source, "base model", needed=model_files)
    file = path / "config.json" if path.is_dir() else path
    has_weights = hf.has_weights(file.parent) or (file.parent / meta.PARAMS_FILE).exists()
    if file.name != "config.json" or not file.exists() or (path.is_dir() and has_weights):
        return open_model(source)
    method = method_of(file.parent, config := read_json(file))
    spec = parse_config(config)
    generation, ends = hf.read_generation(file.parent, config)
    return Checkpoint(
        folder=file.parent,
        names=(str(source),),
        spec=spec,
        tensors=_NoWeights(source, spec),
        dtype="float32",
        eos_token_ids=ends,
        config=without_quantisation(config),
        quantisation=method.name if method else None,
        rescaling=rescaling_of(file.parent, config, method.rescaling if method else None),
        generation=generation.values,
    )
