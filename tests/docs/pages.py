"""The Markdown files of the manual, and their code blocks."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
_CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def read_code_blocks(page, *languages):
    """Return the blocks of `page` that are marked with one of `languages`, where "" selects unmarked blocks."""
    return [code for language, code in _CODE_BLOCK.findall(page.read_text(encoding="utf-8")) if language in languages]


def read_prose(page):
    return _CODE_BLOCK.sub("", page.read_text(encoding="utf-8"))
