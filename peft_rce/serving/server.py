"""The server: completions from one base model in this process, with any number of adapters."""

import asyncio
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from functools import partial

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..data.templates import get_chat_template
from ..evaluation.generation import get_stop_token_ids
from ..loading import ModelSource
from ..modeling.paged_state import LibrarySnapshot, RequestRouting
from ..tuner.model import find_layer
from . import upstream
from .decoding import CompletionDecoder, Vocabulary
from .engine import BatchingEngine
from .errors import create_field_error, create_length_error
from .grammars import Constraint, GrammarCompiler, is_constrained
from .parsing import ConstrainedCallParser, Parser, TemplateParser
from .payloads import ChoiceFormatter, Payload, TokenLogprob, create_usage, merge_streams
from .sampling import Sampler, create_generation_config
from .schemas import ApiRequest, ChatRequest
from .service import Prompt, Service, create_watchers
from .versions import describe_route

_GENERATION_PROMPT_TOKENS = 256
"""The tokens at the end of a prompt in which the start of the assistant's turn is searched."""


class LocalModel:
    """Generates with the base model of `engine`, and with the adapter version of each prompt."""

    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, engine: BatchingEngine) -> None:
        self.engine, self._model, self._vocabulary = engine, model, Vocabulary(tokenizer)
        self._vocab_size = model.config.get_text_config().vocab_size
        self._stop_ids = {is_chat: get_stop_token_ids(model, tokenizer, chat=is_chat) for is_chat in (False, True)}
        self._compiler = GrammarCompiler(tokenizer, self._vocabulary, self._vocab_size, self._stop_ids[True])
        self._separator = get_chat_template(tokenizer).content_separator
        template = upstream.get_response_template(tokenizer, model.config)
        self._response_template = template and upstream.load_response_template(template)

    def check_request(self, request: ApiRequest) -> None:
        """Raise `RequestError` if `complete_prompt` would ignore an option of `request`."""
        request.reject_unsupported_fields()
        has_optional_call = isinstance(request, ChatRequest) and request.tools and not is_constrained(request)
        if has_optional_call and not self._response_template:
            problem = "the model's tokenizer has no `response_template`, so `tool_choice` must require a call"
            raise create_field_error("tools", problem)

    async def complete_prompt(self, prompt: Prompt) -> AsyncGenerator[Payload]:
        request, constraint = prompt.request, None
        if not all(0 <= token_id < self._vocab_size for token_id in request.logit_bias or ()):
            raise create_field_error("logit_bias", f"its keys must be token ids from 0 to {self._vocab_size - 1}")
        if len(prompt.input_ids) >= self.engine.max_length:
            raise create_length_error(str(len(prompt.input_ids)), self.engine.max_length)
        if isinstance(request, ChatRequest) and is_constrained(request):
            constraint = await asyncio.to_thread(self._compiler.compile_request, request)
        token_counts = [0] * (request.n or 1)
        choices = [self._generate_choice(prompt, index, constraint, token_counts) for index in range(request.n or 1)]
        async with aclosing(merge_streams(choices)) as payloads:
            async for _, payload in payloads:
                yield payload | {"usage": create_usage(len(prompt.input_ids), sum(token_counts))}

    def _get_stop_sequences(self, request: ApiRequest) -> list[str]:
        stop = self._model.generation_config.stop_strings if request.stop is None else request.stop
        return [stop] if isinstance(stop, str) else list(stop or ())

    def _create_decoder(self, prompt: Prompt, constraint: Constraint | None) -> CompletionDecoder:
        request, parser, separator = prompt.request, Parser(), ""
        if constraint is not None:
            parser = ConstrainedCallParser(constraint.call_headers) if constraint.call_headers else parser
        elif isinstance(request, ChatRequest):
            separator = self._separator
            if self._response_template is not None:
                data = b"".join(map(self._vocabulary.decode_token, prompt.input_ids[-_GENERATION_PROMPT_TOKENS:]))
                names = {function.name for function in request.list_functions()}
                text, tags = data.decode(errors="replace"), self._vocabulary.tags
                parser = TemplateParser(self._response_template, text, request.tools, names, tags)
        return CompletionDecoder(self._vocabulary, self._get_stop_sequences(request), parser, separator)

    async def _generate_choice(
        self, prompt: Prompt, index: int, constraint: Constraint | None, token_counts: list[int]
    ) -> AsyncGenerator[Payload]:
        """Yield the payloads of choice `index`, and count its tokens in that entry of `token_counts`."""
        request, input_ids, added_ids = prompt.request, prompt.input_ids, self._vocabulary.added_ids
        decoder, formatter = self._create_decoder(prompt, constraint), ChoiceFormatter(request, index)
        eos_ids = self._stop_ids[isinstance(request, ChatRequest)]
        # The parser would consume a stop sequence that is one of its delimiters.
        stop_ids = eos_ids | {added_ids[stop] for stop in self._get_stop_sequences(request) if stop in added_ids}
        max_length = min(len(input_ids) + prompt.max_tokens, self.engine.max_length)
        config = create_generation_config(self._model.generation_config, request, max_length, eos_ids)
        routing, matcher = _create_routing(prompt), None if constraint is None else constraint.matcher.deep_copy()
        sampler = Sampler(self._model, config, request, input_ids, index, matcher, partial(_is_fact, prompt, routing))
        has_one_call = isinstance(request, ChatRequest) and request.parallel_tool_calls is False
        is_truncated = True
        async with aclosing(self.engine.generate_tokens(input_ids, max_length, stop_ids, sampler, routing)) as tokens:
            async for token_id in tokens:
                if request.rce.require_match and not (token_counts[index] or any(t >= 0 for t in routing.targets[:1])):
                    is_truncated = False
                    break
                token_counts[index] += 1
                if token_id not in stop_ids:
                    formatter.parts += decoder.decode_token(token_id)
                    if sampler.logprobs:
                        ids, values = sampler.logprobs[token_counts[index] - 1]
                        formatter.logprobs.append([*map(TokenLogprob, map(self._vocabulary.decode_token, ids), values)])
                if token_id in stop_ids or decoder.is_stopped or (has_one_call and decoder.has_tool_calls):
                    is_truncated = False
                    break
                if request.stream and (formatter.parts or token_counts[index] == 1):
                    yield formatter.create_payload()
        if sampler.error is not None:
            raise create_field_error("response_format", f"llguidance cannot continue under the schema: {sampler.error}")
        formatter.parts += decoder.finish_text(is_truncated=is_truncated)
        if request.stream and (formatter.parts or formatter.logprobs):
            yield formatter.create_payload()
        finish_reason = "length" if is_truncated and not decoder.is_stopped else "stop"
        finish_reason = "tool_calls" if decoder.has_tool_calls and not is_truncated else finish_reason
        scores = None if routing.scores is None else routing.scores.tolist()
        route = describe_route(prompt.version, map(int, routing.targets[: token_counts[index]]), scores)
        yield formatter.create_payload(finish_reason) | {"rce": route}


