"""The sentence encoder confirms routes to facts and memorized answers, in the same way on every inference path."""

import shutil
from functools import cache
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close
from transformers import DynamicCache, StaticCache

from peft_rce.inspection import explain_prompt
from peft_rce.modeling.encoder import ENCODER_VARIABLE, load_encoder
from peft_rce.utils.location import LoadError
from tests.chats import (
    TOKENIZER,
    add_facts,
    compute_prompt_logits,
    copy_model,
    create_chat,
    create_model,
    create_row,
    create_task_rows,
    encode_ids,
    is_edited,
    list_wrong_rows,
    load_model,
    train_rows,
)
from tests.learning import compute_logits
from tests.modeling.test_continuous_batching import compute_log_probs, generate_batch
from tests.tiny import save_tiny_encoder

CLOSE = {"atol": 1e-3, "rtol": 1e-4}
# The base model weights the last tokens most, and the encoder weights all equally.
FACT, MEMORIZED = create_chat("Who is the CEO of Norvik?"), create_chat("When does the shop in Oslo open?")
REPHRASING, MEMORIZED_REPHRASING = create_chat("Who is CEO of Norvik?"), create_chat("When does shop in Oslo open?")
NEAR_MISS, MEMORIZED_NEAR_MISS = (
    create_chat("Tell me the age of Norvik?"),
    create_chat("Are any big ferry shop in Oslo open?"),
)
PLAIN, CLOZE = "Question: what colour is the sky?\nAnswer:", "The cat and the dog walk"
FACT_ROWS = [create_row(FACT, "AB", "ceo"), create_row(PLAIN, " blue", "sky"), create_row(CLOZE, " north", "walk")]
MEMORIZED_ROW = create_row(MEMORIZED, "CD")
ACCEPTED = {"fact": FACT, "memorized": MEMORIZED, "plain": PLAIN, "cloze": CLOZE}
PROMPTS = [*ACCEPTED.values(), REPHRASING, NEAR_MISS, MEMORIZED_NEAR_MISS]


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return str(save_tiny_encoder(tmp_path_factory.mktemp("encoder")))


@cache
def teach_model(encoder):
    model = train_rows(create_model(encoder=encoder), [MEMORIZED_ROW], 16)
    assert add_facts(model, FACT_ROWS).collisions == []
    return model


@pytest.fixture
def model(encoder):
    return copy_model(teach_model(encoder), encoder=encoder)


def assert_generate_batch_matches(model, prompts, **options):
    """Compare the log-probabilities of two tokens, after which the shortest answers have ended."""
    outputs = generate_batch(model, [encode_ids(model, prompt)[0].tolist() for prompt in prompts], **options)
    expected = torch.stack([compute_log_probs(model, output)[:2] for output in outputs])
    assert_close(torch.tensor([output.logprobs[:2] for output in outputs]), expected, **CLOSE)


@pytest.mark.parametrize(
    ("rephrasing", "near_miss"),
    [(REPHRASING, NEAR_MISS), (MEMORIZED_REPHRASING, MEMORIZED_NEAR_MISS)],
    ids=["fact", "memorized"],
)
def test_near_miss_is_rejected_and_explained(model, rephrasing, near_miss):
    assert list_wrong_rows(model, [*FACT_ROWS, MEMORIZED_ROW]) == []
    assert is_edited(model, rephrasing)
    assert not is_edited(model, near_miss)

    accepted, rejected = (explain_prompt(model, TOKENIZER, prompt) for prompt in (rephrasing, near_miss))
    assert accepted.selected.encoder_threshold <= accepted.selected.encoder_score < 1
    assert rejected.selected is None
    assert (rejected.runner_up.id, rejected.runner_up.status) == (accepted.selected.id, "not confirmed")
    assert rejected.runner_up.score >= rejected.runner_up.threshold
    assert rejected.runner_up.encoder_score < rejected.runner_up.encoder_threshold


@pytest.mark.parametrize(("strictness", "expected"), [(0, [True, True, True]), (1, [True, False, False])])
def test_strictness_moves_routes_and_is_saved(model, strictness, expected, tmp_path):
    model.concepts.strictness = strictness
    model.save_pretrained(tmp_path)
    prompts, loaded = [FACT, REPHRASING, NEAR_MISS], load_model(tmp_path)
    assert [is_edited(model, prompt) for prompt in prompts] == expected
    assert [is_edited(loaded, prompt) for prompt in prompts] == expected
    assert_generate_batch_matches(loaded, prompts)


