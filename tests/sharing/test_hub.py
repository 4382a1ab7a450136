"""Pushing and loading with the real client, against a server on the loopback."""

import json
import shutil

import pytest
from datasets import Dataset
from huggingface_hub import ModelCard
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments
from trl import SFTConfig, SFTTrainer

from peft_rce import AdapterError, RCEConfig, combine
from tests.learning import LEARNING_RATE, create_base_model, create_rce_model, create_task_batch
from tests.sharing.adapters import assert_same_logits, load_adapter, read_files
from tests.sharing.hub_server import TOKEN, Repo
from tests.tiny import create_tiny_tokenizer

ADAPTER_FILES = {"README.md", "adapter_config.json", "adapter_model.safetensors"}


def get_card(hub, repo, name="README.md"):
    return ModelCard(hub.repos[repo].get_files()[name].decode())


def publish_card(hub, repo, text):
    hub.repos.setdefault(repo, Repo(True)).commit_files({"README.md": f"---\nlicense: mit\n---\n{text}\n".encode()})


@pytest.fixture
def published_base(hub, tmp_path):
    create_base_model().save_pretrained(tmp_path / "base")
    hub.repos["org/base"] = Repo(False)
    hub.repos["org/base"].commit_files(read_files(tmp_path / "base"))
    return "org/base"


def test_a_pushed_model_loads_by_its_id(hub, trained, published_base):
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(published_base), RCEConfig(task_type="CAUSAL_LM"))
    model.eval().concepts.add(trained[0])
    model.push_to_hub("tasks", token=TOKEN, tags=["demo"])
    assert set(hub.repos["ada/tasks"].get_files()) == ADAPTER_FILES
    card = get_card(hub, "ada/tasks")
    assert (card.data.library_name, card.data.base_model) == ("peft", "org/base")
    assert {"demo", "base_model:adapter:org/base"} <= set(card.data.tags)

    example = {}
    exec(card.text.split("```python")[1].split("```")[0], example)
    assert_same_logits(example["model"], model)
    assert_same_logits(AutoPeftModelForCausalLM.from_pretrained("ada/tasks"), model)
    native = AutoModelForCausalLM.from_pretrained("ada/tasks")
    assert_same_logits(native, model)
    native.push_to_hub("again", token=TOKEN)
    assert "task 0" in get_card(hub, "ada/again").text
    assert_same_logits(load_adapter("ada/again"), model)


def test_a_push_keeps_what_was_written_on_the_hub(hub, trained):
    publish_card(hub, "ada/tasks", "Ask Ada.")
    for directory in trained[:2]:
        load_adapter(directory).push_to_hub("ada/tasks", token=TOKEN)
    card = get_card(hub, "ada/tasks")
    assert card.data.license == "mit"
    assert card.text.count("Ask Ada.") == card.text.count("import peft_rce") == 1
    assert "task 1" in card.text and "task 0" not in card.text


def test_revision_subfolder_and_token(hub, trained, tmp_path):
    first = load_adapter(trained[0]).push_to_hub("ada/tasks", token=TOKEN, private=True)
    load_adapter(trained[1]).push_to_hub("ada/tasks", token=TOKEN)
    load_adapter(trained[2], adapter_name="third").push_to_hub("ada/tasks", token=TOKEN, revision="next")
    with pytest.raises(AdapterError, match=r"cannot add ada/tasks: .*Hub failed: 401"):
        create_rce_model().concepts.add("ada/tasks")

    for task, location_options in enumerate(({"revision": first.oid}, {}, {"revision": "next", "subfolder": "third"})):
        expected, model = load_adapter(trained[task]), create_rce_model().eval()
        assert_same_logits(load_adapter("ada/tasks", token=TOKEN, **location_options), expected)
        model.concepts.add("ada/tasks", token=TOKEN, **location_options)
        assert_same_logits(model, expected)
        assert model.concepts.events[-1].reason == "from ada/tasks"
    for location_options, reason in (
        ({"revision": "v9"}, "Revision Not Found"),
        ({"subfolder": "third"}, "no third/adapter_"),
    ):
        with pytest.raises(AdapterError, match=reason):
            model.concepts.add("ada/tasks", token=TOKEN, **location_options)

    # The second time, everything comes from the cache, and so does the absence of a tokenizer.
    for out in ("out", "again"):
        library = combine(["ada/tasks", trained[0]], tmp_path / out, token=TOKEN)
        assert [concept.name for concept in library.concepts] == ["task 1", "task 0"]
    assert TOKEN.encode() not in b"".join(read_files(tmp_path / "out").values())


