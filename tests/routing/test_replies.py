"""Concepts that edit their prompt or classify its label give the same reply on every decoding path."""

import random

import pytest
import torch
from torch.testing import assert_close
from transformers import ContinuousBatchingConfig, DynamicCache, GenerationConfig, LogitsProcessorList

from peft_rce.data import Collator, encode_prompt
from peft_rce.modeling.paged_state import RequestRouting
from peft_rce.routing.holding import extend_over_turns
from peft_rce.routing.router import Router
from peft_rce.routing.space import Pooler
from tests.chats import (
    TOKENIZER,
    add_facts,
    compute_prompt_logits,
    copy_model,
    create_base,
    create_chat,
    create_model,
    create_row,
    create_task_rows,
    encode_examples,
    list_wrong_rows,
    load_model,
    train_rows,
)
from tests.learning import compute_logits

CLOSE = {"atol": 2e-3, "rtol": 1e-4}
TOKEN_COUNT = 6
SYSTEM = "the dog and the cat are in the house and the cat is red"
ANIMALS = ["cat", "dog", "bird", "fish", "cow"]
LABELS = ["+A", "+B"]
LABEL_ROWS = create_task_rows("sort", LABELS)
FACT_ROW = create_row(create_chat("who leads Norvik?"), "Ada")


def create_copy_rows(count, seed=0):
    rng = random.Random(seed)
    samples = [rng.choices(ANIMALS, k=4) for _ in range(count)]
    return [create_row(create_chat(f"@@ {' '.join(words)}", SYSTEM), " " + " ".join(words[::-1])) for words in samples]


@pytest.fixture(scope="module")
def model():
    model = train_rows(train_rows(create_model(warm_start=False), LABEL_ROWS), create_copy_rows(48))
    add_facts(model, [FACT_ROW])
    return model


@pytest.fixture(scope="module")
def prompts():
    first, second = (row["prompt"] for row in create_copy_rows(2, seed=1))
    later_turn = [*first, {"role": "assistant", "content": "cat"}, second[-1]]
    chats = [first, later_turn, LABEL_ROWS[0]["prompt"], FACT_ROW["prompt"], create_chat("QZ-17/X", SYSTEM)]
    return [encode_prompt(chat, TOKENIZER) for chat in chats]


def generate_logits(model, input_ids, **options):
    """Return the sequences and the logits of each step. `generate` returns no cache, so it can skip the router."""
    steps = []
    processors = LogitsProcessorList([lambda _, logits: steps.append(logits.clone()) or logits])
    sequences = model.generate(
        input_ids, max_new_tokens=TOKEN_COUNT, eos_token_id=None, logits_processor=processors, **options
    )
    return getattr(sequences, "sequences", sequences), torch.stack(steps, dim=1)


def assert_matches_one_pass(model, prompt_ids, **options):
    sequences, logits = generate_logits(model, torch.tensor([prompt_ids]), **options)
    assert_close(logits, compute_logits(model, sequences)[:, len(prompt_ids) - 1 : -1], **CLOSE)


def test_training_chooses_from_the_completions(model, tmp_path):
    model.save_pretrained(tmp_path)
    for concepts in (model.concepts, load_model(tmp_path).concepts):
        assert [(c.edits_prompt, c.gate.classifier is not None) for c in concepts] == [(False, True), (True, False)]


def test_saved_library_gives_the_same_logits(model, prompts, tmp_path):
    model.save_pretrained(tmp_path)
    loaded = load_model(tmp_path)
    for input_ids in (torch.tensor([prompt_ids]) for prompt_ids in prompts):
        assert torch.equal(compute_logits(loaded, input_ids), compute_logits(model, input_ids))


def test_only_an_accepted_turn_is_edited(model, prompts):
    accepted, rejected = (torch.tensor([prompts[index]]) for index in (0, -1))
    turn_start = int((accepted[0, : rejected.shape[1]] != rejected[0, : accepted.shape[1]]).nonzero()[0])
    is_changed = (compute_logits(model, accepted) != compute_logits(create_base(), accepted)).any(-1)[0]
    assert is_changed.tolist() == [column >= turn_start for column in range(accepted.shape[1])]
    assert torch.equal(compute_logits(model, rejected), compute_logits(create_base(), rejected))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_cache": False},
        {"return_dict_in_generate": True},
        {"cache_implementation": "static"},
        {"prefill_chunk_size": 5},
    ],
)
def test_generate_matches_one_pass(model, prompts, options):
    for prompt_ids in prompts:
        assert_matches_one_pass(model, prompt_ids, **options)


def test_last_chunk_of_one_token_belongs_to_the_prompt(model, prompts):
    without_editor = copy_model(model)
    without_editor.concepts.remove(model.concepts.library.ids[1])
    assert_matches_one_pass(without_editor, prompts[2], prefill_chunk_size=len(prompts[2]) - 1)


def test_cache_that_ends_anywhere_in_the_prompt_gives_the_same_reply(model, prompts):
    for length in range(1, len(prompts[1]), 4):
        cache = DynamicCache()
        compute_logits(model, torch.tensor([prompts[1][:length]]), cache=cache)
        assert_matches_one_pass(model, prompts[1], cache=cache)


