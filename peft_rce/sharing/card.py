"""The model card. Generated text is between markers and is rewritten; all other text is preserved."""

import json
import logging
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from importlib.metadata import distributions, version
from pathlib import Path
from typing import Any

from huggingface_hub import CardData, RepoCard

from ..concepts.library import Library
from ..routing.space import EncoderSpec

logger = logging.getLogger(__name__)

CARD_NAME = "README.md"
_BASE_TAG = "base_model:adapter:"
_REPO_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_CACHE_PATH = re.compile(r"models--([\w.-]+?)--([\w.-]+)[/\\]snapshots[/\\][^/\\]+[/\\]?$", re.ASCII)
_PLAIN_TEXT = re.compile(r"[\w .,:/()+-]+")


@dataclass(frozen=True)
class Card:
    """A model card: its YAML `data`, the generated `concepts` section, the user's `text`, and a trainer's section."""

    data: dict[str, Any] = field(default_factory=dict)
    concepts: str = ""
    text: str = ""
    training: str = ""

    @classmethod
    def from_file(cls, path: Path | None) -> "Card":
        """Return an empty card if there is no file. A malformed card is preserved as text and raises no error."""
        if path is None or not path.is_file():
            return cls()
        text, data = path.read_text(encoding="utf-8-sig", errors="surrogateescape"), {}
        if text.lstrip().startswith("---"):
            try:
                parsed = RepoCard(text)
                text, data = parsed.text, parsed.data.to_dict()
            except Exception as error:
                logger.warning("the metadata of %s cannot be read, and is kept as text: %s", path, error)
        concepts, text = _split_section("concepts", text)
        training, text = _split_section("training", text)
        return cls(data, concepts, text.strip("\n"), training)

    def write_file(self, path: Path) -> None:
        parts = (_add_markers("concepts", self.concepts), self.text, _add_markers("training", self.training))
        content = f"---\n{CardData(**self.data).to_yaml()}\n---\n\n" + "\n\n".join(filter(None, parts)) + "\n"
        path.write_text(content, encoding="utf-8", errors="surrogateescape")

    @property
    def tags(self) -> list[str]:
        tags = self.data.get("tags") or []
        return [str(tag) for tag in (tags if isinstance(tags, list) else [tags])]

    def add_tags(self, tags: Iterable[str]) -> "Card":
        return replace(self, data=self.data | {"tags": sorted({*self.tags, *tags})})

    def merge_earlier(self, earlier: "Card") -> "Card":
        """Return this card, completed with the fields that only `earlier` has."""
        data, training = earlier.data | self.data, self.training or earlier.training
        return Card(data, self.concepts, self.text or earlier.text, training).add_tags([*earlier.tags, *self.tags])

    def add_metadata(self, base: str | None) -> "Card":
        """Return the card with PEFT's metadata. A local path is omitted as `base_model`, since the Hub rejects it."""
        data = {"pipeline_tag": "text-generation"} | self.data | {"library_name": "peft"}
        base_model = get_hub_id(base) or data.get("base_model")
        data["base_model"] = get_hub_id(base_model) if isinstance(base_model, str) else base_model
        tags = {"transformers", *(tag for tag in self.tags if not tag.startswith(_BASE_TAG))}
        tags |= {_BASE_TAG + data["base_model"]} if isinstance(data["base_model"], str) else set()
        return replace(self, data={key: v for key, v in data.items() if v is not None} | {"tags": sorted(tags)})

    def describe_libraries(
        self, libraries: Mapping[str, Library], base: str | None, repo_id: str | None = None
    ) -> "Card":
        """Return the card that describes `libraries`, the adapters of one directory or repository by subfolder."""
        card = self.add_metadata(base).add_tags(["rce", "peft_rce"])
        base_model = card.data.get("base_model")
        description = _format_description(libraries, base_model if isinstance(base_model, str) else None, repo_id)
        return replace(card, concepts=description)


def get_hub_id(name: str | None) -> str | None:
    """Return the repository id of the model `name`, or None for a local directory."""
    if cached := _CACHE_PATH.search(name or ""):
        return "/".join(cached.groups())
    return name if name and _REPO_ID.fullmatch(name) and not Path(name).exists() else None


