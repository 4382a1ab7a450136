from dataclasses import replace

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from peft_rce import AdapterError, RCEConfig
from peft_rce.data import DataError, encode_rows
from peft_rce.inspection import inspect_model, render_page
from peft_rce.inspection.activity import decode_tokens
from peft_rce.inspection.overlap import compute_overlaps
from peft_rce.inspection.report import describe_library
from peft_rce.loading import ModelSource
from tests.inspection.libraries import create_concept, create_report, create_rows
from tests.learning import create_rce_model, train_task
from tests.tiny import EOS, create_tiny_tokenizer

TOKENIZER = create_tiny_tokenizer()


@pytest.fixture(scope="module")
def model(workspace):
    return ModelSource.from_names(adapter=workspace / "adapter").load_model(device=torch.device("cpu"))


def test_overlap_is_the_fraction_of_shared_output_directions():
    report = create_report([create_concept("a", (0, 1)), create_concept("b", (1, 2)), create_concept("c", (3, 4))])
    assert report.overlap == [[1, 0.5, 0], [0.5, 1, 0], [0, 0, 1]]
    assert [(c.nearest, c.overlap) for c in report.concepts[:2]] == [("b", 0.5), ("a", 0.5)]


def test_overlap_ignores_scale_and_unused_rank():
    plane = torch.eye(4)[None, :, :2]
    skewed, line = plane @ torch.tensor([[9.0, 1.0], [0.0, 0.1]]), plane * torch.tensor([1.0, 0.0])
    assert compute_overlaps([plane, skewed, line, 0 * plane])[0].tolist() == pytest.approx([1, 1, 1, 0], abs=1e-5)


def test_sizes_are_correct_after_the_oldest_events_are_discarded():
    kinds = ["spawn", "admit", "add", "merge", "reject", "prune", "full", "remove"]
    report = create_report(
        [create_concept("a"), create_concept("b")], [(kind, step, None, "") for step, kind in enumerate(kinds)]
    )
    assert [event.size for event in report.events] == [3, 4, 5, 4, 4, 3, 3, 2]


def test_each_absent_parent_has_a_reason():
    concepts = [
        create_concept("m", parents=("a", "b"), replaces=("a", "b"), cost=2.0),
        create_concept("c", parents=("m",), cost=3.0),
        create_concept("d", parents=("r",)),
        create_concept("e", parents=("x",)),
    ]
    report = create_report(concepts, [("remove", 7, "r", "by its user")])
    assert report.description_length == 5
    assert report.departed == {
        "a": "replaced by m",
        "b": "replaced by m",
        "r": "removed at step 7: by its user",
        "x": "not in this library",
    }


def test_a_non_finite_metric_is_rejected():
    with pytest.raises(AdapterError, match="the gain of concept a is nan"):
        create_report([create_concept("a", gain=float("nan"))])


def test_each_concept_is_used_by_its_own_task_and_by_a_mixture(model):
    colors, numbers = create_rows("colors", 8, 5), create_rows("numbers", 8, 5)
    tasks = {"colors": colors, "numbers": numbers, "both": colors + numbers}
    activity = inspect_model(model, tasks, TOKENIZER, limit=8).activity
    first, second = (concept.id for concept in model.concepts)
    assert [task.rows for task in activity.tasks] == [8, 8, 8]
    assert min(activity.tasks[0].shares[first], activity.tasks[1].shares[second]) > 0.8
    assert activity.reuse == {first: 2, second: 2}
    for id, rows in ((first, colors), (second, numbers)):
        assert len(activity.top[id]) == 3
        assert {row.text for row in activity.top[id]} <= {row["prompt"] + row["completion"] + EOS for row in rows}


def test_traced_gates_equal_those_of_a_plain_forward_pass(model):
    rows, ids = create_rows("colors", 2) + create_rows("numbers", 2), model.concepts.library.ids
    (task,) = inspect_model(model, {"mixed": rows}, TOKENIZER).activity.tasks
    for shown, example in zip(task.examples, encode_rows(rows, TOKENIZER), strict=True):
        with torch.no_grad(), model.concepts.trace() as trace:
            model(input_ids=torch.tensor([example["input_ids"]]))
        gates = torch.tensor([[token.gates.get(id, 0.0) for id in ids] for token in shown.tokens])
        torch.testing.assert_close(gates, trace.gates[0], atol=2e-3, rtol=0)
        # The completion is a word and the end-of-text token, each predicted one position earlier.
        assert [token.answer for token in shown.tokens[-3:]] == [False, True, True]
        assert [shown.shares.get(id, 0.0) for id in ids] == pytest.approx(gates[-3:-1].mean(0).tolist(), abs=1e-3)


def test_rows_beyond_the_context_are_counted(model):
    long_rows = [{"prompt": " red" * 300, "completion": " red"}, {"prompt": " red", "completion": " red" * 300}]
    (task,) = inspect_model(model, {"long": long_rows}, TOKENIZER).activity.tasks
    assert (task.rows, len(task.examples[0].tokens)) == (1, 256)
    assert [note.split()[2].rstrip(":") for note in task.notes] == ["dropped", "truncated"]
    with pytest.raises(DataError, match=r"no row left.*256 tokens"):
        inspect_model(model, {"long": long_rows[:1]}, TOKENIZER)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"tasks": {"a": [{"text": "a b"}]}}, "needs the model's tokenizer"),
        ({"tasks": ["a.jsonl"]}, "must map names to data"),
        ({"limit": 0}, "`limit` must be at least 1"),
    ],
)
def test_an_invalid_argument_is_named_in_the_error(model, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        inspect_model(model, **arguments)


@pytest.mark.parametrize("settings", [{}, {"gate": "learned"}], ids=["discriminant", "learned"])
def test_a_model_in_training_is_unchanged(settings):
    model = train_task(create_rce_model(**settings), 0, 4).train()
    before = model.concepts.events
    report = inspect_model(model, {"prose": [{"text": "The cat and the dog"}]}, TOKENIZER)
    assert [concept.provisional for concept in report.concepts] == [True]
    assert report.activity.tasks[0].rows == 1
    assert model.training
    assert model.concepts.events == before
    assert next(iter(model.concepts)).provisional


def test_an_empty_library_edits_no_task():
    report = inspect_model(create_rce_model(), {"colors": create_rows("colors", 2)}, TOKENIZER)
    assert report.activity.tasks[0].base_fraction == 1
    assert "The library is empty" in render_page(report)


def test_tokens_keep_split_characters_and_leading_spaces():
    assert list(decode_tokens(TOKENIZER(" red é猫🙂")["input_ids"], TOKENIZER)) == [
        *(" red", " ", "", "é"),
        *("", "", "猫", "", "", "", "🙂"),
    ]
    backend = Tokenizer(models.WordLevel({"▁a": 0, "▁b": 1}))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    assert list(decode_tokens([0, 1, 0], PreTrainedTokenizerFast(tokenizer_object=backend))) == ["a", " b", " a"]


def test_keys_and_mixed_ranks_are_reported(model):
    first, second = model.concepts
    second = replace(second, edit=second.edit.pad_rank(first.edit.rank + 3), supersedes={first.id: (0,)})
    library = replace(model.concepts.library, stored=(first, second))
    report, unpadded = describe_library(library, RCEConfig(), "library"), inspect_model(model)
    assert [(concept.rank, concept.keys, concept.superseded_keys) for concept in report.concepts] == [
        (first.edit.rank, first.key_count - 1, 1),
        (first.edit.rank + 3, second.key_count, 0),
    ]
    assert report.overlap[0] == pytest.approx(unpadded.overlap[0], abs=1e-3)
