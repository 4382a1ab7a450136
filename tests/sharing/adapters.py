"""Loading and comparing saved adapters."""

import torch
from peft import PeftModel

from tests.learning import compute_logits, create_base_model, create_task_batch

PROBE_IDS = torch.cat([create_task_batch(task, 4)["input_ids"] for task in range(3)])


def load_adapter(name, **options):
    return PeftModel.from_pretrained(create_base_model(), name, **options)


def assert_same_logits(model, expected):
    """Assert that both models have the same logits, and that these differ from the base model's."""
    logits = compute_logits(expected, PROBE_IDS)
    assert not torch.allclose(logits, compute_logits(create_base_model(), PROBE_IDS), atol=0.1)
    torch.testing.assert_close(compute_logits(model, PROBE_IDS), logits)


def read_files(directory):
    return {
        path.relative_to(directory).as_posix(): path.read_bytes() for path in directory.rglob("*") if path.is_file()
    }
