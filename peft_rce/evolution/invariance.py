"""Invariance augmentation (8.2): a concept must still help when its examples change in irrelevant ways."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from .prompts import encode_text

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Transformation = Callable[[str, str, random.Random], tuple[str, str]]
"""Maps a prompt and its completion to another such pair. It draws all its randomness from the third argument."""


@dataclass(frozen=True)
class Invariance:
    transformations: Sequence[Transformation]
    tokenizer: "PreTrainedTokenizerBase"

    def transform_example(self, input_ids: list[int], start: int, rng: random.Random) -> tuple[list[int], int]:
        """Return a transformed copy of a sequence, and the offset that, like `start`, predicts its completion."""
        prompt, text = (self.tokenizer.decode(ids) for ids in (input_ids[: start + 1], input_ids))
        # Some tokenizers drop a leading space when a part is decoded alone.
        pair = rng.choice(self.transformations)(prompt, text[len(prompt) :], rng)
        if not (isinstance(pair, tuple) and len(pair) == 2 and all(isinstance(part, str) and part for part in pair)):
            raise ValueError(f"a transformation must return a prompt and a completion, not {pair!r}")
        prompt_ids, new_ids = (encode_text(part, self.tokenizer) for part in (pair[0], "".join(pair)))
        differences = (index for index, (a, b) in enumerate(zip(prompt_ids, new_ids, strict=False)) if a != b)
        return new_ids, max(next(differences, len(prompt_ids)) - 1, 1)
