"""Training the vectors of facts. Facts share no parameters, so one batch trains many and each stops on its own."""

from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import compress, groupby
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from ..concepts.edit import compute_fact_delta
from ..concepts.forward import LibraryForward
from ..concepts.library import Library
from ..data import IGNORE_INDEX
from ..evolution.runner import LMHead, pad_sequences
from ..modeling.context import AuxiliaryForward
from ..modeling.runner import DecoderRunner
from ..utils.batching import batch_by_length
from ..utils.transfer import upload_tensor

_LEARNING_RATE, _BETAS, _MAX_STEPS = 0.1, (0.8, 0.95), 96
_MARGIN, _RETRY_MARGIN = 2.0, 5.0
"""A fact is trained until the logit of each answer token exceeds every other logit by this much."""
_COMPETITOR_COUNT = 32
"""The loss is normalized over the target and this many tokens, which avoids a backward pass through the whole head."""
_HEAD_CHUNK_LENGTH, _MIN_FILL = 128, 0.6
_CPU_BATCH_TOKENS, _ACCELERATOR_BATCH_TOKENS, _CACHED_TOKENS_PER_TOKEN = 512, 2048, 8
_MIN_AUTOCAST_TOKENS, _MIN_AUTOCAST_HIDDEN_SIZE = 32, 256
"""In a smaller pass, casting the weights to bfloat16 costs more than it saves."""
_CACHE_SUPPORT: WeakKeyDictionary[DecoderRunner, bool] = WeakKeyDictionary()


class FactSequence(NamedTuple):
    """A prompt and the answer to learn after it. The fact applies from the token at `start_position` on."""

    prompt_ids: list[int]
    answer_ids: list[int]
    start_position: int


type _Facts = Sequence[Sequence[FactSequence]]


@dataclass
class _VectorForward(LibraryForward):
    """Applies `vectors` (b, t, len(layers), d) in place of the library."""

    layers: tuple[int, ...] = field(kw_only=True)
    vectors: Tensor = field(kw_only=True)

    def edit_layer_input(self, layer: int, hidden_states: Tensor) -> Tensor:
        if layer not in self.layers:
            return hidden_states
        return hidden_states + compute_fact_delta(hidden_states, self.vectors[:, :, self.layers.index(layer)])


@dataclass(frozen=True)
class _Batch:
    """The tokens that run in each step, after those in `cache`. Fact `owners[i]` edits the labeled ones of row i."""

    inputs: dict[str, Tensor]
    shift_labels: Tensor
    owners: Tensor
    cache: Cache | None = None
    cached_hidden_states: dict[int, Tensor] = field(default_factory=dict)

    def copy_cache(self) -> Cache | None:
        """Dynamic layers replace their tensors and never write to them, so the copy can share them."""
        if (cache := copy(self.cache)) is not None:
            cache.layers = [copy(layer) for layer in cache.layers]
        return cache

    def get_arguments(self) -> dict[str, object]:
        return {**self.inputs, "use_cache": self.cache is not None, "cache": self.copy_cache()}

    def select_sequences(self, indices: Tensor, device: torch.device) -> "_Batch":
        inputs, uploaded = {name: rows[indices] for name, rows in self.inputs.items()}, upload_tensor(indices, device)
        if (cache := self.copy_cache()) is not None:
            cache.reorder_cache(uploaded)  # type: ignore[arg-type]
        states = {layer: rows[uploaded.to(rows.device)] for layer, rows in self.cached_hidden_states.items()}
        return _Batch(inputs, self.shift_labels[indices], self.owners[indices], cache, states)


