"""Saves that are interrupted, and the card that a save writes."""

import os
import re
import shutil
import stat
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

from peft_rce import AdapterError, combine, concepts_of
from peft_rce.concepts.facts import FactTable, create_uids
from peft_rce.sharing.card import get_hub_id
from tests.learning import create_base_model
from tests.sharing.adapters import assert_same_logits, load_adapter, read_files

USER_TEXT = "# Für den Support\n\nAsk Ada.\n\n---\n\n    indented"


@pytest.fixture
def directory(trained, tmp_path):
    return shutil.copytree(trained[0], tmp_path / "adapter")


@pytest.fixture
def joined_model(trained):
    model = load_adapter(trained[0])
    model.concepts.add(trained[1])
    return model


def test_a_full_disk_leaves_the_earlier_adapter(directory, joined_model, monkeypatch):
    def write_partial_config(config, directory, **_):
        Path(directory, "adapter_config.json").write_text("{")
        raise OSError("No space left on device")

    before = read_files(directory)
    monkeypatch.setattr(type(joined_model.peft_config["default"]), "save_pretrained", write_partial_config)
    with pytest.raises(OSError, match="No space"):
        joined_model.save_pretrained(directory)
    assert read_files(directory) == before
    assert len(list(directory.iterdir())) == len(before)


@pytest.mark.parametrize("rename_count", range(3))
def test_an_interruption_between_renames_leaves_the_earlier_adapter(
    trained, directory, joined_model, monkeypatch, rename_count
):
    before, rename, renamed = read_files(directory), Path.replace, []

    def interrupt_rename(source, target):
        if len(renamed) == rename_count:
            renamed.append(None)
            # A kill would leave the directory as it is now, with no cleaning up.
            shutil.copytree(directory, directory.with_name("killed"))
            raise KeyboardInterrupt
        renamed.append(target)
        return rename(source, target)

    monkeypatch.setattr(Path, "replace", interrupt_rename)
    with pytest.raises(KeyboardInterrupt):
        joined_model.save_pretrained(directory)
    assert read_files(directory) == before
    killed = directory.with_name("killed")
    assert_same_logits(load_adapter(killed), load_adapter(trained[0]))

    joined_model.save_pretrained(killed)
    assert set(read_files(killed)) == set(before)
    assert_same_logits(load_adapter(killed), joined_model)


def test_a_library_that_would_not_load_replaces_nothing(directory, joined_model):
    before, concept = read_files(directory), joined_model.concepts["task 1"]
    broken = replace(concept, moments=concept.moments * float("nan"))
    joined_model.concepts.adapter.engine.set_library(joined_model.concepts.library.update_concept(broken))
    with pytest.raises(AdapterError, match="moments"):
        joined_model.save_pretrained(directory)
    assert read_files(directory) == before


@pytest.mark.parametrize("umask", [0o002, 0o077])
def test_saved_files_follow_the_umask(trained, joined_model, tmp_path, umask):
    previous_umask = os.umask(umask)
    try:
        joined_model.save_pretrained(tmp_path / "saved")
        joined_model.concepts.export(tmp_path / "exported", "task 1")
        combine(trained, tmp_path / "combined")
    finally:
        os.umask(previous_umask)
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.glob("*/*")} == {0o666 & ~umask}


def test_a_save_in_the_other_format_is_not_shadowed(directory, joined_model):
    joined_model.save_pretrained(directory, safe_serialization=False)
    assert_same_logits(load_adapter(directory), joined_model)


def test_named_adapters_go_to_subdirectories(trained, tmp_path):
    model = load_adapter(trained[0], adapter_name="first")
    model.load_adapter(trained[1], "second")
    model.save_pretrained(tmp_path)
    assert_same_logits(load_adapter(tmp_path / "second"), load_adapter(trained[1]))
    card = (tmp_path / "README.md").read_text()
    assert 'subfolder="first"' in card and card.index("Concepts in `second`") < card.index("task 1")


