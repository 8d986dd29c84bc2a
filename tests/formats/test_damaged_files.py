"""Whatever is wrong with a file, the answer is one clear line, and nothing is written or run."""

import contextlib
import io
import pickle
import struct
import tarfile
import warnings
import zipfile

import foreign
import numpy as np
import pytest
import torch
from foreign import GROUPED, NEMO_LLAMA, make_family, write_nemo
from hypothesis import given, settings
from hypothesis import strategies as st
from json_values import JSON_VALUES
from tiny import make_adapter

from manylora import Described, ManyLoraError
from manylora.formats.detect import open_adapter, open_model
from manylora.formats.nemo.config import parse
from manylora.protocol.fields import Fields
from manylora.storage.tensors import LazyTensor

TERABYTES = 1 << 42
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 99\n"


class Files:
    """One small adapter in each format, by the file that the tests damage."""

    def __init__(self, root):
        self.model = make_family(root / "llama", "llama", **GROUPED)
        self.opened = open_model(self.model)
        adapter = make_adapter(root / "peft", self.model, r=2)
        state = {name: t for name, t in foreign.nemo_lora_state(adapter, fused=True).items() if "kqv" in name}
        torch.save({name: t for name, t in foreign.weights_of(adapter).items() if ".0." in name}, root / "params.p")
        trtllm = foreign.write_trtllm(root / "trtllm", foreign.trtllm_rows(adapter))
        zarr = write_nemo(root / "zarr", NEMO_LLAMA, foreign.zarr_files(state), None)
        dist = write_nemo(root / "dist", NEMO_LLAMA, foreign.torch_dist_files(state, root / "chunks"), None)
        self.rank_files = foreign.rank_files(state, 1, 1)
        singles = {
            "params.p": root / "params.p",
            "gguf": foreign.write_gguf(root / "a.gguf", adapter),
            "nemo": write_nemo(root / "a.nemo", NEMO_LLAMA, self.rank_files),
            "gzip": write_nemo(root / "old.nemo", NEMO_LLAMA, self.rank_files, "w:gz"),
        }
        self.parts = {name: (file, file) for name, file in singles.items()} | {
            "safetensors": (adapter, adapter / "adapter_model.safetensors"),
            "npy table": (trtllm, trtllm / "model.lora_config.npy"),
            "npy weights": (trtllm, trtllm / "model.lora_weights.npy"),
            "yaml": (zarr, zarr / "model_config.yaml"),
            "zarray": (zarr, min(zarr.rglob(".zarray"))),
            "zarr chunk": (zarr, min(zarr.rglob("0.0.0"))),
            "index": (dist, dist / "model_weights/.metadata"),
            "distcp": (dist, dist / "model_weights/__0_0.distcp"),
        }

    @contextlib.contextmanager
    def damaged(self, part, change):
        source, file = self.parts[part]
        data = file.read_bytes()
        file.write_bytes(change(data))
        try:
            yield source
        finally:
            file.write_bytes(data)


PARTS = ["params.p", "gguf", "nemo", "gzip", "safetensors", "npy table", "npy weights", "yaml", "zarray", "zarr chunk"]
PARTS += ["index", "distcp"]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return Files(tmp_path_factory.mktemp("files"))


@pytest.fixture
def refusal(run, files, tmp_path):
    def refusal(source, base=files.model):
        status, output, messages = run("convert", "-i", source, "-o", tmp_path / "out", "--to", "gguf", "--base", base)
        assert (status, output, messages.count("\n")) == (1, "", 1)
        assert not [*tmp_path.glob("out"), *tmp_path.glob(".manylora*"), *tmp_path.glob("ran")]
        return messages

    return refusal


