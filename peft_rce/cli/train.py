"""`peft-rce train` and `peft-rce check`."""

from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from ..data import IGNORE_INDEX, MAX_LENGTH, Example, encode_rows
from ..utils.json_types import JSONObject
from ..utils.run_directory import RunDirectory
from . import options
from .console import escape_line, is_first_process, print_json, show_progress, stderr, stdout

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


@dataclass(frozen=True)
class _SettingsOptions:
    """The fields of `TrainingSettings`, which `--help` cannot import without torch."""

    epochs: Annotated[
        float | None, Option(metavar="N", help="Passes over the data.  [default: 3, or enough for 40 steps]")
    ] = None
    batch_size: options.BatchSize = 8
    accumulation_steps: Annotated[int, Option(min=1, metavar="N", help="Batches in an optimizer step.")] = 1
    learning_rate: options.LearningRate = 1e-3
    max_length: options.MaxLength = MAX_LENGTH
    seed: options.Seed = 0
    gradient_checkpointing: Annotated[
        bool, Option("--gradient-checkpointing", help="Recompute activations, to save memory.")
    ] = False
    checkpoint_steps: Annotated[
        int | None, Option(min=1, metavar="N", help="Optimizer steps between checkpoints.  [default: one each minute]")
    ] = None
    cache_megabytes: Annotated[
        int, Option(min=0, metavar="N", help="Memory for caching frozen hidden states between epochs.")
    ] = 1024


def train_adapter(
    *,
    data: options.Data,
    out: options.Out,
    model: options.OptionalModel = None,
    start_from: Annotated[
        str | None, Option("--from", metavar="ADAPTER", help="Keep what this adapter knows, and learn more.")
    ] = None,
    name: Annotated[
        str | None, Option(metavar="NAME", help="Name the new concepts.  [default: the data file's stem]")
    ] = None,
    negatives: options.Negatives = None,
    settings: _SettingsOptions,
    method: Annotated[options.Method | None, Option(help="The tuner of a new adapter.  [default: rce]")] = None,
    overrides: options.Overrides = None,
    split: options.Split = "train",
    reader: options.TrainingDataOptions,
) -> None:
    """Train an adapter on a data file.

    If the run is killed, the same command resumes it.
    """
    if model is None and start_from is None:
        raise ValueError("give the base model with --model, or an adapter to train further with --from")
    # Validate the output directory and the data before importing torch, which takes seconds.
    RunDirectory(out)
    rows = reader.read_rows(data, split)
    if is_first_process():
        stderr.print(escape_line(f"{rows.name}: {len(rows)} rows of {rows.mapping}"))

    from .. import training

    config = options.create_config(method or "rce", overrides) if method or overrides else None
    with show_progress() as progress:
        result = training.train(
            model,
            rows,
            out,
            start_from=start_from,
            name=name,
            negatives=negatives,
            config=config,
            settings=training.TrainingSettings(**vars(settings)),
            progress=progress,
        )
    if is_first_process():
        if result.summary:
            stdout.print(result.summary)
        for concept_name in result.new_concepts:
            stdout.print(f"New concept: {concept_name}")
        if start_from is not None and result.new_concepts:
            _print_superseded(result.path, result.steps)
        stdout.print(f"Saved to {result.path} after {result.steps} steps, at a loss of {result.loss:.3f}.")


def _print_superseded(adapter: Path, step_count: int) -> None:
    """Print the keys, the facts and the concepts that were superseded in the last `step_count` steps of `adapter`."""
    from ..sharing.updates import AdapterUpdate

    library = AdapterUpdate.from_name(adapter).library
    for event in library.events:
        if event.kind in ("supersede", "prune") and event.step > library.steps - step_count:
            action = "Superseded by" if event.kind == "supersede" else "Removed"
            stdout.print(escape_line(f"{action} concept {event.concept}: {event.reason}"))


def check_data(
    *,
    model: options.Model,
    data: options.Data,
    show: Annotated[int, Option(min=0, metavar="N", help="Examples to print.")] = 2,
    max_length: options.MaxLength = MAX_LENGTH,
    as_json: options.Json = False,
    split: options.Split = "train",
    reader: options.TrainingDataOptions,
) -> None:
    """Show how a data file is converted to training examples.

    Prints the column mapping, the trained tokens and the dropped rows. It loads no weights.
    """
    rows = reader.read_rows(data, split)

    from ..loading import ModelSource

    source = ModelSource.from_model_or_adapter(model)
    tokenizer = source.load_tokenizer()
    examples = encode_rows(rows, tokenizer, max_length=source.clamp_length(max_length))
    template = "the model's chat template" if tokenizer.chat_template else "plain User/Assistant turns"
    notes = rows.dropped.lines() + examples.notes.lines()
    decoded_examples = [_decode_spans(example, tokenizer) for example in examples[:show]]
    report: JSONObject = {
        "shape": rows.mapping.shape.name,
        "columns": rows.mapping.parts,
        "unused_columns": rows.mapping.unused,
        "format": template if rows.chat else "text as it is, then the end-of-text token",
        "rows": len(rows) + rows.dropped.counts.total(),
        "examples": len(examples),
        "tokens": examples.token_count,
        "trained_tokens": examples.trained_token_count,
        "notes": notes,
        "shown": decoded_examples,
    }
    if as_json:
        print_json(report)
        return
    stdout.print(escape_line(f"Columns: {rows.mapping}"))
    stdout.print(f"Format: {report['format']}")
    stdout.print(f"Rows read: {report['rows']}; training examples: {len(examples)}")
    stdout.print(f"Tokens: {examples.token_count}, of which {examples.trained_token_count} are trained")
    for note in notes:
        stdout.print(escape_line(note))
    for number, spans in enumerate(decoded_examples, 1):
        stdout.print(f"\nExample {number}")
        for span in spans:
            stdout.print(f"  {span['kind']:<8} {span['text']!r}", style="green" if span["kind"] == "trained" else None)


def _decode_spans(example: Example, tokenizer: "PreTrainedTokenizerBase") -> list[dict[str, str]]:
    """Return the spans of context and of trained text, followed by any rejected completion."""
    pairs = zip(example["input_ids"], example["labels"], strict=True)
    spans = [
        ("context" if is_masked else "trained", [token for token, _ in span])
        for is_masked, span in groupby(pairs, key=lambda pair: pair[1] == IGNORE_INDEX)
    ]
    if "rejected_labels" in example:
        spans.append(("rejected", [label for label in example["rejected_labels"] if label != IGNORE_INDEX]))
    return [{"kind": kind, "text": tokenizer.decode(ids, clean_up_tokenization_spaces=False)} for kind, ids in spans]