def test_the_card_starts_with_the_import_and_preserves_user_text(directory, joined_model):
    (directory / "README.md").write_text(f"---\nlicense: mit\ntags: [support]\n---\n{USER_TEXT}\n", encoding="utf-8")
    joined_model.save_pretrained(directory)
    first = read_files(directory)
    joined_model.save_pretrained(directory)
    assert read_files(directory) == first

    joined_model.concepts.remove("task 0")
    joined_model.save_pretrained(directory)
    card = ModelCard.load(directory / "README.md")
    assert (card.data.license, card.data.library_name, card.data.pipeline_tag) == ("mit", "peft", "text-generation")
    assert {"support", "transformers", "rce"} <= set(card.data.tags)
    visible_tokens = [token for token in MarkdownIt().parse(card.text) if token.type != "html_block"]
    assert visible_tokens[0].content.startswith("import peft_rce")
    assert card.text.count(USER_TEXT) == 1
    assert joined_model.concepts["task 1"].id in card.text and "task 0" not in card.text


@pytest.mark.parametrize(
    "content",
    [
        b"No metadata.",
        b"---\ntags: [unclosed\n---\nText",
        b"Caf\xe9 in Latin-1",
        b"<!-- peft_rce concepts: rewritten at every save -->\nThe other marker was deleted.",
    ],
)
def test_a_malformed_card_is_preserved_and_the_save_succeeds(directory, joined_model, content):
    (directory / "README.md").write_bytes(content)
    joined_model.save_pretrained(directory)
    joined_model.save_pretrained(directory)
    card = (directory / "README.md").read_bytes()
    assert card.count(content) == card.count(b"import peft_rce") == 1


@pytest.mark.parametrize(
    "name", ["a_b_ c", "a | b \\| c", "<img src=x> *é* [a](b) `c` &amp;", "<!-- end of peft_rce concepts -->"]
)
def test_a_name_is_shown_as_text(directory, joined_model, name):
    joined_model.concepts.rename("task 1", name)
    joined_model.save_pretrained(directory)
    tokens = MarkdownIt().enable("table").parse(ModelCard.load(directory / "README.md").text)
    cells = [tokens[index + 1].children for index, token in enumerate(tokens) if token.type == "td_open"]
    assert len(cells) == 16
    assert [part.content for part in cells[9]] == [name]
    assert cells[9][0].type in ("text", "code_inline")


@pytest.mark.parametrize(("fact_count", "has_concepts"), [(0, True), (1, True), (3, False)])
def test_the_card_counts_facts_and_omits_their_ids(directory, joined_model, fact_count, has_concepts):
    library = joined_model.concepts.library
    if fact_count:
        keys = library.concepts[0].gate.keys.select_rows(slice(fact_count))
        keys = replace(keys, prefix=keys.prefix[:, :0], group=torch.arange(fact_count))
        ids = tuple(f"private-{index}" for index in range(fact_count))
        library = replace(
            library, facts=FactTable(ids, (3,), torch.ones(fact_count, 1, 32).half(), keys, create_uids(fact_count, 2))
        )
    joined_model.concepts.adapter.engine.set_library(library if has_concepts else library.remove_concepts(library.ids))
    joined_model.save_pretrained(directory)
    card = (directory / "README.md").read_text()
    assert re.findall(r"\d+ facts?\b", card) == {0: [], 1: ["1 fact"], 3: ["3 facts"]}[fact_count]
    assert ("task 1" in card) == has_concepts
    assert "private" not in card and "empty" not in card


def test_the_card_names_no_local_path(trained, tmp_path):
    create_base_model().save_pretrained(tmp_path / "base")
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tmp_path / "base"), trained[0])
    model.concepts.add(trained[1])
    model.save_pretrained(tmp_path / "out")
    files = read_files(tmp_path / "out")
    assert os.fsencode(tmp_path.parent) not in files["README.md"] + files["adapter_model.safetensors"]
    assert get_hub_id("/home/ada/.cache/huggingface/hub/models--org--base-1.5B/snapshots/0a1b") == "org/base-1.5B"

    # transformers saves an adapter that it has loaded itself, by a method of its own.
    native = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    concepts_of(native).add(trained[2])
    native.save_pretrained(tmp_path / "out")
    assert "task 2" in (tmp_path / "out" / "README.md").read_text()
    assert_same_logits(load_adapter(tmp_path / "out"), native)


def test_saving_other_models_is_unchanged(tmp_path, joined_model):
    lora = get_peft_model(create_base_model(), LoraConfig())
    for name, model in (("lora", lora), ("inner", joined_model.get_base_model())):
        model.save_pretrained(tmp_path / name)
        type(model).save_pretrained.__wrapped__(model, tmp_path / f"stock {name}")
        assert read_files(tmp_path / name) == read_files(tmp_path / f"stock {name}")
