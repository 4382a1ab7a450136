"""Output files and directories: their validation, their modes, and atomic writes."""

import os
import stat
import uuid
from collections.abc import Iterable
from pathlib import Path

RECORD_NAME = "training.json"
PARTIAL_SUFFIX = ".partial"


class OutputError(ValueError):
    """An output directory cannot be used."""


def require_writable_directory(directory: Path) -> None:
    """Raise `OutputError` unless `directory` is writable or can be created."""
    existing = next(path for path in (directory, *directory.absolute().parents) if path.exists())
    if not existing.is_dir():
        raise OutputError(f"{existing} is a file, so {directory} cannot be the output directory")
    if not os.access(existing, os.W_OK):
        raise OutputError(f"cannot write to {existing}")


def require_empty_directory(directory: Path, *, ignored_name: str | None = None) -> None:
    """Check that `directory` is empty or can be created.

    Args:
        directory: The output directory.
        ignored_name: The name of one entry that it may contain.

    Raises:
        OutputError: If it has other entries, is not writable, or has a file in its path.
    """
    require_writable_directory(directory)
    if directory.exists() and (names := sorted({path.name for path in directory.iterdir()} - {ignored_name or ""})):
        listing = ", ".join(names[:3]) + (", ..." if len(names) > 3 else "")
        raise OutputError(f"{directory} already contains {listing}; choose a new or empty directory")


def apply_umask(paths: Iterable[Path]) -> None:
    """Set the mode of each file to that of a new file beside it. safetensors creates its files with mode 0o600."""
    for path in [path for path in paths if path.is_file()]:
        # Reading the umask means setting it, which would affect other threads.
        probe = path.with_name(f".{uuid.uuid4().hex}")
        probe.touch()
        mode = stat.S_IMODE(probe.stat().st_mode)
        probe.unlink()
        if mode != stat.S_IMODE(path.stat().st_mode):
            path.chmod(mode)


def write_text_atomically(path: Path, text: str) -> None:
    """Replace the file `path` with `text`. An interrupted write leaves the previous file."""
    partial_path = path.with_name(f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
    try:
        partial_path.write_text(text, encoding="utf-8")
        partial_path.replace(path)
    finally:
        partial_path.unlink(missing_ok=True)
