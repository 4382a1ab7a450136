"""Equal turns in different contexts keep their own answers, in any chat template."""

from functools import cache

import pytest
import torch
from torch.testing import assert_close

from peft_rce import RCEConfig
from peft_rce.data import Collator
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
    list_wrong_rows,
    load_model,
    teach_rows,
    train_rows,
)
from tests.learning import compute_logits, create_optimizer, run_steps
from tests.tiny import create_tiny_tokenizer

CLOSE = {"atol": 2e-4, "rtol": 1e-4}
QUESTIONS = ["what colour is the sky?", "The cat and the dog walk where?"]
TENANTS = ["Acme bot", "Zenith bot"]
MERGING_TEMPLATE = (
    "{{ bos_token }}{% for message in messages if message.role != 'system' %}{{ '[' + message.role + ']\\n' }}"
    "{{ messages[0].content + '\\n\\n' if loop.first and messages[0].role == 'system' }}"
    "{{ message.content + '<|end|>\\n' }}{% endfor %}{{ '[assistant]\\n' if add_generation_prompt }}"
)
REASONING_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ '[' + message.role + ']\\n' }}"
    "{{ '<think></think>\\n' if loop.last and message.role == 'assistant' }}{{ message.content + '<|end|>\\n' }}"
    "{% endfor %}{{ '[assistant]\\n<think></think>\\n' if add_generation_prompt }}"
)
TOKENIZERS = {
    "separate": TOKENIZER,
    "merging": create_tiny_tokenizer(chat_template=MERGING_TEMPLATE),
    "reasoning": create_tiny_tokenizer(chat_template=REASONING_TEMPLATE),
}


def create_confirmation(question, answer):
    return create_chat(answer, history=[*create_chat("hi there"), {"role": "assistant", "content": question}])


