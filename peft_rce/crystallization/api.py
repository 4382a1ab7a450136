"""What users call."""

from collections.abc import Sequence

import torch
from torch import nn
from transformers import PreTrainedTokenizerBase

from ..evaluation.inference import use_evaluation_mode
from ..utils.location import Name
from ..utils.progress import Progress, add_stage_suffix, ignore_progress
from .export import Crystal
from .job import Data, Job
from .settings import CrystalSettings


class LossyError(ValueError):
    """The LoRA is further from the routed model than `max_kl` allows. `result` holds it, so no work is lost."""

    def __init__(self, result: Crystal, advice: str) -> None:
        super().__init__(f"one LoRA does not hold this: {'; '.join(result.report.losses)}; {advice}")
        self.result = result


def crystallize(
    model: nn.Module,
    data: Data,
    tokenizer: PreTrainedTokenizerBase,
    replay: Data | None = None,
    into: Name | Crystal | None = None,
    *,
    concepts: Sequence[str] | None = None,
    generic: Data | None = None,
    allow_lossy: bool = False,
    settings: CrystalSettings | None = None,
    progress: Progress = ignore_progress,
) -> Crystal:
    """Turn concepts into one stock LoRA. The model is unchanged, and its facts are left out.

    Args:
        model: A model with an active RCE adapter, and perhaps a LoRA beneath it.
        data: Rows of the concepts' tasks, as anything that `read_rows` takes.
        tokenizer: The model's tokenizer.
        replay: Rows on which the model must stay as it is under `into`.
        into: A LoRA to add to: a directory, a Hub id or an earlier result. By default, the one beneath the concepts.
        concepts: Ids or names. By default, those that are long-lived and much used on `data`.
        generic: Text to leave alone, in place of the built-in text.
        allow_lossy: Return a result that is above `settings.max_kl`.

    Raises:
        LossyError: When the result is above `settings.max_kl` on held-out rows.
    """
    with torch.inference_mode(False), use_evaluation_mode(model):
        job = Job(model, data, tokenizer, replay, into, concepts, generic, settings, progress)
        result = job.create_crystal(job.choice.concepts, progress)
    if result.report.lossy and not allow_lossy:
        several = len(result.report.by_concept) > 1 or into is not None
        remedy = "crystallize_each makes one LoRA per concept" if several else "more rows or epochs may help"
        raise LossyError(result, f"{remedy}, and allow_lossy=True accepts this one")
    return result


def crystallize_each(
    model: nn.Module,
    data: Data,
    tokenizer: PreTrainedTokenizerBase,
    replay: Data | None = None,
    into: Name | Crystal | None = None,
    *,
    concepts: Sequence[str] | None = None,
    generic: Data | None = None,
    settings: CrystalSettings | None = None,
    progress: Progress = ignore_progress,
) -> dict[str, Crystal]:
    """One LoRA for each concept, by id, with the arguments of `crystallize`. Read `report.lossy` on each."""
    with torch.inference_mode(False), use_evaluation_mode(model):
        job = Job(model, data, tokenizer, replay, into, concepts, generic, settings, progress)
        assisting = [concept for concept in job.choice.concepts if concept.id not in job.choice.rows]
        return {
            id: job.create_crystal([job.concepts[id], *assisting], add_stage_suffix(progress, id))
            for id in job.choice.rows
        }
