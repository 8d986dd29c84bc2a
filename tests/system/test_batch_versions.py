"""A batch job keeps one version of each adapter, whatever happens to its files meanwhile."""

import json
import shutil

import pytest
from batch_files import read, write
from tiny import edit_tensors

from manylora import SamplingParams
from manylora.adapters import folder, registry
from manylora.batch.outputs import Output

WEIGHTS = "adapter_model.safetensors"
WIDE_BYTES = 2_766_720  # on a rank
FILLER = [None] * 3  # more lines than a job with a batch size of 1 reads ahead


@pytest.fixture
def adapters(zoo, tmp_path, monkeypatch):
    monkeypatch.setattr(folder, "QUIET_SECONDS", 0)
    return shutil.copytree(zoo.folder, tmp_path / "adapters")


@pytest.fixture
def job(run, zoo, adapters, tmp_path, monkeypatch):
    """Runs a line for each adapter, and calls `meanwhile` after the first result. Returns the adapters' versions."""

    def job(names, *flags, meanwhile=lambda: None, adapters=adapters):
        lines = [{"prompt": [5, 6], "adapter": name, "max_tokens": 2, "ignore_eos": True} for name in names]
        files = ("-i", write(tmp_path / "in.jsonl", lines), "-o", tmp_path / "out.jsonl", "--adapters", adapters)
        append, pending = Output.append, [meanwhile]
        with monkeypatch.context() as patch:
            patch.setattr("manylora.batch.job._UNWRITTEN", 2)
            patch.setattr(Output, "append", lambda *arguments: (append(*arguments), pending and pending.pop()()))
            status, _, messages = run("batch", zoo.model, *files, "--max-batch-size=1", *flags)
        versions = [each.get("adapter_version", each.get("error")) for each in read(tmp_path / "out.jsonl")]
        return status, versions, " ".join(messages.split())

    return job


@pytest.fixture
def versions(llm):
    def versions(names):
        return [each.adapter_version for each in llm.generate([[5]] * len(names), SamplingParams(max_tokens=1), names)]

    return versions


def retrain(entry):
    """Writes other weights into the same file."""
    shutil.copy(entry / WEIGHTS, entry / ".new")
    edit_tensors(entry / ".new", lambda tensors: [tensor.neg_() for tensor in tensors.values()])
    (entry / WEIGHTS).write_bytes((entry / ".new").read_bytes())


@pytest.mark.parametrize("change", [retrain, pytest.param(shutil.rmtree, marks=pytest.mark.thorough)])
def test_an_adapter_that_changes_after_its_first_use_keeps_its_version(job, versions, adapters, change):
    names = ["one", *FILLER, "one", "five", "one"] + [{"one": 1, "five": 2}] * (change is shutil.rmtree)
    assert job(names, meanwhile=lambda: change(adapters / "one"))[:2] == (0, versions(names))


@pytest.mark.parametrize(
    ("names", "flags", "cause"),
    [
        pytest.param([None, *FILLER, "one"], [], "has changed since the job began", id="before its first use"),
        *(
            pytest.param(*case, marks=pytest.mark.thorough, id=name)
            for name, case in {
                "in a mix": (["one", *FILLER, {"one": 2}], [], "can no longer be read"),
                "evicted": (
                    ["one", *FILLER, "wide", "one"],
                    [f"--adapter-cache-bytes={WIDE_BYTES}"],
                    "can no longer be read",
                ),
            }.items()
        ),
    ],
)
def test_a_job_that_has_lost_its_version_stops_and_resumes(job, versions, zoo, adapters, names, flags, cause):
    status, found, messages = job([*names, None], *flags, meanwhile=lambda: retrain(adapters / "one"))
    assert (status, found) == (1, versions(names[:-1]))
    assert cause in messages
    assert f"again to go on from line {len(names)}" in messages
    assert "different job: adapter one" in job([*names, None])[2]
    shutil.copy(zoo.adapters["one"] / WEIGHTS, adapters / "one")
    assert job([*names, None])[:2] == (0, versions([*names, None]))


