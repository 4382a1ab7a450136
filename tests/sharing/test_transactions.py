"""An update loses nothing that was learned, an erasure is final, and no saved file has a hash of a prompt."""

import json
from dataclasses import replace
from functools import cache

import pytest
import torch
from safetensors.torch import load_file

from peft_rce import combine
from peft_rce.concepts.deserialization import deserialize_library
from peft_rce.concepts.serialization import (
    MANIFEST,
    AdapterError,
    compute_checksum,
    serialize_library,
)
from peft_rce.editing.fact_answers import AnswerLearner
from peft_rce.evolution.prompts import compute_digest
from peft_rce.sharing.updates import AdapterUpdate
from peft_rce.training import TrainingSettings, train
from tests.chats import (
    KINDS,
    TOKENIZER,
    add_facts,
    copy_model,
    create_base,
    create_chat,
    create_model,
    create_row,
    create_task_rows,
    encode_examples,
    encode_ids,
    is_edited,
    is_routed_to_fact,
    list_wrong_rows,
    load_model,
    teach_rows,
    train_rows,
)
from tests.compatibility import test_format_2 as format_2
from tests.sharing.adapters import read_files
from tests.sharing.test_privacy import list_values
from tests.tiny import END_OF_TURN, save_tiny_encoder

TASK_ROWS = create_task_rows("Sort", "AB")
RED = create_row(create_chat("red code for the job?"), "S", "red")
BLUE = create_row(create_chat("blue code for the job?"), "W", "blue")
TENANT_ROWS = [
    create_row(create_chat("Who runs the shop?", f"You work for {name}."), name[0], name) for name in ("Acme", "Zenith")
]
FACT_ROWS = [RED, BLUE, *TENANT_ROWS]
OTHER = create_row(create_chat("8190 + 77 = ?"), "N")
TAUGHT, NEGATIVE = "Delete the sky job?", "Delete no sky job?"


@cache
def teach_parent():
    model = train_rows(create_model(), TASK_ROWS)
    assert add_facts(model, FACT_ROWS).collisions == []
    assert list_wrong_rows(model, TASK_ROWS + FACT_ROWS) == []
    return model


@pytest.fixture
def model():
    """A model with the concept of `TASK_ROWS` and the facts of `FACT_ROWS`."""
    return copy_model(teach_parent())


@pytest.fixture
def combine_models(tmp_path_factory):
    def combine_models(*models):
        directory = tmp_path_factory.mktemp("versions")
        for index, model in enumerate(models):
            model.save_pretrained(directory / str(index))
        combine([directory / str(index) for index in range(len(models))], directory / "combined")
        return load_model(directory / "combined")

    return combine_models


def combine_in_both_orders(combine_models, *models):
    return [combine_models(*models), combine_models(*reversed(models))]


def relabel_rows(rows, completion):
    return [row | {"completion": completion} for row in rows]


def test_new_concept_keeps_the_training_prompts_of_older_concepts(model):
    second = create_task_rows("Sort now", "CD", seed=1)
    train_rows(train_rows(model, second), create_task_rows("Now sort", "EF", seed=2), 8)
    assert len(model.concepts) == 3
    assert list_wrong_rows(model, TASK_ROWS + FACT_ROWS + second) == []


@cache
def correct_task_row():
    model = copy_model(teach_parent())
    return model, add_facts(model, [TASK_ROWS[0] | {"completion": "X", "id": "exception"}])


@cache
def retrain_corrected_row():
    return train_rows(copy_model(correct_task_row()[0]), relabel_rows(TASK_ROWS[:1], "Y"))


def test_fact_takes_only_its_own_prompt_from_a_concept():
    assert list_wrong_rows(correct_task_row()[0], relabel_rows(TASK_ROWS[:1], "X") + TASK_ROWS[1:]) == []


def test_newer_training_supersedes_a_fact_until_it_is_rolled_back():
    model = copy_model(retrain_corrected_row())
    assert list_wrong_rows(model, relabel_rows(TASK_ROWS[:1], "Y")) == []
    assert any(event.kind == "supersede" and "fact" in event.reason for event in model.concepts.events)
    model.concepts.rollback()
    assert list_wrong_rows(model, relabel_rows(TASK_ROWS[:1], "X") + TASK_ROWS[1:]) == []


def test_combine_keeps_a_new_fact_on_a_prompt_that_a_concept_had_superseded(combine_models):
    parent = retrain_corrected_row()
    add_facts(fork := copy_model(parent), rows := [TASK_ROWS[0] | {"completion": "Z", "id": "later"}])
    for model in [fork, *combine_in_both_orders(combine_models, parent, fork)]:
        assert list_wrong_rows(model, rows) == []


