"""Every relative link of the manual leads to a file, and its anchor to a heading."""

import re

import pytest

from tests.docs.pages import PAGES, ROOT, read_prose


def list_anchors(page):
    """Return the anchors that GitHub derives from the headings of `page`."""
    headings = re.findall(r"^#+ (.+)$", read_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def is_valid_link(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in list_anchors(target))


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_relative_links_resolve(page):
    links = re.findall(r"\]\((?!https?://)([^)]+)\)", read_prose(page))
    assert [link for link in links if not is_valid_link(page, link)] == []


def test_a_missing_file_or_anchor_is_invalid():
    links = ["cli.md#stream", "#one-forward-pass", "cli.md#missing", "missing.md"]
    assert [is_valid_link(ROOT / "docs/architecture.md", link) for link in links] == [True, True, False, False]
