"""TRL's unmodified trainers."""

import math

import pytest
import torch
from datasets import Dataset
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer
from trl.trainer.utils import add_fused_lm_head

from peft_rce import RCEConfig
from tests.compatibility.support import (
    assert_same_tensors,
    compute_adapted_logits,
    create_arguments,
    get_library_state,
    load_adapter,
)
from tests.learning import (
    compute_logits,
    create_base_model,
    create_optimizer,
    create_rce_model,
    create_task_batch,
    run_steps,
)
from tests.tiny import CHAT_TEMPLATE, create_tiny_tokenizer

WORDS = ["one", "two", "three", "four", "five", "six", "seven", "eight"]
ANSWERS = {"north": " red", "south": " blue"}
ROWS = [
    {"prompt": f"Question: {first} {second} walk {side}", "completion": answer}
    for first in WORDS
    for second in WORDS
    for side, answer in ANSWERS.items()
]
TOKENIZER = create_tiny_tokenizer()
PROMPT_IDS = [torch.tensor([TOKENIZER(row["prompt"])["input_ids"]]) for row in ROWS[:8]]


def compute_next_token_logits(model):
    """Return the logits after some prompts, which must differ from the base model's."""
    actual, base = (
        torch.cat([compute_logits(m, ids)[:, -1] for ids in PROMPT_IDS]) for m in (model.eval(), create_base_model())
    )
    assert (actual - base).abs().max() > 0.1
    return actual


def assert_learned(model):
    assert [TOKENIZER.decode(id) for id in compute_next_token_logits(model).argmax(1)] == [
        row["completion"] for row in ROWS[:8]
    ]


def create_sft_trainer(model, directory, rows=ROWS, config=None, tokenizer=None, **options):
    args = create_arguments(directory, SFTConfig, **{"num_train_epochs": 2} | options)
    data = Dataset.from_list(rows)
    return SFTTrainer(
        model, args, train_dataset=data, processing_class=tokenizer or create_tiny_tokenizer(), peft_config=config
    )


def test_sft_learns_from_a_config_and_saves(tmp_path):
    trainer = create_sft_trainer(create_base_model(), tmp_path, config=RCEConfig(task_type="CAUSAL_LM"))
    trainer.train()
    trainer.save_model()
    assert_learned(trainer.model)
    assert torch.equal(compute_next_token_logits(load_adapter(tmp_path)), compute_next_token_logits(trainer.model))


def test_sft_adds_to_a_grown_library(saved, tmp_path):
    model = load_adapter(saved.one, is_trainable=True)
    compute_adapted_logits(model)
    (old,) = model.concepts
    create_sft_trainer(model, tmp_path).train()
    assert_learned(model)
    assert len(model.concepts) == 2
    assert old.id in model.concepts


@pytest.mark.parametrize("options", [{"packing": True, "max_length": 64}, {"padding_free": True, "max_length": None}])
def test_sft_treats_packed_sequences_as_separate_examples(tmp_path, options):
    model = create_rce_model()
    create_sft_trainer(
        model, tmp_path, per_device_train_batch_size=2 if "packing" in options else 8, num_train_epochs=3, **options
    ).train()
    assert_learned(model)
    assert [concept.rows for concept in model.concepts] == [len(ROWS)]


def test_sft_accumulation_gives_the_update_of_one_large_batch(tmp_path):
    large_batch, accumulated = create_rce_model(), create_rce_model()
    create_sft_trainer(large_batch, tmp_path, max_steps=6).train()
    create_sft_trainer(
        accumulated, tmp_path, max_steps=6, per_device_train_batch_size=2, gradient_accumulation_steps=4
    ).train()
    torch.testing.assert_close(
        compute_next_token_logits(accumulated), compute_next_token_logits(large_batch), atol=5e-3, rtol=0
    )


def test_sft_trains_the_tokens_that_a_chat_template_adds(tmp_path):
    source = create_tiny_tokenizer(chat_template=CHAT_TEMPLATE.replace("<|end|>", "<|stop|>"))
    source.add_special_tokens({"eos_token": "<|stop|>"})
    source.save_pretrained(tmp_path / "template")
    rows = [
        {
            "prompt": [{"role": "user", "content": row["prompt"]}],
            "completion": [{"role": "assistant", "content": row["completion"]}],
        }
        for row in ROWS
    ]
    config, template = RCEConfig(task_type="CAUSAL_LM"), str(tmp_path / "template")
    trainer = create_sft_trainer(
        create_base_model(), tmp_path, rows, config, chat_template_path=template, num_train_epochs=3
    )
    trainer.train()
    assert config.trainable_token_indices
    with_concepts = trainer.evaluate(trainer.train_dataset)["eval_loss"]
    with trainer.model.concepts.scale({concept.id: 0.0 for concept in trainer.model.concepts}):
        assert with_concepts < trainer.evaluate(trainer.train_dataset)["eval_loss"] / 2


