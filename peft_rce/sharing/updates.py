"""Changes to a saved adapter that need no base model. Each writes a new adapter, and only reads the original."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from ..concepts.library import Library
from ..loading import warn_without_encoder
from ..utils.location import Name
from ..utils.output import RECORD_NAME
from .card import CARD_NAME, Card
from .exchange import write_adapter
from .files import AdapterLocation, SavedAdapter, raise_as_adapter_error


@dataclass(frozen=True)
class AdapterUpdate:
    """A saved adapter with pending changes. The tokenizer and the user's part of the card come from `location`."""

    location: AdapterLocation
    saved: SavedAdapter
    is_chat: bool | None
    """Whether prompts belong in the chat template, or None if the original does not record it."""

    @classmethod
    def from_name(cls, adapter: Name) -> "AdapterUpdate":
        """Read the adapter in a directory or Hub repository, or raise `AdapterError`."""
        with raise_as_adapter_error(f"read {adapter}"):
            location = AdapterLocation.from_name(adapter)
            return cls(location, SavedAdapter.from_location(location), location.read_json(RECORD_NAME).get("chat"))

    @property
    def library(self) -> Library:
        return self.saved.library

    def replace_library(self, library: Library) -> "AdapterUpdate":
        """Return the update with `library`, and with a `max_concepts` that it does not exceed."""
        # Undoing a merge restores both parents, and a library above its capacity would not load.
        config = replace(self.saved.config, max_concepts=max(self.saved.config.max_concepts, len(library)))
        return replace(self, saved=replace(self.saved, config=config, library=library))

    def set_strictness(self, strictness: float) -> "AdapterUpdate":
        """Set `RCEConfig.strictness`. Raise `ValueError` if it is not from 0 to 1."""
        warn_without_encoder(self.library)
        return replace(self, saved=replace(self.saved, config=replace(self.saved.config, strictness=strictness)))

    def _get_concept_id(self, key: str) -> str:
        try:
            return self.library.get_concept(key).id
        except KeyError as error:
            raise ValueError(error.args[0]) from error

    def rename_concept(self, key: str, name: str) -> "AdapterUpdate":
        """Name the concept with the id or name `key`. Raise `ValueError` if `key` or `name` is invalid."""
        return self.replace_library(self.library.finalize_concepts().rename_concept(self._get_concept_id(key), name))

    def remove_concepts(self, keys: Iterable[str]) -> "AdapterUpdate":
        """Remove concepts by id or name, and restore what they replaced. Raise `ValueError` for an unknown key."""
        return self.replace_library(self.library.undo_concepts(set(map(self._get_concept_id, keys)), "by its user"))

    def undo_run(self) -> "AdapterUpdate":
        """Undo the latest training run. Raise `ValueError` if there is none that can be undone."""
        saved = replace(self.saved, shared_weights={**self.saved.shared_weights, **self.library.previous_weights})
        return replace(self, saved=saved).replace_library(self.library.undo_run())

    def remove_facts(self, fact_ids: Iterable[str]) -> "AdapterUpdate":
        """Erase the keys and the vectors of facts. Raise `ValueError` for an unknown id."""
        facts, fact_ids = self.library.facts, list(fact_ids)
        if unknown := [fact_id for fact_id in fact_ids if facts is None or fact_id not in facts.indices]:
            others = f" and {len(unknown) - 1} more" if len(unknown) > 1 else ""
            raise ValueError(f"unknown fact {unknown[0]!r}{others}; `peft-rce facts list` prints the ids")
        return self.replace_library(self.library.erase_facts(fact_ids))

    def save_adapter(self, out: Name) -> None:
        """Write the adapter to the new or empty directory `out`, or raise `OutputError`."""
        card = replace(Card.from_file(self.location.find_file(CARD_NAME)), training="")
        write_adapter(self.saved, out, tokenizer_source=self.location, is_chat=self.is_chat, card=card)
