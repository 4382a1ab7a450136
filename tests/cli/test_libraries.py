"""Commands on RCE adapters: concept names, runs that learn nothing, saved tokenizers and embeddings, file modes."""

import json
import os
import stat
from dataclasses import replace

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from peft_rce import RCEConfig, combine
from peft_rce.data import read_rows
from peft_rce.evaluation import StreamTask, run_stream
from peft_rce.loading import ModelSource
from peft_rce.training import TrainingSettings, train
from peft_rce.training.naming import assign_names, get_default_name
from tests.learning import create_base_model
from tests.tiny import VOCAB_SIZE, create_tiny_tokenizer

SETTINGS = TrainingSettings(learning_rate=2e-2)


def write_rows(path, prompt, completion):
    rows = [{"prompt": f"{prompt} {index}", "completion": completion} for index in range(8)]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def load_model(adapter):
    return ModelSource.from_names(adapter=adapter).load_model()


def get_names(adapter):
    return [concept.name for concept in load_model(adapter).concepts]


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    """A base model, two data files, and an adapter "first" that has learned one of them."""
    workspace = tmp_path_factory.mktemp("home")
    create_base_model().save_pretrained(workspace / "base")
    create_tiny_tokenizer().save_pretrained(workspace / "base")
    write_rows(workspace / "routes.jsonl", "The cat and the dog walk", " north")
    train(
        workspace / "base",
        write_rows(workspace / "colors.jsonl", "one two sky", " red"),
        workspace / "first",
        settings=SETTINGS,
    )
    return workspace


def test_concepts_are_named_after_the_data_file_or_the_option(run_cli, workspace, tmp_path):
    assert get_names(workspace / "first") == ["colors"]
    command = [
        "train",
        "--from",
        workspace / "first",
        "--data",
        workspace / "routes.jsonl",
        "--learning-rate=0.02",
        "--out=out",
    ]
    assert "New concept: colors-2\n" in run_cli(*command, "--name=colors").out
    assert get_names(tmp_path / "out") == ["colors", "colors-2"]
    assert "differs in: name;" in run_cli(*command, "--name=routes", status=1).err

    concepts = load_model(tmp_path / "out").concepts
    assign_names(concepts, [concept.id for concept in concepts], "n" * 200)
    assert [concept.name for concept in concepts] == ["n" * 200, "n" * 198 + "-2"]


def test_a_default_name_is_printable_and_needs_a_file(tmp_path):
    assert get_default_name(read_rows(write_rows(tmp_path / "week\x1b.1.jsonl", "a", "b"))) == "week_.1"
    assert get_default_name(read_rows([{"prompt": "a", "completion": "b"}])) is None


@pytest.mark.parametrize("name", ["", "  ", "a\nb", "\x1b[2J", "n" * 201, 7])
def test_an_invalid_name_is_rejected_before_any_file_is_read(tmp_path, name):
    with pytest.raises(ValueError, match="`name` must be 1 to 200 printable characters"):
        train(tmp_path / "missing", tmp_path / "missing.jsonl", tmp_path / "out", name=name)


def test_train_fails_if_it_adds_no_concept_to_a_library(run_cli, workspace, tmp_path):
    combine([workspace / "first"], tmp_path / "full", max_concepts=1)
    printed = run_cli(
        "train", "--from=full", "--data", workspace / "routes.jsonl", "--epochs=12", "--out=out", status=1
    )
    assert printed.out == ""
    assert "no adapter was saved" in printed.err.splitlines()[-1] and "max_concepts" in printed.err.splitlines()[-1]
    assert not any((tmp_path / "out").iterdir())


def test_tied_embeddings_with_trainable_tokens_load_at_their_saved_size(tmp_path):
    create_base_model(tie_word_embeddings=True).save_pretrained(tmp_path / "base")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    model.resize_token_embeddings(VOCAB_SIZE + 8, mean_resizing=False)
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", trainable_token_indices=[VOCAB_SIZE])).eval()
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    input_ids = torch.tensor([[5, VOCAB_SIZE, VOCAB_SIZE + 7]])
    assert torch.equal(load_model(tmp_path / "adapter")(input_ids).logits, model(input_ids).logits)


def test_a_stream_continues_after_a_task_that_adds_no_concept(workspace, tmp_path):
    tasks = [StreamTask(name, *[read_rows(workspace / f"{name}.jsonl")] * 2) for name in ("colors", "routes")]
    config = RCEConfig(task_type="CAUSAL_LM", max_concepts=1)
    result = run_stream(workspace / "base", tasks, config=config, settings=replace(SETTINGS, epochs=16), out=tmp_path)
    assert result.matrix == [[1, None], [1, 0]]
    assert "max_concepts" in result.summaries[1]
    assert get_names(tmp_path / "routes") == ["colors"]


@pytest.mark.parametrize("config", [RCEConfig(task_type="CAUSAL_LM"), LoraConfig(task_type="CAUSAL_LM")], ids=type)
def test_commands_keep_the_saved_tokenizer_and_embeddings_and_follow_the_umask(run_cli, workspace, tmp_path, config):
    tokenizer, model = create_tiny_tokenizer(), AutoModelForCausalLM.from_pretrained(workspace / "base")
    tokenizer.add_tokens([f"<new{index}>" for index in range(VOCAB_SIZE + 3 - len(tokenizer))])
    last_token = tokenizer.convert_ids_to_tokens(VOCAB_SIZE + 2)
    model.resize_token_embeddings(VOCAB_SIZE + 8, mean_resizing=False)
    get_peft_model(model, config).save_pretrained(tmp_path / "resized", save_embedding_layers=True)
    tokenizer.save_pretrained(tmp_path / "resized")
    write_rows(tmp_path / "rows.jsonl", last_token, " red")

    outputs, previous_umask = ["trained"], os.umask(0o027)
    try:
        run_cli("train", "--from=resized", "--data=rows.jsonl", "--learning-rate=0.02", "--out=trained")
        if isinstance(config, RCEConfig):
            run_cli("inspect", "trained", "--data=rows.jsonl", "--html=trained/page.html")
            options = ["--generic=rows.jsonl", "--allow-lossy", "--set=epochs=1", "--set=min_steps=0"]
            run_cli("crystallize", "trained", "--data=rows.jsonl", "--out=crystal", *options)
            outputs.append("crystal")
            assert run_cli("generate", "trained", f"{last_token} 1").out == " red\n"
    finally:
        os.umask(previous_umask)

    for output in outputs:
        assert {stat.S_IMODE(path.stat().st_mode) for path in (tmp_path / output).iterdir()} == {0o640}
        assert json.loads(run_cli("eval", output, "--data=rows.jsonl", "--json").out)["count"] == 8
        source = ModelSource.from_names(adapter=output)
        assert source.load_tokenizer().encode(last_token) == [VOCAB_SIZE + 2]
        loaded_model = source.load_model()
        assert torch.equal(loaded_model.get_input_embeddings().weight, model.get_input_embeddings().weight)
        assert torch.equal(loaded_model.get_output_embeddings().weight, model.get_output_embeddings().weight)
