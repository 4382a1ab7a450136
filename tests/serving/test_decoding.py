"""Generated tokens as text, reasoning and tool calls, without a model."""

import json
import random
import string

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers
from transformers import PreTrainedTokenizerFast, Qwen3Config

from peft_rce.data.templates import get_chat_template
from peft_rce.serving.decoding import CompletionDecoder, StopFilter, Vocabulary
from peft_rce.serving.parsing import Parser, Reasoning, TemplateParser, ToolCall
from peft_rce.serving.upstream import get_response_template, load_response_template
from tests.tiny import CHAT_TEMPLATE, create_tiny_tokenizer

CALL = '<tool_call>\n{"name": "walk", "arguments": {"to": "<think>"}}\n</tool_call>'


def create_sentencepiece_tokenizer():
    """Like Llama 2's, it has one token for each byte, and drops the space at the start of a text."""
    tokens = ["</s>", "<|end|>", "▁", *string.ascii_lowercase, *(f"<0x{byte:02X}>" for byte in range(256))]
    backend = Tokenizer(models.BPE({token: id for id, token in enumerate(tokens)}, [], byte_fallback=True))
    backend.normalizer = normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    backend.add_special_tokens(tokens[:2])
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")


@pytest.fixture(scope="module", params=[create_tiny_tokenizer, create_sentencepiece_tokenizer])
def tokenizer(request):
    tokenizer = request.param()
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    return tokenizer


def decode_tokens(tokenizer, token_ids, *, stop=(), separator="", prefill=None, is_truncated=False):
    """Return the content, the reasoning and the calls. With `prefill`, the tokens are parsed as Qwen's."""
    vocabulary, parser = Vocabulary(tokenizer), Parser()
    if prefill is not None:
        template = load_response_template(get_response_template(tokenizer, Qwen3Config()))
        parser = TemplateParser(template, f"<|im_start|>assistant\n{prefill}", None, {"walk"}, vocabulary.tags)
    decoder = CompletionDecoder(vocabulary, stop, parser, separator)
    token_ids = tokenizer.encode(token_ids) if isinstance(token_ids, str) else token_ids
    parts = [part for id in token_ids for part in decoder.decode_token(id)]
    parts += decoder.finish_text(is_truncated=is_truncated)
    return (
        "".join(part for part in parts if isinstance(part, str)),
        "".join(part.text for part in parts if isinstance(part, Reasoning)),
        [(part.name, json.loads(part.arguments)) for part in parts if isinstance(part, ToolCall)],
    )


def test_stop_filter_does_not_depend_on_token_boundaries():
    rng = random.Random(0)
    for _ in range(500):
        pieces, stops = (["".join(rng.choices("abc", k=rng.randint(1, 4))) for _ in range(n)] for n in (6, 2))
        text, stop_filter = "".join(pieces), StopFilter(stops)
        prefixes = (text[:end] for end in range(len(text) + 1))
        stopped = next((prefix for prefix in prefixes if prefix.endswith(tuple(stops))), None)
        expected = text if stopped is None else min((stopped.removesuffix(stop) for stop in stops), key=len)

        assert "".join(map(stop_filter.filter_text, pieces)) + stop_filter.withheld == expected


@pytest.mark.parametrize("text", ["    indented", "\n明日は\n雨 🙂", "caf\ufffd é", " a , b ."])
def test_text_is_decoded_exactly(tokenizer, text):
    assert decode_tokens(tokenizer, text)[0] == text


def test_invalid_bytes_do_not_damage_their_neighbors(tokenizer):
    character, newline = tokenizer.encode("雨"), tokenizer.encode("\n")
    token_ids = [*character, character[1], *newline, *character, len(tokenizer) + 5, *character[:2]]

    assert decode_tokens(tokenizer, token_ids)[0] == "雨\ufffd\n雨\ufffd"
    assert decode_tokens(tokenizer, token_ids, is_truncated=True)[0] == "雨\ufffd\n雨"


@pytest.mark.parametrize("prefill", [None, ""])
@pytest.mark.parametrize(
    ("stop", "expected"), [([], "a\nb"), (["<|end|>"], "a"), (["<|end|>\n"], "a"), (["e"], "a\nb")]
)
def test_special_token_is_omitted_and_can_be_a_stop_sequence(tokenizer, prefill, stop, expected):
    assert decode_tokens(tokenizer, "a<|end|>\nb", stop=stop, prefill=prefill)[0] == expected


@pytest.mark.parametrize(("template", "expected"), [(CHAT_TEMPLATE, "     x"), (None, "    x")])
def test_only_the_whitespace_of_the_template_is_removed(template, expected):
    tokenizer = create_tiny_tokenizer(chat_template=template)

    assert decode_tokens(tokenizer, "     x", separator=get_chat_template(tokenizer).content_separator)[0] == expected


@pytest.mark.parametrize(
    ("prefill", "text", "expected"),
    [
        ("", f"<think>hm</think>\n\n  ok\n{CALL}\n{CALL}", ("  ok", "hm", [("walk", {"to": "<think>"})] * 2)),
        ("<think>\n", "hm</think>\n\nok", ("ok", "hm", [])),
        ("<think>\n\n</think>\n\n", "  ok", ("  ok", "", [])),
        (
            "",
            f"a {CALL.replace('walk', 'run')} b{CALL}",
            (f"a {CALL.replace('walk', 'run')} b", "", [("walk", {"to": "<think>"})]),
        ),
    ],
)
def test_reasoning_and_declared_calls_are_separated(tokenizer, prefill, text, expected):
    assert decode_tokens(tokenizer, text, prefill=prefill) == expected


@pytest.mark.parametrize(
    "body", ["{", "[]", "7", '{"name": []}', '{"name": "walk", "arguments": {"a": NaN}}', "[" * 1500]
)
def test_malformed_call_is_content(tokenizer, body):
    text = f"a <tool_call>{body}</tool_call> b"

    assert decode_tokens(tokenizer, text, prefill="") == (text, "", [])


def test_truncated_call_and_spelled_delimiter_are_content(tokenizer):
    truncated = CALL.removesuffix("</tool_call>")
    spelled_ids = [id for character in CALL for id in tokenizer.encode(character)]

    assert decode_tokens(tokenizer, truncated, prefill="", is_truncated=True) == (truncated, "", [])
    assert decode_tokens(tokenizer, spelled_ids, prefill="") == (CALL, "", [])


def test_random_tokens_give_valid_text(tokenizer):
    rng, token_ids = random.Random(0), [*range(len(tokenizer)), *list(tokenizer.added_tokens_decoder) * 20]
    for index in range(200):
        content, reasoning, calls = decode_tokens(
            tokenizer, rng.choices(token_ids, k=12), prefill="", is_truncated=index % 2
        )

        assert calls == [] and b"<|end|>" not in (content + reasoning).encode()
