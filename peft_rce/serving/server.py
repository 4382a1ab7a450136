"""The server: one base model in this process, with any number of adapters."""

from collections.abc import AsyncGenerator, Mapping

import torch

from ..loading import ModelSource
from ..tuner.model import find_layer
from .engine import BatchingEngine
from .generation import LocalModel
from .payloads import Payload
from .service import Prompt, Service, create_watchers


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
