"""Sampling with each request's own parameters. A request with a seed has its own generator, so it is reproducible."""

import copy
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence

import torch
from llguidance import LLMatcher
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel

from . import upstream
from .schemas import ApiRequest

_MIN_TEMPERATURE = 1e-4
"""Below this, decoding is greedy."""
_MIN_LOGPROB = -9999.0
"""The OpenAI API's value for an impossible token."""
_MAX_LOGIT = 1e9
_CHUNK_ROWS = 32
"""`top_p` sorts the vocabulary in memory that the KV cache must leave free."""


def create_generation_config(
    defaults: GenerationConfig, request: ApiRequest, max_length: int, stop_ids: Collection[int]
) -> GenerationConfig:
    """Return the model's generation config with the sampling parameters that `request` sets."""
    config = copy.copy(defaults)
    for name in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty"):
        if (value := getattr(request, name)) is not None:
            setattr(config, name, max(value, 0))
    config.do_sample = config.do_sample if request.temperature is None else request.temperature >= _MIN_TEMPERATURE
    # Beams and guidance need additional forward passes.
    config.num_beams, config.guidance_scale = 1, None
    config.max_length, config.eos_token_id = max_length, sorted(stop_ids)
    return config


class Sampler:
    """Selects the tokens of one choice, with the logits processors that `generate` would use.

    Where `is_fact()` is true, only the grammar applies and decoding is greedy, so that a fact's answer is exact.

    Attributes:
        warpers: The last processors, which read no earlier tokens and so can run on the rows of many samplers.
        warper_key: Equal for samplers with equal `warpers`.
        logprobs: If the request asks for them, for each token, the ids and log-probabilities of itself and of the most
            likely tokens. They are those of the model, before any penalty or constraint.
        error: Why the grammar ended the completion early, if it did.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        config: GenerationConfig,
        request: ApiRequest,
        input_ids: list[int],
        choice_index: int = 0,
        matcher: LLMatcher | None = None,
        is_fact: Callable[[], bool] = bool,
    ) -> None:
        self._request, self._matcher, self._is_fact, self._is_random = request, matcher, is_fact, config.do_sample
        self._token_ids, self._prompt_length = input_ids.copy(), len(input_ids)
        self._banned: Tensor | None = None
        is_adjusted = matcher is not None or request.logit_bias or request.frequency_penalty or request.presence_penalty
        adjustments = [self._apply_request] if is_adjusted else []
        self._processors, self.warpers = upstream.create_logits_processors(model, config, len(input_ids), adjustments)
        self.warper_key = str([(type(warper), vars(warper)) for warper in self.warpers])
        seed = request.seed
        self.generator = None if seed is None else torch.Generator(model.device).manual_seed(seed + choice_index)
        self.logprobs: list[tuple[list[int], list[float]]] = []
        self.error: str | None = None

    def process_scores(self, scores: Tensor) -> bool:
        """Apply all but `warpers` to `scores` (vocabulary size,) in place. Return False to select their argmax."""
        if self._matcher is not None:
            allowed = torch.frombuffer(bytearray(self._matcher.compute_logit_bias()), dtype=torch.uint8)
            self._banned = allowed[: len(scores)].to(scores.device) == 0
            self.error = self._matcher.get_error().partition("\n")[0] or None
        if self._is_fact():
            scores.copy_(self._apply_grammar(scores))
            return False
        if self._processors:
            scores.copy_(self._processors(torch.tensor([self._token_ids], device=scores.device), scores[None])[0])
        return bool(self._is_random)

    def append_token(self, token_id: int, logits: Tensor) -> None:
        """Record the token that was selected from the model's `logits` (vocabulary size,)."""
        self._token_ids.append(token_id)
        if self._matcher is not None:
            self._matcher.consume_token(token_id)
        if (count := self._request.logprob_count) is not None:
            logprobs = logits.log_softmax(0).nan_to_num(_MIN_LOGPROB).clamp(min=_MIN_LOGPROB)
            ids = [token_id, *logprobs.topk(min(count, len(logprobs))).indices.tolist()]
            self.logprobs.append((ids, logprobs[ids].tolist()))

    def _apply_request(self, token_ids: Tensor, scores: Tensor) -> Tensor:
        """Apply the parameters that transformers lacks. This runs after its penalties and before its temperature."""
        request, logits, generated_ids = self._request, scores[0], token_ids[0, self._prompt_length :]
        if request.logit_bias:
            logits[list(request.logit_bias)] += logits.new_tensor(list(request.logit_bias.values()))
        if request.frequency_penalty or request.presence_penalty:
            counts = torch.zeros_like(logits).index_add_(0, generated_ids, logits.new_ones(len(generated_ids)))
            logits -= (request.frequency_penalty or 0) * counts + (request.presence_penalty or 0) * counts.sign()
        return self._apply_grammar(scores)

    def _apply_grammar(self, scores: Tensor) -> Tensor:
        if self._banned is None:
            return scores
        # Another processor may have banned every token that the grammar allows.
        return scores.nan_to_num().clamp(-_MAX_LOGIT, _MAX_LOGIT).masked_fill(self._banned, -torch.inf)


def select_tokens(samplers: Sequence[Sampler | None], logits: Tensor) -> list[int]:
    """Return a token for each sampler from its row of `logits`. A request that was cancelled has no sampler."""
    token_ids: list[int] = []
    for start in range(0, len(samplers), _CHUNK_ROWS):
        chunk = samplers[start : start + _CHUNK_ROWS]
        scores = logits[start : start + len(chunk)].clone()
        groups: dict[str, dict[int, Sampler]] = defaultdict(dict)
        for row, sampler in enumerate(chunk):
            if sampler is not None and sampler.process_scores(scores[row]):
                groups[sampler.warper_key][row] = sampler
        for group in groups.values():
            scores[list(group)] = _perturb_scores(list(group.values()), scores[list(group)])
        token_ids += scores.argmax(1).tolist()
    for row, sampler in enumerate(samplers):
        if sampler is not None:
            sampler.append_token(token_ids[row], logits[row])
    return token_ids


def _perturb_scores(samplers: Sequence[Sampler], scores: Tensor) -> Tensor:
    """Return scores whose argmax is a sample (the Gumbel-max trick), for samplers with equal `warpers`."""
    noise = torch.empty_like(scores).exponential_()
    for row, sampler in enumerate(samplers):
        if sampler.generator is not None:
            noise[row].exponential_(generator=sampler.generator)
    return samplers[0].warpers(None, scores) - noise.clamp(min=torch.finfo(noise.dtype).tiny).log()
