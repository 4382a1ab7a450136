"""Conversations with tool calls, content parts and reasoning, under custom and public chat templates."""

import json

import pytest
from datasets import Dataset

from peft_rce.data import IGNORE_INDEX, DataError, encode_prompt, encode_rows, read_rows
from peft_rce.data.messages import create_message
from peft_rce.data.templates import ChatTemplate
from tests.tiny import CHAT_TEMPLATE, create_tiny_tokenizer

USER, ASSISTANT = create_message("user", "Which sky?"), create_message("assistant", "Azure.")
REASONED = ASSISTANT | {"reasoning_content": "Look up."}
FUNCTION = {"name": "get_color", "arguments": {"place": "Östra", "count": 2}}
SERIALIZED_FUNCTION = FUNCTION | {"arguments": json.dumps(FUNCTION["arguments"])}
CALL = create_message("assistant", "") | {"tool_calls": [{"type": "function", "function": FUNCTION}]}


def create_tokenizer(body="{{ message.content }}", prefill="", end="<|end|>"):
    return create_tiny_tokenizer(
        chat_template="{{ tools | tojson if tools }}{% for message in messages %}[{{ message.role }}]"
        f"{body}{end}{{% endfor %}}{{% if add_generation_prompt %}}[assistant]{prefill}{{% endif %}}"
    )


def encode_messages(messages, tokenizer, **columns):
    return encode_rows([{"messages": messages, **columns}], tokenizer, max_length=100_000)


def decode_labels(examples, tokenizer):
    return [tokenizer.decode([label for label in example["labels"] if label != IGNORE_INDEX]) for example in examples]


def create_schema(parameter, **keywords):
    return {"name": "find", "parameters": {"properties": {parameter: {"type": "string", **keywords}}}}


@pytest.mark.parametrize(
    "message",
    [
        CALL | {"content": None},
        {"role": "assistant", "tool_calls": [{"type": "function", "function": SERIALIZED_FUNCTION}]},
        {"role": "assistant", "tool_calls": json.dumps([FUNCTION])},
        {"role": "assistant", "content": None, "function_call": SERIALIZED_FUNCTION},
        {"from": "function_call", "value": json.dumps(FUNCTION)},
    ],
)
def test_tool_call_formats_are_normalized(message):
    [row] = read_rows([{"messages": [USER, message, {"role": "function", "content": {"hue": 1}}, ASSISTANT]}])
    assert row.completion == [CALL, create_message("tool", '{"hue": 1}'), ASSISTANT]


@pytest.mark.parametrize(("arguments", "message"), [('{"place": ', "is not valid JSON"), ("[1]", "must be an object")])
def test_malformed_arguments_are_an_error(arguments, message):
    with pytest.raises(DataError, match=f"`arguments` of the tool call in message 2 of 'messages' {message}"):
        read_rows([{"messages": [USER, {"role": "assistant", "function_call": FUNCTION | {"arguments": arguments}}]}])


@pytest.mark.parametrize("expression", ["arguments | tojson", "arguments", "arguments + ''"])
def test_arguments_are_serialized_once(expression):
    tokenizer = create_tokenizer(
        "{{ message.content }}{% for call in message.tool_calls %}"
        "{{ call.function.name }}{{ call.function." + expression + " }}{% endfor %}"
    )
    examples = encode_messages([USER, {"role": "assistant", "function_call": SERIALIZED_FUNCTION}], tokenizer)
    assert decode_labels(examples, tokenizer)[0].startswith('get_color{"place": "Östra", "count": 2}<|end|>')


@pytest.mark.parametrize("content", ["", "I will call get_color."])
def test_tool_call_that_the_template_omits_is_an_error(content):
    with pytest.raises(DataError, match="row 1: the chat template omits the tool call 'get_color'"):
        encode_messages([USER, CALL | {"content": content}], create_tokenizer())


def test_arrow_adds_no_null_keys_and_reports_ambiguous_arguments(tmp_path, caplog):
    records = [
        {
            "messages": [USER, {"role": "assistant", "function_call": {"name": "find", "arguments": {name: "x"}}}],
            "functions": [create_schema(name, **keywords)],
        }
        for name, keywords in [("city", {}), ("invoice", {}), ("city", {"default": "Oslo"})]
    ]
    dataset = Dataset.from_list(records)
    dataset.to_parquet(tmp_path / "rows.parquet")
    expected = [(row.completion, row.tools) for row in read_rows(records)]
    assert expected[0][1] == [{"type": "function", "function": create_schema("city")}]
    for source in (dataset, tmp_path / "rows.parquet"):
        assert [(row.completion, row.tools) for row in read_rows(source)] == expected
    assert caplog.text.count("rows.parquet row 1: messages.function_call.arguments.invoice is null or absent") == 1


def test_null_argument_in_a_json_string_survives_parquet(tmp_path, caplog):
    call = {"role": "assistant", "function_call": {"name": "find", "arguments": '{"city": null}'}}
    Dataset.from_list([{"messages": [USER, call]}]).to_parquet(tmp_path / "rows.parquet")
    [row] = read_rows(tmp_path / "rows.parquet")
    assert row.completion[0]["tool_calls"][0]["function"]["arguments"] == {"city": None}
    assert "null or absent" not in caplog.text


def test_null_default_in_json_is_kept():
    [row] = read_rows([{"messages": [USER, ASSISTANT], "tools": [create_schema("city", default=None, enum=None)]}])
    assert row.tools == [create_schema("city", default=None)]


def test_content_parts_are_joined_with_newlines():
    parts = [{"type": "thinking", "thinking": "c"}, {"type": "text", "text": "a"}, {"type": "output_text", "text": "b"}]
    [row] = read_rows([{"messages": [USER, create_message("assistant", parts)]}])
    assert row.completion == [create_message("assistant", "a\nb") | {"reasoning_content": "c"}]


