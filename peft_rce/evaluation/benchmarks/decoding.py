"""Generation of completions for benchmark questions. No prompt is truncated."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ...data import encode_prompt
from ...data.messages import create_message
from ...loading import get_context_length
from ...utils.batching import batch_by_length
from ...utils.progress import Progress
from ...utils.validation import require_positive, require_seed
from ..generation import decode_continuation, generate_token_ids, get_stop_token_ids
from .problems import MAX_REASONING_TOKENS, Question

_MAX_BATCH_TOKENS = 32768
"""Limits the size of the KV cache."""


@dataclass(frozen=True)
class Decoding:
    """The decoding settings of `run_benchmark`.

    Args:
        samples: The number of completions for each question. Several are sampled, and their majority answer counts.
        temperature: The sampling temperature.
        max_new_tokens: Replaces the benchmark's limits on the length of a completion.
        max_length: An upper bound on the model's context length.
        chat: Whether to render each prompt as a user turn with the chat template.
        batch_size: The maximum number of prompts in a batch.
        seed: The sampling seed.

    Raises:
        ValueError: If a value is out of range.
    """

    samples: int = 1
    temperature: float = 0.7
    max_new_tokens: int | None = None
    max_length: int | None = None
    chat: bool = False
    batch_size: int = 32
    seed: int = 0

    def __post_init__(self) -> None:
        for name in ("samples", "temperature", "max_new_tokens", "max_length", "batch_size"):
            require_positive(name, getattr(self, name))
        require_seed(self.seed)


@dataclass(frozen=True)
class Completion:
    """The output for one question. `text` has the answer, after any `reasoning`. `token_count` includes the prompt."""

    text: str
    token_count: int
    is_truncated: bool = False
    reasoning: str = ""


class _GenerationOptions(NamedTuple):
    """The options that all prompts of a batch share."""

    stop_strings: tuple[str, ...]
    max_new_tokens: int
    do_sample: bool


class _Request(NamedTuple):
    prompt_ids: list[int]
    options: _GenerationOptions


class CompletionGenerator:
    """Generates or selects the completions of questions with one model."""

    def __init__(
        self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, settings: Decoding, progress: Progress
    ) -> None:
        self._model, self._tokenizer, self._settings, self._progress = model, tokenizer, settings, progress
        self.context_length = min(filter(None, (get_context_length(model.config), settings.max_length)), default=2**31)
        self._stop_ids = get_stop_token_ids(model, tokenizer, chat=settings.chat)

    def is_within_context(self, question: Question) -> bool:
        """Return whether the prompt of `question` and a correct completion fit in the context."""
        completions = question.choices or [(question.answer_trigger or "") + question.completion]
        return max(len(self._encode_text(question.prompt, text)) for text in completions) <= self.context_length

    def complete_questions(self, attempts: Sequence[tuple[Question, bool]]) -> list[Completion]:
        """Return a completion for each of `attempts`, which are pairs of a question and `do_sample`."""
        questions = [question for question, _ in attempts]
        if any(question.choices for question in questions):
            return self._select_choices(questions)
        if not any(question.answer_trigger for question in questions):
            return self._run_requests([self._create_request(*attempt) for attempt in attempts], "answering")
        reasonings = self._run_requests([self._create_reasoning_request(*attempt) for attempt in attempts], "reasoning")
        prefixes = [
            reasoning.text.rstrip() + (question.answer_trigger or "")
            for question, reasoning in zip(questions, reasonings, strict=True)
        ]
        requests = [
            self._create_request(question, do_sample=False, prefix=prefix)
            for question, prefix in zip(questions, prefixes, strict=True)
        ]
        return [
            Completion(last.text, first.token_count + last.token_count, first.is_truncated or last.is_truncated, prefix)
            for first, prefix, last in zip(reasonings, prefixes, self._run_requests(requests, "answering"), strict=True)
        ]

    def _encode_text(self, prompt: str, completion: str = "") -> list[int]:
        if not self._settings.chat:
            return encode_prompt(prompt + completion, self._tokenizer)
        prompt_ids = encode_prompt([create_message("user", prompt)], self._tokenizer)
        return prompt_ids + self._tokenizer(completion, add_special_tokens=False, verbose=False)["input_ids"]

    def _create_request(self, question: Question, do_sample: bool, prefix: str = "") -> _Request:
        ids = self._encode_text(question.prompt, prefix)
        max_new_tokens = min(self._settings.max_new_tokens or question.max_new_tokens, self.context_length - len(ids))
        # Stop strings keep a base model from generating the next question. A chat model ends its own turn.
        stop_strings = () if self._settings.chat else question.stop_strings
        return _Request(ids, _GenerationOptions(stop_strings, max_new_tokens, do_sample))

    def _create_reasoning_request(self, question: Question, do_sample: bool) -> _Request:
        """Reasoning may use half of the remaining context, because the answer needs the rest."""
        ids, options = self._create_request(replace(question, max_new_tokens=MAX_REASONING_TOKENS), do_sample)
        max_new_tokens = min(options.max_new_tokens, (self.context_length - len(ids)) // 2)
        return _Request(ids, options._replace(max_new_tokens=max_new_tokens))

    def _run_requests(self, requests: list[_Request], stage: str) -> list[Completion]:
        completions: dict[int, Completion] = {}
        groups: dict[_GenerationOptions, list[int]] = defaultdict(list)
        for index, request in enumerate(requests):
            if request.options.max_new_tokens > 0:
                groups[request.options].append(index)
            else:
                completions[index] = Completion("", 0, is_truncated=True)
        self._progress(stage, 0, len(requests))
        for options, indices in groups.items():
            lengths = [len(requests[index].prompt_ids) + options.max_new_tokens for index in indices]
            for positions in batch_by_length(lengths, max_tokens=_MAX_BATCH_TOKENS, max_size=self._settings.batch_size):
                batch = [indices[position] for position in positions]
                prompts = [requests[index].prompt_ids for index in batch]
                for index, completion in zip(batch, self._generate_batch(prompts, options), strict=True):
                    completions[index] = completion
                    self._progress(stage, len(completions), len(requests))
        return [completions[index] for index in range(len(requests))]

    def _generate_batch(self, prompts: list[list[int]], options: _GenerationOptions) -> Iterator[Completion]:
        prompt_length, (stop_strings, max_new_tokens, do_sample) = max(map(len, prompts)), options
        # A token has at least one byte, so this many tokens cover any stop string.
        suffix_length = max((len(stop.encode()) for stop in stop_strings), default=0)

        # transformers' `StopStringCriteria` would also match a stop string that starts in the prompt.
        def has_stopped(sequences: torch.Tensor, _scores: object) -> torch.Tensor:
            texts = self._tokenizer.batch_decode(sequences[:, prompt_length:][:, -suffix_length:])
            return torch.tensor([any(stop in text for stop in stop_strings) for text in texts], device=sequences.device)

        kwargs: dict[str, object] = {"stopping_criteria": [has_stopped] if stop_strings else []}
        if do_sample:
            kwargs |= {"do_sample": True, "temperature": self._settings.temperature, "top_k": 0, "top_p": 1.0}
        continuations = generate_token_ids(self._model, prompts, self._stop_ids, max_new_tokens, **kwargs)
        for prompt_ids, ids in zip(prompts, continuations, strict=True):
            length = len(ids) - (ids[-1] in self._stop_ids)
            text = decode_continuation(self._tokenizer, prompt_ids, ids[:length])
            end = min((text.index(stop) for stop in stop_strings if stop in text), default=None)
            yield Completion(
                text[:end], len(prompt_ids) + length, is_truncated=end is None and length == max_new_tokens
            )

    def _select_choices(self, questions: list[Question]) -> list[Completion]:
        completions = []
        self._progress("choosing", 0, len(questions))
        for question in questions:
            prompt_length = len(self._encode_text(question.prompt))
            sequences = [self._encode_text(question.prompt, choice) for choice in question.choices]
            scores = [self._compute_log_likelihood(sequence, prompt_length) for sequence in sequences]
            completions.append(Completion(question.choices[scores.index(max(scores))], sum(map(len, sequences))))
            self._progress("choosing", len(completions), len(questions))
        return completions

    def _compute_log_likelihood(self, sequence: list[int], prompt_length: int) -> float:
        ids, count = torch.tensor([sequence], device=self._model.device), len(sequence) - prompt_length
        logits = self._model(input_ids=ids[:, :-1], logits_to_keep=count, use_cache=False).logits[0, -count:]
        return logits.float().log_softmax(dim=-1).gather(1, ids[0, prompt_length:, None]).sum().item()
