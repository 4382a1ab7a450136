"""docs/reference.md has every public name, signature and config field as it is in the code."""

import ast
import dataclasses
import inspect
import re
from importlib import import_module
from operator import attrgetter

import pytest
from peft import PeftConfig
from peft.tuners.tuners_utils import BaseTuner

from peft_rce import RCEConfig, RCEModel
from peft_rce.tuner.concepts import Concepts
from peft_rce.tuner.facts import Facts
from peft_rce.tuner.model import AdaptOptions
from tests.docs.pages import ROOT, read_prose

_PARTS = re.split(r"^#+ `?(.+?)`?$", read_prose(ROOT / "docs/reference.md"), flags=re.MULTILINE)
SECTIONS = dict(zip(_PARTS[1::2], _PARTS[2::2], strict=True))
PACKAGES = [
    ".".join(path.parent.relative_to(ROOT).parts)
    for path in sorted((ROOT / "peft_rce").rglob("__init__.py"))
    if "__all__" in path.read_text(encoding="utf-8")
]
CLASSES = {"model": RCEModel, "model.concepts": Concepts, "model.facts": Facts}
PEFT_NAMES = {*dir(BaseTuner), "prefix", "tuner_layer_cls"}


def list_public_names(title):
    if title in PACKAGES:
        return set(import_module(title).__all__)
    return {name for name in vars(CLASSES[title]) if not name.startswith("_")} - PEFT_NAMES


def list_code_spans(title):
    return re.findall(r"`([^`]+)`", SECTIONS[title])


def format_signature(function):
    """Return the parameters without `self` and annotations. A default that is not a literal becomes `...`."""
    parameters = []
    for parameter in inspect.signature(function).parameters.values():
        is_literal = parameter.default is parameter.empty or isinstance(parameter.default, str | float | int | tuple)
        default = parameter.default if is_literal or parameter.default is None else ...
        if parameter.name != "self":
            parameters.append(parameter.replace(annotation=parameter.empty, default=default))
    return str(inspect.Signature(parameters)).replace("Ellipsis", "...").replace("'", '"')


@pytest.mark.parametrize("title", [*PACKAGES, *CLASSES])
def test_public_names_are_listed_with_their_signatures(title):
    owner, spans = CLASSES.get(title) or import_module(title), list_code_spans(title)
    assert list_public_names(title) <= {span.partition("(")[0] for span in spans}
    documented = dict(match.groups() for span in spans if (match := re.fullmatch(r"([\w.]+)(\(.*\))", span)))
    functions = {name for name in list_public_names(title) if inspect.isfunction(getattr(owner, name))}
    assert documented == {name: format_signature(attrgetter(name)(owner)) for name in functions | documented.keys()}


def test_the_options_of_adapt_are_listed():
    assert AdaptOptions.__annotations__.keys() <= set(list_code_spans("model"))


def test_config_fields_have_their_default_and_paper_values():
    entries = re.findall(r"`(\w+)=([^`]+)`(?: \(`([^`]+)`\))?", SECTIONS["Config"])
    documented = {name: (ast.literal_eval(value), ast.literal_eval(paper or value)) for name, value, paper in entries}
    default, paper = RCEConfig(), RCEConfig.paper()
    names = {field.name for field in dataclasses.fields(RCEConfig)} - PeftConfig.__dataclass_fields__.keys()
    assert documented == {name: (getattr(default, name), getattr(paper, name)) for name in names}