def test_rollback_after_a_run_that_added_nothing_keeps_the_run_before(model, tmp_path):
    train_rows(model, TASK_ROWS, 4).save_pretrained(tmp_path)
    assert model.concepts.library.ids == teach_parent().concepts.library.ids
    model = load_model(tmp_path)
    model.concepts.rollback()
    assert list_wrong_rows(model, TASK_ROWS) == []
    model.concepts.rollback()
    assert len(model.concepts) == 0


@cache
def replace_task():
    model = train_rows(copy_model(teach_parent()), relabel_rows(TASK_ROWS, "R"), 12)
    assert len(model.concepts) == 1
    assert list_wrong_rows(model, relabel_rows(TASK_ROWS, "R")) == []
    return model


def test_combine_keeps_a_replacement(combine_models):
    for model in combine_in_both_orders(combine_models, teach_parent(), replace_task()):
        assert list_wrong_rows(model, relabel_rows(TASK_ROWS, "R")) == []


def test_combine_keeps_the_removal_of_a_replacement(combine_models):
    fork = copy_model(replace_task())
    fork.concepts.remove(fork.concepts.library.ids[0])
    # A library that received the replacement through `combine` does not store the concept that it replaced.
    for sibling in (replace_task(), combine_models(create_model(), replace_task())):
        for model in combine_in_both_orders(combine_models, sibling, fork):
            assert list_wrong_rows(model, TASK_ROWS) == []


def test_combine_of_three_versions_keeps_a_removal(combine_models):
    parent = copy_model(teach_parent())
    parent.remove_facts([fact.id for fact in parent.facts])
    fork = copy_model(parent)
    fork.concepts.remove(fork.concepts.library.ids[0])
    assert len(combine_models(create_model(), fork, parent).concepts) == 0


@cache
def correct_blue():
    add_facts(model := copy_model(teach_parent()), [BLUE | {"completion": "V"}])
    return model


def test_combine_keeps_a_correction_and_an_erasure_from_different_forks(model, combine_models):
    model.remove_facts("red")
    for combined in combine_in_both_orders(combine_models, model, correct_blue()):
        assert "red" not in combined.facts
        assert list_wrong_rows(combined, [BLUE | {"completion": "V"}, *TENANT_ROWS, *TASK_ROWS]) == []
        assert not is_routed_to_fact(combined, RED["prompt"])


@pytest.mark.parametrize("row", [RED, TENANT_ROWS[0]], ids=["similar question", "other tenant"])
def test_erased_prompt_does_not_fall_to_a_neighbor(model, row, combine_models):
    unprotected, library = copy_model(model), model.concepts.library
    unprotected.concepts.adapter.engine.set_library(replace(library, facts=library.facts.remove_facts([row["id"]])))
    assert is_routed_to_fact(unprotected, row["prompt"])

    model.remove_facts(row["id"])
    for version in [model, *combine_in_both_orders(combine_models, model, teach_parent())]:
        assert not is_routed_to_fact(version, row["prompt"])
        assert list_wrong_rows(version, [other for other in FACT_ROWS if other is not row]) == []


def test_erased_prompt_does_not_fall_to_a_neighbor_that_another_fork_corrected(model, combine_models):
    """Neither fork has the erased fact, so only the thresholds of its neighbor record it."""
    prompt = create_chat("Blue code for the job?")
    model.remove_facts(add_facts(model, [create_row(prompt, "X")]))
    assert is_routed_to_fact(correct_blue(), prompt)
    for combined in combine_in_both_orders(combine_models, model, correct_blue()):
        assert list_wrong_rows(combined, [BLUE | {"completion": "V"}]) == []
        assert not is_routed_to_fact(combined, prompt)


def test_correction_under_a_new_phrasing_reaches_the_old_phrasing(model):
    """A random model generalizes from the sampled contexts for only some answers, and "U" is one."""
    add_facts(model, rows := [create_row(create_chat("Tell me the cheap code"), "U", "blue")])
    assert list_wrong_rows(model, [*rows, BLUE | {"completion": "U"}]) == []


def test_answer_that_contains_the_text_of_the_end_token_is_not_cut(model):
    add_facts(model, rows := [OTHER | {"completion": f"a{END_OF_TURN}b"}])
    [example] = encode_examples(model, rows)
    assert list(example["input_ids"]).count(TOKENIZER.convert_tokens_to_ids(END_OF_TURN)) == 2
    assert list_wrong_rows(model, rows) == []


def test_correction_that_is_not_learned_keeps_the_earlier_answer(model, monkeypatch):
    def learn_nothing(self, updates, *_):
        return {update.id: torch.zeros_like(model.facts.table.vectors[0]) for update in updates}

    for name in ("learn_answers", "relearn_answers"):
        monkeypatch.setattr(AnswerLearner, name, learn_nothing)
    added = model.add_facts([BLUE | {"completion": "V"}], TOKENIZER)
    assert (list(added), added.failed_corrections) == ([], ["blue"])
    assert list_wrong_rows(model, FACT_ROWS) == []


