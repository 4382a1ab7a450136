"""transformers' stock `Trainer`, with no callback from the user."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import TrainerCallback

from tests.compatibility.support import (
    assert_same_tensors,
    compute_adapted_logits,
    create_batches,
    create_dataset,
    create_trainer,
    get_library_state,
    list_event_kinds,
    load_adapter,
)
from tests.learning import compute_accuracy, create_base_model, create_rce_model


class LogRecorder(TrainerCallback):
    def __init__(self):
        self.logs = []

    def on_log(self, args, state, control, logs, **kwargs):
        self.logs.append(dict(logs))


def test_trainer_grows_the_library_and_logs_the_events(tmp_path):
    model, recorder = create_rce_model(), LogRecorder()
    trainer = create_trainer(
        model, create_batches(30, 30), tmp_path, logging_steps=20, extras={"callbacks": [recorder]}
    )
    trainer.train()
    compute_adapted_logits(model)
    assert min(compute_accuracy(model, 0), compute_accuracy(model, 1)) > 0.9
    assert not any(concept.provisional for concept in model.concepts)
    assert [entry["rce/spawn"] for entry in recorder.logs[:3]] == [1, 2, 2]
    assert (trainer.state.log_history[-1]["rce/admit"], trainer.state.log_history[-1]["rce/concepts"]) == (2, 2)


@pytest.mark.parametrize(
    "options",
    [
        {"bf16": True},
        {"label_smoothing_factor": 0.05},
        {"optim": "adafactor"},
        {"warmup_steps": 5, "neftune_noise_alpha": 1.0},
        {"activation_checkpointing": True},
    ],
    ids=lambda options: next(iter(options)),
)
def test_trainer_learns_under_common_options(tmp_path, options):
    model = create_rce_model()
    create_trainer(model, create_batches(30), tmp_path, **options).train()
    compute_adapted_logits(model)
    assert compute_accuracy(model, 0) > 0.9


def test_accumulation_gives_the_update_of_one_large_batch(tmp_path):
    large_batch, accumulated = create_rce_model(), create_rce_model()
    create_trainer(large_batch, create_batches(8), tmp_path).train()
    create_trainer(
        accumulated, create_batches(8), tmp_path, per_device_train_batch_size=2, gradient_accumulation_steps=4
    ).train()
    torch.testing.assert_close(
        compute_adapted_logits(accumulated), compute_adapted_logits(large_batch), atol=5e-3, rtol=0
    )
    assert [(c.rows, c.steps) for c in accumulated.concepts] == [(c.rows, c.steps) for c in large_batch.concepts]


@pytest.mark.parametrize("step", [5, 10, 15])
def test_resuming_gives_the_same_library_bit_for_bit(tmp_path, step):
    uninterrupted, resumed = create_rce_model(), create_rce_model()
    create_trainer(uninterrupted, create_batches(10, 10), tmp_path, save_strategy="steps", save_steps=step).train()
    create_trainer(resumed, create_batches(10, 10), tmp_path).train(str(tmp_path / f"checkpoint-{step}"))
    compute_adapted_logits(uninterrupted)
    assert list_event_kinds(uninterrupted).count("spawn") == 2
    assert_same_tensors(get_library_state(resumed), get_library_state(uninterrupted))


def test_an_8_bit_optimizer_resumes_exactly(tmp_path):
    pytest.importorskip("bitsandbytes")
    # Smaller weights than these keep their moments in 32 bits.
    uninterrupted, resumed = (create_rce_model(r=32, layers_to_transform=[0, 1, 2, 3]) for _ in range(2))
    options = {"optim": "adamw_bnb_8bit"}
    create_trainer(
        uninterrupted, create_batches(10, 10), tmp_path, save_strategy="steps", save_steps=5, **options
    ).train()
    create_trainer(resumed, create_batches(10, 10), tmp_path, **options).train(str(tmp_path / "checkpoint-5"))
    compute_adapted_logits(uninterrupted)
    assert_same_tensors(get_library_state(resumed), get_library_state(uninterrupted))


def test_the_best_step_is_restored_though_the_last_had_more_concepts(tmp_path):
    model, scores = create_rce_model(), iter([1.0, 0.0])
    options = {"eval_strategy": "steps", "eval_steps": 12, "save_strategy": "steps", "save_steps": 12}
    extras = {"eval_dataset": create_dataset(create_batches(1)), "compute_metrics": lambda _: {"score": next(scores)}}
    best = {"load_best_model_at_end": True, "metric_for_best_model": "score"}
    create_trainer(model, create_batches(12, 12), tmp_path, extras=extras, **options, **best).train()
    first, last = (load_adapter(tmp_path / f"checkpoint-{step}") for step in (12, 24))
    assert (len(first.concepts), len(last.concepts)) == (1, 2)
    assert model.concepts.library.ids == first.concepts.library.ids
    assert torch.equal(compute_adapted_logits(model), compute_adapted_logits(first))


def test_evaluate_changes_nothing(saved, tmp_path):
    model = load_adapter(saved.two, is_trainable=True)
    compute_adapted_logits(model)
    before = get_library_state(model)
    assert (
        create_trainer(model, create_batches(1), tmp_path).evaluate(create_dataset(create_batches(1, 1)))["eval_loss"]
        < 1
    )
    assert_same_tensors(get_library_state(model), before)


def test_the_logs_and_optimizer_of_another_tuner_are_unchanged(tmp_path):
    model = get_peft_model(create_base_model(), LoraConfig(task_type="CAUSAL_LM"))
    trainer = create_trainer(model, create_batches(12), tmp_path, logging_steps=1)
    trainer.train()
    compute_adapted_logits(model)
    keys = [
        key for entry in trainer.state.log_history + trainer.optimizer.state_dict()["param_groups"] for key in entry
    ]
    assert not [key for key in keys if key.startswith("rce")]