def create_tool_result(name, result):
    call = {"type": "function", "function": {"name": name, "arguments": {}}}
    messages = [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": result}]
    return [*create_chat("hi there"), *messages]


PAIRS = {
    "system prompt": (TENANTS, QUESTIONS, lambda system, question: create_chat(question, system)),
    "instruction": (["Extract:", "Classify:"], QUESTIONS, lambda verb, question: create_chat(f"{verb} {question}")),
    "question": (["Cancel your plan now?", "Join the mailing list?"], ["yes", "no"], create_confirmation),
    "tool": (["get_stock", "find_order"], ['{"count": 0}', '{"error": "timeout"}'], create_tool_result),
}


@cache
def teach_pair(pair, kind, template="separate"):
    """Return a model that has learned the same turns in two contexts, in two updates, and the rows of each."""
    contexts, turns, create_prompt = PAIRS[pair]
    first, second = (
        [create_row(create_prompt(context, turn), label) for turn in turns]
        for context, label in zip(contexts, "AB", strict=True)
    )
    model = create_model(TOKENIZERS[template])
    return teach_rows(teach_rows(model, kind, first), kind, second), first, second


@cache
def train_tenant_task():
    rows = create_task_rows("Sort", "AB", system=TENANTS[0])
    return train_rows(create_model(), rows), rows


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("pair", PAIRS)
def test_second_context_is_learned_and_the_first_is_kept(pair, kind):
    model, first, second = teach_pair(pair, kind)
    assert list_wrong_rows(model, first + second) == []


def test_task_keeps_its_answers_after_the_task_of_another_tenant():
    model, rows = train_tenant_task()
    new_rows = create_task_rows("Sort", "CD", system=TENANTS[1])
    assert list_wrong_rows(train_rows(copy_model(model), new_rows), rows + new_rows) == []


@pytest.mark.parametrize("system", [None, "The Acme bot."])
def test_task_applies_under_a_reworded_or_missing_system_prompt(system):
    """The labels that a random model gives depend on the system prompt, so this compares the routes."""
    model = train_tenant_task()[0]
    assert all(is_edited(model, row["prompt"]) for row in create_task_rows("Sort", "AB", system=system))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("pair", ["question", "tool"])
def test_dependent_turn_in_an_untaught_context_gets_the_base_model(pair, kind):
    _, turns, create_prompt = PAIRS[pair]
    assert not is_edited(teach_pair(pair, kind)[0], create_prompt("WHY_ZAP_42", turns[0]))


@pytest.mark.parametrize(("template", "kind"), [("merging", "fact"), ("reasoning", "concept")])
def test_system_prompts_are_distinguished_in_other_templates(template, kind):
    model, first, second = teach_pair("system prompt", kind, template)
    assert list_wrong_rows(model, first + second) == []
    assert all(is_edited(model, create_chat(question)) for question in QUESTIONS)
    assert not is_edited(model, create_chat("8190 + 77 = ?", TENANTS[0]))


def test_fact_does_not_take_a_request_with_the_system_prompt_of_a_task():
    model, rows = train_tenant_task()
    model, request = copy_model(model), rows[0]["prompt"][-1]["content"]
    fact = create_row(create_chat(request, "HELP #7"), "F")
    add_facts(model, [fact])
    assert list_wrong_rows(model, [*rows, fact]) == []


def create_conversation(model, row):
    """Return the ids of two exchanges, of which the second is `row`."""
    prompt = row["prompt"]
    history = [*create_chat("one two"), {"role": "assistant", "content": "three"}]
    start = int(prompt[0]["role"] == "system")
    [example] = encode_examples(model, [row | {"prompt": [*prompt[:start], *history, *prompt[start:]]}])
    return torch.as_tensor(example["input_ids"])[None]


CONVERSATIONS = [
    ("question", "fact", "separate"),
    ("tool", "concept", "separate"),
    ("system prompt", "fact", "merging"),
    ("system prompt", "concept", "reasoning"),
]


@pytest.mark.parametrize(("pair", "kind", "template"), CONVERSATIONS)
def test_cached_steps_equal_one_pass(pair, kind, template):
    model, first, _ = teach_pair(pair, kind, template)
    input_ids = create_conversation(model, first[0])
    expected = compute_logits(model, input_ids)
    assert expected[0, -3:].ne(compute_logits(create_base(), input_ids)[0, -3:]).any()
    # Chunks of two tokens split every delimiter.
    with torch.no_grad():
        output = model(input_ids[:, :1], use_cache=True)
        steps = [model(chunk, cache=output.cache).logits for chunk in input_ids[:, 1:].split(2, dim=1)]
    assert_close(torch.cat([output.logits, *steps], dim=1), expected, **CLOSE)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(("pair", "kind", "template"), CONVERSATIONS)
def test_padded_batch_equals_its_rows(pair, kind, template, side):
    model, first, second = teach_pair(pair, kind, template)
    rows = [create_conversation(model, first[0])[0], *(encode_ids(model, row["prompt"])[0] for row in first + second)]
    padded = torch.nn.utils.rnn.pad_sequence(rows, True, -1, side)
    # The pad token is the end token, which also releases a route.
    logits = compute_logits(model, padded.where(padded >= 0, 1), attention_mask=(padded >= 0).long())
    assert_close(logits[padded >= 0], torch.cat([compute_logits(model, row[None])[0] for row in rows]), **CLOSE)


def test_train_with_a_shared_system_prompt_gives_the_keys_of_a_plain_loop(tmp_path):
    """`train` computes the states of a shared prefix once, and must still pool them into the context."""
    rows = create_task_rows("Sort", "AB", system="You work for Acme, and you sort its animals by their kind.", count=16)
    create_base().save_pretrained(tmp_path / "base")
    TOKENIZER.save_pretrained(tmp_path / "base")
    settings = TrainingSettings(epochs=4, batch_size=16, learning_rate=2e-2)
    train(tmp_path / "base", rows, tmp_path / "out", config=RCEConfig(task_type="CAUSAL_LM"), settings=settings)
    model = create_model()
    run_steps(model, create_optimizer(model, 2e-2), [Collator(TOKENIZER)(encode_examples(model, rows))] * 4)

    [actual], [expected] = ([c.gate.keys for c in m.concepts] for m in (load_model(tmp_path / "out"), model))
    assert len(actual) == len(expected)
    actual = actual.select_rows(torch.cdist(expected.content.float(), actual.content.float()).argmin(1))
    assert expected.system[:, :-1].any(1).all()
    for name in ("content", "prefix", "suffix", "system", "previous", "whole", "count", "trigger"):
        assert_close(getattr(actual, name), getattr(expected, name), atol=2e-3, rtol=0)
