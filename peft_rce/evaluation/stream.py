"""A stream: tasks learned one after another, with no task label and no rows of earlier tasks."""

import logging
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from peft import PeftConfig, PeftModel
from transformers import PreTrainedTokenizerBase

from ..data import Columns, DataError, Rows, read_rows
from ..loading import ModelSource
from ..training import TrainingSettings, train
from ..training.naming import sanitize_name
from ..training.run import is_rce_run
from ..utils.json_types import JSONObject
from ..utils.location import Name
from ..utils.progress import Progress, add_stage_suffix, ignore_progress
from .drift import DRIFT_TOKENS, measure_drift, read_drift_text
from .exact_match import exact_match

logger = logging.getLogger(__name__)

ONE_EPOCH = TrainingSettings(epochs=1)


@dataclass(frozen=True)
class StreamTask:
    """The name and the two splits of one task of a stream."""

    name: str
    train: Rows
    test: Rows


@dataclass(frozen=True)
class StreamResult:
    """The result of `run_stream`."""

    tasks: list[str]
    matrix: list[list[float | None]]
    """`matrix[i][j]` is the exact match on task j after training on task i, and None where it was not scored."""
    drift: float | None
    """The drift after the last task, in nats."""
    summaries: list[str | None]
    """What the library learned from each task."""

    @property
    def final_mean(self) -> float:
        """The mean accuracy after the last task."""
        return fmean(score for score in self.matrix[-1] if score is not None)

    @property
    def forgetting(self) -> float:
        """The mean accuracy drop of the earlier tasks from just after their own training."""
        pairs = [(row[index], self.matrix[-1][index]) for index, row in enumerate(self.matrix[:-1])]
        return fmean(
            [initial - final for initial, final in pairs if initial is not None and final is not None] or [0.0]
        )

    def to_dict(self) -> JSONObject:
        """Return the fields and both metrics, as `peft-rce stream --json` prints them."""
        return vars(self) | {"final_mean": self.final_mean, "forgetting": self.forgetting}


def read_stream(
    directory: Name, order: Sequence[str] | None = None, columns: Columns | None = None
) -> list[StreamTask]:
    """Read the tasks of a stream.

    Args:
        directory: A directory with one subdirectory per task, each with a `train` and a `test` file.
        order: The names of the tasks to read, in order. The default is all, sorted by name.
        columns: The column mapping of every file.

    Returns:
        The tasks, whose files have all been validated.

    Raises:
        DataError: If a task or a file is missing or malformed.
    """
    directory = Path(directory).expanduser()
    if not directory.is_dir():
        raise DataError(f"no such directory: {directory}")
    names = sorted(path.name for path in directory.iterdir() if path.is_dir() and not path.name.startswith((".", "__")))
    if not names:
        raise DataError(f"{directory} has no tasks; each is a subdirectory with train.jsonl and test.jsonl")
    if unknown := [name for name in order or () if name not in names]:
        raise DataError(f"{directory} has no task {unknown[0]!r}; it has {', '.join(names)}")
    return [
        StreamTask(name, *(_read_split(directory / name, split, columns) for split in ("train", "test")))
        for name in order or names
    ]


def _read_split(task: Path, split: str, columns: Columns | None) -> Rows:
    files = sorted(task.glob(f"{split}.*"))
    if len(files) != 1:
        raise DataError(f"{task} must contain one {split} file, such as {split}.jsonl, but contains {len(files)}")
    return read_rows(files[0], columns)


def run_stream(
    model: Name,
    tasks: Sequence[StreamTask],
    *,
    config: PeftConfig | None = None,
    settings: TrainingSettings = ONE_EPOCH,
    full_matrix: bool = True,
    limit: int | None = None,
    drift_text: Name | None = None,
    drift_tokens: int = DRIFT_TOKENS,
    out: Name | None = None,
    progress: Progress = ignore_progress,
) -> StreamResult:
    """Train one adapter on each task in sequence, and score it on the tasks so far.

    Every task gets a new optimizer and schedule. Training and scoring both start from the saved adapter.

    Args:
        model: The base model, as a directory or a Hub id.
        tasks: The tasks, in training order.
        config: Any PEFT config, such as a `LoraConfig` for a baseline. The default is `RCEConfig`.
        settings: The training settings of each task.
        full_matrix: Whether to score all earlier tasks after each task. Otherwise only the diagonal and the last row
            are scored, which suffice for the final mean and the forgetting.
        limit: The number of test rows to score for each task.
        drift_text: A text file on which to measure drift after the last task.
        drift_tokens: The approximate number of tokens of `drift_text` to score.
        out: The directory in which the adapter is saved after each task, under the task's name. A repeated call
            trains only the missing adapters.
        progress: Called during training and scoring.

    Returns:
        The accuracy matrix and the drift.

    Raises:
        ValueError: If `tasks` is empty or repeats a name.
        OutputError: If `out` contains adapters that were trained from other inputs.
    """
    names = [task.name for task in tasks]
    if not names or len(set(names)) < len(names):
        raise ValueError(f"`tasks` must be one or more tasks with different names, but got {names}")
    if drift_text is not None:
        read_drift_text(drift_text)
    has_concepts = is_rce_run(ModelSource.from_names(model), config)
    matrix: list[list[float | None]] = []
    summaries, adapter, drift = [], None, None
    with tempfile.TemporaryDirectory() as temporary_directory:
        for number, task in enumerate(tasks):
            result = train(
                model,
                task.train,
                Path(out or temporary_directory, task.name),
                start_from=adapter,
                name=sanitize_name(task.name) if has_concepts else None,
                config=None if adapter else config,
                settings=settings,
                # A task that adds no concept is a measurement too, and its summary states the reason.
                require_new_concept=False,
                progress=add_stage_suffix(progress, task.name),
            )
            adapter, is_last = result.path, task is tasks[-1]
            summaries.append(result.summary)
            if result.summary:
                logger.info("%s: %s", task.name, result.summary)
            source = ModelSource.from_names(model, adapter)
            peft_model, tokenizer = source.load_model(), source.load_tokenizer()
            matrix.append([None] * len(tasks))
            for index in range(0 if full_matrix or is_last else number, number + 1):
                matrix[-1][index] = _compute_accuracy(peft_model, tokenizer, tasks[index], limit, progress)
            if is_last and drift_text is not None:
                drift = measure_drift(peft_model, tokenizer, drift_text, tokens=drift_tokens, progress=progress).nats
            # The next task loads the base again, and two copies may not fit in memory.
            del peft_model
    return StreamResult(names, matrix, drift, summaries)


def _compute_accuracy(
    model: PeftModel, tokenizer: PreTrainedTokenizerBase, task: StreamTask, limit: int | None, progress: Progress
) -> float:
    scores = exact_match(
        model, tokenizer, task.test, limit=limit, predictions=False, progress=add_stage_suffix(progress, task.name)
    )
    for note in scores.notes:
        logger.warning(note)
    logger.info("%s: %.1f%% of %d rows correct", task.name, 100 * scores.accuracy, scores.count)
    return scores.accuracy
