"""`peft-rce facts`. Each command validates its arguments before it imports torch, which takes seconds."""

import json
import logging
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, BadParameter, Option

from ..data import Columns, Rows, read_prompts
from ..utils.output import require_empty_directory
from . import options
from .concepts import open_adapter, print_changes, save_update
from .console import escape_line, format_count, print_json, show_progress, stdout

if TYPE_CHECKING:
    from peft import PeftModel

    from ..inspection import FactReport
    from ..sharing.updates import AdapterUpdate

logger = logging.getLogger(__name__)


def add_facts(
    *,
    data: options.Data,
    out: options.Out,
    model: options.OptionalModel = None,
    start_from: Annotated[
        str | None, Option("--from", metavar="ADAPTER", help="The adapter to add to. It is only read.")
    ] = None,
    negatives: options.Negatives = None,
    encoder: Annotated[
        str | None, Option(metavar="NAME", help="The sentence encoder of a new adapter: a Hub id, a directory or none.")
    ] = None,
    as_json: options.Json = False,
    split: options.Split = "train",
    reader: options.DataOptions,
) -> None:
    """Add or correct single answers.

    Rows with the same id are phrasings of one fact, and an existing id gets the new answer.
    """
    if model is None and start_from is None:
        raise ValueError("give the base model with --model, or an adapter to add to with --from")
    if encoder is not None and start_from is not None:
        raise BadParameter("it cannot be combined with --from, whose adapter keeps its config", param_hint="--encoder")
    require_empty_directory(out.expanduser())
    rows = reader.read_rows(data, split)
    negative_prompts = None if negatives is None else read_prompts(negatives, Columns(chat=rows.chat))
    for note in rows.dropped.lines():
        logger.warning(note)

    from peft import get_peft_model

    from ..loading import ModelSource

    original = None if start_from is None else open_adapter(start_from, out)
    with show_progress() as progress:
        source = ModelSource.from_names(model, start_from)
        source.warn_on_chat_mismatch(is_chat=rows.chat)
        tokenizer, peft_model = source.load_tokenizer(), source.load_model()
        if original is None:
            overrides = [] if encoder is None else [f"encoder={json.dumps(encoder)}"]
            peft_model = get_peft_model(peft_model, options.create_config("rce", overrides)).eval()
        initial_count = len(peft_model.facts)
        # It logs the rows that were not learned and those that collide.
        added = peft_model.add_facts(rows, tokenizer, negatives=negative_prompts, progress=progress)
    if added.learned_count and not added.failed_corrections:
        _save_adapter(peft_model, original, out, is_chat=rows.chat)
    if as_json:
        print_json(
            {"ids": list(added)} | {name: getattr(added, name) for name in ("not_learned", "collisions", "superseded")}
        )
    if failed := added.failed_corrections:
        raise ValueError(
            f"no adapter was saved, because {format_count(len(failed), 'correction')} could not be learned, "
            f"such as that of fact {failed[0]!r}"
        )
    if not added.learned_count:
        raise ValueError(f"no adapter was saved, because no row of {rows.name} was learned")
    if not as_json:
        new_count, row_count = len(peft_model.facts) - initial_count, added.learned_count + len(added.not_learned)
        changes = [
            f"Added {format_count(new_count, 'fact')}, and corrected {len(added) - new_count}.",
            f"Learned {added.learned_count} of {format_count(row_count, 'row')}, "
            f"with {format_count(len(added.collisions), 'collision')}.",
            f"Replaced {format_count(len(added.superseded), 'earlier answer')}.",
        ]
        print_changes(peft_model.concepts.library, out, changes)


def _save_adapter(model: "PeftModel", original: "AdapterUpdate | None", out: Path, *, is_chat: bool) -> None:
    from ..sharing.exchange import write_chat_flag
    from ..sharing.staging import stage_files

    if original is None:
        with stage_files(out.expanduser(), overwrite=False) as directory:
            model.save_pretrained(str(directory))
            write_chat_flag(directory, is_chat)
        return
    # A few new rows must not change how `generate` formats the prompts of everything else.
    is_chat = is_chat if original.is_chat is None else original.is_chat
    replace(original, is_chat=is_chat).replace_library(model.concepts.library).save_adapter(out)


def remove_facts(
    *,
    adapter: options.Adapter,
    out: options.Out,
    more_ids: Annotated[list[str] | None, Argument(metavar="[ID]...", help="Further ids after --id.")] = None,
    ids: Annotated[list[str] | None, Option("--id", metavar="ID", help="A fact to erase. May be repeated.")] = None,
    data: Annotated[
        str | None, Option(metavar="FILE", help="Erase the fact of each row, by its id or else by its prompt.")
    ] = None,
    model: options.BaseOverride = None,
    split: options.Split = "train",
    reader: options.DataOptions,
) -> None:
    """Erase facts, with their keys and vectors.

    The base model is loaded only with --data.
    """
    if bool(ids) == (data is not None):
        raise BadParameter("give either --id or --data")
    if more_ids and not ids:
        raise BadParameter(f"{more_ids[0]!r} needs --id")
    rows = None if data is None else reader.read_rows(data, split)
    original = open_adapter(adapter, out)
    fact_ids = {*(ids or ()), *(more_ids or ())} if rows is None else _find_fact_ids(adapter, model, rows)
    save_update(original.remove_facts(sorted(fact_ids)), out, [f"Erased {format_count(len(fact_ids), 'fact')}."])


def _find_fact_ids(adapter: str, model: str | None, rows: Rows) -> set[str]:
    from ..loading import ModelSource
    from ..tuner.model import facts_of

    with show_progress():
        source = ModelSource.from_names(model, adapter)
        facts, tokenizer = facts_of(source.load_model()), source.load_tokenizer()
    try:
        return set(facts.find_ids(rows, tokenizer))
    except KeyError as error:
        raise ValueError(error.args[0]) from error


def list_facts(adapter: options.Adapter, as_json: options.Json = False) -> None:
    """List the ids of an adapter's facts, without the base model."""
    from ..inspection.report import describe_facts
    from ..sharing.updates import AdapterUpdate

    facts = describe_facts(AdapterUpdate.from_name(adapter).library)
    if as_json:
        print_json([asdict(fact) for fact in facts])
        return
    stdout.print(f"{format_count(len(facts), 'fact')}.")
    if facts:
        print_facts(facts)


def print_facts(facts: Sequence["FactReport"]) -> None:
    """Print one line for each fact. Laying out a table would take minutes for 100,000 rows."""
    lines = (f"{fact.phrasings:9}  {fact.keys:4}  {escape_line(fact.id)}" for fact in facts)
    print("phrasings  keys  fact", *lines, sep="\n")


COMMANDS: options.Commands = {"add": add_facts, "remove": remove_facts, "list": list_facts}
