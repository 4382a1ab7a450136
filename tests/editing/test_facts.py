"""Adding, correcting and erasing facts."""

import logging
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from peft import PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import ContinuousBatchingConfig, GenerationConfig

from peft_rce import Fact, RCEConfig, combine, facts_of
from peft_rce.concepts import facts as fact_tables
from peft_rce.data import DataError, encode_prompt
from peft_rce.editing import fact_training
from peft_rce.evaluation import exact_match
from peft_rce.evaluation.generation import generate_token_ids
from tests.editing.facts import (
    CLOZE,
    NUMBERS,
    ROWS,
    SKY,
    SKY_REPHRASED,
    TOKENIZER,
    UNRELATED,
    compute_logits,
    create_base,
    create_model,
    get_answer,
)
from tests.learning import PROMPT_LENGTH, compute_accuracy, create_task_batch, train_task

NEW_ROW = {"id": "new", "prompt": "Question: user or system?\nAnswer:", "completion": " yes"}


def assert_answers(model, rows):
    assert [get_answer(model, row["prompt"]) for row in rows] == [row["completion"] for row in rows]


def test_facts_answer_their_prompts_and_leave_others_unchanged(model, fact_ids):
    assert_answers(model, ROWS)
    assert torch.equal(compute_logits(model, UNRELATED), compute_logits(create_base(), UNRELATED))
    assert list(model.facts) == [Fact("sky", 2), Fact(fact_ids[1], 1), Fact("numbers", 1)]
    assert (len(model.facts), model.facts["sky"].phrasing_count) == (3, 2)
    assert "sky" in facts_of(model) and model.facts["sky"] in model.facts and "sea" not in model.facts


def test_a_correction_replaces_the_answer_of_every_phrasing(model):
    before = compute_logits(model, NUMBERS)
    row = {"id": "sky", "prompt": "Question: the sky is?\nAnswer:", "completion": " red"}
    assert model.add_facts([row], TOKENIZER) == ["sky"]
    assert [get_answer(model, prompt) for prompt in (SKY, SKY_REPHRASED, row["prompt"])] == [" red"] * 3
    assert (len(model.facts), model.facts["sky"].phrasing_count) == (3, 3)
    assert torch.equal(compute_logits(model, NUMBERS), before)


def test_a_row_without_an_id_replaces_only_the_same_prompt(model):
    rows = [{"prompt": NUMBERS, "completion": " five"}, {"prompt": NUMBERS.replace("one", "six"), "completion": " no"}]
    added = model.add_facts(rows, TOKENIZER)
    assert (added[0], len(model.facts), model.facts["numbers"].phrasing_count) == ("numbers", 4, 1)
    assert_answers(model, rows)


def test_a_prompt_returns_to_its_earlier_fact_when_the_later_is_erased(model):
    added = model.add_facts([{"id": "other", "prompt": NUMBERS, "completion": " five"}], TOKENIZER)
    assert added.collisions == ["row 1: fact 'other' takes over this prompt from fact 'numbers'"]
    assert get_answer(model, NUMBERS) == " five"
    assert model.facts.find_ids([{"prompt": NUMBERS, "completion": "x"}], TOKENIZER) == ["numbers", "other"]
    model.remove_facts("other")
    assert get_answer(model, NUMBERS) == " four"


def test_a_failed_cloze_row_is_trained_again_from_the_token_at_which_its_route_starts(monkeypatch):
    model, starts, train_facts = create_model(), [], fact_training.FactTrainer.train_facts

    def skip_first_training(trainer, facts, initial):
        starts.append(facts[0][0].start_position)
        return ((indices, vectors * trainer.is_retry) for indices, vectors in train_facts(trainer, facts, initial))

    monkeypatch.setattr(fact_training.FactTrainer, "train_facts", skip_first_training)
    assert model.add_facts(ROWS[2:3], TOKENIZER).not_learned == []
    with model.disable_adapter():
        expected = compute_logits(model, CLOZE)
    first_edited = int((compute_logits(model, CLOZE) != expected).any(-1).int().argmax())
    assert starts == [expected.shape[1] - 2, first_edited]
    assert_answers(model, ROWS[2:3])