def compute_margins(head: LMHead, states: Tensor, labels: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return the log-probabilities (p,) of `labels` among their competitors, and their margins (p,) over the best.

    `weight` selects the competitors. It is that of `head`, in any precision.
    """
    labels, competitors = upload_tensor(labels[:, None], weight.device), []
    bias, count = None if head.bias is None else head.bias.to(weight), min(_COMPETITOR_COUNT, len(weight) - 1)
    for chunk, ids in zip(states.split(_HEAD_CHUNK_LENGTH), labels.split(_HEAD_CHUNK_LENGTH), strict=True):
        logits = torch.nn.functional.linear(chunk.detach().to(weight), weight, bias)
        logits[torch.arange(len(ids), device=ids.device), ids[:, 0]] = logits.new_full((), -torch.inf)
        competitors.append(logits.topk(count).indices)
    ids = torch.cat([labels, torch.cat(competitors)], dim=1)
    logits = (head.weight[ids].float() @ states.to(ids.device, torch.float32)[..., None])[..., 0]
    log_probs = head.normalize_logits(logits if head.bias is None else logits + head.bias[ids])
    return log_probs[:, 0], (log_probs[:, 0] - log_probs[:, 1:].amax(1)).detach()


def create_shift_labels(sequences: Sequence[FactSequence], offsets: Sequence[int]) -> Tensor:
    """Return the labels (b, t) of each sequence without its first `offsets` tokens and its last token.

    Every edited token of a prompt predicts the start of the answer, because a rephrasing can end at any of them.
    """
    labels = [
        torch.tensor([IGNORE_INDEX] * (start - offset) + answer_ids[:1] * (len(prompt_ids) - 1 - start) + answer_ids)
        for (prompt_ids, answer_ids, start), offset in zip(sequences, offsets, strict=True)
    ]
    return torch.nn.utils.rnn.pad_sequence(labels, batch_first=True, padding_value=IGNORE_INDEX)


@dataclass(frozen=True)
class FactTrainer:
    """Trains vectors at `layers`. Its methods require evaluation mode, and gradients to be off by default.

    A float32 model multiplies in bfloat16 on a CPU that has instructions for it. If `is_retry`, it does not, and the
    margin is larger, because the prompt of a failed row may have tokens that another fact edits.
    """

    runner: DecoderRunner
    library: Library
    layers: tuple[int, ...]
    is_retry: bool = False

    def train_facts(self, facts: _Facts, initial: Sequence[Tensor | None]) -> Iterator[tuple[list[int], Tensor]]:
        """Yield the indices of each batch's facts and their vectors, trained from `initial` or else from zeros."""
        for indices, batch, vectors in self._prepare_batches(facts, initial):
            yield indices, self._optimize_vectors(batch, vectors)

    def find_failures(self, facts: _Facts, vectors: Sequence[Tensor]) -> list[list[FactSequence]]:
        """Return, for each fact, the sequences in which greedy decoding under its vectors misses the answer."""
        failures: list[list[FactSequence]] = [[] for _ in facts]
        for indices, batch, stacked in self._prepare_batches(facts, vectors):
            pairs = [(index, sequence) for index in indices for sequence in facts[index]]
            for index, sequence in compress(pairs, (self._score_batch(batch, stacked)[1] <= 0).tolist()):
                failures[index].append(sequence)
        return failures

    @cached_property
    def heads(self) -> tuple[LMHead, Tensor]:
        """The head, and its weight in the precision of autocast. Autocast is on if they differ."""
        head = self.runner.get_lm_head()
        weight = head.weight
        is_eligible = weight.is_cpu and weight.dtype == torch.float32 and weight.shape[1] >= _MIN_AUTOCAST_HIDDEN_SIZE
        uses_autocast = is_eligible and not self.is_retry and torch.cpu.get_capabilities().get("avx512_bf16")
        return head, weight.bfloat16() if uses_autocast else weight

    def use_autocast(self, inputs: dict[str, Tensor]) -> torch.autocast:
        (head, weight), is_large = self.heads, inputs["input_ids"].numel() >= _MIN_AUTOCAST_TOKENS
        return torch.autocast("cpu", torch.bfloat16, enabled=is_large and weight is not head.weight)

    def _prepare_batches(
        self, facts: _Facts, initial: Sequence[Tensor | None]
    ) -> Iterator[tuple[list[int], _Batch, Tensor]]:
        """Yield the indices of some facts, their batch, and their vectors."""
        if self.runner not in _CACHE_SUPPORT:
            _CACHE_SUPPORT[self.runner] = replace(self, is_retry=True)._test_cache()
        zeros, device = torch.zeros(len(self.layers), self.library.layout.hidden_size), self.runner.device
        for indices in _batch_facts(facts, _CPU_BATCH_TOKENS if device.type == "cpu" else _ACCELERATOR_BATCH_TOKENS):
            vectors = torch.stack([zeros if (own := initial[index]) is None else own.float() for index in indices])
            batch = self._prepare_batch([facts[index] for index in indices], _CACHE_SUPPORT[self.runner])
            yield indices, batch, upload_tensor(vectors, device)

    def _test_cache(self) -> bool:
        """Return whether cached prompts give the result of whole sequences."""
        facts = [[FactSequence([2, 3, 4, 5], [6, 7], 3), FactSequence([7, 6], [5, 4, 3], 1)]]
        vectors = torch.full((1, len(self.layers), 1), _LEARNING_RATE, device=self.runner.device)
        expected = self._run_batch(self._prepare_batch(facts, uses_cache=False), vectors)
        try:
            batch = self._prepare_batch(facts, uses_cache=True)
            types = {type(layer) for layer in batch.cache.layers} if batch.cache else {Cache}
            is_dynamic = types <= {DynamicLayer, DynamicSlidingWindowLayer}
            return is_dynamic and self.runner.is_close(self._run_batch(batch, vectors), expected)
        except (TypeError, ValueError, KeyError, IndexError, RuntimeError, AttributeError):
            return False

    def _prepare_batch(self, facts: _Facts, uses_cache: bool) -> _Batch:
        sequences = [sequence for own in facts for sequence in own]
        offsets = [sequence.start_position if uses_cache else 0 for sequence in sequences]
        pairs, cache = list(zip(sequences, offsets, strict=True)), None
        inputs = pad_sequences([(s.prompt_ids + s.answer_ids)[offset:-1] for s, offset in pairs])
        if any(offsets):
            cache, prefix_mask = self._fill_cache([tuple(s.prompt_ids[:offset]) for s, offset in pairs])
            mask = inputs["attention_mask"]
            positions = (torch.arange(mask.shape[1]) + torch.tensor(offsets)[:, None]) * mask
            inputs |= {"attention_mask": torch.cat([prefix_mask, mask], 1), "position_ids": positions}
        owners = torch.tensor([number for number, own in enumerate(facts) for _ in own])
        batch = _Batch(inputs, create_shift_labels(sequences, offsets), owners, cache)
        auxiliary = AuxiliaryForward(states={self.layers[0]: None}, stop_layer=self.layers[0])
        with self.use_autocast(inputs):
            self.runner.run_backbone(batch.get_arguments(), auxiliary)
        return replace(batch, cached_hidden_states={i: s for i, s in auxiliary.states.items() if s is not None})

    def _fill_cache(self, prefixes: Sequence[tuple[int, ...]]) -> tuple[Cache, Tensor]:
        """Return the KV cache and the attention mask of left-padded `prefixes`. Equal prefixes run once."""
        numbers = {prefix: number for number, prefix in enumerate(dict.fromkeys(prefixes))}
        inputs = pad_sequences([torch.tensor(prefix, dtype=torch.long) for prefix in numbers], left=True)
        cache, mask = DynamicCache(config=self.runner.decoder.config), inputs["attention_mask"]
        arguments = {"position_ids": (mask.cumsum(1) - 1).clamp(min=0), "cache": cache, "use_cache": True}
        with self.use_autocast(inputs):
            self.runner.run_backbone(inputs | arguments, AuxiliaryForward())
        indices = [numbers[prefix] for prefix in prefixes]
        cache.reorder_cache(upload_tensor(indices, self.runner.device))  # type: ignore[arg-type]
        return cache, mask[indices]

    def _run_batch(self, batch: _Batch, vectors: Tensor) -> Tensor:
        """Return the last hidden states (p, d) of the labeled tokens, with the `vectors` of their facts applied."""
        mask, device = batch.shift_labels != IGNORE_INDEX, vectors.device
        own = vectors.index_select(0, upload_tensor(batch.owners, device))[:, None]
        own = own * upload_tensor(mask, device)[..., None, None]
        create = partial(_VectorForward, self.library, layers=self.layers, vectors=own)
        with self.use_autocast(batch.inputs):
            states = self.runner.compute_last_hidden_state(
                batch.get_arguments(), create, batch.cached_hidden_states, has_graph=own.requires_grad
            )
        return states.flatten(0, 1).index_select(0, upload_tensor(mask.flatten().nonzero()[:, 0], states.device))

    def _score_batch(self, batch: _Batch, vectors: Tensor) -> tuple[Tensor, Tensor]:
        """Return the summed loss, and the least margin (b,) of each sequence on the CPU. This reads the device once."""
        (head, weight), mask = self.heads, batch.shift_labels != IGNORE_INDEX
        log_probs, margins = compute_margins(head, self._run_batch(batch, vectors), batch.shift_labels[mask], weight)
        return -log_probs.sum(), torch.full(mask.shape, torch.inf).masked_scatter(mask, margins.cpu()).amin(1)

    def _optimize_vectors(self, batch: _Batch, vectors: Tensor) -> Tensor:
        """Return the vectors of the step with the best margin for each fact."""
        best, best_margins = torch.zeros_like(vectors), torch.full((len(vectors),), -torch.inf)
        optimizer = torch.optim.Adam([vectors.requires_grad_()], betas=_BETAS)
        target_margin = _RETRY_MARGIN if self.is_retry else _MARGIN
        for step in range(1, _MAX_STEPS + 1):
            with torch.enable_grad():
                loss, margins = self._score_batch(batch, vectors)
            margins = best_margins.scatter_reduce(0, batch.owners, margins, "amin", include_self=False)
            best = vectors.where(upload_tensor(margins > best_margins, best.device)[:, None, None], best)
            best_margins = best_margins.fmax(margins)
            if not len(remaining := (best_margins < target_margin)[batch.owners].nonzero()[:, 0]):
                break
            vectors.grad = torch.autograd.grad(loss, vectors)[0].nan_to_num(0.0, 0.0, 0.0)
            optimizer.param_groups[0]["lr"] = _LEARNING_RATE * min(2 * (1 - step / _MAX_STEPS), 1.0)
            optimizer.step()
            if len(remaining) < len(batch.owners):
                batch = batch.select_sequences(remaining, best.device)
        return best.half().cpu()


def _batch_facts(facts: _Facts, max_tokens: int) -> Iterator[list[int]]:
    """Yield the indices of facts with similar numbers of sequences, of similar lengths."""
    prefix_lengths = [max(sequence.start_position for sequence in own) for own in facts]
    lengths = [max(len(s.prompt_ids) - s.start_position + len(s.answer_ids) - 1 for s in own) for own in facts]
    order = sorted(range(len(facts)), key=lambda index: (len(facts[index]).bit_length(), prefix_lengths[index]))
    for _, group in groupby(order, key=lambda index: len(facts[index]).bit_length()):
        indices = list(group)
        costs = [max(lengths[index], prefix_lengths[index] // _CACHED_TOKENS_PER_TOKEN) for index in indices]
        for numbers in batch_by_length(
            costs, max_tokens=max_tokens // max(len(facts[index]) for index in indices), min_fill=_MIN_FILL
        ):
            yield [indices[number] for number in numbers]
