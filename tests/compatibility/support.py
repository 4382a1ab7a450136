"""Logits to compare, and stock trainers on the tiny tasks."""

import torch
from datasets import Dataset
from peft import PeftModel
from transformers import Trainer, TrainingArguments

from peft_rce import concepts_of
from peft_rce.concepts.serialization import serialize_library
from tests.learning import LEARNING_RATE, compute_logits, create_base_model, create_task_batch

PROBE_IDS = torch.cat([create_task_batch(task, 4, seed=77)["input_ids"] for task in range(3)])


def compute_adapted_logits(model, base=None):
    """Return the logits of `PROBE_IDS`, which must differ from the base model's so that comparisons are meaningful."""
    logits = compute_logits(model.eval(), PROBE_IDS)
    assert (logits.float() - compute_logits(base or create_base_model(), PROBE_IDS).float()).abs().max() > 0.5
    return logits


def load_adapter(path, **options):
    return PeftModel.from_pretrained(create_base_model(), path, **options)


def get_library_state(model, adapter_name=None):
    """Return all tensors that are saved."""
    return serialize_library(concepts_of(model, adapter_name).adapter.get_saved_library())


def assert_same_tensors(first, second):
    assert first.keys() == second.keys()
    assert [name for name in first if not torch.equal(first[name], second[name])] == []


def list_event_kinds(model):
    return [event.kind for event in concepts_of(model).events]


def create_batches(*steps, first_task=0):
    """Return batches of 8 examples: `steps[i]` of them for each consecutive task."""
    return [
        create_task_batch(first_task + index, 8, seed=step + 1)
        for index, count in enumerate(steps)
        for step in range(count)
    ]


def create_dataset(batches):
    return Dataset.from_dict({name: torch.cat([batch[name] for batch in batches]).tolist() for name in batches[0]})


def create_arguments(directory, config_class=TrainingArguments, **options):
    defaults = {
        "learning_rate": LEARNING_RATE,
        "lr_scheduler_type": "constant",
        "per_device_train_batch_size": 8,
        "num_train_epochs": 1,
        "train_sampling_strategy": "sequential",
        "save_strategy": "no",
        "use_cpu": True,
        "bf16": False,
        "dataloader_pin_memory": False,
        "disable_tqdm": True,
        "report_to": "none",
    }
    return config_class(output_dir=str(directory), **defaults | options)


def create_trainer(model, batches, directory, *, extras=None, **options):
    return Trainer(model, create_arguments(directory, **options), train_dataset=create_dataset(batches), **extras or {})
