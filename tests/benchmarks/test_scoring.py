"""Decoding and scoring, with scripted and with random models."""

from dataclasses import replace

import pytest
import torch

from peft_rce.evaluation import generate
from peft_rce.evaluation.benchmarks import Decoding, Problem, Suite, load_benchmark, run_benchmark
from peft_rce.evaluation.benchmarks.problems import Question
from tests.tiny import CHAT_TEMPLATE, END_OF_TURN, EOS, create_tiny_model, create_tiny_tokenizer

TOKENIZER = create_tiny_tokenizer(chat_template=CHAT_TEMPLATE)


def create_scripted_model(script):
    """Return a model whose `generate` is constrained to `script(prompt, sampled)`, and a log of its prompts."""
    model, prompts = create_tiny_model(num_hidden_layers=1, max_position_embeddings=1024), []
    original = model.generate

    def generate_scripted(input_ids, attention_mask, **options):
        batch_prompts = [
            TOKENIZER.decode(ids[mask.bool()]) for ids, mask in zip(input_ids, attention_mask, strict=True)
        ]
        prompts.extend(batch_prompts)
        completions = [TOKENIZER(script(prompt, options["do_sample"]) + EOS)["input_ids"] for prompt in batch_prompts]

        def get_allowed_tokens(row, ids):
            return [completions[row][min(len(ids) - input_ids.shape[1], len(completions[row]) - 1)]]

        return original(
            input_ids=input_ids, attention_mask=attention_mask, prefix_allowed_tokens_fn=get_allowed_tokens, **options
        )

    model.generate = generate_scripted
    return model, prompts


def create_suite(*prompts, **fields):
    question = Question("", "blue", " blue", str.strip, **fields)
    return Suite([Problem(f"row {n}", (replace(question, prompt=prompt),)) for n, prompt in enumerate(prompts, 1)])


def test_batched_completions_equal_unbatched_completions_in_order():
    model, prompts = create_tiny_model(num_hidden_layers=1), ["sky", "what colour is the sky?", "one two", "a"]
    scores = run_benchmark(model, TOKENIZER, create_suite(*prompts, max_new_tokens=5), Decoding(batch_size=3))
    assert [row.replies for row in scores.rows] == [[generate(model, TOKENIZER, p, max_new_tokens=5)] for p in prompts]
    assert scores.tokens == sum(len(TOKENIZER(prompt)["input_ids"]) + 5 for prompt in prompts)
    assert scores.notes == ["4 rows with a completion that reached its token limit (first: row 1)"]


def test_decoding_ends_at_a_stop_string_in_the_completion_and_not_in_the_prompt():
    model, _ = create_scripted_model(lambda *_: "\nblue\n\n" + "x" * 50)
    scores = run_benchmark(model, TOKENIZER, create_suite("sky\n", stop_strings=("\n\n",)))
    assert (scores.rows[0].replies, scores.accuracy, scores.notes) == (["\nblue"], 1, [])
    assert scores.tokens == len(TOKENIZER("sky\n")["input_ids"] + TOKENIZER("\nblue\n\n")["input_ids"])


def test_a_prompt_that_is_too_long_counts_as_wrong_and_is_not_truncated():
    model, prompts = create_scripted_model(lambda *_: " blue")
    scores = run_benchmark(model, TOKENIZER, create_suite("#" * 20, "#" * 19), Decoding(max_length=20))
    assert prompts == ["#" * 19]
    assert [(row.too_long, row.correct) for row in scores.rows] == [(True, False), (False, True)]
    assert (scores.accuracy, scores.count, scores.too_long) == (0.5, 2, 1)
    assert scores.notes[0] == "1 row counted as wrong: too long for a context of 20 tokens (first: row 1)"


def test_a_suite_that_is_all_too_long_scores_zero():
    scores = run_benchmark(create_tiny_model(num_hidden_layers=1), TOKENIZER, create_suite("#" * 300))
    assert (scores.accuracy, scores.too_long, scores.tokens) == (0, 1, 0)


def test_self_consistency_selects_the_majority_answer():
    completions = iter([" red", " blue", "", "", "", " blue"])
    model, _ = create_scripted_model(lambda _, sampled: next(completions) if sampled else " green")
    [row] = run_benchmark(model, TOKENIZER, create_suite("sky"), Decoding(samples=6)).rows
    assert (row.prediction, row.correct, len(row.replies)) == ("blue", True, 6)


def test_sampling_is_seeded_and_restores_the_global_rng():
    model, suite, state = (
        create_tiny_model(num_hidden_layers=1),
        create_suite("sky", max_new_tokens=3),
        torch.get_rng_state(),
    )
    runs = [
        run_benchmark(model, TOKENIZER, suite, Decoding(samples=3, seed=seed)).rows[0].replies for seed in (0, 0, 1)
    ]
    assert runs[0] == runs[1] != runs[2]
    assert len(set(runs[0])) == 3
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(("second_attempt", "solved"), [("1\n1", True), ("1\n2", False)])
def test_arc_needs_every_grid_within_two_attempts(data, second_attempt, solved):
    model, _ = create_scripted_model(
        lambda prompt, sampled: "43" if "834" in prompt else second_attempt if sampled else "7"
    )
    [row] = run_benchmark(model, TOKENIZER, load_benchmark("arc-agi-2", data / "arc-agi-2")).rows
    assert (row.target, row.correct) == ("43\n\n1\n1", solved)
    assert row.prediction == ("43\n\n1\n1" if solved else "43\n\n7")


def test_zero_shot_reasoning_is_followed_by_the_answer_trigger(data):
    model, prompts = create_scripted_model(
        lambda prompt, _: " I_JUMP I_JUMP" if prompt.endswith("OUT:") else " Two jumps.\nIN: run"
    )
    scores = run_benchmark(model, TOKENIZER, load_benchmark("scan", data / "scan", cot=True, limit=1))
    assert prompts[1] == "IN: jump twice\nLet's think step by step. Two jumps.\nOUT:"
    assert scores.accuracy == 1


def test_chat_applies_the_template_and_stops_at_the_end_of_the_turn():
    model, prompts = create_scripted_model(lambda *_: f"blue{END_OF_TURN}more")
    assert run_benchmark(model, TOKENIZER, create_suite("sky"), Decoding(chat=True)).accuracy == 1
    assert prompts == [f"<s>[user]\nsky{END_OF_TURN}\n[assistant]\n"]
