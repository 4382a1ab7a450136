"""Sampling with each request's own parameters and its own random generator, so that a seed is reproducible."""

from dataclasses import dataclass, field

import torch
from torch import Tensor
from transformers import GenerationConfig, TopKLogitsWarper, TopPLogitsWarper
from transformers.generation.continuous_batching.cb_logits_processors import ContinuousBatchingLogitsProcessor
from transformers.generation.continuous_batching.requests import FutureRequestState, RequestState

from .schemas import GenerationRequest

_MIN_TEMPERATURE = 1e-4
"""Below this, decoding is greedy."""


@dataclass
class Sampler:
    """The sampling parameters of one request, as the OpenAI API defines them."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: dict[int, float] = field(default_factory=dict)
    generator: torch.Generator | None = None

    @classmethod
    def from_request(cls, request: GenerationRequest, defaults: GenerationConfig, device: torch.device) -> "Sampler":
        """Return the sampler of `request`. The temperature, `top_p` and `top_k` default to those in `defaults`."""
        generator = torch.Generator(device)
        generator.seed() if request.seed is None else generator.manual_seed(request.seed)
        temperature = (defaults.temperature or 1.0) if defaults.do_sample else 0.0
        return cls(
            temperature if request.temperature is None else request.temperature,
            (defaults.top_p or 1.0) if request.top_p is None else request.top_p,
            (defaults.top_k or 0) if request.top_k is None else request.top_k,
            request.frequency_penalty or 0.0,
            request.presence_penalty or 0.0,
            request.logit_bias or {},
            generator,
        )

    def perturb_logits(self, logits: Tensor, generated_ids: list[int]) -> None:
        """Modify `logits` (vocabulary size,) in place, so that their argmax is a sample (the Gumbel-max trick)."""
        if self.logit_bias:
            logits[list(self.logit_bias)] += logits.new_tensor(list(self.logit_bias.values()))
        if generated_ids and (self.frequency_penalty or self.presence_penalty):
            ids, counts = (t.to(logits.device) for t in torch.tensor(generated_ids).unique(return_counts=True))
            logits[ids] -= self.frequency_penalty * counts + self.presence_penalty
        if self.temperature < _MIN_TEMPERATURE:
            return
        scores = logits[None] / self.temperature
        if self.top_k:
            scores = TopKLogitsWarper(self.top_k)(None, scores)
        if self.top_p < 1:
            scores = TopPLogitsWarper(self.top_p)(None, scores)
        noise = torch.empty_like(logits).exponential_(generator=self.generator)
        logits.copy_(scores[0] - noise.clamp(min=torch.finfo(noise.dtype).tiny).log())


class SamplingProcessor(ContinuousBatchingLogitsProcessor):
    """Applies `samplers`, by request id, under a manager that decodes greedily."""

    ignored_kwargs = ()

    def __init__(self) -> None:
        self.supported_kwargs: dict[str, type] = {}
        self.samplers: dict[str, Sampler] = {}
        self._states: list[RequestState] = []

    def fill_defaults(self, int32_tensor: Tensor) -> None:
        int32_tensor.zero_()

    def prepare_tensor_args(self, requests_with_new_token: list[FutureRequestState]) -> Tensor:
        self._states = [request.state for request in requests_with_new_token]
        return torch.zeros(0, dtype=torch.int32)

    def __call__(self, scores: Tensor, tensor_arg: Tensor) -> Tensor:
        for logits, state in zip(scores, self._states, strict=False):
            if (sampler := self.samplers.get(state.request_id)) is not None:
                sampler.perturb_logits(logits, state.to_generation_output().generated_tokens)
        return scores