def _get_markers(part: str) -> tuple[str, str]:
    return f"<!-- peft_rce {part}: rewritten at every save -->", f"<!-- end of peft_rce {part} -->"


def _add_markers(part: str, text: str) -> str:
    return text and "\n\n".join((_get_markers(part)[0], text, _get_markers(part)[1]))


def _split_section(part: str, text: str) -> tuple[str, str]:
    """Return the text between the markers of `part`, and the remaining text. An unpaired marker is ignored."""
    begin, end = map(re.escape, _get_markers(part))
    match = re.search(rf"^{begin}\n((?:(?!{begin}).)*?)^{end}$\n*", text, re.MULTILINE | re.DOTALL)
    return (match[1].strip("\n"), text[: match.start()] + text[match.end() :]) if match else ("", text)


def _format_description(libraries: Mapping[str, Library], base: str | None, repo_id: str | None) -> str:
    first = min(libraries)
    arguments = json.dumps(repo_id or "path/to/this/adapter") + (f", subfolder={json.dumps(first)}" if first else "")
    lines = [
        "```python",
        "import peft_rce  # without this import, PEFT stops with KeyError: 'RCE'",
        "from peft import PeftModel",
        "from transformers import AutoModelForCausalLM",
        "",
        f"base = AutoModelForCausalLM.from_pretrained({json.dumps(base or 'path/to/the/base/model')})",
        f"model = PeftModel.from_pretrained(base, {arguments})",
        "```",
        "",
        "This adapter is a library of gated, low-rank concepts, grown by Recursive Concept Evolution.",
    ]
    if all(library.layout.gate_width is None for library in libraries.values()):
        lines.append("`model.concepts.add` joins it to another library for the same base model, with no training.")
    for subfolder, library in sorted(libraries.items()):
        heading = f"## Concepts in {_escape_text(subfolder)}" if subfolder else "## Concepts"
        lines += ["", heading, "", *_format_library(library)]
    own_version = next((found.version for found in distributions(name="peft_rce")), "from source")
    return "\n".join([*lines, "", f"Saved with peft_rce {own_version} and PEFT {version('peft')}."])


def _format_library(library: Library) -> list[str]:
    lines = []
    if library.facts is not None:
        # The ids of facts are chosen by users, and can describe their content.
        lines += [f"The library contains {len(library.facts)} fact{'' if len(library.facts) == 1 else 's'}.", ""]
    if library.space is not None and (encoder := library.space.encoder) and (lines or len(library)):
        lines += [_format_encoder(encoder), ""]
    if not len(library):
        return lines[:-1] or ["The library is empty."]
    ranks = " or ".join(map(str, sorted({concept.edit.rank for concept in library.concepts})))
    lines += [f"Rank {ranks}, at the input of decoder layers {', '.join(map(str, library.layout.target_layers))}.", ""]
    lines += [
        "| Id | Name | Rows | Steps | Nats saved | Parents | Classifier | Edits its prompt |",
        "|---|---|--:|--:|--:|---|---|---|",
    ]
    for concept in library.concepts:
        id = _escape_text(concept.id) + (" (provisional)" if concept.provisional else "")
        name, parents = _escape_text(concept.name or ""), ", ".join(map(_escape_text, concept.parents))
        classifier = f"{concept.label_count} labels" if concept.label_count else "none"
        cells = id, name, concept.rows, concept.steps, f"{concept.gain:.1f}", parents, classifier
        lines.append(f"| {' | '.join(map(str, cells))} | {'yes' if concept.edits_prompt else 'no'} |")
    return lines


def _format_encoder(encoder: EncoderSpec) -> str:
    if (hub_id := get_hub_id(encoder.name)) is None:
        return "It needs a sentence encoder from a local directory. Set `PEFT_RCE_ENCODER` to a copy of that directory."
    revision = f" at revision {_escape_text(encoder.revision)}" if encoder.revision else ""
    return f"It needs the sentence encoder {_escape_text(hub_id)}{revision}."


def _escape_text(text: str) -> str:
    """Escape `text` for Markdown and HTML. A code span is not enough for `|` and backticks, which end it."""
    if _PLAIN_TEXT.fullmatch(text):
        return f"`{text}`"
    return "".join(char if char.isalnum() or char == " " else f"&#{ord(char)};" for char in text if char.isprintable())
