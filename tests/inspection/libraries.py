"""Synthetic libraries, and text tasks for the tiny model."""

from dataclasses import replace

import torch

from peft_rce import RCEConfig
from peft_rce.concepts.concept import Concept
from peft_rce.concepts.edit import Edit
from peft_rce.concepts.library import Event, Layout, Library
from peft_rce.inspection.report import describe_library

HIDDEN_SIZE, RANK = 32, 2
MARKUP = "<b>[/red]{{7*7}}\"'&amp;"
TASK_WORDS = {"colors": "red green blue black white", "numbers": "two three four five six"}


def create_concept(id, axes=(0, 1), **record):
    """Return a concept whose up projection spans `axes` of the hidden state."""
    write = torch.eye(HIDDEN_SIZE)[list(axes)][None]
    edit = Edit(torch.eye(HIDDEN_SIZE)[None, :, :RANK], torch.zeros(1, RANK), write)
    return Concept(edit, torch.zeros(2), torch.zeros(2, 1, HIDDEN_SIZE), id=id, **record)


def create_report(concepts, events=(), steps=100, **changes):
    layout = Layout(HIDDEN_SIZE, RANK, (1,), (), gate_width=1)
    library = Library(layout, tuple(concepts), events=tuple(Event(*event) for event in events), steps=steps)
    return replace(describe_library(library, RCEConfig(), "library"), **changes)


def create_rows(task, count, seed=0):
    words = TASK_WORDS[task].split()
    indices = torch.randint(len(words), (count, 7), generator=torch.Generator().manual_seed(seed)).tolist()
    prompts = [[words[index] for index in row[: 5 + number % 3]] for number, row in enumerate(indices)]
    return [{"prompt": f" {' '.join(prompt)}:", "completion": f" {prompt[-1]}"} for prompt in prompts]
