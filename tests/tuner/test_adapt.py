import copy
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from peft import PeftModel
from torch.optim.optimizer import register_optimizer_step_pre_hook

from peft_rce.data import DataError
from peft_rce.evaluation import exact_match
from peft_rce.modeling import training_step
from tests.learning import (
    compute_accuracy,
    compute_logits,
    create_base_model,
    create_optimizer,
    create_rce_model,
    create_task_batch,
    run_steps,
    train_task,
)
from tests.tiny import create_tiny_tokenizer

TOKENIZER = create_tiny_tokenizer()
EXAMPLES = [{"prompt": f"Question: {word}\nAnswer:", "completion": " yes"} for word in ("cat", "dog", "sky", "east")]
PROMPT = "The cat and the dog walk north, south, east and west."


def compute_exact_match(model):
    return exact_match(model, TOKENIZER, EXAMPLES, predictions=False).accuracy


def is_same_state(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first)


@pytest.fixture(scope="module")
def adapter_directory(tmp_path_factory):
    train_task(create_rce_model(), 0).save_pretrained(directory := tmp_path_factory.mktemp("adapter"))
    return directory


@pytest.fixture
def model(adapter_directory):
    return PeftModel.from_pretrained(create_base_model(), adapter_directory)


def test_examples_are_learned_inside_the_block_and_undone_after(model):
    before = copy.deepcopy(model.state_dict())
    with torch.inference_mode(), model.adapt(EXAMPLES, TOKENIZER, learning_rate=1e-2) as result:
        assert len(result.concepts) == 1
        assert compute_exact_match(model) == compute_accuracy(model, 0) == 1
    assert compute_exact_match(model) == 0
    assert is_same_state(model.state_dict(), before)
    assert not any(parameter.requires_grad or parameter.grad is not None for parameter in model.parameters())
    assert not any(module.training for module in model.modules())


def test_keep_preserves_the_concept_unless_the_block_raises(model):
    with pytest.raises(ZeroDivisionError), model.adapt(EXAMPLES, TOKENIZER, keep=True):
        _ = 1 / 0
    assert len(model.concepts) == 1
    with model.adapt(EXAMPLES, TOKENIZER, learning_rate=1e-2) as result:
        result.keep()
    assert compute_exact_match(model) == compute_accuracy(model, 0) == 1


def test_a_prompt_is_learned_only_when_the_model_fails_on_it(model):
    ids = TOKENIZER(PROMPT, return_tensors="pt")["input_ids"]
    before = model(ids, labels=ids).loss
    with model.adapt(PROMPT, TOKENIZER, learning_rate=1e-2):
        assert model(ids, labels=ids).loss < before - 0.5
    model.peft_config["default"].spawn_score = 1e9
    with model.adapt(PROMPT, TOKENIZER) as result:
        assert result.concepts == []
        assert "does not fail" in result.summary
        assert model(ids, labels=ids).loss == before


def test_adapt_does_not_change_an_interrupted_training_run():
    batches, results = [create_task_batch(0, 8, seed=seed) for seed in range(12)], []
    for interrupted in (False, True):
        model = create_rce_model()
        model.concepts.use_tokenizer(TOKENIZER)
        optimizer = create_optimizer(model)
        run_steps(model, optimizer, batches[:6])
        if interrupted:
            with model.adapt(EXAMPLES, TOKENIZER):
                assert len(model.concepts) == 2
        results.append(compute_logits(run_steps(model, optimizer, batches[6:]), batches[0]["input_ids"]))
    assert torch.equal(*results)


def test_a_string_that_names_a_data_file_is_read_as_that_file(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(DataError, match=r"no such file: rows\.jsonl"), model.adapt("rows.jsonl", TOKENIZER):
        pass
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, EXAMPLES)))
    with model.adapt("rows.jsonl", TOKENIZER, learning_rate=1e-2) as result:
        assert [concept.rows for concept in result.concepts] == [len(EXAMPLES)]
        assert compute_exact_match(model) == 1


def test_other_threads_see_the_previous_library_at_every_step(model):
    prompt_ids = TOKENIZER(EXAMPLES[0]["prompt"], return_tensors="pt")["input_ids"]
    inputs, observations = [prompt_ids, create_task_batch(0, 2)["input_ids"]], []

    def observe_model():
        # Gradients stay enabled, as in a caller that omits `no_grad`.
        return model.concepts.library.ids, [model(input_ids).logits.tolist() for input_ids in inputs]

    def observe_from_other_thread(*_):
        observations.append(executor.submit(observe_model).result())

    expected = observe_model()
    with (
        ThreadPoolExecutor(1) as executor,
        register_optimizer_step_pre_hook(observe_from_other_thread),
        model.adapt(EXAMPLES, TOKENIZER, steps=6, learning_rate=1e-2) as result,
    ):
        observe_from_other_thread()
        assert observe_model()[1][0] != expected[1][0]
    assert [concept.steps for concept in result.concepts] == [6]
    assert observations == [expected] * 7


def test_other_threads_cannot_change_the_library_until_the_block_ends(model):
    def adapt_model():
        with model.adapt(EXAMPLES, TOKENIZER, steps=2) as result:
            return len(result.concepts)

    before, (concept,) = copy.deepcopy(model.state_dict()), model.concepts
    with ThreadPoolExecutor(1) as executor:
        with model.adapt(EXAMPLES, TOKENIZER, steps=2):
            for change in (adapt_model, model.concepts.rollback, lambda: model.concepts.remove(concept.id)):
                with pytest.raises(RuntimeError, match="in progress in another thread"):
                    executor.submit(change).result()
        assert executor.submit(adapt_model).result() == 1
    assert is_same_state(model.state_dict(), before)


def test_generate_never_changes_the_library(model):
    before = copy.deepcopy(model.state_dict())
    model.generate(**TOKENIZER(PROMPT, return_tensors="pt"), max_new_tokens=5)
    assert is_same_state(model.state_dict(), before)


@pytest.mark.parametrize(("examples", "options"), [("", {}), ([], {}), (EXAMPLES, {"steps": 0})])
def test_invalid_input_is_rejected(model, examples, options):
    with (
        pytest.raises(ValueError, match=r"needs from 3|no usable rows|positive"),
        model.adapt(examples, TOKENIZER, **options),
    ):
        pass
    assert compute_accuracy(model, 0) == 1


def test_packing_and_activation_caching_change_no_concept(monkeypatch):
    def adapt_and_count_passes():
        model, calls = create_rce_model().eval(), []
        lowest = next(model.concepts.runner.decoder.layers[0].children())
        with lowest.register_forward_hook(lambda *_: calls.append(1)), model.adapt(rows, TOKENIZER) as result:
            return result.concepts[0].edit.tensors, len(calls)

    rows = [row | {"prompt": "very " * 3 * n + row["prompt"]} for n, row in enumerate(EXAMPLES)]
    optimized, optimized_count = adapt_and_count_passes()
    monkeypatch.setattr(training_step, "isolates_sequences", lambda model: False)
    monkeypatch.setattr(training_step.ActivationCache, "is_exact", lambda self: False)
    reference, reference_count = adapt_and_count_passes()
    torch.testing.assert_close(optimized, reference, rtol=1e-2, atol=1e-3)
    assert reference_count - optimized_count >= 16
