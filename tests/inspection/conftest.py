import json

import pytest
from peft import get_peft_model
from transformers import AutoModelForCausalLM

from peft_rce import RCEConfig
from peft_rce.data import Collator, encode_rows
from tests.inspection.libraries import MARKUP, TASK_WORDS, create_rows
from tests.learning import create_base_model, create_optimizer, run_steps
from tests.tiny import create_tiny_tokenizer


@pytest.fixture(scope="package")
def workspace(tmp_path_factory):
    """`base`, a directory for each task, and `adapter`, which has a concept for each. Tests only read them."""
    workspace, tokenizer = tmp_path_factory.mktemp("home"), create_tiny_tokenizer()
    create_base_model().save_pretrained(workspace / "base")
    tokenizer.save_pretrained(workspace / "base")
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(workspace / "base"), RCEConfig(task_type="CAUSAL_LM"))
    for task in TASK_WORDS:
        (workspace / "tasks" / task).mkdir(parents=True)
        for seed, split in enumerate(("train", "test"), 1):
            lines = (json.dumps(row) + "\n" for row in create_rows(task, 12, seed))
            (workspace / "tasks" / task / f"{split}.jsonl").write_text("".join(lines))
        examples = encode_rows(create_rows(task, 240), tokenizer)
        run_steps(model, create_optimizer(model), (Collator(tokenizer)(examples[i : i + 8]) for i in range(0, 240, 8)))
    model.concepts.rename(next(iter(model.concepts)).id, MARKUP)
    model.save_pretrained(workspace / "adapter")
    return workspace
