"""The kernels' block sizes and launch settings: one table for each GPU architecture, which benchmarks/tune.py fills."""

import json
from pathlib import Path

FILE = Path(__file__).with_name("settings.json")

# By kernel. "programs" is per multiprocessor, and "depth" counts 16-bit elements.
Settings = dict[str, dict[str, int]]


def settings_for(architecture: str) -> Settings:
    """Returns the table for a name such as sm_90, over the default one.

    The default fits in 99 KiB of shared memory, and its prompts take 32 keys at a time since sm_80 spills with 64.
    """
    tables: dict[str, Settings] = json.loads(FILE.read_text())
    return tables["default"] | tables.get(architecture, {})
