"""`manylora launch-files`"""

import shutil
from pathlib import Path
from typing import Annotated

import typer

from manylora.cli.described import Force
from manylora.errors import ManyLoraError, some

_PACKAGED = Path(__file__).parents[1] / "launch"


def launch_files(
    folder: Annotated[Path, typer.Argument(help="Where to put them.")] = Path("launch"), force: Force = False
) -> None:
    """Write the files for Slurm, Ray, Kubernetes, Docker, Apptainer and Grafana into a folder, for you to edit."""
    sources = {folder / source.name: source for source in sorted(_PACKAGED.iterdir()) if source.is_file()}
    try:
        fresh = [
            path for path, source in sources.items() if not path.exists() or path.read_bytes() != source.read_bytes()
        ]
        if not force and (edited := [path.name for path in fresh if path.exists()]):
            raise ManyLoraError(f"{folder} has other versions of {some(edited)}; give another folder, or --force")
        folder.mkdir(parents=True, exist_ok=True)
        for path in fresh:
            shutil.copyfile(sources[path], path)
    except OSError as error:
        raise ManyLoraError(f"cannot write {error.filename or folder}: {error.strerror}") from None
    print(*sources, sep="\n")
