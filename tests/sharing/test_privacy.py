"""No saved, pushed or checkpoint file contains training text, token ids, per-token hashes or per-token states."""

import io
import json
import random
import re

import numpy as np
import pytest
import torch
from peft import PeftModel
from safetensors.torch import load, save
from torch.nn.functional import normalize

from peft_rce import RCEConfig, combine
from peft_rce.evolution.prompts import compute_digest
from peft_rce.routing.pooling import normalize_states
from peft_rce.sharing.hub import push
from peft_rce.training import TrainingSettings, train
from tests.learning import create_base_model
from tests.sharing.adapters import read_files
from tests.sharing.hub_server import TOKEN
from tests.tiny import create_tiny_tokenizer

NGRAM_LENGTH = 4
"""The number of consecutive token ids that count as a leak."""
MAX_SIMILARITY = 0.95
"""The cosine above which a vector counts as a copy of a hidden state."""


def create_secret_rows(count):
    rng = random.Random(count)

    def create_word():
        return "".join(rng.choices("ghjkmqvwxz", k=7))

    return [{"prompt": f"{create_word()} {create_word()}", "completion": f" {create_word()}"} for _ in range(count)]


def list_values(value):
    """Yield the tensors, bytes and numbers in a nested value, and in any `torch.save` archive inside it."""
    if isinstance(value, bytes) and value.startswith(b"PK"):
        value = torch.load(io.BytesIO(value), weights_only=False)
    if isinstance(value, dict | list | tuple | set):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from list_values(item)
    else:
        yield value


class LeakDetector:
    def __init__(self, rows):
        tokenizer, model = create_tiny_tokenizer(), create_base_model()
        self.words = {word for row in rows for text in row.values() for word in text.split()}
        self.sequences = [tokenizer("".join(row.values()))["input_ids"] for row in rows]
        self.ngrams = {ngram for ids in self.sequences for ngram in self.list_ngrams(ids)}
        # With the hashes of single tokens or of successive prefixes, a sequence can be guessed token by token.
        parts = [part for ids in self.sequences for i, id in enumerate(ids) for part in ([id], ids[:i][:NGRAM_LENGTH])]
        self.digests = set(map(compute_digest, parts))
        with torch.no_grad():
            outputs = [model(torch.tensor([ids]), output_hidden_states=True) for ids in self.sequences]
        self.states = normalize_states(torch.cat([state[0] for output in outputs for state in output.hidden_states]))

    @staticmethod
    def list_ngrams(numbers):
        return zip(*(numbers[start:] for start in range(NGRAM_LENGTH)), strict=False)

    def find_leaks(self, name, content):
        leaks = {"text" for word in self.words for code in ("utf-8", "utf-16-le") if word.encode(code) in content}
        values = list(list_values(load(content) if name.endswith(".safetensors") else content))
        tensors = [value for value in values if isinstance(value, torch.Tensor)]
        numbers = [[int(digits) for digits in re.findall(rb"\d{1,19}", content)], list(content)]
        numbers += [[value for value in values if isinstance(value, int)], *(t.flatten().tolist() for t in tensors)]
        numbers += [np.frombuffer(content, kind, len(content) // np.dtype(kind).itemsize).tolist() for kind in "Hiq"]
        if any(not self.ngrams.isdisjoint(self.list_ngrams(part)) for part in numbers):
            leaks.add("token ids")
        if any(not self.digests.isdisjoint(part) for part in numbers):
            leaks.add("token hashes")
        return leaks | ({"state"} if any(map(self._contains_state, tensors)) else set())

    def _contains_state(self, tensor):
        hidden_size = self.states.shape[1]
        for axis in (axis for axis, size in enumerate(tensor.shape) if size == hidden_size and tensor.numel()):
            vectors = tensor.float().movedim(axis, -1).reshape(-1, hidden_size)
            if (normalize(vectors) @ normalize(self.states).T).abs().max() > MAX_SIMILARITY:
                return True
        return False

    def search_files(self, files):
        distinct = {content: name for name, content in files.items()}
        return {name: leaks for content, name in distinct.items() if (leaks := self.find_leaks(name, content))}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    directory = tmp_path_factory.mktemp("base")
    create_base_model().save_pretrained(directory)
    create_tiny_tokenizer().save_pretrained(directory)
    return directory


@pytest.mark.parametrize("count", [1, 2, 8, 96])
def test_no_shared_file_encodes_training_tokens(count, base, hub, tmp_path):
    rows, out = create_secret_rows(count), tmp_path / "out"
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    config, settings = RCEConfig(admission="always"), TrainingSettings(epochs=max(12 // count, 1), learning_rate=1e-2)
    train(base, tmp_path / "rows.json", out / "trained", config=config, settings=settings)
    model = PeftModel.from_pretrained(create_base_model(), out / "trained")
    assert sum(concept.rows for concept in model.concepts) == count
    model.concepts.export(out / "exported", model.concepts)
    combine([out / "exported", out / "trained"], out / "combined")
    push(out / "trained", "ada/directory", token=TOKEN)
    model.push_to_hub("ada/model", token=TOKEN)

    files = read_files(out) | {
        f"{id}/{name}": c for id, repo in hub.repos.items() for name, c in repo.get_files().items()
    }
    assert sum(name.endswith(".safetensors") for name in files) == 5
    assert LeakDetector(rows).search_files(files) == {}


@pytest.mark.parametrize("is_labeled", [True, False], ids=["prompts", "unlabeled text"])
def test_no_checkpoint_file_encodes_training_tokens(is_labeled, base, tmp_path):
    def interrupt_training(stage, step, step_count):
        if step == 5:
            raise KeyboardInterrupt

    rows = [row if is_labeled else {"text": "".join(row.values())} for row in create_secret_rows(16)]
    settings = TrainingSettings(learning_rate=1e-2, checkpoint_steps=4)
    with pytest.raises(KeyboardInterrupt):
        train(base, rows, tmp_path, settings=settings, progress=interrupt_training)
    files = read_files(tmp_path)
    assert "seen" in [v for v in list_values(files["unfinished/checkpoint-4/optimizer.pt"]) if isinstance(v, str)]
    assert LeakDetector(rows).search_files(files) == {}


def test_the_detector_finds_planted_leaks():
    def serialize_value(value):
        torch.save(value, buffer := io.BytesIO())
        return buffer.getvalue()

    rows = create_secret_rows(2)
    detector = LeakDetector(rows)
    input_ids = detector.sequences[1]
    assert detector.find_leaks("a.json", json.dumps(rows[1]).encode()) >= {"text"}
    assert detector.find_leaks("a.json", json.dumps(input_ids).encode()) == {"token ids"}
    assert detector.find_leaks("a.safetensors", save({"a": torch.tensor(input_ids).half()})) == {"token ids"}
    assert detector.find_leaks("a.safetensors", save({"a": -3 * detector.states[-1:].half()})) == {"state"}
    for leak, value in {
        "token ids": input_ids,
        "token hashes": [(0, compute_digest(input_ids[:2]))],
        "state": detector.states[:1].clone(),
    }.items():
        assert detector.find_leaks("optimizer.pt", serialize_value({"a": serialize_value({"b": value})})) == {leak}
