"""The page and the accuracy matrix, read back by parsers."""

from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest

from peft_rce.evaluation import StreamResult
from peft_rce.inspection import (
    Activity,
    FactReport,
    TaskActivity,
    TracedRow,
    plot_streams,
    read_stream_results,
    render_accuracy_svg,
    render_page,
    write_page,
)
from peft_rce.inspection.activity import TracedToken
from peft_rce.inspection.page import MAX_SHOWN_FACTS, MAX_SHOWN_TOKENS, create_excerpt
from peft_rce.utils.output import OutputError
from tests.inspection.libraries import MARKUP, create_concept, create_report


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def get_attribute_values(self, name):
        return [attributes[name] for _, attributes in self.elements if name in attributes]


def create_report_with_text(text):
    """Return a report with `text` in every field that a user controls."""
    id, absent_id = f"{text}1", f"{text}2"
    row = TracedRow(text, text, {id: 1.0}, [TracedToken(text, False, {}, text), TracedToken(text, True, {id: 1.0})])
    activity = Activity([TaskActivity(text, 1, {id: 1.0}, [row], [text])], {id: 1, "b": 0}, {id: [row], "b": []})
    concepts = [create_concept(id, name=text, parents=(absent_id,)), create_concept("b", parents=(id,))]
    fields = {"name": text, "base_model": text, "activity": activity, "facts": [FactReport(text, 1, 1)]}
    return create_report(concepts, [("prune", 3, absent_id, text)], **fields)


@pytest.mark.parametrize("text", [MARKUP, '"></title></svg><script>1</script><!--'])
def test_markup_is_escaped_in_the_page(text):
    page, plain = Page(render_page(create_report_with_text(text))), Page(render_page(create_report_with_text("WORD")))
    assert [(tag, list(names)) for tag, names in page.elements] == [(tag, list(names)) for tag, names in plain.elements]
    assert page.text == plain.text.replace("WORD", text)


def test_control_characters_are_escaped(tmp_path):
    html = write_page(create_report_with_text("é\x1b\u202e\ud800"), tmp_path / "page.html").read_text(encoding="utf-8")
    assert html.count("é") == html.count(r"é\x1b\u202e\ud800") > 10


def test_the_page_has_no_external_resources_or_broken_links():
    html = render_page(create_report_with_text("a"))
    page = Page(html)
    assert not {"script", "link", "img", "iframe"} & {tag for tag, _ in page.elements}
    assert not any(word in html for word in ("url(", "@import", "://"))
    assert {"#facts", "#lineage", "#growth", "#overlap", "#reuse", "#tokens", "#examples"} <= set(
        page.get_attribute_values("href")
    )
    assert set(page.get_attribute_values("href")) <= {f"#{id}" for id in page.get_attribute_values("id")}


def test_a_full_library_makes_a_small_page():
    concepts = [create_concept(f"id{n}", (n % 32, (n + 1) % 32), parents=(f"id{n - 1}",)) for n in range(128)]
    html = render_page(create_report(concepts, [("admit", n, f"id{n}", "") for n in range(128)], steps=128))
    page = Page(html)
    assert sum(name.startswith("arc") for name in page.get_attribute_values("class")) == 128
    assert sum(path.count("z") for path in page.get_attribute_values("d")) == 128 * 128
    assert len(html) < 600_000


def test_an_excerpt_contains_the_start_of_the_completion():
    row = TracedRow("task", "row 1", {}, [TracedToken(str(n), n >= 500, {}) for n in range(1000)])
    before, items, after = create_excerpt(row)
    assert (before + len(items) + after, len(items)) == (1000, MAX_SHOWN_TOKENS)
    assert {"499", "500"} <= {item.token.text for item in items}


def create_result(matrix, tasks=("first", MARKUP), drift=None):
    return StreamResult(list(tasks), matrix, drift, [None] * len(tasks))


def test_panels_share_a_row_and_unscored_cells_are_empty():
    results = {
        "rce": create_result([[0.9, None], [0.88, 1.0]], drift=0.02),
        "<lora>\0": create_result([[0.8, None], [None, 0.0]]),
    }
    panels = ElementTree.fromstring(render_accuracy_svg(results)).findall("{*}g")
    first, second = ([text.text for text in panel.findall("{*}text")] for panel in panels)
    assert first[:5] == ["rce", "final mean 94.0, forgetting 2.0, drift 0.02 nats", "90.0", "88.0", "100.0"]
    assert second == [r"<lora>\x00", "final mean 0.0, forgetting 0.0", "80.0", "0.0", "first", MARKUP]
    (left, top), (right, second_top) = (map(int, panel.get("transform")[10:-1].split()) for panel in panels)
    assert (top, left < right) == (second_top, True)


@pytest.mark.parametrize(
    ("results", "message"),
    [
        ({}, "no result"),
        ({"a": create_result([[1.0]], ["x"]), "b": create_result([[1.0]], ["y"])}, "b has the tasks"),
        ({"a": create_result([[1.0]])}, "a row and a column for each of 2"),
        ({"a": create_result([[87.5]], ["x"])}, "fractions"),
        ({"a": create_result([[None]], ["x"])}, "no score"),
    ],
)
def test_malformed_results_are_rejected(results, message):
    with pytest.raises(ValueError, match=message):
        render_accuracy_svg(results)


def test_only_a_file_with_the_marker_is_replaced(tmp_path):
    file, results = tmp_path / "new" / "matrix.svg", {"a": create_result([[0.5]], ["x"])}
    plot_streams({"b": create_result([[1.0]], ["y"])}, file)
    assert plot_streams(results, file).read_text(encoding="utf-8") == render_accuracy_svg(results)
    file.write_text("<svg/>")
    with pytest.raises(OutputError, match="was not drawn by peft_rce"):
        plot_streams(results, file)
    assert [path.read_text() for path in file.parent.iterdir()] == ["<svg/>"]
    with pytest.raises(ValueError, match="not the output of"):
        read_stream_results(file)


def test_the_page_of_100000_facts_shows_the_last_ones():
    html = render_page(create_report([], facts=[FactReport(f"id-{n}", 2, 3) for n in range(100_000)]))
    text = Page(html).text
    assert "100,000 facts with 300,000 keys" in text and "The library is empty" not in text
    assert text.count("id-") == MAX_SHOWN_FACTS and "id-99999" in text and len(html) < 200_000
