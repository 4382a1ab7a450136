"""Completions from a model in this process, in the formats of the OpenAI API."""

import time
import uuid
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import NamedTuple

import torch
from starlette.responses import JSONResponse, Response
from transformers.cli.serving.utils import ReasoningText, ToolCall, build_response_parser

from ..evaluation.generation import get_stop_token_ids
from ..loading import ModelSource
from ..modeling.paged_state import LibrarySnapshot, RequestRouting
from ..tuner.model import find_layer
from ..utils.json_types import JSONObject
from .app import ApiRequest, Service, create_event_stream
from .decoding import CompletionDecoder, Part
from .engine import BatchingEngine
from .sampling import Sampler
from .schemas import ChatRequest, RequestError
from .versions import AdapterVersion, AdapterWatcher, describe_targets

DEFAULT_MAX_TOKENS = 1024


class _Summary(NamedTuple):
    """The last item of a completion."""

    finish_reason: str
    usage: dict[str, int]
    rce: JSONObject


class ModelService(Service):
    """Serves one base model, and the current version of its adapter if it has one."""

    def __init__(self, source: ModelSource, name: str, cache_tokens: int | None = None) -> None:
        """Load the model and start generation.

        Args:
            source: The base model and the optional RCE adapter.
            name: The model name that requests use.
            cache_tokens: As in `BatchingEngine`.

        Raises:
            ValueError: If the model cannot be loaded or served.
        """
        model, watcher = source.load_model(), None
        if source.adapter is not None:
            watcher, model = AdapterWatcher(source.adapter, find_layer(model)[1].runner), model.get_base_model()
        super().__init__(name, source.load_tokenizer(), watcher)
        self._model = model
        self._stop_ids = {is_chat: get_stop_token_ids(model, self.tokenizer, chat=is_chat) for is_chat in (False, True)}
        self._engine = BatchingEngine(model, cache_tokens)

    async def check_health(self) -> JSONObject:
        if not self._engine.is_running:
            raise RequestError(503, "the generation thread has stopped; see the server's log")
        return {"requests": self._engine.count_scheduled_requests()}

    async def close(self) -> None:
        self._engine.stop_thread()

    async def create_response(self, request: ApiRequest) -> Response:
        version, is_chat = self.select_version(request), isinstance(request, ChatRequest)
        vocab_size = self._model.config.get_text_config().vocab_size
        if not all(0 <= token_id < vocab_size for token_id in request.logit_bias or ()):
            raise RequestError(400, f"the keys of `logit_bias` must be token ids from 0 to {vocab_size - 1}")
        input_ids = await self.encode_request(request, self._engine.max_length)
        if max(input_ids) >= vocab_size:
            raise RequestError(400, f"the prompt contains token {max(input_ids)}, for which the model has no embedding")
        completion = self._generate_completion(request, input_ids, self._create_decoder(request, input_ids), version)
        header: JSONObject = {
            "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": ("chat.completion" + ".chunk" * bool(request.stream)) if is_chat else "text_completion",
            "created": int(time.time()),
            "model": request.model or self.name,
        }
        if request.stream:
            return create_event_stream(_format_chunks(request, header, completion))
        *parts, summary = [item async for item in completion]
        assert isinstance(summary, _Summary)
        content: JSONObject = {"message": _format_message(parts)} if is_chat else {"text": "".join(map(str, parts))}
        choices = _format_choices(content, summary.finish_reason)
        return JSONResponse(header | choices | {"usage": summary.usage, "rce": summary.rce})

    def _create_decoder(self, request: ApiRequest, input_ids: list[int]) -> CompletionDecoder:
        parser, is_chat = None, isinstance(request, ChatRequest)
        if isinstance(request, ChatRequest):
            parser = build_response_parser(self.tokenizer, self._model.config, input_ids, request.tools)
            if request.tools and parser is None:
                raise RequestError(
                    400, "`tools` is not supported, because the model's tokenizer has no `response_template`"
                )
        return CompletionDecoder(self.tokenizer, input_ids, request.stop_sequences, parser, strips_start=is_chat)

    async def _generate_completion(
        self, request: ApiRequest, input_ids: list[int], decoder: CompletionDecoder, version: AdapterVersion | None
    ) -> AsyncGenerator[Part | _Summary]:
        routing = RequestRouting(LibrarySnapshot() if version is None else version.snapshot)
        stop_ids = self._stop_ids[isinstance(request, ChatRequest)]
        tokens = self._engine.generate_tokens(
            input_ids,
            min(request.max_tokens or DEFAULT_MAX_TOKENS, self._engine.max_length - len(input_ids)),
            stop_ids,
            Sampler.from_request(request, self._model.generation_config, self._model.device),
            None if self.watcher is None else routing,
        )
        count, finish_reason = 0, "length"
        async with aclosing(tokens):
            async for token_id in tokens:
                count += 1
                for part in [] if token_id in stop_ids else decoder.decode_token(token_id):
                    yield part
                if token_id in stop_ids or decoder.is_stopped:
                    finish_reason = "stop"
                    break
        for part in decoder.decode_token(None):
            yield part
        targets = torch.stack(routing.targets[:count]).tolist() if routing.targets else []
        yield _Summary(
            "tool_calls" if decoder.has_tool_calls and finish_reason == "stop" else finish_reason,
            {"prompt_tokens": len(input_ids), "completion_tokens": count, "total_tokens": len(input_ids) + count},
            describe_targets(version, targets),
        )


def _format_choices(content: JSONObject, finish_reason: str | None = None) -> JSONObject:
    return {"choices": [{"index": 0, **content, "logprobs": None, "finish_reason": finish_reason}]}


def _format_tool_call(call: ToolCall) -> JSONObject:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": f"call_{uuid.uuid4().hex}", "type": "function", "function": function}


def _format_message(parts: list[Part]) -> JSONObject:
    content, reasoning = ("".join(part for part in parts if type(part) is kind) for kind in (str, ReasoningText))
    calls = [_format_tool_call(part) for part in parts if isinstance(part, ToolCall)]
    optional = {name: value for name, value in (("reasoning_content", reasoning), ("tool_calls", calls)) if value}
    return {"role": "assistant", "content": content or (None if calls else ""), **optional}


async def _format_chunks(
    request: ApiRequest, header: JSONObject, completion: AsyncGenerator[Part | _Summary]
) -> AsyncGenerator[JSONObject]:
    def format_chunk(delta: JSONObject, finish_reason: str | None = None) -> JSONObject:
        content: JSONObject = (
            {"delta": delta} if isinstance(request, ChatRequest) else {"text": delta.get("content", "")}
        )
        return header | _format_choices(content, finish_reason)

    call_count = 0
    yield format_chunk({"role": "assistant", "content": ""})
    async with aclosing(completion):
        async for item in completion:
            if isinstance(item, _Summary):
                yield format_chunk({}, item.finish_reason) | {"rce": item.rce}
                if request.stream_options is not None and request.stream_options.include_usage:
                    yield header | {"choices": [], "usage": item.usage}
            elif isinstance(item, ToolCall):
                yield format_chunk({"tool_calls": [_format_tool_call(item) | {"index": call_count}]})
                call_count += 1
            else:
                yield format_chunk({"reasoning_content" if isinstance(item, ReasoningText) else "content": item})
