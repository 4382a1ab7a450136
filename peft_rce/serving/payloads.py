"""Responses and stream chunks in the formats of the OpenAI API, and the merging of several into one."""

import asyncio
import uuid
from collections import Counter
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from typing import Any, NamedTuple

from .parsing import Part, Reasoning, ToolCall
from .schemas import ApiRequest, ChatRequest

type Payload = dict[str, Any]
"""A whole response, or one chunk of a stream."""


class TokenLogprob(NamedTuple):
    data: bytes
    logprob: float

    @property
    def text(self) -> str:
        return self.data.decode(errors="replace")

    def to_json(self) -> Payload:
        return {"token": self.text, "logprob": self.logprob, "bytes": list(self.data)}


class ChoiceFormatter:
    """Collects the `parts` of one choice, and in `logprobs` each token followed by the most likely tokens."""

    def __init__(self, request: ApiRequest, index: int) -> None:
        self._request, self._index = request, index
        self.parts: list[Part] = []
        self.logprobs: list[list[TokenLogprob]] = []
        self._call_count = self._text_offset = 0
        self._is_first = True

    def create_payload(self, finish_reason: str | None = None) -> Payload:
        """Return a payload with one choice, and clear `parts` and `logprobs`."""
        request, text = self._request, "".join(part for part in self.parts if isinstance(part, str))
        content: Payload = {"text": text}
        if isinstance(request, ChatRequest):
            content = {"delta" if request.stream else "message": self._format_message(text)}
        logprobs = None if request.logprob_count is None else self._format_logprobs()
        self.parts, self.logprobs, self._is_first = [], [], False
        return {"choices": [{"index": self._index, **content, "logprobs": logprobs, "finish_reason": finish_reason}]}

    def _format_message(self, text: str) -> Payload:
        calls = []
        for call in (part for part in self.parts if isinstance(part, ToolCall)):
            index = {"index": self._call_count} if self._request.stream else {}
            calls.append({"id": f"call_{uuid.uuid4().hex}", "type": "function", "function": call._asdict(), **index})
            self._call_count += 1
        reasoning = "".join(part.text for part in self.parts if isinstance(part, Reasoning))
        fields = {"content": text, "reasoning_content": reasoning, "tool_calls": calls}
        defaults = {"role": "assistant", "content": None if calls else ""} if self._is_first else {}
        return defaults | {name: value for name, value in fields.items() if value}

    def _format_logprobs(self) -> Payload:
        if isinstance(self._request, ChatRequest):
            tokens = [own.to_json() | {"top_logprobs": [t.to_json() for t in top]} for own, *top in self.logprobs]
            return {"content": tokens, "refusal": None}
        offsets = []
        for own, *_ in self.logprobs:
            offsets.append(self._text_offset)
            self._text_offset += len(own.text)
        return {
            "tokens": [own.text for own, *_ in self.logprobs],
            "token_logprobs": [own.logprob for own, *_ in self.logprobs],
            "top_logprobs": [{token.text: token.logprob for token in tokens} for tokens in self.logprobs],
            "text_offset": offsets,
        }


def create_empty_payload(request: ApiRequest, prompt_length: int) -> Payload:
    """Return `n` choices without text, for a prompt that matches nothing under `require_match`."""
    payloads = [ChoiceFormatter(request, index).create_payload("stop") for index in range(request.n or 1)]
    return {"choices": [payload["choices"][0] for payload in payloads], "usage": create_usage(prompt_length, 0)}


def create_usage(prompt_tokens: int, completion_tokens: int) -> Payload:
    total_tokens = prompt_tokens + completion_tokens
    return {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens, "total_tokens": total_tokens}


def sum_usage(usages: Sequence[Mapping[str, Any]]) -> Payload:
    """Return the total of `usage` fields. A single one keeps its details, such as the number of cached tokens."""
    totals: Counter[str] = Counter(create_usage(0, 0))
    for usage in usages:
        totals.update({name: count for name, count in usage.items() if isinstance(count, int)})
    return dict(usages[0] if len(usages) == 1 else totals)


def join_payloads(payloads: Sequence[Payload]) -> Payload:
    """Return one response with the choices of `payloads` in order. The last payload has only the `usage`."""
    *parts, last = payloads
    parts.sort(key=lambda part: part["choices"][0]["index"])
    return parts[0] | {"choices": [choice for part in parts for choice in part["choices"]], "usage": last["usage"]}


async def merge_streams[Item](streams: Sequence[AsyncGenerator[Item]]) -> AsyncGenerator[tuple[int, Item]]:
    """Yield the items of all `streams` as they arrive, each with its stream's index. Any exit closes every stream."""
    queue: asyncio.Queue[tuple[int, Item] | Exception | None] = asyncio.Queue(len(streams))

    async def forward_items(index: int) -> None:
        try:
            async with aclosing(streams[index]):
                async for item in streams[index]:
                    await queue.put((index, item))
        except Exception as error:
            await queue.put(error)
        else:
            await queue.put(None)

    tasks = [asyncio.create_task(forward_items(index)) for index in range(len(streams))]
    try:
        for _ in tasks:
            while (entry := await queue.get()) is not None:
                if isinstance(entry, Exception):
                    raise entry
                yield entry
    finally:
        for task in tasks:
            task.cancel()
