"""Each term of the objective reaches the weights, whatever the trainer does with the model's loss."""

import pytest
import torch
from datasets import Dataset
from peft import get_peft_model
from torch.testing import assert_close
from transformers import Trainer, TrainingArguments
from trl import SFTConfig, SFTTrainer

from peft_rce import RCEConfig
from peft_rce.evolution.losses import compute_completion_scores
from tests.learning import (
    PROMPT_LENGTH,
    compute_logits,
    create_base_model,
    create_optimizer,
    create_rce_model,
    run_steps,
)
from tests.learning import create_task_batch as rows_of
from tests.tiny import create_tiny_tokenizer

OFF = dict.fromkeys(("orthogonality_weight", "orthonormality_weight", "gate_entropy_weight", "kl_weight"), 0)


def with_known_tokens(batch):
    """Rows whose prompts begin with words that the base model itself predicts."""
    ids, base = batch["input_ids"].clone(), create_base_model()
    for at in (2, 3):
        ids[:, at] = compute_logits(base, ids[:, :at])[:, -1].argmax(-1)
    return batch | {"input_ids": ids}


def train_with(trainer, output_directory, accumulation=1, **settings):
    two_concepts = {"gate": "learned", "spawn_on": "entropy", "trial_steps": 6, "warm_start": False, "tied": True}
    config = RCEConfig(task_type="CAUSAL_LM", **two_concepts | OFF | settings)
    model, data = get_peft_model(create_base_model(), config), Dataset.from_dict(with_known_tokens(rows_of(0, 48)))
    options = {"output_dir": output_directory, "max_steps": 12, "learning_rate": 0.05, "optim": "sgd", "use_cpu": True}
    options |= {"per_device_train_batch_size": 4 // accumulation, "gradient_accumulation_steps": accumulation}
    options |= {"report_to": "none", "save_strategy": "no", "disable_tqdm": True, "bf16": False}
    if trainer is Trainer:
        Trainer(model, TrainingArguments(**options), train_dataset=data).train()
    else:
        SFTTrainer(model, SFTConfig(**options), train_dataset=data, processing_class=create_tiny_tokenizer()).train()
    return torch.cat([w.flatten() for w in model.concepts.adapter.engine.parameters.copy_weights().values()])


@pytest.mark.parametrize("trainer", [Trainer, SFTTrainer])
def test_each_regulariser_changes_the_update(trainer, tmp_path):
    plain = train_with(trainer, tmp_path)
    assert torch.equal(train_with(trainer, tmp_path), plain)
    for name in OFF:
        assert (train_with(trainer, tmp_path, **{name: 1.0}) - plain).abs().max() > 1e-5, name


def test_accumulation_does_not_change_the_regularisers(tmp_path):
    settings = dict.fromkeys(OFF, 1.0)
    assert_close(train_with(Trainer, tmp_path, 4, **settings), train_with(Trainer, tmp_path, **settings))


def test_the_constraint_protects_known_tokens_and_lets_the_task_in():
    """A learned gate applies the candidate to the prompt, whose known tokens the constraint then protects."""
    batches, test = ([with_known_tokens(rows_of(0, 8, seed=seed)) for seed in range(n)] for n in (60, 1))
    ids, divergences = test[0]["input_ids"], []
    for weight in (0.0, 1.0):
        model = create_rce_model(kl_weight=weight, kl_limit=0.05, gate="learned")
        tuned = compute_logits(run_steps(model, create_optimizer(model), batches), ids).log_softmax(-1)
        divergences.append(
            (tuned.exp() * (tuned - compute_logits(create_base_model(), ids).log_softmax(-1))).sum(-1)[:, 1:3].mean()
        )
        assert torch.equal(tuned[:, PROMPT_LENGTH - 1].argmax(-1), ids[:, PROMPT_LENGTH])
    assert divergences[1] < divergences[0] / 2


def test_wrong_answers_are_pushed_down_and_never_imitated():
    def pair(seed):
        wrong = rows_of(0, 8, seed=seed, shift=7)
        return rows_of(0, 8, seed=seed) | {f"rejected_{name}": rows for name, rows in wrong.items()}

    margins, test = [], pair(99)
    for weight in (0.0, 2.0):
        model = create_rce_model(discriminative_weight=weight)
        run_steps(model, create_optimizer(model, 3e-3), map(pair, range(12)))
        right, wrong = (
            compute_completion_scores(compute_logits(model, test[f"{side}input_ids"]), test[f"{side}labels"])[0]
            for side in ("", "rejected_")
        )
        margins.append((right - wrong).mean())
        assert next(iter(model.concepts)).rows == 96
    assert margins[1] > margins[0] > 0


def test_the_gain_follows_the_trainers_sign():
    model, test = create_rce_model().train(), rows_of(0, 8, seed=99)
    optimizer = create_optimizer(model)
    for seed in range(12):
        (-model(**rows_of(0, 8, seed=seed)).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert next(iter(model.concepts)).gain > 0
    assert model.eval()(**test).loss > create_base_model()(**test).loss + 1
