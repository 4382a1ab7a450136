"""An explanation must agree with the routing of a plain forward pass."""

import random
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from peft_rce.data import DataError
from peft_rce.inspection import explain_prompt, inspect_model
from peft_rce.loading import ModelSource
from tests.inspection.libraries import TASK_WORDS, create_rows
from tests.learning import create_rce_model, create_task_batch, train_task
from tests.tiny import CHAT_TEMPLATE, create_tiny_tokenizer

TOKENIZER = create_tiny_tokenizer()
FORMAT_1 = Path(__file__).parents[1] / "compatibility" / "format_1"
FACTS = [
    {"id": "sky", "prompt": "Question: what colour is the sky?\nAnswer:", "completion": " blue"},
    {"id": "cat", "prompt": "Question: does the cat walk north?\nAnswer:", "completion": " yes"},
]


@pytest.fixture
def model(workspace):
    return ModelSource.from_names(adapter=workspace / "adapter").load_model(device=torch.device("cpu"))


@torch.no_grad()
def trace_gates(model, input_ids):
    with model.concepts.trace() as trace:
        model(input_ids=torch.tensor([input_ids]))
    return trace.gates[0]


def assert_agreement(model, explanation, input_ids):
    gates, selected, runner_up = trace_gates(model, input_ids), explanation.selected, explanation.runner_up
    weights = dict(zip(model.concepts.library.ids, gates[-1].tolist(), strict=True))
    assert explanation.edited_token_count == (gates != 0).any(-1).sum()
    assert (selected.weight if selected else 0) == pytest.approx(max(weights.values()), abs=1e-4)
    assert not (selected and runner_up) or selected.id != runner_up.id
    for candidate in filter(None, (selected, runner_up)):
        assert candidate.weight == pytest.approx(weights[candidate.id], abs=1e-4)
        assert (candidate.status == "selected") == (candidate.weight > 0)
        assert candidate.threshold is None or (
            (candidate.score < candidate.threshold) == (candidate.status == "below threshold")
        )


def test_keyed_routes_agree_with_the_router_when_accepted_held_or_missed(model):
    rng, words, outcomes = random.Random(0), [*" ".join(TASK_WORDS.values()).split(), "cat", "walk"], set()
    prompts = [row["prompt"] + tail for task in TASK_WORDS for row in create_rows(task, 3) for tail in ("", " cat")]
    prompts += [" ".join(rng.choices(words, k=rng.randint(1, 8))) + rng.choice(["", ":"]) for _ in range(30)]
    for prompt in prompts:
        explanation = explain_prompt(model, TOKENIZER, prompt)
        assert_agreement(model, explanation, TOKENIZER(prompt)["input_ids"])
        assert explanation.runner_up is not None
        selected = explanation.selected
        outcomes.add(selected and ("held" if selected.position < explanation.token_count - 1 else "accepted"))
    assert outcomes == {None, "held", "accepted"}


def test_a_held_route_has_the_score_of_the_token_that_was_accepted(model):
    prompt = create_rows("colors", 1)[0]["prompt"]
    accepted, held = (explain_prompt(model, TOKENIZER, text).selected for text in (prompt, prompt + " cat"))
    assert held == replace(accepted, score=pytest.approx(accepted.score, abs=1e-4))


@pytest.mark.parametrize("name", ["three_concepts", "paper", "mixed"])
def test_format_1_concepts_and_a_learned_gate_agree_with_the_router(name, monkeypatch):
    monkeypatch.setattr(
        "peft_rce.inspection.explanation.encode_user_prompt", lambda text, *_, **__: list(map(int, text.split()))
    )
    base = AutoModelForCausalLM.from_pretrained(FORMAT_1 / "base")
    model = PeftModel.from_pretrained(base, FORMAT_1 / ("adapter" if name == "mixed" else name), is_trainable=True)
    model = train_task(model, 3, 20) if name == "mixed" else model.eval()
    selected_ids = set()
    for task in range(4):
        for length in (1, 3, 7, 8):
            input_ids = create_task_batch(task, 1)["input_ids"][0, :length].tolist()
            explanation = explain_prompt(model, TOKENIZER, " ".join(map(str, input_ids)))
            assert_agreement(model, explanation, input_ids)
            selected_ids |= {explanation.selected.id} if explanation.selected else set()
    assert len(selected_ids) > 1
    assert {model.concepts[id].key_count > 0 for id in selected_ids} == {False, name == "mixed"}


def test_keys_are_scored_after_the_edits_below_their_layer():
    model = create_rce_model(layers_to_transform=[0, 2], init_weights=False)
    model.add_facts(FACTS, TOKENIZER)
    for row in FACTS:
        selected = explain_prompt(model.eval(), TOKENIZER, row["prompt"]).selected
        concept_weight = trace_gates(model, TOKENIZER(row["prompt"])["input_ids"])[-1, 0]
        assert selected.kind == ("concept" if concept_weight else "fact")


def test_the_runner_up_is_selected_after_the_selected_fact_is_erased(model):
    prompt = create_rows("colors", 1)[0]["prompt"]
    concept = explain_prompt(model, TOKENIZER, prompt).selected
    model.add_facts([{"id": "override", "prompt": prompt, "completion": " dog"}, *FACTS], TOKENIZER)
    explanation = explain_prompt(model, TOKENIZER, prompt)
    assert (explanation.selected.kind, explanation.selected.id) == ("fact", "override")
    assert explanation.selected.score == pytest.approx(1, abs=1e-3)
    assert explanation.runner_up == replace(concept, status="outranked", weight=0.0)
    assert not trace_gates(model, TOKENIZER(prompt)["input_ids"])[-1].any()

    (task,) = inspect_model(model, {"facts": FACTS}, TOKENIZER).activity.tasks
    # The last prompt token predicts the word of the completion, and that word predicts the end-of-text token.
    assert [row.tokens[-3].fact for row in task.examples] == ["sky", "cat"]
    assert task.fact_share == sum(token.fact is not None for row in task.examples for token in row.tokens[-3:-1]) / 4
    assert task.base_fraction == 0
    model.remove_facts(["override"])
    assert explain_prompt(model, TOKENIZER, prompt).selected == concept


def test_a_chat_fact_needs_its_template():
    model, tokenizer, text = (
        create_rce_model(),
        create_tiny_tokenizer(chat_template=CHAT_TEMPLATE),
        "the cat and the dog walk north",
    )
    assert explain_prompt(model, tokenizer, text).to_dict()["runner_up"] is None
    messages = [{"role": "user", "content": text}, {"role": "assistant", "content": "yes"}]
    model.add_facts([{"id": "walk", "messages": messages}], tokenizer)
    explanation = explain_prompt(model, tokenizer, text, chat=True)
    assert explanation == explain_prompt(model, tokenizer, messages[:1])
    assert (explanation.selected.id, explanation.runner_up, explanation.edited_token_count) == ("walk", None, 1)
    plain = explain_prompt(model, tokenizer, f"<s>[user]\n{text}")
    assert (plain.selected, plain.runner_up.id, plain.runner_up.status) == (None, "walk", "needs chat template")


@pytest.mark.parametrize(("prompt", "message"), [("", "is empty"), ([], "is empty"), (" red" * 300, "300 tokens")])
def test_an_empty_or_overlong_prompt_is_rejected(prompt, message):
    with pytest.raises(DataError, match=message):
        explain_prompt(create_rce_model(), TOKENIZER, prompt)
