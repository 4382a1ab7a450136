"""Writing of HTML and SVG files. Only a file that this package wrote is replaced."""

import os
from pathlib import Path

from ..utils.output import OutputError, require_writable_directory, write_text_atomically

FILE_MARKER = "<!-- Drawn by peft_rce, which may replace this file. -->"
_MARKER_SEARCH_BYTES = 200


def require_replaceable(file: str | os.PathLike[str]) -> Path:
    """Return the resolved path of `file`, or raise `OutputError` if it is not writable or lacks `FILE_MARKER`."""
    path = Path(os.path.realpath(Path(file).expanduser()))
    if path.exists():
        if not path.is_file():
            raise OutputError(f"{file} is not a file; give the name of the file to write")
        with path.open("rb") as existing:
            start = existing.read(_MARKER_SEARCH_BYTES)
        if start and FILE_MARKER.encode() not in start:
            raise OutputError(f"{file} exists and was not drawn by peft_rce; choose another name")
    require_writable_directory(path.parent)
    return path


def write_marked_file(file: str | os.PathLike[str], text: str) -> Path:
    """Atomically write `text`, which has `FILE_MARKER` near its start, and return the resolved path of `file`."""
    path = require_replaceable(file)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_text_atomically(path, text)
    return path
