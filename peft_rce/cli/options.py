"""Options that several commands share."""

import json
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass
from functools import wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, BadParameter, Option

from ..data import Columns, Rows, read_rows

if TYPE_CHECKING:
    from peft import PeftConfig

Commands = dict[str, Callable[..., None]]
Method = Literal["rce", "paper", "lora"]

_LORA_DEFAULTS = {"r": 8, "lora_alpha": 16, "target_modules": "all-linear"}


def validate_fraction(value: float | None) -> float | None:
    """Return `value`, or raise a usage error if it is outside the range from 0 to 1."""
    if value is not None and not 0 <= value <= 1:
        raise BadParameter(f"it must be a fraction from 0 to 1, but got {value}")
    return value


Target = Annotated[str, Argument(metavar="ADAPTER", help="An adapter or a base model: a directory or a Hub id.")]
Adapter = Annotated[str, Argument(metavar="ADAPTER", help="An RCE adapter: a directory or a Hub id.")]
Out = Annotated[Path, Option(metavar="DIR", help="A new or empty directory for the new adapter.")]
Model = Annotated[str, Option(metavar="ID", help="The base model: a directory or a Hub id.")]
OptionalModel = Annotated[
    str | None, Option(metavar="ID", help="The base model: a directory or a Hub id. Optional with --from.")
]
Negatives = Annotated[str | None, Option(metavar="FILE", help="Prompts that must keep their current completion.")]
BaseOverride = Annotated[
    str | None, Option(metavar="ID", help="The base model, instead of the one that the adapter names.")
]
Strictness = Annotated[
    float | None,
    Option(
        metavar="FRACTION",
        callback=validate_fraction,
        help="A higher value rejects more near misses and more rephrasings.  [default: the adapter's]",
    ),
]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Limit = Annotated[int | None, Option(min=1, metavar="N", help="Score only the first N rows.")]
DriftText = Annotated[
    Path | None, Option(metavar="FILE", help="Also measure the increase in loss on this unrelated text.")
]

BatchSize = Annotated[int, Option(min=1, metavar="N", help="Rows in a batch.")]
LearningRate = Annotated[float, Option(metavar="RATE", help="The peak of the cosine schedule.")]
MaxLength = Annotated[int, Option(min=2, metavar="N", help="The maximum number of tokens in an example.")]
Seed = Annotated[int, Option(metavar="N", help="Seeds the adapter and the order of the rows.")]
Overrides = Annotated[
    list[str] | None, Option("--set", metavar="FIELD=VALUE", help="Set a field of the config. May be repeated.")
]

Data = Annotated[
    str, Option(metavar="FILE", help="A JSON, JSONL, CSV, TSV, XLSX, Parquet or text file, a directory or a Hub id.")
]
Split = Annotated[str, Option(metavar="NAME", help="The split of a directory or a Hub data set.")]


@dataclass(frozen=True)
class DataOptions:
    """How a command reads its data files."""

    subset: Annotated[str | None, Option(metavar="NAME", help="A Hub data set's subset, or a workbook's sheet.")] = None
    prompt_column: Annotated[str | None, Option(metavar="NAME", help="The column of prompts.")] = None
    completion_column: Annotated[str | None, Option(metavar="NAME", help="The column of completions.")] = None
    messages_column: Annotated[str | None, Option(metavar="NAME", help="The column of conversations.")] = None
    ignore_column: Annotated[
        list[str] | None, Option(metavar="NAME", help="Treat a column as absent. May be repeated.")
    ] = None
    chat: Annotated[bool, Option("--chat", help="Render string prompts and completions as conversations.")] = False

    def read_rows(self, data: str, split: str) -> Rows:
        parts = {name.removesuffix("_column"): value for name, value in vars(self).items() if name != "subset"}
        parts["ignore"] = tuple(self.ignore_column or ())
        return read_rows(data, Columns(**parts), split=split, subset=self.subset)


@dataclass(frozen=True)
class TrainingDataOptions(DataOptions):
    """Training data can also be preference pairs or unlabeled text."""

    rejected_column: Annotated[str | None, Option(metavar="NAME", help="The column of rejected completions.")] = None
    text_column: Annotated[str | None, Option(metavar="NAME", help="The column of unlabeled text.")] = None


@dataclass(frozen=True)
class ScoringOptions:
    """The parameters of `eval` that apply both to data files and to benchmarks."""

    adapter: Target
    strictness: Strictness = None
    limit: Limit = None
    as_json: Json = False
    drift_text: DriftText = None
    model: BaseOverride = None
    batch_size: BatchSize = 32
    split: Split = "test"


def expand_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Return `command` with an option for each field of a dataclass parameter, which typer does not support."""
    groups, parameters = {}, list[Parameter]()
    for parameter in signature(command).parameters.values():
        if isinstance(group := parameter.annotation, type) and is_dataclass(group):
            groups[parameter.name] = group
            parameters += signature(group).parameters.values()
        else:
            parameters.append(parameter)

    @wraps(command)
    def run_command(**arguments: object) -> None:
        for name, group in groups.items():
            arguments[name] = group(**{field.name: arguments.pop(field.name) for field in fields(group)})
        command(**arguments)

    vars(run_command)["__signature__"] = Signature([p.replace(kind=Parameter.KEYWORD_ONLY) for p in parameters])
    return run_command


def create_config(method: Method, overrides: list[str] | None = None) -> "PeftConfig":
    """Return the config of RCE with its defaults, RCE as published, or LoRA of rank 8 on every linear layer."""
    overrides = ["task_type=CAUSAL_LM", *(overrides or ())]
    if method == "lora":
        from peft import LoraConfig

        return LoraConfig(**_LORA_DEFAULTS | parse_overrides(LoraConfig, overrides))

    from ..tuner.config import RCEConfig

    values = parse_overrides(RCEConfig, overrides)
    if values.get("encoder") in ("none", "None"):
        values["encoder"] = None
    return (RCEConfig.paper if method == "paper" else RCEConfig)(**values)


def parse_overrides(config_class: type, overrides: list[str] | None) -> dict[str, Any]:
    """Return the fields that `--set` names. A value is read as JSON, and as a string if it is not JSON."""
    field_names = sorted(field.name for field in fields(config_class) if field.init)
    values = {}
    for override in overrides or ():
        name, equals, value = override.partition("=")
        if not equals or name not in field_names:
            raise ValueError(f"--set takes FIELD=VALUE, but got {override!r}; the fields are {', '.join(field_names)}")
        try:
            values[name] = json.loads(value)
        except ValueError:
            values[name] = value
    return values
