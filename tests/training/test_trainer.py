"""Sequence packing and activation caching must not change a gradient."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from peft import get_peft_model
from transformers import AttentionInterface, Trainer, TrainingArguments
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from peft_rce import RCEConfig
from peft_rce.data import IGNORE_INDEX, Collator, encode_rows
from peft_rce.modeling.activation_cache import ActivationCache
from peft_rce.modeling.packing import describe_padded, isolates_sequences, pack_sequences
from peft_rce.training.trainer import ConceptTrainer
from tests.learning import create_base_model
from tests.tiny import create_tiny_tokenizer

ROWS = [{"prompt": "say " + "very " * (n % 5) + f"{n}:", "completion": " red" * (1 + n % 2)} for n in range(8)]
HYBRID = {"layer_types": ["conv", "full_attention"] * 2}


@pytest.mark.parametrize("seed", range(20))
def test_packing_preserves_every_sequence(seed):
    rng = random.Random(seed)
    rows = [[rng.randrange(3, 99) for _ in range(rng.randint(2, rng.choice([9, 700])))] for _ in range(8)]
    batch = Collator(create_tiny_tokenizer())([{"input_ids": row, "labels": row} for row in rows])
    inputs, sequences, attention_mask = pack_sequences(batch)
    assert sorted(sequences) == sorted(rows)
    assert inputs["input_ids"][attention_mask].tolist() == [token for row in sequences for token in row]
    assert inputs["input_ids"].numel() <= batch["input_ids"].numel()
    assert (inputs["labels"][:, 1:] != IGNORE_INDEX).sum() == sum(len(row) - 1 for row in rows)
    if "position_ids" in inputs:
        assert inputs["position_ids"][attention_mask].tolist() == [
            index for row in sequences for index in range(len(row))
        ]


@pytest.mark.parametrize(
    ("name", "options", "is_isolated"), [("llama", {}, True), ("mamba", {}, False), ("lfm2", HYBRID, False)]
)
def test_only_a_model_that_isolates_sequences_is_packed(name, options, is_isolated):
    assert isolates_sequences(create_base_model(name, **options).eval()) == is_isolated


def test_attention_that_isolates_sequences_only_at_batch_size_1_is_not_packed(monkeypatch):
    def attend_unbatched(module, query, key, value, mask, position_ids, **options):
        row = (position_ids == 0).cumsum(1)
        mask = (row == row.T).tril()[None, None] if len(query) == 1 else None
        return sdpa_attention_forward(module, query, key, value, mask, **options)

    monkeypatch.setitem(AttentionInterface._global_mapping, "unbatched", attend_unbatched)
    model = create_base_model().eval()
    model.set_attn_implementation("unbatched")
    assert not isolates_sequences(model)


def train_concept(trainer_class, base, directory, **options):
    tokenizer, model = create_tiny_tokenizer(), get_peft_model(base, RCEConfig(task_type="CAUSAL_LM"))
    arguments = TrainingArguments(
        directory, 4, max_steps=6, learning_rate=0.05, optim="sgd", save_strategy="no", use_cpu=True, disable_tqdm=True
    )
    trainer = trainer_class(
        model, args=arguments, train_dataset=encode_rows(ROWS, tokenizer), data_collator=Collator(tokenizer), **options
    )
    layer_calls = []
    model.concepts.adapter.engine.prepare_training(model.concepts.runner)
    with next(model.concepts.runner.decoder.layers[0].children()).register_forward_hook(
        lambda *_: layer_calls.append(1)
    ):
        trainer.train()
    (concept,) = model.concepts
    return concept, len(layer_calls)


@pytest.mark.parametrize(
    ("name", "options"), [("llama", {}), ("mistral", {"sliding_window": 6}), ("mamba", {}), ("lfm2", HYBRID)]
)
def test_packing_and_caching_produce_the_same_concept_as_trainer(name, options, tmp_path):
    expected_concept, _ = train_concept(Trainer, create_base_model(name, **options), tmp_path)
    assert expected_concept.edit.write.any()
    for cache_bytes in (0, 8000, 2**20):
        concept, _ = train_concept(
            ConceptTrainer, create_base_model(name, **options), tmp_path, cache_bytes=cache_bytes
        )
        # The tolerance is one float16 step.
        torch.testing.assert_close(concept.edit.tensors, expected_concept.edit.tensors, rtol=2e-3, atol=1e-5)
        # Packing reorders the examples of a batch, and with them the keys and the numbers of their groups.
        actual, expected = (
            vars(keys.select_rows((keys.content[:, 0].float() + 4 * keys.count).argsort()))
            for keys in (concept.gate.keys, expected_concept.gate.keys)
        )
        groups = [keys.pop("group") for keys in (actual, expected)]
        assert torch.equal(*(group[:, None] == group for group in groups))
        torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(("dropout", "skipped"), [(0.0, True), (0.2, False)])
def test_lower_layers_are_skipped_unless_they_have_dropout(dropout, skipped, tmp_path):
    def layer_calls(cache_bytes):
        return train_concept(
            ConceptTrainer, create_base_model(attention_dropout=dropout), tmp_path, cache_bytes=cache_bytes
        )[1]

    assert (layer_calls(0) - layer_calls(2**20) >= 6) == skipped


@torch.no_grad()
def test_another_thread_does_not_receive_the_cached_hidden_states():
    concepts = get_peft_model(create_base_model(), RCEConfig(task_type="CAUSAL_LM")).eval().concepts
    decoder, main_ids, worker_ids = concepts.runner.decoder, torch.tensor([[5, 6, 7]]), torch.tensor([[8, 9, 10]])
    expected, (worker_started, main_finished) = decoder.backbone(worker_ids)[0], (threading.Event(), threading.Event())

    def pause_worker(*_):
        if threading.current_thread() is not main_thread:
            worker_started.set()
            main_finished.wait(30)

    main_thread, batch = (
        threading.current_thread(),
        describe_padded({"input_ids": main_ids, "attention_mask": torch.ones_like(main_ids)}),
    )
    with (
        ActivationCache(concepts.runner, [1, 2]).skip_layers(batch),
        decoder.layers[0].register_forward_pre_hook(pause_worker),
        ThreadPoolExecutor(1) as pool,
    ):
        future = pool.submit(decoder.backbone, worker_ids)
        assert worker_started.wait(30)
        decoder.backbone(main_ids)
        main_finished.set()
        torch.testing.assert_close(future.result()[0], expected)