@pytest.mark.parametrize("template", [create_tokenizer().chat_template, None])
def test_encode_prompt_renders_tools_as_in_training(template):
    tokenizer, tools = create_tiny_tokenizer(chat_template=template), [create_schema("city")]
    [example] = encode_messages([USER, ASSISTANT], tokenizer, tools=tools)
    prompt_ids = encode_prompt([USER], tokenizer, tools=tools)
    assert prompt_ids == example["input_ids"][: example["labels"].count(IGNORE_INDEX)]
    assert "city" in tokenizer.decode(prompt_ids)


PLAIN_BODY = "{{ message.content }}"
THINKING_BODY = (
    "{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}" + PLAIN_BODY
)


@pytest.mark.parametrize(
    ("body", "prefill", "message", "expected_prefill", "expected"),
    [
        (PLAIN_BODY, "<think>", ASSISTANT, "<think>", "</think>Azure."),
        (PLAIN_BODY, "<think>", REASONED, "<think>", "Look up.</think>Azure."),
        (PLAIN_BODY, "<think>", create_message("assistant", "<b>A</b>"), "<think>", "</think><b>A</b>"),
        (PLAIN_BODY, "[THINK]", ASSISTANT, "[THINK]", "[/THINK]Azure."),
        (THINKING_BODY, "<think> ", REASONED, "<think> ", "Look up.</think>Azure."),
        (THINKING_BODY, "<think></think>", ASSISTANT, "<think></think>", "Azure."),
        (THINKING_BODY, "<think></think>", REASONED, "", "<think>Look up.</think>Azure."),
    ],
)
def test_generation_prompt_with_a_reasoning_block(body, prefill, message, expected_prefill, expected):
    tokenizer = create_tokenizer(body, prefill)
    examples = encode_messages([USER, message], tokenizer)
    context = f"[user]Which sky?<|end|>[assistant]{expected_prefill}"
    assert decode_labels(examples, tokenizer) == [f"{expected}<|end|></s>"]
    assert tokenizer.decode(examples[0]["input_ids"]) == f"{context}{expected}<|end|></s>"


def test_template_that_writes_the_system_prompt_in_the_last_user_turn():
    tokenizer = create_tokenizer("{{ 'Be brief. ' if loop.last and message.role == 'user' }}" + PLAIN_BODY)
    [example] = encode_messages([USER, ASSISTANT], tokenizer)
    assert tokenizer.decode(example["input_ids"]) == "[user]Be brief. Which sky?<|end|>[assistant]Azure.<|end|></s>"


@pytest.mark.parametrize("end", ["", "</turn>"])
def test_each_turn_ends_with_eos_if_the_template_has_no_stop_token(end):
    tokenizer = create_tokenizer(end=end)
    assert decode_labels(encode_messages([USER, ASSISTANT] * 2, tokenizer), tokenizer) == [f"Azure.{end}</s>"] * 2


@pytest.mark.parametrize(
    ("messages", "tools", "expected"),
    [
        ([USER, ASSISTANT, create_message("system", "Be brief."), USER], None, "message 3, .* role 'system'"),
        ([USER, create_message("developer", "Be brief.")], None, "message 2, .* role 'developer'"),
        ([USER, ASSISTANT, create_message("tool", USER["content"])], None, "message 3, .* role 'tool'"),
        ([USER, CALL, USER], None, "the tool call 'get_color'"),
        ([USER], [create_schema("city")], "`tools`"),
    ],
)
def test_input_that_the_template_omits_is_an_error(messages, tools, expected):
    condition = "if message.role in ['user', 'assistant'] or (message.role == 'system' and message == messages[0]) %}"
    tokenizer = create_tiny_tokenizer(chat_template=CHAT_TEMPLATE.replace("messages %}", f"messages {condition}"))
    developer_ids, system_ids = (
        encode_prompt([create_message(role, "Be kind."), USER], tokenizer) for role in ("developer", "system")
    )
    assert developer_ids == system_ids
    with pytest.raises(DataError, match=f"omits {expected}"):
        encode_prompt(messages, tokenizer, tools)
    with pytest.raises(DataError, match=f"row 1: .*omits {expected}"):
        encode_messages([*messages, ASSISTANT], tokenizer, tools=tools)


@pytest.mark.parametrize("body", [PLAIN_BODY, "{{ loop.index }}" * 2 + PLAIN_BODY])
def test_long_conversation_has_the_tokens_of_the_whole_rendering(body):
    tokenizer = create_tokenizer(body)
    messages = [create_message(role, f"{role} {index}") for index in range(12) for role in ("user", "assistant")]
    [example] = encode_messages(messages, tokenizer)
    assert example["input_ids"][:-1] == tokenizer.apply_chat_template(messages)["input_ids"]


@pytest.mark.parametrize(
    ("template", "max_length"), [(CHAT_TEMPLATE, 100_000), (create_tokenizer(prefill="<think>").chat_template, 200)]
)
def test_rendered_message_count_is_linear_in_the_turns(monkeypatch, template, max_length):
    tokenizer, render, counts = create_tiny_tokenizer(chat_template=template), ChatTemplate.render, []

    def count_messages(self, messages, *args, **kwargs):
        counts[-1] += len(messages)
        return render(self, messages, *args, **kwargs)

    monkeypatch.setattr(ChatTemplate, "render", count_messages)
    for turn_count in (25, 100):
        counts.append(0)
        encode_rows([{"messages": [USER, ASSISTANT] * turn_count}], tokenizer, max_length=max_length)
    assert counts[1] < 5 * counts[0]
