"""manylora's version, for `--version` and `/version`."""

from importlib import metadata


def installed_version() -> str:
    return next((found.version for found in metadata.distributions(name="manylora")), "not installed")
