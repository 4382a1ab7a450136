"""`model.concepts`: the library of one adapter, to read and to change."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from ..concepts.concept import Concept
from ..concepts.library import Event, Library
from ..concepts.serialization import AdapterError
from ..data import Source, read_prompts
from ..evolution.invariance import Invariance, Transformation
from ..evolution.negative_prompts import compute_negative_prompts
from ..modeling.runner import DecoderRunner
from ..sharing import exchange
from ..sharing.files import LIBRARY_MARKER, AdapterLocation, SavedAdapter, raise_as_adapter_error
from .adapter import Adapter
from .trace import Trace


class Concepts:
    """The concepts of one adapter, as a collection that is indexed by id or name.

    Get it from `model.concepts` or `concepts_of`. A change to the library ends the training of the candidate.
    """

    def __init__(self, adapter: Adapter, runner: DecoderRunner) -> None:
        self.adapter, self.runner = adapter, runner

    @property
    def library(self) -> Library:
        """The current library, which is immutable."""
        return self.adapter.engine.library

    def __len__(self) -> int:
        return len(self.library)

    def __iter__(self) -> Iterator[Concept]:
        return iter(self.library.concepts)

    def __getitem__(self, key: str) -> Concept:
        return self.library.get_concept(key)

    def __contains__(self, key: object) -> bool:
        return key is not None and any(key in (concept, concept.id, concept.name) for concept in self)

    def __repr__(self) -> str:
        return f"Concepts({', '.join(concept.name or concept.id for concept in self)})"

    @property
    def events(self) -> tuple[Event, ...]:
        """The history of the library, oldest first."""
        return self.library.events

    @property
    def strictness(self) -> float:
        """`RCEConfig.strictness`. A new value applies to the next request, and is saved with the adapter."""
        return self.adapter.config.strictness

    @strictness.setter
    def strictness(self, strictness: float) -> None:
        replace(self.adapter.config, strictness=strictness)  # This validates the value.
        self.adapter.config.strictness = strictness

    def summary(self) -> str:
        """Return one sentence: the size of the library, and what the latest training added or why it added nothing."""
        size = f"the library holds {len(self)} concept{'' if len(self) == 1 else 's'}"
        if reason := self.adapter.engine.get_rejection_reason():
            return f"{size}; the latest training added nothing, because {reason}"
        admitted = [event for event in self.events if event.kind == "admit" and event.concept in self]
        return f"{size}; the latest is {admitted[-1].concept}: {admitted[-1].reason}" if admitted else size

    def use_tokenizer(self, tokenizer: PreTrainedTokenizerBase) -> None:
        """Set the tokenizer, if it is not the one published with the model. Call it before training.

        Args:
            tokenizer: It encodes the built-in negative examples, and its chat template gives the turn delimiters.

        Raises:
            ValueError: If its vocabulary is empty or larger than the model's.
        """
        self.runner.tokenizer = tokenizer

    def use_negatives(self, prompts: Source | Sequence[str] | None) -> None:
        """Set prompts that concepts must not accept if they are trained after this call.

        They are saved as vectors with those concepts, and later updates do not accept them either.

        Args:
            prompts: Anything that `peft_rce.data.read_prompts` reads, or None to clear them. A string applies both
                as a plain prompt and as a user's message.

        Raises:
            ValueError: If the model has no tokenizer or a learned gate.
        """
        engine, tokenizer = self.adapter.engine, self.runner.tokenizer
        if prompts is None:
            return engine.set_negatives(None)
        if engine.config.gate == "learned":
            raise ValueError("negative `prompts` need gate='discriminant', but the config has gate='learned'")
        if tokenizer is None:
            raise ValueError("negative `prompts` need the model's tokenizer; pass it to `concepts.use_tokenizer`")
        variants = read_prompts(prompts)
        engine.prepare_training(self.runner)
        return engine.set_negatives(compute_negative_prompts(self.runner, engine.admitted, variants))

    def require_invariance(self, transformations: Sequence[Transformation]) -> None:
        """Admit only candidates that also reduce the loss of transformed examples.

        Args:
            transformations: Functions that transform an example. An empty sequence removes the requirement.

        Raises:
            ValueError: If the model has no tokenizer.
            TypeError: If a transformation is not callable.
        """
        tokenizer = self.runner.tokenizer
        if transformations and tokenizer is None:
            raise ValueError("`transformations` need the model's tokenizer; pass it to `concepts.use_tokenizer`")
        if not all(map(callable, transformations)):
            raise TypeError(f"`transformations` must be functions, but got {transformations!r}")
        self.adapter.engine.invariance = Invariance(list(transformations), tokenizer) if transformations else None

    def add(
        self,
        path_or_repo: str | os.PathLike[str],
        *,
        revision: str | None = None,
        subfolder: str | None = None,
        token: str | bool | None = None,
    ) -> list[Concept]:
        """Join the concepts and the facts of a saved adapter, without data or training.

        Args:
            path_or_repo: A directory or a Hub id.
            revision: A branch, tag or commit of the repository.
            subfolder: The adapter's directory inside it.
            token: The Hub token, for a private repository.

        Returns:
            The concepts that are new to this library.

        Raises:
            AdapterError: If the adapter cannot be read, is incompatible or exceeds `max_concepts`. The library is
                then unchanged.
        """
        adapter, before = self.adapter, self.library
        with raise_as_adapter_error(f"add {path_or_repo}"):
            location = AdapterLocation.from_name(path_or_repo, revision=revision, subfolder=subfolder, token=token)
            library, events = exchange.add_adapter(before, adapter.fingerprint, adapter.config, location)
        if library is not before:
            adapter.engine.finish_candidate()
            adapter.engine.set_library(library, events)
        return [concept for concept in self if concept.id not in before.ids]

    def export(self, path: str | os.PathLike[str], keys: str | Iterable[str | Concept]) -> Path:
        """Save some concepts as an adapter of their own. The library is unchanged.

        Args:
            path: A new or empty directory.
            keys: Concepts, or their ids or names.

        Returns:
            The directory.

        Raises:
            KeyError: If a concept is unknown.
            ValueError: If `keys` is empty or `path` is not empty.
            AdapterError: If the concepts depend on a learned gate or on other trained weights.
        """
        selected = [keys] if isinstance(keys, str | Concept) else keys
        if not (ids := {self[key.id if isinstance(key, Concept) else key].id for key in selected}):
            raise ValueError(f"`keys` must name at least one concept, but got {keys!r}")
        config, model = copy(self.adapter.config), self.runner.decoder.model
        if config.modules_to_save or config.trainable_token_indices:
            raise AdapterError(
                "these concepts depend on `modules_to_save` or `trainable_token_indices`; use `save_pretrained`"
            )
        config.base_model_name_or_path = config.base_model_name_or_path or model.name_or_path or None
        module_name = next(name for name, module in model.named_modules() if module is self.adapter)
        prefix = f"base_model.model.{module_name.partition(LIBRARY_MARKER)[0]}{LIBRARY_MARKER}"
        return exchange.export_concepts(SavedAdapter(config, *self.adapter.get_saved_library(), prefix), ids, path)

    def remove(self, key: str) -> None:
        """Remove a concept. The keys that it superseded, and the concepts that it replaced, apply again.

        Args:
            key: Its id or name.

        Raises:
            KeyError: If the concept is unknown.
        """
        concept_id = self[key].id
        self.adapter.engine.finish_candidate()
        self.adapter.engine.set_library(self.library.undo_concepts([concept_id], "by its user"))

    def rollback(self) -> None:
        """Undo the latest training run, which restores the earlier logits exactly.

        Facts are not affected, and neither is anything else if that run added nothing. Calling it again undoes the
        run before.

        Raises:
            ValueError: If no run can be undone.
        """
        engine, shared = self.adapter.engine, self.library.previous_weights
        library = self.library.undo_run()
        engine.finish_run()
        engine.set_library(library)
        engine.parameters.assign_weights(shared)

    def rename(self, key: str, name: str | None) -> None:
        """Set the name of a concept.

        Args:
            key: Its id or name.
            name: 1 to 200 printable characters, or None for no name.

        Raises:
            KeyError: If the concept is unknown.
            ValueError: If `name` is invalid or already in use.
        """
        # Validate the arguments before the candidate is finished.
        self.library.rename_concept(key, name)
        self.adapter.engine.finish_candidate()
        self.adapter.engine.set_library(self.library.rename_concept(key, name))

    @contextmanager
    def trace(self) -> Iterator[Trace]:
        """Record the gates of every forward pass inside the block.

        Yields:
            A `Trace`, which remains readable after the block.
        """
        trace = Trace(self.library.ids)
        self.adapter.traces = [*self.adapter.traces, trace]
        try:
            yield trace
        finally:
            self.adapter.traces = [other for other in self.adapter.traces if other is not trace]

    @contextmanager
    def scale(self, strengths: Mapping[str, float]) -> Iterator[None]:
        """Multiply the edits of some concepts inside the block. Routing stays the same.

        Args:
            strengths: A factor by concept id or name. 0 ablates a concept, and -1 reverses it.

        Raises:
            KeyError: If a concept is unknown.
            ValueError: If a factor is not finite.
        """
        if not all(math.isfinite(strength) for strength in strengths.values()):
            raise ValueError(f"`strengths` must be finite numbers, but got {dict(strengths)}")
        previous = self.adapter.scalings
        self.adapter.scalings = previous | {self[key].id: float(strength) for key, strength in strengths.items()}
        try:
            yield
        finally:
            self.adapter.scalings = previous
