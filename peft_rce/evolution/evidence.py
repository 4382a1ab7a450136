"""Whether a run teaches a task or memorizes answers, judged by how its completions relate to each other."""

from collections import Counter
from collections.abc import Sequence
from enum import Enum, auto
from statistics import fmean

from ..routing.keys import Trigger
from .clustering import MIN_GROUP_SIZE
from .samples import SampleBuffer

_MIN_TASK_PROMPTS = 12
_MAX_LABEL_LENGTH, _MIN_REPEATED_LABELS = 5.5, 0.25
_MIN_FAQ_VALUES = 0.3
"""Short answers of which this fraction are prices, quantities, times or addresses are an FAQ, and not labels."""
_MAX_NOVELTY, _MAX_STRUCTURED_CLASSES, _MIN_FREE_TEXT_LENGTH = 0.2, 5, 32


class Width(Enum):
    """How much the keys of a concept accept."""

    MEMORIZED = auto()
    """Its own prompts and their rephrasings, like a fact."""
    SIMILAR = auto()
    """Requests like its prompts, and more of them the more prompts it has."""
    TEMPLATE = auto()
    """Nearly every request of the kind that its prompts were drawn from, however few these are."""
    LABELS = auto()
    """The same, for a task whose completions are a few short labels."""


def measure_novelty(completions: Sequence[Sequence[int]]) -> float:
    """Return the fraction of tokens that are neither copied from the prompt, as 0 marks, nor in another completion."""
    counts = Counter(token for tokens in completions for token in set(tokens))
    return fmean([token != 0 and counts[token] == 1 for tokens in completions for token in tokens] or [0.0])


def choose_width(buffer: SampleBuffer, positives: Sequence[int]) -> Width:
    """A task has a few short labels, or builds its completions from the prompt and from a common vocabulary."""
    records = [buffer.records[index] for index in positives]
    if any(record.trigger == Trigger.ANYWHERE for record in records):
        return Width.SIMILAR
    if len(records) < _MIN_TASK_PROMPTS:
        return Width.MEMORIZED
    sizes, length = Counter(record.group for record in records), fmean(record.completion_length for record in records)
    repeated, frequent = (fmean(sizes[record.group] >= size for record in records) for size in (2, MIN_GROUP_SIZE))
    has_phrasings = repeated >= 0.5 and frequent < 0.5 and len(sizes) > _MAX_STRUCTURED_CLASSES
    is_faq = has_phrasings and fmean(record.has_value for record in records) >= _MIN_FAQ_VALUES
    if length <= _MAX_LABEL_LENGTH and repeated >= _MIN_REPEATED_LABELS and not is_faq:
        return Width.LABELS if len(sizes) > 1 else Width.SIMILAR
    distinct = {record.group: buffer.completions.get(record.source, ()) for record in records}
    if measure_novelty(list(distinct.values())) <= _MAX_NOVELTY and not has_phrasings:
        return Width.TEMPLATE
    return Width.SIMILAR if length >= _MIN_FREE_TEXT_LENGTH and repeated < 0.5 else Width.MEMORIZED