def test_padded_batch_and_lookup_decode_like_single_prompts(model, prompts):
    rows = [torch.tensor(prompt_ids) for prompt_ids in prompts]
    input_ids = torch.nn.utils.rnn.pad_sequence(rows, True, -1, padding_side="left")
    _, logits = generate_logits(model, input_ids.clamp(min=0), attention_mask=(input_ids >= 0).long())
    for row, row_logits in zip(rows, logits, strict=True):
        sequences, expected = generate_logits(model, row[None])
        assert_close(row_logits, expected[0], **CLOSE)
        assisted = model.generate(row[None], max_new_tokens=TOKEN_COUNT, eos_token_id=None, prompt_lookup_num_tokens=2)
        assert torch.equal(assisted, sequences)


def test_decode_steps_pool_and_match_nothing(model, prompts, monkeypatch):
    calls = []
    for owner, name in ((Pooler, "pool_features"), (Router, "match_requests")):
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, method=method: calls.append(method.__name__) or method(*args))
    generate_logits(model, torch.tensor([prompts[0]]))
    assert calls == ["pool_features", "match_requests"]
    generate_logits(model, torch.tensor([prompts[0]]), num_beams=2)
    assert calls.count("match_requests") == 2


def serve_requests(model, requests, **options):
    """Return the results of `requests`, which are prompts with their routings, sent one after another."""
    generation_config = GenerationConfig(max_new_tokens=TOKEN_COUNT, eos_token_id=-1, do_sample=False)
    config = ContinuousBatchingConfig(page_size=4, num_blocks=128, return_logprobs=True, **options)
    with model.continuous_batching_context_manager(generation_config, continuous_batching_config=config) as manager:
        return [manager.get_result(manager.add_request(ids, routing=routing), 30) for ids, routing in requests]


def assert_served_like_one_pass(model, outputs, token_count=TOKEN_COUNT):
    for output in outputs:
        logits = compute_logits(model, torch.tensor([output.prompt_ids + output.generated_tokens]))
        expected = logits[0, len(output.prompt_ids) - 1 : -1].log_softmax(-1)
        expected = expected[range(TOKEN_COUNT), output.generated_tokens]
        assert_close(torch.tensor(output.logprobs[:token_count]), expected[:token_count], **CLOSE)


@pytest.mark.parametrize(("max_batch_tokens", "attention"), [(256, "sdpa"), (7, "sdpa"), (7, "eager")])
def test_continuous_batching_matches_one_pass(model, prompts, max_batch_tokens, attention):
    model = copy_model(model)
    model.set_attn_implementation(attention)
    requests = [(prompt_ids, None) for prompt_ids in [prompts[0][:-3], *prompts, *prompts[:3]]]
    assert_served_like_one_pass(model, serve_requests(model, requests, max_batch_tokens=max_batch_tokens))


def test_pinned_concept_gives_its_routed_reply(model, prompts):
    library = model.concepts.library
    requests = [
        (ids, RequestRouting.from_pinned_concept(library, i, "", len(ids))) for i, ids in enumerate(prompts[2::-2])
    ]
    # An end token releases a routed concept, and not a pinned one.
    assert_served_like_one_pass(model, serve_requests(model, requests, max_batch_tokens=9), token_count=3)


def test_classifier_raises_labels_and_spares_a_row_with_a_label_of_its_own():
    single_row, unseen = create_row(create_chat("sort cat dog cat dog"), "+C"), create_task_rows("sort", LABELS, seed=1)
    models = [train_rows(create_model(label_classifier=flag), [*LABEL_ROWS, single_row], 5) for flag in (True, False)]
    batch = Collator(TOKENIZER)(encode_examples(models[0], unseen))
    with torch.no_grad():
        assert models[0](**batch).loss < 0.5 * models[1](**batch).loss
    assert len(models[0].concepts.library.concepts[0].gate.classifier.read) == len(LABELS)
    assert torch.equal(*(compute_prompt_logits(model, single_row["prompt"]) for model in models))


def test_relabeled_task_does_not_inherit_the_classifier(model):
    swapped = create_task_rows("sort", LABELS[::-1])
    assert list_wrong_rows(train_rows(copy_model(model), swapped), swapped) == []


def test_scale_of_zero_removes_the_classifier(model, prompts):
    input_ids = torch.tensor([prompts[2]])
    with model.concepts.scale(dict.fromkeys(model.concepts.library.ids, 0.0)):
        assert torch.equal(generate_logits(model, input_ids)[1], generate_logits(create_base(), input_ids)[1])


@pytest.mark.parametrize("seed", range(20))
def test_extension_over_turns_equals_a_loop(seed):
    generator = torch.Generator().manual_seed(seed)
    turn_start, reply_start, is_held = torch.rand(3, 1, 24, generator=generator) < 0.15
    targets = torch.where(is_held, torch.randint(2, (1, 24), generator=generator), -1)
    expected, following = [], -1
    for target, is_start, is_reply in reversed([*zip(targets[0].tolist(), turn_start[0], reply_start[0], strict=True)]):
        following = -1 if is_start else target if target >= 0 or is_reply else following
        expected.insert(0, target if target >= 0 else 0 if following == 0 else -1)
    edits_prompt = torch.tensor([True, False, False])
    assert extend_over_turns(targets, edits_prompt, turn_start, reply_start)[0].tolist() == expected