def test_the_command_uploads_only_the_adapter_files(hub, trained, tmp_path, run_cli, monkeypatch):
    directory = shutil.copytree(trained[0], tmp_path / "adapter")
    (directory / "train.jsonl").write_text("{}")
    shutil.copytree(trained[1], directory / "checkpoint-20")
    with (directory / "README.md").open("a") as card:
        card.write("\nAsk Ada.\n")
    before = read_files(directory)
    assert "401" in run_cli("push", directory, "ada/tasks", status=1).err
    monkeypatch.setenv("HF_TOKEN", TOKEN)

    assert "/ada/tasks/commit/" in run_cli("push", directory, "ada/tasks", "--model", "org/base").out
    repo = hub.repos["ada/tasks"]
    assert set(repo.get_files()) == ADAPTER_FILES and read_files(directory) == before
    assert json.loads(repo.get_files()["adapter_config.json"])["base_model_name_or_path"] == "org/base"
    assert "Ask Ada." in get_card(hub, "ada/tasks").text
    assert_same_logits(load_adapter("ada/tasks"), load_adapter(directory))

    assert "discussions/1" in run_cli("push", trained[1], "ada/tasks", "--subfolder", "a/b", "--create-pr").out
    assert set(repo.get_files()) == ADAPTER_FILES
    added = create_rce_model().concepts.add("ada/tasks", revision="refs/pr/1", subfolder="a/b")
    assert [concept.name for concept in added] == ["task 1"]


def test_a_rejected_push_uploads_nothing(hub, trained, tmp_path, run_cli, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    hub.repos["ada/open"] = Repo(False)
    damaged = shutil.copytree(trained[0], tmp_path / "damaged")
    (damaged / "adapter_model.safetensors").write_bytes(b"")
    for arguments, reason in (
        ((trained[0], "ada/open", "--private"), "exists and is public"),
        ((damaged, "ada/new"), "cannot read adapter_model.safetensors"),
        ((tmp_path / "absent", "ada/new"), "no such directory"),
        ((trained[0], "ada/new", "--subfolder", "../up"), "`subfolder` must be a path inside"),
        ((trained[0], "ada/new", "--model", tmp_path), "must be a Hub id"),
        ((trained[0], "not a/repo id"), "Repo id must"),
    ):
        assert reason in run_cli("push", *arguments, status=1).err
    assert {name: repo.get_files() for name, repo in hub.repos.items()} == {"ada/open": {}}


def test_the_card_of_a_pushed_lora_mentions_no_concepts(hub, tmp_path, run_cli, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    create_base_model().save_pretrained(tmp_path / "base")
    lora = get_peft_model(AutoModelForCausalLM.from_pretrained(tmp_path / "base"), LoraConfig(init_lora_weights=False))
    lora.push_to_hub("ada/stock")
    assert get_card(hub, "ada/stock").data.library_name == "transformers"
    lora.save_pretrained(tmp_path / "lora")
    assert "names a local directory" in run_cli("push", tmp_path / "lora", "ada/lora").err
    card = get_card(hub, "ada/lora")
    assert "peft_rce" not in str(card) and str(tmp_path) not in str(card) and "lora" in card.data.tags
    assert_same_logits(load_adapter("ada/lora"), lora.eval())


def create_trainer(kind, directory, **options):
    rows = Dataset.from_dict({name: values.tolist() for name, values in create_task_batch(0, 96).items()})
    settings = {"max_steps": 12, "learning_rate": LEARNING_RATE, "use_cpu": True, "bf16": False, "report_to": "none"}
    arguments = (SFTConfig if kind is SFTTrainer else TrainingArguments)(str(directory), **settings, **options)
    tokenizer = create_tiny_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    model = create_rce_model()
    model.concepts.use_tokenizer(tokenizer)
    return kind(model, arguments, train_dataset=rows, processing_class=tokenizer)


@pytest.mark.parametrize("kind", [Trainer, SFTTrainer])
def test_a_trainer_pushes_the_generated_user_and_training_sections(hub, tmp_path, kind):
    trainer = create_trainer(kind, tmp_path / "tasks")
    trainer.train()
    for text in ("Ask Ada.", "Ask Bob."):
        publish_card(hub, "ada/tasks", text)
        trainer.push_to_hub(token=TOKEN)
        card = get_card(hub, "ada/tasks")
        assert card.text.count("Ask ") == card.text.count("Framework versions") == 1
        assert card.text.index("import peft_rce") < card.text.index(text) < card.text.index("Framework versions")
    assert (card.data.library_name, card.data.license) == ("peft", "mit") and "generated_from_trainer" in card.data.tags
    assert next(iter(trainer.model.concepts)).id in card.text
    assert not any(name.startswith("_") for name in hub.repos["ada/tasks"].get_files())
    assert_same_logits(load_adapter("ada/tasks", token=TOKEN), trainer.model.eval())


def test_a_checkpoint_that_is_pushed_has_the_card(hub, tmp_path):
    publish_card(hub, "ada/tasks", "Ask Ada.")
    trainer = create_trainer(SFTTrainer, tmp_path / "tasks", push_to_hub=True, hub_token=TOKEN)
    trainer.train()
    text = get_card(hub, "ada/tasks").text
    assert text.index("import peft_rce") < text.index("Ask Ada.")
    assert_same_logits(load_adapter("ada/tasks", token=TOKEN), trainer.model.eval())


@pytest.mark.parametrize(("strategy", "warned"), [("checkpoint", True), ("every_save", False)])
def test_pushing_full_checkpoints_logs_a_warning(hub, tmp_path, caplog, strategy, warned):
    create_trainer(Trainer, tmp_path / "tasks", push_to_hub=True, hub_token=TOKEN, hub_strategy=strategy)
    assert ("uploads the optimizer's state" in caplog.text) == warned