@cache
def teach_with_negative(kind):
    rows = [create_row(create_chat(TAUGHT), "A")]
    assert is_edited(teach_rows(create_model(), kind, rows), create_chat(NEGATIVE))
    return teach_rows(create_model(), kind, rows, negatives=[NEGATIVE])


@pytest.mark.parametrize("kind", KINDS)
def test_string_negative_holds_under_any_system_prompt(kind):
    for system in (None, "You work for Acme.", "HELP DESK #7"):
        assert is_edited(teach_with_negative(kind), create_chat(TAUGHT, system))
        assert not is_edited(teach_with_negative(kind), create_chat(NEGATIVE, system))


@pytest.mark.parametrize(("kind", "later_kind"), [("concept", "fact"), ("fact", "concept")])
def test_saved_negative_holds_through_a_later_update_and_its_rollback(kind, later_kind, tmp_path):
    teach_with_negative(kind).save_pretrained(tmp_path)
    rows = [create_row(create_chat("Delete my sky job?"), "B")]
    model = teach_rows(load_model(tmp_path), later_kind, rows)
    assert list_wrong_rows(model, rows) == []
    assert not is_edited(model, create_chat(NEGATIVE))
    model.concepts.rollback()
    assert not is_edited(model, create_chat(NEGATIVE))
    assert (model.concepts.library.negatives is None) == (kind == "concept")


def test_negatives_keep_the_answers_that_they_already_have(model, combine_models):
    rephrasing = create_row(create_chat("Blue code for the job?"), "W")
    flows = [*TASK_ROWS[:4], RED, rephrasing]
    assert list_wrong_rows(model, flows) == []
    train_rows(model, [OTHER], negatives=[{"messages": row["prompt"]} for row in flows])
    for version in [model, *combine_in_both_orders(combine_models, model, teach_parent())]:
        assert list_wrong_rows(version, [*flows, *TASK_ROWS, OTHER]) == []


@pytest.mark.parametrize("kind", [*KINDS, "task"])
def test_negative_holds_against_the_other_library_of_a_join(kind, combine_models, tmp_path):
    negative = "Sort two red two red two red" if kind == "task" else NEGATIVE
    rows = TASK_ROWS if kind == "task" else [create_row(create_chat(TAUGHT), "A")]
    other = teach_parent() if kind == "task" else teach_rows(create_model(), kind, rows)
    assert is_edited(other, create_chat(negative))
    add_facts(model := create_model(), [OTHER], negatives=[negative])
    versions = combine_in_both_orders(combine_models, model, other)
    other.save_pretrained(tmp_path)
    model.concepts.add(tmp_path)
    # In the last version, both sides have the concept, and only the second has applied the negative to it.
    for version in [*versions, model, combine_models(other, model)]:
        assert not is_edited(version, create_chat(negative))
        assert list_wrong_rows(version, [*rows, OTHER]) == []
    exported = model.concepts.export(tmp_path / "exported", list(model.concepts)) if kind == "task" else tmp_path
    assert not any("negative" in name or "veto" in name for name in load_file(exported / "adapter_model.safetensors"))


def test_negative_that_a_concept_answers_goes_to_its_replacement(model, combine_models):
    add_facts(model, [OTHER], negatives=[{"messages": row["prompt"]} for row in TASK_ROWS[:4]])
    for version in combine_in_both_orders(combine_models, model, replace_task()):
        assert list_wrong_rows(version, relabel_rows(TASK_ROWS, "R")) == []


def list_digests(model, rows):
    """Return the unsalted hashes of the prompts and of the examples of `rows`."""
    prompts = [encode_ids(model, row["prompt"])[0].tolist() for row in rows]
    examples = [list(map(int, example["input_ids"])) for example in encode_examples(model, rows)]
    parts = [(prompt, ids[len(prompt) :]) for prompt, ids in zip(prompts, examples, strict=True)]
    return {*map(compute_digest, prompts + examples), *(compute_digest(*pair) for pair in parts)}


def find_digests(directory, digests):
    """Return the files that have any of `digests` in binary, decimal or hexadecimal form, or in a pickled value."""
    patterns = [form for d in digests for form in (d.to_bytes(8, "little"), str(d).encode(), f"{d:016x}".encode()[:12])]
    return [name for name, content in read_files(directory).items() if any(form in content for form in patterns)]


def test_adapter_has_no_hash_of_a_prompt(tmp_path):
    retrain_corrected_row().save_pretrained(tmp_path)
    assert find_digests(tmp_path, list_digests(teach_parent(), TASK_ROWS + FACT_ROWS)) == []