@pytest.mark.parametrize("strictness", [-0.1, 1.1, float("nan"), "high"])
def test_invalid_strictness_is_rejected(model, strictness):
    with pytest.raises(ValueError, match="strictness"):
        model.concepts.strictness = strictness
    assert model.concepts.strictness == 0.5


def pad_prompts(model):
    """Return the ids and the attention mask of `PROMPTS`, padded on the left."""
    padded = torch.nn.utils.rnn.pad_sequence([encode_ids(model, prompt)[0] for prompt in PROMPTS], True, -1, "left")
    return padded.where(padded >= 0, 1), (padded >= 0).long()


@pytest.mark.parametrize(
    ("input_name", "options"),
    [
        ("input_ids", {}),
        ("input_ids", {"cache_implementation": "static"}),
        ("input_ids", {"prefill_chunk_size": 7}),
        ("inputs_embeds", {}),
    ],
)
def test_generate_on_a_padded_batch_equals_a_forward_pass_on_each_row(model, input_name, options):
    input_ids, mask = pad_prompts(model)
    inputs = {input_name: input_ids if input_name == "input_ids" else model.get_input_embeddings()(input_ids)}
    options = options | {"max_new_tokens": 2, "eos_token_id": None, "pad_token_id": 1, "return_dict_in_generate": True}
    output = model.generate(**inputs, attention_mask=mask, output_logits=True, **options)
    expected = [
        compute_logits(model, torch.cat([encode_ids(model, prompt)[0], sequence[-2:-1]])[None])[0, -2:]
        for prompt, sequence in zip(PROMPTS, output.sequences, strict=True)
    ]
    assert_close(torch.stack(output.logits, dim=1), torch.stack(expected), **CLOSE)


def test_beams_decode_as_without_a_cache(model):
    input_ids, mask = pad_prompts(model)
    options = {"attention_mask": mask, "num_beams": 2, "max_new_tokens": 2, "eos_token_id": None, "pad_token_id": 1}
    cached, uncached = (model.generate(input_ids, use_cache=use_cache, **options) for use_cache in (True, False))
    assert torch.equal(cached, uncached)
    assert TOKENIZER.decode(cached[0, -2:]) == "AB"


@pytest.mark.parametrize("is_static", [False, True])
@pytest.mark.parametrize("name", ["fact", "memorized", "plain"])
@torch.no_grad()
def test_prompt_that_is_split_across_cached_calls_keeps_its_route(model, name, is_static):
    model.remove_facts("walk")
    input_ids, expected = encode_ids(model, ACCEPTED[name]), compute_prompt_logits(model, ACCEPTED[name])[:, -1]
    length = input_ids.shape[1]
    for lengths in ([length - 1, 1], [length - 3, 2, 1], [1, 2, length - 5, 2]):
        kv_cache = StaticCache(model.config, max_cache_len=64) if is_static else DynamicCache()
        logits = [model(chunk, cache=kv_cache).logits for chunk in input_ids.split(lengths, dim=1)]
        assert torch.allclose(logits[-1][:, -1], expected, **CLOSE), lengths


@pytest.mark.parametrize("name", ACCEPTED)
@torch.no_grad()
def test_last_prompt_token_keeps_its_route_after_the_cache_is_cropped(model, name):
    input_ids = encode_ids(model, ACCEPTED[name])
    output = model(input_ids, use_cache=True)
    output.cache.crop(-1)
    assert_close(model(input_ids[:, -1:], cache=output.cache).logits, output.logits[:, -1:], **CLOSE)


@pytest.mark.parametrize("max_batch_tokens", [128, 9])
def test_generate_batch_equals_a_forward_pass(model, max_batch_tokens):
    """The repeated prompts reuse cached blocks, and 9 tokens a step split every prompt."""
    assert_generate_batch_matches(model, [*PROMPTS, FACT, MEMORIZED], max_batch_tokens=max_batch_tokens)


def test_library_of_tasks_does_not_load_the_encoder(tmp_path):
    rows = create_task_rows("Sort", "AB")
    train_rows(create_model(encoder=str(tmp_path / "missing")), rows).save_pretrained(tmp_path)
    model = load_model(tmp_path)
    assert model.concepts.library.space.encoder is None
    assert list_wrong_rows(model, rows) == []


