"""The public functions of crystallization."""

from collections.abc import Sequence

import torch
from torch import nn
from transformers import PreTrainedTokenizerBase

from ..evaluation.generation import use_evaluation_mode
from ..utils.location import Name
from ..utils.progress import Progress, add_stage_suffix, ignore_progress
from ..utils.transfer import use_cpu_default
from .export import Crystal
from .job import CrystallizationJob, Data
from .settings import CrystalSettings


class LossyError(ValueError):
    """The LoRA is further from the routed model than `max_kl` allows.

    Attributes:
        result: The rejected LoRA, which can still be saved.
    """

    def __init__(self, result: Crystal, advice: str) -> None:
        super().__init__(f"the LoRA is lossy: {'; '.join(result.report.losses)}; {advice}")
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
        replay: Rows on which the result must match the model with the `into` LoRA.
        into: A LoRA to add to: a directory, a Hub id or an earlier result. By default, the one beneath the concepts.
        concepts: Ids or names. By default, those that are long-lived and much used on `data`.
        generic: Text on which the model must not change. By default, the built-in text.
        allow_lossy: Return a result that is above `settings.max_kl`.
        settings: By default, `CrystalSettings()`.
        progress: Called during each stage.

    Returns:
        The LoRA and its report.

    Raises:
        LossyError: If the result is above `settings.max_kl`.
        ValueError: If `data` is routed to no concept that can be crystallized, or `into` is not a plain LoRA.
        KeyError: If `concepts` names an unknown concept.
    """
    with torch.inference_mode(False), use_cpu_default(), use_evaluation_mode(model):
        job = CrystallizationJob(model, data, tokenizer, replay, into, concepts, generic, settings, progress)
        result = job.create_crystal(None, progress)
    if result.report.lossy and not allow_lossy:
        has_several_tasks = len(result.report.by_concept) > 1 or into is not None
        remedy = "crystallize_each makes one LoRA per concept" if has_several_tasks else "try more rows or epochs"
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
    """Turn each concept into a stock LoRA of its own.

    Args:
        model, data, tokenizer, replay, into, concepts, generic, settings, progress: As for `crystallize`.

    Returns:
        The LoRAs by concept id. A lossy one raises no error, so check each `report.lossy`.

    Raises:
        ValueError: If `data` is routed to no concept that can be crystallized, or `into` is not a plain LoRA.
        KeyError: If `concepts` names an unknown concept.
    """
    with torch.inference_mode(False), use_cpu_default(), use_evaluation_mode(model):
        job = CrystallizationJob(model, data, tokenizer, replay, into, concepts, generic, settings, progress)
        return {id: job.create_crystal(id, add_stage_suffix(progress, id)) for id in list(job.selection.splits)}
