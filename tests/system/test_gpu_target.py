"""`make test-gpu` must not pass by skipping everything."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.thorough
def test_it_fails_without_a_gpu():
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("PYTEST", "TRITON", "MAKE"))}
    done = subprocess.run(
        ["make", "test-gpu", "VENV=none", f"PYTHON={sys.executable}"],
        cwd=Path(__file__).parents[2],
        env=inherited | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert done.returncode != 0
    assert "the GPU tests found no usable GPU" in done.stderr
