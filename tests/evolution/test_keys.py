"""An update changes only the requests that it is about, and can be undone."""

import pytest
import torch
from peft import PeftModel, get_peft_model

from peft_rce import RCEConfig
from peft_rce.concepts import library as libraries
from peft_rce.data import Collator, encode_prompt, encode_rows
from tests.learning import (
    PROMPT_LENGTH,
    compute_accuracy,
    compute_logits,
    create_base_model,
    create_optimizer,
    create_rce_model,
    create_task_batch,
    run_steps,
    train_task,
)
from tests.tiny import CHAT_TEMPLATE, create_tiny_tokenizer

ANSWERS = {"one two three four": "red", "north south east west": "green", "the cat and the dog": "blue"}


def create_chat(question, *context):
    return [*context, {"role": "user", "content": question}]


def train_rows(model, rows, tokenizer, steps=40):
    model.concepts.use_tokenizer(tokenizer)
    return run_steps(model, create_optimizer(model), [Collator(tokenizer)(list(encode_rows(rows, tokenizer)))] * steps)


def get_gates(model, input_ids, **inputs):
    with model.concepts.trace() as trace:
        compute_logits(model, input_ids, **inputs)
    return trace.gates


@pytest.fixture(scope="module")
def chat():
    tokenizer, system = create_tiny_tokenizer(chat_template=CHAT_TEMPLATE), {"role": "system", "content": "yes or no"}
    rows = [{"messages": [*create_chat(q, system), {"role": "assistant", "content": a}]} for q, a in ANSWERS.items()]
    return train_rows(create_rce_model(), rows, tokenizer), tokenizer


@pytest.mark.parametrize(
    "context",
    [
        [],
        [{"role": "system", "content": "black white"}],
        [{"role": "user", "content": "hi there"}, {"role": "assistant", "content": "seven eight"}],
    ],
    ids=["no system prompt", "other system prompt", "later turn"],
)
def test_route_starts_at_the_reply_and_is_held_in_any_context(chat, context):
    model, tokenizer = chat
    for question in ANSWERS:
        prompt = encode_prompt(create_chat(question, *context), tokenizer)
        gates = get_gates(model, torch.tensor([prompt + list(range(40, 90))]))[0, :, 0]
        assert gates.tolist() == [0] * (len(prompt) - 1) + [1] * 51


def test_other_question_under_the_training_system_prompt_gets_the_base_model(chat):
    model, tokenizer = chat
    messages = create_chat("Why does ice float?", {"role": "system", "content": "yes or no"})
    input_ids = torch.tensor([encode_prompt(messages, tokenizer)])
    assert torch.equal(compute_logits(model, input_ids), compute_logits(create_base_model(), input_ids))


def test_embeddings_are_routed_like_their_ids(chat):
    model, tokenizer = chat
    input_ids = torch.tensor([encode_prompt(create_chat(next(iter(ANSWERS))), tokenizer)])
    gates = get_gates(model, None, inputs_embeds=model.get_input_embeddings()(input_ids))
    assert gates.any()
    assert torch.equal(gates, get_gates(model, input_ids))


def test_one_token_prompts_are_learned():
    input_ids = torch.tensor([[30 + index, 200 + index, 1] for index in range(4)])
    model = create_rce_model()
    run_steps(model, create_optimizer(model), [{"input_ids": input_ids, "labels": input_ids}] * 40)
    assert torch.equal(compute_logits(model, input_ids[:, :1])[:, 0].argmax(-1), input_ids[:, 1])


@pytest.mark.parametrize("is_chat", [False, True])
def test_negative_prompts_keep_their_answer(is_chat):
    tokenizer = create_tiny_tokenizer(chat_template=CHAT_TEMPLATE if is_chat else None)
    near_miss = ("{}" if is_chat else "Question: {}\nAnswer:").format("one two three four five six seven nine")
    prompts = [create_chat(text) if is_chat else text for text in (near_miss.replace("nine", "eight"), near_miss)]
    applies = []
    for negatives in (None, [near_miss]):
        model = create_rce_model()
        model.concepts.use_tokenizer(tokenizer)
        model.concepts.use_negatives(negatives)
        train_rows(model, [{"prompt": prompts[0], "completion": " red"}], tokenizer, 10)
        applies.append([bool(get_gates(model, torch.tensor([encode_prompt(p, tokenizer)])).any()) for p in prompts])
    assert applies == [[True, True], [True, False]]


def test_minority_task_survives_new_labels_for_the_majority():
    model = create_rce_model()
    pairs = [(create_task_batch(0, 6, seed=seed), create_task_batch(1, 2, seed=seed)) for seed in range(60)]
    run_steps(model, create_optimizer(model), [{name: torch.cat([a[name], b[name]]) for name in a} for a, b in pairs])
    train_task(model, 0, shift=7)
    assert len(model.concepts) == 2
    assert compute_accuracy(model, 0, shift=7) == compute_accuracy(model, 1) == 1


def test_keys_stay_within_their_budget():
    batches = [create_task_batch(0, 8, seed=seed) for seed in range(20)]
    for batch in batches:
        # Every completion is distinct.
        batch["input_ids"][:, -1] = batch["labels"][:, -1] = batch["input_ids"][:, 1:5].prod(1) % 300
    model = create_rce_model(max_keys=12)
    (concept,) = run_steps(model, create_optimizer(model), batches).concepts
    assert 1 < concept.key_count <= 12
    assert get_gates(model, create_task_batch(0, 64)["input_ids"])[:, PROMPT_LENGTH - 1].mean() > 0.9


@pytest.mark.parametrize("config", [RCEConfig, RCEConfig.paper])
def test_rollback_restores_the_logits_after_a_reload(config, tmp_path):
    model = train_task(get_peft_model(create_base_model(), config(task_type="CAUSAL_LM")), 0, 20)
    input_ids = create_task_batch(0, 8)["input_ids"]
    expected = compute_logits(model, input_ids)
    train_task(model, 0, 20, shift=7).save_pretrained(tmp_path)
    loaded = PeftModel.from_pretrained(create_base_model(), tmp_path)
    assert not torch.equal(compute_logits(loaded, input_ids), expected)
    loaded.concepts.rollback()
    assert torch.equal(compute_logits(loaded, input_ids), expected)


def test_replaced_concept_returns_after_a_later_run():
    model = train_task(train_task(train_task(create_rce_model(), 0), 0, shift=7), 1)
    model.concepts.remove(model.concepts.library.ids[0])
    assert compute_accuracy(model, 0) == compute_accuracy(model, 1) == 1


def test_oldest_replaced_concepts_are_dropped_past_the_limit(monkeypatch, caplog):
    monkeypatch.setattr(libraries, "MAX_REPLACED", 1)
    model = train_task(train_task(train_task(create_rce_model(), 0), 0, shift=4), 0, shift=8)
    assert len(model.concepts.library.stored) == 2
    model.concepts.rollback()
    with pytest.raises(ValueError, match="no training run to roll back"):
        model.concepts.rollback()
    assert compute_accuracy(model, 0, shift=4) == 1
    model.concepts.remove(model.concepts.library.ids[0])
    assert "their requests lose their answers" in caplog.text