def test_checkpoint_has_no_hash_of_a_prompt(tmp_path):
    def interrupt_training(stage, step, step_count):
        if step == 3:
            raise KeyboardInterrupt

    create_base().save_pretrained(tmp_path / "base")
    TOKENIZER.save_pretrained(tmp_path / "base")
    with pytest.raises(KeyboardInterrupt):
        settings = TrainingSettings(checkpoint_steps=2)
        train(tmp_path / "base", TASK_ROWS, tmp_path / "out", settings=settings, progress=interrupt_training)
    digests = list_digests(teach_parent(), TASK_ROWS)
    values = list(list_values(read_files(tmp_path / "out")["unfinished/checkpoint-2/optimizer.pt"]))
    assert "seen" in [value for value in values if isinstance(value, str)]
    numbers = [value.flatten().tolist() if torch.is_tensor(value) else [value] for value in values]
    assert digests.isdisjoint(number for part in numbers for number in part if isinstance(number, int))
    assert find_digests(tmp_path / "out", digests) == []


@pytest.mark.parametrize("labels", ["A" * 31 + "B", "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdef"], ids=["outlier", "distinct"])
def test_run_of_32_rows_saves_no_key_of_a_single_prompt(labels):
    rows = [row | {"completion": label} for row, label in zip([*TASK_ROWS[:31], OTHER], labels, strict=True)]
    [concept] = train_rows(create_model(), rows, 8).concepts
    assert concept.rows == 32
    assert concept.gate.keys.count.min() > 1


def test_hashes_of_format_2_are_dropped_at_the_next_save(tmp_path):
    source = format_2.DIRECTORY / "adapter"
    tensors = load_file(source / "adapter_model.safetensors")
    digests = {d for name, tensor in tensors.items() if name.endswith("_digest") for d in tensor.tolist() if d > 2**32}
    assert find_digests(source, digests) == ["adapter_model.safetensors"]
    model = format_2.load_adapter()
    hashed_ids = [fact.id.encode() for fact in model.facts if fact.id.startswith("fact-")]
    assert hashed_ids

    model.save_pretrained(tmp_path / "saved")
    AdapterUpdate.from_name(source).save_adapter(tmp_path / "updated")
    assert len(combine([source, tmp_path / "saved"], tmp_path / "combined").facts) == len(model.facts)
    assert find_digests(tmp_path, digests) == []
    assert not any(id in content for id in hashed_ids for content in read_files(tmp_path).values())


@pytest.fixture(scope="module")
def saved_tensors(tmp_path_factory):
    """The tensors of a library that uses every part of format 3."""
    model = copy_model(teach_parent(), encoder=str(save_tiny_encoder(tmp_path_factory.mktemp("encoder"))))
    add_facts(model, [OTHER], negatives=[NEGATIVE])
    model.remove_facts("red")
    tensors = serialize_library(model.concepts.adapter.get_saved_library())
    assert tensors.keys() >= {"negative_embeddings", "fact_keys_embedding", "fact_keys_system", "retired_revisions"}
    return tensors


def update_checksums(tensors):
    manifest = json.loads(tensors[MANIFEST].numpy().tobytes())
    del manifest["checksum"]
    manifest["checksums"] = {name: compute_checksum(tensor) for name, tensor in tensors.items() if name != MANIFEST}
    content = json.dumps(manifest | {"checksum": compute_checksum(json.dumps(manifest).encode())}).encode()
    return tensors | {MANIFEST: torch.frombuffer(bytearray(content), dtype=torch.uint8)}


def is_readable(tensors):
    try:
        deserialize_library(tensors)
    except AdapterError:
        return False
    return True


def test_missing_or_changed_tensor_is_an_adapter_error(saved_tensors):
    for name, tensor in saved_tensors.items():
        assert not is_readable({key: value for key, value in saved_tensors.items() if key != name}), name
        assert not is_readable(saved_tensors | {name: tensor + 1}), name


@pytest.mark.parametrize(
    "damage",
    [lambda t: t.flatten()[0], lambda t: t[..., None], lambda t: t * float("nan"), lambda t: torch.cat([t, t])],
    ids=["scalar", "extra axis", "not finite", "extra rows"],
)
def test_invalid_tensor_with_a_valid_checksum_is_an_adapter_error(saved_tensors, damage):
    assert is_readable(update_checksums(saved_tensors))
    # `retired_revisions` can have any length.
    names = saved_tensors.keys() - {MANIFEST, "retired_revisions"}
    assert [n for n in names if is_readable(update_checksums(saved_tensors | {n: damage(saved_tensors[n])}))] == []


def test_fact_that_takes_a_prompt_from_a_concept_is_reported():
    assert len(correct_task_row()[1].superseded) == 1


def test_rejected_run_names_the_facts_that_keep_its_prompts():
    trained = train_rows(copy_model(correct_task_row()[0]), TASK_ROWS)
    assert "Facts keep answering 1 of its prompts" in trained.concepts.summary()