def test_conflicting_and_unlearned_rows_are_reported(model, caplog):
    rows = [NEW_ROW, NEW_ROW | {"completion": " no"}, NEW_ROW | {"id": "last", "completion": " red"}]
    with caplog.at_level(logging.WARNING):
        added = model.add_facts(rows, TOKENIZER)
    assert added == ["new", "last"] and get_answer(model, NEW_ROW["prompt"]) == " red"
    assert added.not_learned == ["row 2: the model does not give the answer of fact 'new'"]
    assert added.collisions[0] == "row 2: the answer of fact 'new' differs from that of row 1, and replaces it"
    assert set(caplog.messages) >= {*added.not_learned, *added.collisions}


def test_an_erased_fact_is_not_in_the_file(model, tmp_path):
    model.save_pretrained(tmp_path / "before")
    added = model.add_facts([NEW_ROW, {"prompt": "Question: hi there\nAnswer:", "completion": " no"}], TOKENIZER)
    model.save_pretrained(tmp_path / "added")
    model.remove_facts(added)
    model.save_pretrained(tmp_path / "after")
    before, full, after = (
        load_file(tmp_path / name / "adapter_model.safetensors") for name in ("before", "added", "after")
    )
    # Only thresholds and random numbers record an erasure.
    changed = {name for name in after if name not in before or not torch.equal(before[name], after[name])}
    assert {name.rpartition(".")[2] for name in changed} <= {"manifest", "retired_revisions", "fact_keys_threshold"}
    full = b"".join(tensor.numpy().tobytes() for tensor in full.values())
    keys = model.facts.table.keys
    assert keys.suffix.any(1).tolist() == [model.facts.table.ids[index] in ("sky", "numbers") for index in keys.group]
    assert not any(text in full for text in (b"hi there", b"user or system", b"colour"))


def test_erasing_every_fact_restores_the_base_model(model, fact_ids, tmp_path):
    with pytest.raises(KeyError, match="unknown fact 'sea'"):
        model.remove_facts(["sky", "sea"])
    assert model.facts.find_ids(ROWS, TOKENIZER) == fact_ids
    model.remove_facts(iter(fact_ids))
    model.save_pretrained(tmp_path)
    assert torch.equal(compute_logits(model, SKY), compute_logits(create_base(), SKY))
    assert not [name for name in load_file(tmp_path / "adapter_model.safetensors") if "fact" in name]
    with pytest.raises(KeyError, match="row 1: no fact has this prompt"):
        model.facts.find_ids([{"prompt": CLOZE, "completion": "x"}], TOKENIZER)


def test_a_chat_fact_holds_in_other_contexts(model):
    def create_row(*context):
        return {
            "messages": [*context, {"role": "user", "content": "cat or dog?"}, {"role": "assistant", "content": "7"}]
        }

    history = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "hi there"}]
    system = {"role": "system", "content": "yes"}
    [fact_id] = model.add_facts([create_row(system)], TOKENIZER)
    assert exact_match(model, TOKENIZER, [create_row(), create_row(system, *history)]).accuracy == 1
    assert model.facts.find_ids([create_row(system)], TOKENIZER) == [fact_id]
    with pytest.raises(KeyError, match="no fact has this prompt"):
        model.facts.find_ids([create_row(*history)], TOKENIZER)


@pytest.mark.parametrize("phrasing_count", [1, 2])
def test_negatives_keep_their_answer_through_a_correction(model, phrasing_count):
    model.remove_facts("sky")
    rows, negative = ROWS[:phrasing_count], "Question: hi, what colour is the sky?\nAnswer:"
    expected = compute_logits(model, negative)
    model.add_facts(rows, TOKENIZER)
    assert not torch.equal(compute_logits(model, negative), expected)
    model.add_facts(rows, TOKENIZER, negatives=[negative])
    corrected = [row | {"completion": " red"} for row in rows]
    model.add_facts(corrected, TOKENIZER)
    assert torch.equal(compute_logits(model, negative), expected)
    assert_answers(model, corrected)


