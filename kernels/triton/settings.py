"""The kernels' block sizes and launch settings: one table for each GPU architecture, which benchmarks/tune.py fills."""

import json
from pathlib import Path

FILE = Path(__file__).with_name("settings.json")

# By kernel. "programs" is per multiprocessor, and "depth" counts 16-bit elements.
Settings = dict[str, dict[str, int]]


def settings_for(architecture: str) -> Settings:
    """Returns the table for a name such as sm_90, or else the default one, which fits in 99 KiB of shared memory."""
    tables: dict[str, Settings] = json.loads(FILE.read_text())
    return tables["default"] | tables.get(architecture, {})
