"""The chat templates that TRL ships: nothing is dropped silently, and the delimiters mark every turn."""

import re
from importlib.util import find_spec
from pathlib import Path

import pytest

from peft_rce.data import IGNORE_INDEX, DataError, encode_prompt, encode_rows
from peft_rce.data.messages import create_message
from peft_rce.data.templates import get_chat_template
from peft_rce.modeling.delimiters import probe_template
from tests.tiny import create_tiny_tokenizer

# TRL's variants for training differ only in their markup.
TEMPLATES = {
    path.stem: path.read_text(encoding="utf-8")
    for path in sorted(Path(find_spec("trl").origin).with_name("chat_templates").glob("*.jinja"))
    if not path.stem.endswith("_training")
}
MERGED_SYSTEM_TEMPLATES = {"gemma3", "mistral", "mistral_v2", "mistral_7b_v0_3", "mistral_nemo"}
SYSTEM, USER = create_message("system", "Use Dutch."), create_message("user", "Which sky?")
ASSISTANT, NEXT_USER = create_message("assistant", "Azure."), create_message("user", "And grass?")
CALL = create_message("assistant", "") | {
    "tool_calls": [{"id": "call12345", "function": {"name": "get_color", "arguments": {"count": 2}}}]
}
RESULT = create_message("tool", "Cerulean") | {"tool_call_id": "call12345", "name": "get_color"}
TOOL = {"type": "function", "function": {"name": "find_hue", "description": "Find it.", "parameters": {}}}


@pytest.fixture(scope="module", params=TEMPLATES)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def tokenizer(name):
    """As in the model's own tokenizer, each tag of the template is one token."""
    tokenizer = create_tiny_tokenizer(chat_template=TEMPLATES[name])
    tokenizer.add_tokens(re.findall(r"""<\|"\|>|<[^<>\s'"{}\\]+>|\[/?[A-Z_]{4,}\]""", TEMPLATES[name]))
    return tokenizer


def split_text(ids, delimiter, tokenizer):
    """Return the text between the occurrences of `delimiter` in `ids`."""
    parts = "".join(map(chr, ids)).split("".join(map(chr, delimiter)))
    return [tokenizer.decode(list(map(ord, part))) for part in parts]


def test_completion_is_trained_after_the_generation_prompt(tokenizer):
    [example] = encode_rows([{"messages": [USER, ASSISTANT]}], tokenizer, max_length=100_000)
    prompt_ids = encode_prompt([USER], tokenizer)
    assert example["input_ids"][: example["labels"].count(IGNORE_INDEX)] == prompt_ids
    assert USER["content"] in tokenizer.decode(prompt_ids)
    *completion_ids, last_id = example["labels"][len(prompt_ids) :]
    template = get_chat_template(tokenizer)
    completion = tokenizer.decode([id for id in completion_ids if id != template.stop_token_id])
    assert template.extract_content(completion) == "Azure."
    assert template.extract_content(completion.replace("Azure.", "    Azure.")) == "    Azure."
    assert last_id == tokenizer.eos_token_id


def test_every_input_is_rendered_or_named_in_an_error(tokenizer):
    developer = SYSTEM | {"role": "developer"}
    for messages, tools, expected_texts, error_pattern in [
        ([SYSTEM, USER], None, ["Dutch"], "system"),
        ([developer, USER], None, ["Dutch"], "developer"),
        ([SYSTEM, developer | {"content": "Rhyme."}, USER], None, ["Dutch", "Rhyme"], "system|developer"),
        ([USER, ASSISTANT, SYSTEM, NEXT_USER], None, ["Dutch"], "system"),
        ([SYSTEM, USER, CALL, RESULT], None, ["Dutch", "get_color", "Cerulean"], "system|tool"),
        ([USER], [TOOL], ["find_hue"], "`tools`"),
    ]:
        try:
            text = tokenizer.decode(encode_prompt(messages, tokenizer, tools))
        except DataError as error:
            assert re.search(error_pattern, str(error).partition(";")[0] if "omits" in str(error) else str(error))
        else:
            assert all(expected in text for expected in expected_texts)


def test_delimiters_enclose_every_user_turn(tokenizer):
    user_start, reply_start, *_ = probe_template(tokenizer).turn_format
    ids = encode_prompt([USER, ASSISTANT, NEXT_USER], tokenizer)
    _, first_turn, second_turn = split_text(ids, user_start, tokenizer)
    assert first_turn.startswith(USER["content"]) and second_turn.startswith(NEXT_USER["content"])
    first_prompt, second_prompt, _ = split_text(ids, reply_start, tokenizer)[-3:]
    assert USER["content"] in first_prompt and ASSISTANT["content"] in second_prompt


def test_system_prompt_precedes_the_user_turn_or_the_separator(tokenizer, name):
    try:
        ids = encode_prompt([SYSTEM, USER], tokenizer)
    except DataError:
        return
    assert encode_prompt([SYSTEM | {"role": "developer"}, USER], tokenizer)
    separator = probe_template(tokenizer).system_separator
    assert separator or name not in MERGED_SYSTEM_TEMPLATES
    before, after = split_text(ids, separator or probe_template(tokenizer).turn_format.user_start, tokenizer)
    assert SYSTEM["content"] in before and after.startswith(USER["content"])


def test_reply_start_follows_a_tool_result(tokenizer):
    try:
        ids = encode_prompt([USER, CALL, RESULT], tokenizer)
    except DataError:
        return
    tool_format = probe_template(tokenizer).tool_format
    reply_start = (tool_format or probe_template(tokenizer).turn_format).reply_start
    assert RESULT["content"] in split_text(ids, reply_start, tokenizer)[-2]
    if tool_format and tool_format.user_start:
        last_turn = split_text(ids, tool_format.user_start, tokenizer)[-1]
        assert RESULT["content"] in last_turn and USER["content"] not in last_turn


@pytest.mark.parametrize("default", ["", "Be safe."])
def test_system_block_inside_the_first_user_turn(default):
    """The style of Llama 2, with or without a default system prompt."""
    tokenizer = create_tiny_tokenizer(
        chat_template="{% set system = messages[0].content if messages[0].role == 'system' else '" + default + "' %}"
        "{% for message in messages if message.role != 'system' %}{% if message.role == 'user' %}<s>[INST] "
        "{{ '<<SYS>>\\n' + system + '\\n<</SYS>>\\n\\n' if loop.first and system }}{{ message.content }} [/INST]"
        "{% else %} {{ message.content }} </s>{% endif %}{% endfor %}"
    )
    assert "[INST]" in tokenizer.decode(probe_template(tokenizer).turn_format.user_start)
    assert tokenizer.decode(probe_template(tokenizer).system_separator) == "</SYS>>\n\n"[-8:]
