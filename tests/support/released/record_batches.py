"""Records batch jobs that a release began, for test_released.py to resume. The release must come first on the path:

    PYTHONPATH=RELEASE:$PWD/tests/support python tests/support/released/record_batches.py

The model and the adapters are stored too, since job files hold digests of their bytes. They are made only if absent.
"""

import shutil
import subprocess
import sys
from pathlib import Path

from batch_files import write
from tiny import edit_json, make_adapter, make_model, make_tokenizer

HERE = Path(__file__).parent
SIZES = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 4}
ADAPTERS = {
    "plain": {"r": 2},
    "late": {"r": 3, "target_modules": ["k_proj", "up_proj"], "layers_to_transform": [1], "use_rslora": True},
    "dora": {"r": 1, "target_modules": ["q_proj", "down_proj"], "use_dora": True, "bias": "lora_only"},
    "ends": {"r": 1, "target_modules": ["v_proj"], "modules_to_save": ["norm"], "trainable_token_indices": [5, 64]},
}
MIX = {"plain": 0.5, "late": -1}
CHAT = [{"role": "user", "content": "Why?"}]


def openai_line(name, url="/v1/completions", **body):
    return {"custom_id": name, "method": "POST", "url": url, "body": body}


def plain_lines(half):
    return [
        *({"id": f"{half} {name}", "prompt": "héllo", "adapter": name, "temperature": 0} for name in ADAPTERS),
        {"id": f"{half} refused", "prompt": "a", "adapter": "nobody"},
        {"prompt": [5, 6, 7], "adapter": MIX},
        {"id": f"{half} chat", "messages": CHAT},
    ]


def openai_lines(half):
    return [
        *(openai_line(f"{half} {name}", model=name, prompt="héllo", temperature=0) for name in ADAPTERS),
        openai_line(f"{half} refused", model="nobody", prompt="a"),
        openai_line(f"{half} mix", model="base", prompt=[5, 6, 7], adapter_mix=MIX),
        openai_line(f"{half} chat", "/v1/chat/completions", model="base", messages=CHAT),
    ]


def make_model_and_adapters():
    model = make_model(HERE / "model", **SIZES)
    make_tokenizer(model)
    for name, options in ADAPTERS.items():
        folder = make_adapter(HERE / "adapters" / name, model, **options)
        edit_json(folder / "adapter_config.json", base_model_name_or_path="model")
        (folder / "README.md").unlink()


def record(dialect, lines):
    """Runs the whole job, and then cuts its output in the middle of a line, as a kill would."""
    folder = HERE / dialect
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    first_half = lines("first")
    write(folder / "in.jsonl", first_half + lines("second"))
    command = [sys.executable, "-P", "-m", "manylora", "batch", "../model", "--adapters=../adapters"]
    command += ["-i", "in.jsonl", "-o", "out.jsonl", "--served-model-name=base", "--max-tokens=6", "--seed=3"]
    assert subprocess.run(command, cwd=folder).returncode == 3  # some lines were refused
    shutil.copy(folder / "out.jsonl", folder / "whole.jsonl")
    results = (folder / "out.jsonl").read_bytes().splitlines(keepends=True)
    (folder / "out.jsonl").write_bytes(b"".join(results[: len(first_half)]) + results[len(first_half)][:20])


if __name__ == "__main__":
    if not (HERE / "model").exists():
        make_model_and_adapters()
    record("plain", plain_lines)
    record("openai", openai_lines)
