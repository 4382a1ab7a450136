"""Exact match, generation and drift, on a tiny model that has memorized a few rows."""

import pytest
import torch
from peft import LoraConfig, PromptTuningConfig, get_peft_model

from peft_rce.data import IGNORE_INDEX, Collator, DataError, encode_rows
from peft_rce.evaluation import exact_match, generate, measure_drift
from peft_rce.evaluation.drift import read_drift_text
from tests.tiny import CHAT_TEMPLATE, create_tiny_model, create_tiny_tokenizer

LEARNED_PAIRS = [
    ("one two three four:", " red green"),
    ("Answer: ", "hi"),
    ("five:", " blue"),
    ("six seven:", " white"),
]
CHAT = {"question": "sky", "answer": "blue"}


def create_records(pairs):
    return [{"prompt": prompt, "completion": completion} for prompt, completion in pairs]


@pytest.fixture(scope="module")
def tokenizer():
    return create_tiny_tokenizer(chat_template=CHAT_TEMPLATE, add_bos=True)


@pytest.fixture(scope="module")
def model(tokenizer):
    prompt = tokenizer("spell:")["input_ids"]
    letters = [*tokenizer.convert_tokens_to_ids(["Ġ", "c", "a", "t"]), tokenizer.eos_token_id]
    character_example = {"input_ids": prompt + letters, "labels": [IGNORE_INDEX] * len(prompt) + letters}
    batch = Collator(tokenizer)(
        [*encode_rows(create_records(LEARNED_PAIRS), tokenizer), *encode_rows([CHAT], tokenizer), character_example]
    )
    model = create_tiny_model(num_hidden_layers=2)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    for _ in range(40):
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.generation_config.update(do_sample=True, temperature=50.0, repetition_penalty=5.0)
    return model


@pytest.mark.parametrize("batch_size", [1, 3, 32])
def test_a_row_is_correct_only_if_the_model_generates_the_target_and_stops(model, tokenizer, batch_size):
    wrong = [("one two three four:", " red"), ("five:", " blue blue"), ("six seven:", " black")]
    data = create_records([*wrong, *LEARNED_PAIRS, ("spell:", " cat")])
    scores = exact_match(model, tokenizer, data, batch_size=batch_size)
    assert [row.correct for row in scores.rows] == [False] * 3 + [True] * 5
    assert [row.target for row in scores.rows] == [row["completion"] for row in data]
    assert [row.prediction for row in scores.rows] == [generate(model, tokenizer, row["prompt"]) for row in data]
    assert (scores.accuracy, scores.count) == (5 / 8, 8)
    partial = exact_match(model, tokenizer, data, batch_size=batch_size, predictions=False)
    assert [row.correct for row in partial.rows] == [row.correct for row in scores.rows]


def test_scores_without_predictions_need_one_forward_pass_with_logits_only_for_completions(model, tokenizer):
    shapes = []
    with model.lm_head.register_forward_hook(lambda module, inputs, output: shapes.append(output.shape[:2])):
        scores = exact_match(
            model, tokenizer, create_records([("five:", " blue"), ("five:", " red")]), predictions=False
        )
    assert scores.accuracy == 0.5
    assert shapes == [(2, 2)]


def test_conversations_end_at_the_templates_stop_token(model, tokenizer):
    assert generate(model, tokenizer, "sky", chat=True) == "blue"
    scores = exact_match(model, tokenizer, [CHAT, CHAT | {"answer": "red"}])
    assert [(row.prediction, row.correct) for row in scores.rows] == [("blue", True), ("blue", False)]


def test_model_generate_stops_after_the_templates_stop_token(model, tokenizer):
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": "sky"}], add_generation_prompt=True)[
        "input_ids"
    ]
    [ids] = model.generate(torch.tensor([prompt]), max_new_tokens=12, do_sample=False, repetition_penalty=1.0)
    assert tokenizer.decode(ids[len(prompt) :]) == "blue<|end|></s>"


def test_a_long_prompt_does_not_shorten_the_other_completions_of_its_batch(model, tokenizer):
    # The model generates " cat" in more tokens than the context has after the long prompt.
    rows = create_records([(" red" * 252, " blue"), ("spell:", " cat")])
    assert [row.correct for row in exact_match(model, tokenizer, rows).rows] == [False, True]


def test_limits_and_rows_that_cannot_be_scored(model, tokenizer):
    long = (" red" * 300, "a")
    scores = exact_match(model, tokenizer, create_records([long, *LEARNED_PAIRS]), limit=3)
    assert scores.count == 2
    assert scores.notes == ["1 row dropped: longer than the model's context of 256 tokens (first: row 1)"]
    with pytest.raises(DataError, match="no row to score"):
        exact_match(model, tokenizer, create_records([long]))
    with pytest.raises(DataError, match="unlabeled text"):
        exact_match(model, tokenizer, [{"text": "one two"}])
    with pytest.raises(DataError, match="fills the model's context of 256"):
        generate(model, tokenizer, long[0])


@pytest.mark.parametrize("config", [LoraConfig(target_modules=["v_proj"]), PromptTuningConfig(num_virtual_tokens=3)])
def test_drift_is_the_increase_in_loss_and_leaves_the_model_unchanged(tokenizer, tmp_path, config):
    torch.manual_seed(0)
    config.task_type = "CAUSAL_LM"
    model = get_peft_model(create_tiny_model(), config).requires_grad_(False).train()
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.normal_(std=0.5, generator=torch.Generator().manual_seed(0))
    text = "The cat and the dog walk north, south, east and west."
    (tmp_path / "prose.txt").write_text(text)
    drift = measure_drift(model, tokenizer, tmp_path / "prose.txt")
    assert model.training
    assert not any(parameter.requires_grad for parameter in model.parameters())

    batch = tokenizer(text, return_tensors="pt")
    base = create_tiny_model()(**batch, labels=batch["input_ids"]).loss.item()
    logits = model(**batch).logits[0, -batch["input_ids"].shape[1] : -1]
    adapter_loss = torch.nn.functional.cross_entropy(logits, batch["input_ids"][0, 1:]).item()
    assert abs(adapter_loss - base) > 0.01
    assert (drift.base_loss, drift.nats) == pytest.approx((base, adapter_loss - base), abs=1e-5)


def test_the_path_of_the_drift_text_expands_the_home_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "prose.txt").write_text("one two")
    assert read_drift_text("~/prose.txt") == "one two"


def test_drift_needs_an_adapter_and_some_text(model, tokenizer, tmp_path):
    (tmp_path / "empty.txt").touch()
    with pytest.raises(ValueError, match="has no adapter"):
        measure_drift(model, tokenizer, tmp_path / "empty.txt")
    with pytest.raises(DataError, match="too little text"):
        measure_drift(get_peft_model(create_tiny_model(), LoraConfig()), tokenizer, tmp_path / "empty.txt")