@pytest.mark.thorough
@pytest.mark.parametrize("is_changed", [False, True])
def test_only_digests_of_forgotten_adapters_are_kept(job, versions, zoo, adapters, monkeypatch, is_changed):
    monkeypatch.setattr(registry, "_REMEMBERED", 2)
    remembered, sweep = [], registry.Registry._sweep
    monkeypatch.setattr(
        registry.Registry, "_sweep", lambda self: (sweep(self), remembered.append(len(self._from_folder)))
    )
    for number in range(20):
        shutil.copytree(zoo.adapters["early"], adapters / str(number))
    status, found, messages = job(
        [*map(str, range(20)), "0"],
        "--adapter-cache-bytes=40000",
        meanwhile=lambda: is_changed and retrain(adapters / "0"),
    )
    assert (status, found) == (int(is_changed), versions(["early"] * (21 - is_changed)))
    assert ("has been replaced" in messages, max(remembered) < 10) == (is_changed, True)


@pytest.mark.thorough
def test_deleted_added_and_broken_adapters(job, versions, zoo, adapters):
    def add_and_delete():
        (adapters / "one").rename(adapters / "new")

    (adapters / "broken").mkdir()
    status, found, messages = job([None, *FILLER, "broken", "new", "one"], meanwhile=add_and_delete)
    assert (status, len(found), "'one' has changed since the job began" in messages) == (1, 6, True)
    assert ("is empty" in found[4], "when the job began" in found[5]) == (True, True)


@pytest.mark.thorough
def test_a_training_run_is_fingerprinted_by_its_checkpoint(job, versions, zoo, adapters, tmp_path):
    def save(name, step):
        shutil.copytree(zoo.adapters[name], adapters / "run" / f"checkpoint-{step}")

    save("one", 9)
    names = ["run", *FILLER, "run"]
    assert job(names, meanwhile=lambda: save("five", 10))[:2] == (0, versions(["one", *FILLER, "one"]))
    assert "different job: the checkpoint of adapter run" in job(names)[2]
    stored = json.loads((file := tmp_path / "out.jsonl.job").read_text())
    del stored["job"]["the checkpoint of adapter run"]  # as the first release wrote it
    file.write_text(json.dumps(stored))
    assert job(names)[0] == 0


@pytest.mark.thorough
def test_a_job_on_s3(job, versions, zoo, s3, tmp_path, monkeypatch):
    def replace_one_and_deny_five():
        s3.upload(zoo.adapters["three"], "all/one")
        s3.fail("five", 403, "AccessDenied")

    monkeypatch.setenv("MANYLORA_STORE_RECHECK", "0.01")
    url, named = s3.upload(zoo.folder, "all"), f"--adapter=late={s3.root}/all/late"
    names = ["one", *FILLER, "one", "late", "five", "one"]
    status, found, messages = job(names, named, meanwhile=replace_one_and_deny_five, adapters=url)
    assert (status, found, "denied access" in messages) == (1, versions(names[:6]), True)
    s3.reset()
    assert "different job: adapter one" in job(names, named, adapters=url)[2]
    assert job(names, named, adapters=s3.upload(zoo.folder, "moved"))[:2] == (0, versions(names))
    assert "dummy" not in (tmp_path / "out.jsonl.job").read_text()

    status, _, messages = job(
        [None, *FILLER, "one"], "--overwrite", adapters=url, meanwhile=lambda: s3.upload(zoo.adapters["one"], "all/one")
    )
    assert (status, "has changed since the job began" in messages) == (1, True)


@pytest.mark.thorough
def test_a_job_with_room_for_one_download(job, versions, zoo, s3, monkeypatch):
    names = ["wide", "late", "wide", "one", "wide"]
    monkeypatch.setenv(
        "MANYLORA_DOWNLOAD_BYTES", str(sum(each.stat().st_size for each in zoo.adapters["wide"].iterdir()))
    )
    assert job(names, adapters=s3.upload(zoo.folder, "all"))[:2] == (0, versions(names))
