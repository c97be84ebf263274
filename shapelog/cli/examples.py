"""The `examples` command."""

import shutil
from pathlib import Path
from typing import Annotated

from typer import Argument

from shapelog.cli.output import note


def examples(
    folder: Annotated[Path, Argument(metavar="DIR", help="Copy them here.")] = Path("examples"),
) -> None:
    """Copy the kernels and the card that the manual's examples use. No file is overwritten."""
    from shapelog.store.places import bundled

    folder.mkdir(parents=True, exist_ok=True)
    for file in bundled("examples", "examples").glob("*.*"):
        if not (folder / file.name).exists():
            shutil.copyfile(file, folder / file.name)
    note(f"the examples are in {folder}")
