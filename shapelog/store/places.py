"""Where logs live."""

from pathlib import Path

LOCAL = Path("logs/local")
STATUS_FOLDER = "_runs"  # inside a logs folder, which it also marks as one


def bundled(in_wheel: str, in_checkout: str) -> Path:
    """A folder that is inside the package in a wheel, and beside it in a source checkout."""
    package = Path(__file__).parents[1]
    return package / in_wheel if (package / in_wheel).is_dir() else package.parent / in_checkout


def reference_folder() -> Path:
    return bundled("reference", "logs/reference")


def log_files(folder: Path) -> list[Path]:
    """The files that pandas would read as the folder's table."""
    visible = (path for path in folder.glob("*") if not path.name.startswith((".", "_")))
    return sorted(path for path in visible if path.suffix.lower() == ".parquet")


def locate(logs: str | Path | None) -> Path:
    """What a reader's `--logs` means. Without one: local logs if there are any, else bundled."""
    if logs is None:
        return LOCAL if log_files(LOCAL) else reference_folder()
    return reference_folder() if logs == "reference" else Path(logs).expanduser()