def test_a_string_negative_applies_to_a_chat_fact(model):
    rows, negative = [{"question": "the cat or the dog?", "answer": "7"}], "one cat or the dog?"
    messages = [{"role": "user", "content": negative}]
    expected = compute_logits(model, messages)
    model.add_facts(rows, TOKENIZER)
    assert not torch.equal(compute_logits(model, messages), expected)
    model.add_facts(rows, TOKENIZER, negatives=[negative])
    assert torch.equal(compute_logits(model, messages), expected)
    assert exact_match(model, TOKENIZER, rows).accuracy == 1


def test_facts_survive_training_rollback_and_combining(model, tmp_path, caplog):
    train_task(model, 0, 25)
    concept_accuracy = compute_accuracy(model, 0)
    model.add_facts([NEW_ROW], TOKENIZER)
    assert compute_accuracy(model, 0) == concept_accuracy > 0.5
    assert_answers(model, ROWS)
    [concept_prompt] = TOKENIZER.batch_decode(create_task_batch(0, 1)["input_ids"][:, :PROMPT_LENGTH])
    assert get_answer(model, concept_prompt) != " no"
    model.add_facts([{"prompt": concept_prompt, "completion": " no"}], TOKENIZER)
    assert get_answer(model, concept_prompt) == " no"
    model.concepts.rollback()
    assert len(model.concepts) == 0
    model.save_pretrained(tmp_path / "first")
    model = create_model()
    model.add_facts([row := ROWS[3] | {"completion": " nine"}], TOKENIZER)
    model.save_pretrained(tmp_path / "second")
    combine([tmp_path / "first", tmp_path / "second"], tmp_path / "both")
    assert "replaces 1 facts" in caplog.text
    assert_answers(PeftModel.from_pretrained(create_base(), tmp_path / "both"), [*ROWS[:3], row, NEW_ROW])


def test_an_inference_adapter_in_bfloat16_learns_without_side_effects(model, tmp_path):
    model.save_pretrained(tmp_path)
    loaded, stages = PeftModel.from_pretrained(create_base().bfloat16(), tmp_path), {}
    random_state = torch.get_rng_state()
    with torch.inference_mode():
        loaded.add_facts([NEW_ROW], TOKENIZER, progress=lambda stage, *counts: stages.update({stage: counts}))
    assert stages == dict.fromkeys(["computing keys", "training facts", "verifying rows"], (1, 1))
    assert torch.equal(torch.get_rng_state(), random_state)
    assert not any(parameter.requires_grad or parameter.grad is not None for parameter in loaded.parameters())
    assert_answers(loaded, [*ROWS, NEW_ROW])


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"text": "the sky is blue"}], "row 1: a fact needs a prompt"),
        ([NEW_ROW, NEW_ROW | {"id": "x" * 201}], "row 2: a fact id must be 1 to 200 printable"),
        ([NEW_ROW | {"id": "a\x1b[2J"}], "row 1: a fact id must be"),
        ([NEW_ROW, NEW_ROW | {"completion": " blue" * 300}], "row 2: the answer of a fact has at most 256 tokens"),
        ([NEW_ROW | {"prompt": " blue" * 300}], "row 1: a fact has at most 256 tokens with its prompt"),
    ],
)
def test_bad_rows_leave_the_library_unchanged(model, rows, message):
    library = model.concepts.library
    with pytest.raises(DataError, match=message):
        model.add_facts(rows, TOKENIZER)
    assert model.concepts.library is library


def test_too_many_facts_and_a_learned_gate_are_refused(model, monkeypatch):
    monkeypatch.setattr(fact_tables, "MAX_FACTS", 3)
    with pytest.raises(ValueError, match="at most 3 facts"):
        model.add_facts([NEW_ROW], tokenizer=None)
    with pytest.raises(ValueError, match="gate='learned'"):
        get_peft_model(create_base(), RCEConfig(gate="learned")).add_facts(ROWS, TOKENIZER)