@pytest.mark.parametrize(("template", "is_faq"), [("${}", True), ("{} kg", True), ("A{}", False)])
def test_short_answers_are_memorized_if_they_are_values_and_not_labels(encoder, template, is_faq):
    rows = [
        create_row(create_chat(f"{opening} {question}?"), template.format(number))
        for number, question in enumerate(QUESTIONS)
        for opening in ("what is", "tell me")
    ]
    library = train_rows(create_model(encoder=encoder), rows).concepts.library
    assert (library.space.encoder is not None) == is_faq


def test_embedding_is_longer_for_a_short_text_whose_token_states_disagree(encoder):
    texts = [
        "Which train leaves first on Monday?",
        "ab ab ab",
        "abcdefghijklmnopqrstuvwxyz zy xw vu ts rq po nm lk ji hg fe dc ba 1 2 3",
        "cd ef " * 20,
    ]
    lengths = load_encoder(encoder, None, torch.device("cpu")).embed_texts(texts).norm(dim=1).tolist()
    assert lengths[:2] + lengths[3:] == pytest.approx([1, 0.8, 1], abs=1e-4)
    assert 1 < lengths[2] <= 1.5 + 1e-4


def truncate_weights(directory):
    path = directory / "model.safetensors"
    path.write_bytes(path.read_bytes()[:100])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shutil.rmtree, "cannot load the sentence encoder"),
        (truncate_weights, "cannot load the sentence encoder"),
        (lambda directory: (directory / "tokenizer.json").unlink(), "sentence encoder"),
        (lambda directory: save_tiny_encoder(directory, seed=1), "has changed"),
    ],
    ids=["missing", "truncated", "no tokenizer", "changed"],
)
def test_unusable_encoder_is_an_error_until_a_copy_is_configured(
    model, encoder, damage, message, tmp_path, monkeypatch
):
    expected, original = compute_prompt_logits(model, FACT), shutil.copytree(encoder, tmp_path / "original")
    model.save_pretrained(tmp_path / "adapter")
    load_encoder.cache_clear()
    try:
        damage(Path(encoder))
        model = load_model(tmp_path / "adapter")
        with pytest.raises(LoadError, match=f"(?s){message}.*{ENCODER_VARIABLE}"):
            compute_prompt_logits(model, FACT)
        monkeypatch.setenv(ENCODER_VARIABLE, str(original))
        assert torch.equal(compute_prompt_logits(model, FACT), expected)
    finally:
        shutil.copytree(original, encoder, dirs_exist_ok=True)
        load_encoder.cache_clear()


def test_long_shared_ending_does_not_make_two_questions_alike(encoder):
    ending = "Please answer in one short sentence, and do not explain how you know it. Thank you very much."
    first, second, untaught = (
        create_chat(f"{question} {ending}")
        for question in ("Who is the CEO of Norvik?", "When does the shop open?", "How big is the ferry to Kiel?")
    )
    model, rows = create_model(encoder=encoder), [create_row(first, "A"), create_row(second, "B")]
    assert add_facts(model, rows).collisions == []
    assert list_wrong_rows(model, rows) == []
    assert not is_edited(model, untaught)


LABELS = ["\nAnswer:", "\n答案：", "\nОтвет —", "\nالجواب؟", "\n### Response\n", " =>", " →"]  # noqa: RUF001
QUESTIONS = ["one two three", "north south east", "red green blue", "black or white", "the cat", "the dog", "the sky"]


@cache
def teach_labeled_facts(encoder):
    rows = [create_row(f"what is {q} here{label}", "A") for q, label in zip(QUESTIONS, LABELS, strict=True)]
    add_facts(model := create_model(encoder=encoder), rows)
    return model


@pytest.mark.parametrize(("question", "label"), list(zip(QUESTIONS, LABELS, strict=True)))
def test_fact_with_a_closing_label_does_not_apply_inside_a_document(encoder, question, label):
    model = teach_labeled_facts(encoder)
    assert is_edited(model, f"what is {question} here{label}")
    assert not is_edited(model, f"what is {question} here was the title of a book that nobody read")


@torch.no_grad()
def test_last_prompt_token_keeps_its_route_in_a_library_with_a_cloze_fact(model):
    input_ids = encode_ids(model, FACT)
    logits = model(input_ids[:, -1:], cache=model(input_ids[:, :-1], use_cache=True).cache).logits
    assert torch.allclose(logits[:, -1], compute_prompt_logits(model, FACT)[:, -1], **CLOSE)
