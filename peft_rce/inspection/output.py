"""Rendering and writing of HTML and SVG files. Only a file that this package wrote is replaced."""

import os
import re
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from ..utils.location import Name
from ..utils.output import OutputError, require_writable_directory, write_text_atomically

FILE_MARKER = "<!-- Drawn by peft_rce, which may replace this file. -->"
_MARKER_SEARCH_BYTES = 200
# Some of these are invalid in XML or UTF-8, and the others would reorder the surrounding text.
_CONTROL_CHARACTER = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def escape_hidden_characters(text: str) -> str:
    """Return `text` with its control characters escaped, except for line breaks and tabs."""
    return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)


def render_template(name: str, **variables: object) -> str:
    """Return the text of a template, in which markup and control characters in `variables` are escaped."""
    environment = Environment(
        loader=PackageLoader("peft_rce.inspection"),
        autoescape=True,
        undefined=StrictUndefined,
        # `Markup` is skipped, since it is built from escaped values.
        finalize=lambda value: escape_hidden_characters(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    # An imported template reads only globals.
    environment.globals |= variables
    return environment.get_template(name).render(marker=FILE_MARKER) + "\n"


def require_replaceable(file: Name) -> Path:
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


def write_marked_file(file: Name, text: str) -> Path:
    """Atomically write `text`, which has `FILE_MARKER` near its start, and return the resolved path of `file`."""
    path = require_replaceable(file)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_text_atomically(path, text)
    return path