@pytest.mark.parametrize("part", [part for part in PARTS if part not in ("yaml", "zarray")])
def test_a_truncated_file_and_a_git_lfs_pointer(files, refusal, part):
    with files.damaged(part, lambda data: data[: len(data) // 2]) as source:
        assert "truncated" in refusal(source)
    with files.damaged(part, lambda _: LFS) as source:
        assert "git lfs pull" in refusal(source)


def test_an_empty_folder_and_an_empty_file(refusal, tmp_path):
    assert "is empty" in refusal(tmp_path)
    (tmp_path / "a.nemo").touch()
    assert "truncated" in refusal(tmp_path / "a.nemo")


@pytest.mark.parametrize("fields", [{"hidden_size": 64}, {"hidden_size": 32}, {"num_key_value_heads": 4}], ids=str)
def test_the_wrong_base(files, refusal, tmp_path, fields):
    other = make_family(tmp_path / "other", "llama", **GROUPED | fields)
    for part in ("gguf", "nemo", "safetensors", "npy table"):
        assert "another model" in refusal(files.parts[part][0], other)


def test_files_that_hold_code(files, refusal, tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save({"a.lora_A.weight": Trap()}, saved := io.BytesIO())
    for part, data in (("params.p", saved.getvalue()), ("index", pickle.dumps(Trap()))):
        with files.damaged(part, lambda _, data=data: data) as source:
            assert "runs no code" in refusal(source)
    assert "runs no code" in refusal(write_nemo(tmp_path / "a.nemo", {}, {"model_weights.ckpt": saved.getvalue()}))
    with files.damaged("yaml", lambda _: f"a: !!python/object/apply:open [{tmp_path}/ran, w]".encode()) as source:
        assert "not plain YAML" in refusal(source)
    np.save(saved := io.BytesIO(), np.array([[Trap()]]))
    with files.damaged("npy table", lambda _: saved.getvalue()) as source:
        assert "expected numbers" in refusal(source)


def test_archive_members_that_leave_their_folder(files, refusal, tmp_path):
    for name in ("../ran", str(tmp_path / "ran")):
        assert "leaves its folder" in refusal(write_nemo(tmp_path / "a.nemo", {}, files.rank_files | {name: b""}))
    with tarfile.open(tmp_path / "a.nemo", "w") as archive:
        link = tarfile.TarInfo("model_config.yaml")
        link.type, link.linkname = tarfile.SYMTYPE, "../other.yaml"
        archive.addfile(link)
    assert "no links" in refusal(tmp_path / "a.nemo")


def huge_tar(kind):
    entry = tarfile.TarInfo("model_weights.ckpt")
    entry.size, entry.type = TERABYTES, kind
    return lambda _: entry.tobuf(tarfile.GNU_FORMAT) + bytes(2048)


def saved(state, **options):
    torch.save(state, data := io.BytesIO(), **options)
    return lambda _: data.getvalue()


@pytest.mark.parametrize(
    ("part", "change"),
    [
        ("safetensors", lambda data: struct.pack("<Q", TERABYTES) + data[8:]),
        ("gguf", lambda data: data[:8] + struct.pack("<Q", TERABYTES) + data[16:]),
        ("gguf", lambda data: data[:24] + struct.pack("<Q", TERABYTES) + data[32:]),
        ("gguf", lambda data: data.replace(struct.pack("<IQ", 2, 48), struct.pack("<IQ", 2, TERABYTES), 1)),
        ("npy weights", lambda data: data.replace(b"(1, 28, ", b"(1, 28, 9999999999").replace(b" " * 10, b"", 1)),
        ("zarray", lambda data: data.replace(b'"shape": [4', b'"shape": [2000000000')),
        ("index", lambda _: b"\x80\x04\x8e" + struct.pack("<Q", TERABYTES)),
        ("index", lambda _: b"\x80\x02Nr\xff\xff\xff\x7f."),
        ("nemo", huge_tar(tarfile.REGTYPE)),
        ("nemo", huge_tar(tarfile.XHDTYPE)),
        ("params.p", saved({"a.lora_A.weight": torch.ones(1).expand(1 << 20, 1 << 22)})),
        ("params.p", saved({"a": torch.ones(1).expand(1 << 20, 1 << 22)}, _use_new_zipfile_serialization=False)),
    ],
)
def test_a_header_that_claims_terabytes(files, refusal, part, change):
    with files.damaged(part, change) as source:
        assert any(word in refusal(source) for word in ("truncated", "damaged", "do not hold"))


def test_a_pickle_that_was_zipped_again_is_not_misread(files, refusal, tmp_path):
    with zipfile.ZipFile(files.parts["params.p"][0]) as old, zipfile.ZipFile(tmp_path / "params.p", "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    assert "zipped again" in refusal(tmp_path / "params.p")


def test_weights_beside_a_nested_model_are_not_dropped(files, refusal, tmp_path):
    torch.save({"model": torch.load(files.parts["params.p"][0]), "head": torch.ones(2, 2)}, tmp_path / "params.p")
    assert "'head' beside them" in refusal(tmp_path / "params.p")


@pytest.mark.parametrize("part", PARTS)
@settings(max_examples=20)
@given(place=st.integers(0, 2**16), new=st.binary(min_size=1, max_size=3), at_the_start=st.booleans())
def test_any_damage_gives_an_adapter_that_can_be_read_or_a_clear_error(files, part, place, new, at_the_start):
    def change(data):
        first = place % (min(len(data), 160) if at_the_start else len(data))
        return data[:first] + new + data[first + len(new) :]

    with files.damaged(part, change) as source, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            loras = open_adapter(Described(source, alpha=1), files.opened).changes.loras
            outcome = all(t.read().shape == t.shape for lora in loras for term in lora.terms for t in (term.a, term.b))
        except ManyLoraError as error:
            outcome = "\n" not in str(error)
    assert outcome


NEMO_KEYS = [*NEMO_LLAMA, "window_size", "num_moe_experts", "rotary_percentage", "mcore_customization_config", "name"]


@given(st.dictionaries(st.sampled_from(NEMO_KEYS), JSON_VALUES, max_size=2))
def test_any_nemo_config_gives_a_spec_or_a_clear_error(values):
    config = Fields(NEMO_LLAMA | {"max_position_embeddings": 9, "layernorm_epsilon": 1e-6} | values, "config")
    try:
        outcome = parse(config, 9, renormalize_router=False)[0].vocab_size == 9
    except ManyLoraError as error:
        outcome = str(error).startswith("config")
    assert outcome


@given(st.data())
def test_any_block_of_joined_and_unpaired_shards(data):
    whole = torch.arange(12 * 1100.0).view(12, 1100)  # wide enough for a few columns to be read row by row

    def span(size):
        return range(*sorted(data.draw(st.tuples(st.integers(0, size), st.integers(0, size)))))

    def shards(values, axis):
        return values.tensor_split(sorted(data.draw(st.sets(st.integers(1, values.shape[axis] - 1), max_size=2))), axis)

    bands = [
        [LazyTensor.holding("", "", part) for part in shards(band, 1)] for band in shards(foreign.meta_order(whole), 0)
    ]
    tensor = LazyTensor.joining([LazyTensor.joining(band, 1) for band in bands], 0).unpaired(foreign.HEAD)
    rows, columns = span(12), span(1100)
    assert torch.equal(tensor.read(rows, columns), whole[rows.start : rows.stop, columns.start : columns.stop])
    assert torch.equal(tensor.transposed().read(columns, rows).T, tensor.read(rows, columns))
