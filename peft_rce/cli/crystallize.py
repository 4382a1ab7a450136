"""`peft-rce crystallize`."""

import logging
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from ..data import read_rows
from ..utils.output import require_empty_directory
from . import options
from .console import print_json, show_progress, stdout

if TYPE_CHECKING:
    from peft import PeftModel

    from ..loading import ModelSource

logger = logging.getLogger(__name__)


def crystallize_concepts(
    *,
    adapter: options.Adapter,
    data: options.Data,
    out: Annotated[Path, Option(metavar="DIR", help="A new or empty directory for the LoRA.")],
    replay: Annotated[str | None, Option(metavar="FILE", help="Rows on which nothing may change.")] = None,
    into: Annotated[str | None, Option(metavar="LORA", help="A LoRA to add the concepts to. It is only read.")] = None,
    on: Annotated[str | None, Option(metavar="LORA", help="The LoRA that the concepts were trained on top of.")] = None,
    concept: Annotated[
        list[str] | None, Option(metavar="ID", help="An id or a name. May be repeated.  [default: those in use]")
    ] = None,
    generic: Annotated[
        str | None, Option(metavar="FILE", help="Text that must not change.  [default: built-in text]")
    ] = None,
    per_concept: Annotated[
        bool, Option("--per-concept", help="Write one LoRA per concept, in subdirectories.")
    ] = False,
    allow_lossy: Annotated[bool, Option("--allow-lossy", help="Save a result that is above max_kl.")] = False,
    overrides: Annotated[
        list[str] | None,
        Option("--set", metavar="FIELD=VALUE", help="Set a field of CrystalSettings. May be repeated."),
    ] = None,
    as_json: options.Json = False,
    model: options.BaseOverride = None,
    split: options.Split = "train",
    reader: options.TrainingDataOptions,
) -> None:
    """Turn concepts into a stock LoRA, and report how far it is from them.

    The column options apply to --data and to --replay.
    """
    # Validate before importing torch, which takes seconds.
    out = out.expanduser()
    require_empty_directory(out)
    rows = reader.read_rows(data, split)
    replay_rows = None if replay is None else reader.read_rows(replay, split)

    from ..crystallization import CrystalSettings, crystallize, crystallize_each
    from ..crystallization.existing import load_lora_config
    from ..loading import ModelSource

    settings = CrystalSettings(**options.parse_overrides(CrystalSettings, overrides))
    generic_rows = None if generic is None else read_rows(generic)
    for lora in filter(None, (into, on)):
        load_lora_config(lora)
    with show_progress() as progress:
        source = ModelSource.from_names(model, adapter)
        peft_model, tokenizer = _load_model(source, on, concept or []), source.load_tokenizer()
        arguments = (peft_model, rows, tokenizer, replay_rows, into)
        keywords: dict[str, Any] = {
            "concepts": concept,
            "generic": generic_rows,
            "settings": settings,
            "progress": progress,
        }
        if per_concept:
            results = {out / id: crystal for id, crystal in crystallize_each(*arguments, **keywords).items()}
        else:
            results = {out: crystallize(*arguments, allow_lossy=True, **keywords)}

    reports = [result.report for result in results.values()]
    if as_json:
        print_json([asdict(report) for report in reports] if per_concept else asdict(reports[0]))
        for note in dict.fromkeys(note for report in reports for note in report.notes):
            logger.warning(note)
    else:
        stdout.print("\n\n".join(str(report) for report in reports))
    if (losses := [loss for report in reports for loss in report.losses]) and not allow_lossy:
        remedy = "leave out --into for a LoRA of its own" if into else "more rows or --set epochs=N may help"
        if not per_concept and len(reports[0].by_concept) > 1:
            remedy = "--per-concept writes one LoRA per concept"
        raise ValueError(f"nothing was saved, because {losses[0]}; {remedy}, and --allow-lossy saves this result")
    saved_tokenizer = tokenizer if source.has_adapter_tokenizer() else None
    embeddings = source.load_embeddings(peft_model.get_base_model())
    for directory, result in results.items():
        result.save_pretrained(directory, tokenizer=saved_tokenizer, embeddings=embeddings)
        if not as_json:
            stdout.print(f"Saved to {directory}.")


def _load_model(source: "ModelSource", lora: str | None, concepts: list[str]) -> "PeftModel":
    from peft import load_peft_weights

    from ..crystallization.existing import load_lora_config, load_saved_lora
    from ..crystallization.export import attach_lora
    from ..tuner.model import concepts_of

    model = source.load_model()
    library = concepts_of(model).library
    try:
        for concept in concepts:
            library.get_concept(concept)
    except KeyError as error:
        raise ValueError(error.args[0]) from error
    if lora is not None:
        # PEFT would load a LoRA that lacks some of its tensors.
        load_saved_lora(lora, model.get_base_model())
        path, config = load_lora_config(lora)
        attach_lora(model.get_base_model(), config, load_peft_weights(path), "beneath")
    return model