def test_an_interrupted_call_is_invisible_and_excludes_other_threads(model):
    library = model.concepts.library

    def interrupt(stage, completed, total):
        if stage == "verifying rows":
            with ThreadPoolExecutor(1) as executor:
                assert executor.submit(get_answer, model, SKY).result() == " blue"
                assert isinstance(executor.submit(model.remove_facts, "sky").exception(), RuntimeError)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        model.add_facts([ROWS[0] | {"completion": " red"}], TOKENIZER, progress=interrupt)
    assert model.concepts.library is library


@pytest.mark.parametrize(
    ("model_type", "options", "uses_cache"),
    [
        ("gpt2", {}, True),
        ("mistral", {"sliding_window": 6}, True),
        ("lfm2", {"layer_types": ["conv", "full_attention"] * 2}, False),
    ],
)
def test_other_architectures_learn_facts(model_type, options, uses_cache):
    model = create_model(model_type, **options)
    assert model.add_facts(ROWS[2:], TOKENIZER).not_learned == []
    assert_answers(model, ROWS[2:])
    assert fact_training._CACHE_SUPPORT[model.concepts.runner] == uses_cache


@pytest.mark.parametrize(("has_instructions", "expected"), [(True, torch.bfloat16), (False, torch.float32)])
def test_facts_train_in_bfloat16_on_a_cpu_with_instructions_for_it(has_instructions, expected, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": has_instructions})
    monkeypatch.setattr(fact_training, "_MIN_AUTOCAST_TOKENS", 1)
    monkeypatch.setattr(fact_training, "_MIN_AUTOCAST_HIDDEN_SIZE", 1)
    model, passes = create_model(), []
    projection = model.get_base_model().model.layers[-1].mlp.up_proj
    projection.register_forward_hook(lambda module, args, output: passes.append((output.requires_grad, output.dtype)))
    assert model.add_facts(ROWS[2:], TOKENIZER).not_learned == []
    assert next(dtype for has_graph, dtype in passes if has_graph) == expected
    assert_answers(model, ROWS[2:])


def test_random_operations_match_a_dictionary(model, fact_ids):
    rng, answers = random.Random(0), {}
    prompts = {name: f"Question: {name} {name}\nAnswer:" for name in ("cat", "dog", "north", "seven")}
    for _ in range(8):
        fact_id = rng.choice(list(prompts))
        if fact_id in answers and rng.random() < 0.5:
            model.remove_facts(fact_id)
            del answers[fact_id]
        else:
            answers[fact_id] = rng.choice([" red", " green", " yes", " no"])
            model.add_facts([{"id": fact_id, "prompt": prompts[fact_id], "completion": answers[fact_id]}], TOKENIZER)
        assert [fact.id for fact in model.facts] == [*fact_ids, *answers]
        assert {name: get_answer(model, prompts[name]) for name in answers} == answers
    assert_answers(model, ROWS)


@pytest.mark.parametrize(
    "options",
    [{"do_sample": True, "temperature": 5.0, "top_k": 0}, {"repetition_penalty": 20.0}, {"num_beams": 3}],
    ids=["temperature", "penalty", "beams"],
)
def test_an_answer_is_exact_under_any_sampling_settings(model, options):
    torch.manual_seed(0)
    prompts = [encode_prompt(prompt, TOKENIZER) for prompt in [CLOZE] * 8 + [UNRELATED] * 8]
    answers = generate_token_ids(model, prompts, [TOKENIZER.eos_token_id], 6, **options)
    assert set(TOKENIZER.batch_decode(answers[:8], skip_special_tokens=True)) == {" north west"}
    assert (len(set(map(tuple, answers[8:]))) > 1) == ("do_sample" in options)


def test_an_answer_is_exact_in_a_sampled_batch(model):
    config = GenerationConfig(do_sample=True, temperature=5.0, max_new_tokens=6, eos_token_id=TOKENIZER.eos_token_id)
    prompts, batching = (
        [encode_prompt(CLOZE, TOKENIZER)] * 4,
        ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=64),
    )
    results = model.generate_batch(prompts, config, batching, progress_bar=False).values()
    assert [TOKENIZER.decode(r.generated_tokens, skip_special_tokens=True) for r in results] == [" north west"] * 4