def _create_routing(prompt: Prompt) -> RequestRouting:
    if (version := prompt.version) is None:
        return RequestRouting(LibrarySnapshot())
    if prompt.pinned_index is None:
        return RequestRouting(version.snapshot)
    return RequestRouting.from_pinned_concept(
        version.library, prompt.pinned_index, version.snapshot.version, len(prompt.input_ids)
    )


def _is_fact(prompt: Prompt, routing: RequestRouting) -> bool:
    """Return whether a fact applies to the token that is being generated."""
    if prompt.version is None or prompt.version.library.facts is None or not routing.targets:
        return False
    return int(routing.targets[-1]) >= len(prompt.version.library)


class ModelService(Service):
    """Batches together the requests of all `sources`: adapters of one base model, or only a base model."""

    def __init__(self, sources: Mapping[str, ModelSource], cache_tokens: int | None = None) -> None:
        first = next(iter(sources.values()))
        if first.adapter is None and len(sources) > 1:
            raise ValueError(f"{first.base.name} is a base model, but this needs an adapter")
        model, tokenizer, watchers = first.load_model(), first.load_tokenizer(), {}
        model_bytes = torch.cuda.memory_allocated()
        if first.adapter is not None:
            watchers, model = create_watchers(sources, find_layer(model)[1].runner), model.get_base_model()
        # The KV cache is allocated last, and leaves room for the second copy of the libraries that a reload needs.
        engine = BatchingEngine(model, cache_tokens, reserved_bytes=torch.cuda.memory_allocated() - model_bytes)
        self._model = LocalModel(model, tokenizer, engine)
        super().__init__(list(sources), watchers, model, tokenizer, engine.max_length)
        self.metrics.queue_depth.set_function(lambda: engine.count_sequences()[0])

    async def check_health(self) -> Payload:
        self._model.engine.check_thread()
        return {"requests": sum(self._model.engine.count_sequences())} | await super().check_health()

    async def close(self) -> None:
        self._model.engine.stop_thread()

    def complete_prompt(self, prompt: Prompt) -> AsyncGenerator[Payload]:
        self._model.check_request(prompt.request)
        return self._model.complete_prompt(prompt)