def create_dpo_trainer(model, directory, config=None, **options):
    rows = [{"prompt": row["prompt"], "chosen": " green", "rejected": row["completion"]} for row in ROWS]
    args = create_arguments(directory, DPOConfig, logging_steps=1, **options)
    data = Dataset.from_list(rows)
    return DPOTrainer(
        model, args=args, train_dataset=data, processing_class=create_tiny_tokenizer(), peft_config=config
    )


def compute_preference_margin(model):
    logits = compute_next_token_logits(model)
    green, red = (TOKENIZER(word)["input_ids"][0] for word in (" green", " red"))
    return (logits[::2, green] - logits[::2, red]).mean()


@pytest.mark.parametrize("start", ["config", "grown"])
def test_dpo_starts_at_ln_2_and_learns_the_preference(tmp_path, start):
    if start == "grown":
        create_sft_trainer(model := create_rce_model(), tmp_path).train()
        assert compute_preference_margin(model) < 0
        trainer = create_dpo_trainer(model, tmp_path)
    else:
        trainer = create_dpo_trainer(create_base_model(), tmp_path, RCEConfig(task_type="CAUSAL_LM"))
    trainer.train()
    assert trainer.state.log_history[0]["loss"] == pytest.approx(math.log(2), abs=1e-4)
    assert compute_preference_margin(trainer.model) > 2


def test_dpo_resumes_with_its_reference_in_a_subfolder(saved, tmp_path):
    uninterrupted, resumed = (load_adapter(saved.one, is_trainable=True) for _ in range(2))
    create_dpo_trainer(uninterrupted, tmp_path, max_steps=8, save_strategy="steps", save_steps=4).train()
    create_dpo_trainer(resumed, tmp_path, max_steps=8).train(str(tmp_path / "checkpoint-4"))
    compute_next_token_logits(uninterrupted)
    assert (tmp_path / "checkpoint-4" / "ref").is_dir()
    assert_same_tensors(get_library_state(resumed), get_library_state(uninterrupted))


@pytest.mark.parametrize("beta", [0.0, 0.01])
def test_grpo_raises_the_reward(saved, tmp_path, beta):
    def reward_low_token_ids(completion_ids, **_):
        return [sum(id < 128 for id in ids) / len(ids) for ids in completion_ids]

    def compute_probability_mass(logits):
        return logits.softmax(1)[:, :128].sum(1).mean()

    args = create_arguments(
        tmp_path, GRPOConfig, max_steps=20, max_completion_length=2, beta=beta, per_device_train_batch_size=16
    )
    model, config = (
        (load_adapter(saved.one, is_trainable=True), None)
        if beta
        else (create_base_model(), RCEConfig(task_type="CAUSAL_LM"))
    )
    data = Dataset.from_list([{"prompt": row["prompt"]} for row in ROWS])
    trainer = GRPOTrainer(
        model, reward_low_token_ids, args, data, processing_class=create_tiny_tokenizer(), peft_config=config
    )
    trainer.train()
    before = compute_probability_mass(
        torch.cat([compute_logits(create_base_model(), ids)[:, -1] for ids in PROMPT_IDS])
    )
    assert compute_probability_mass(compute_next_token_logits(trainer.model)) > before + 0.08


def test_the_fused_head_scores_labeled_positions_only_and_returns_the_same_outputs(saved, monkeypatch):
    model, batch = load_adapter(saved.one, is_trainable=True).train(), create_task_batch(1, 8)
    add_fused_lm_head(model.get_base_model())
    run_steps(model, create_optimizer(model), [batch] * 2).train()
    parameters, shapes = [parameter for parameter in model.parameters() if parameter.requires_grad], []
    model.get_base_model().register_forward_hook(lambda _, inputs, output: shapes.append(output.log_probs.shape))

    def run_model():
        output = model(**batch, fused_lm_head=True)
        return dict(output), torch.autograd.grad(output.loss, parameters)

    actual = run_model()
    monkeypatch.setattr("peft_rce.tuner.model.can_select_positions", lambda *_: False)
    torch.testing.assert_close(actual, run_model(), atol=1e-5, rtol=1e-3)
    assert shapes[0] == (1, (batch["labels"] != -100).sum()) != shapes[1]
