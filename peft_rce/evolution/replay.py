"""Auxiliary passes that repeat the examples of a step under an edit other than the one they were trained with."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import batched

import torch
from torch import Tensor
from torch.nn import functional

from ..concepts.edit import Edit
from ..concepts.forward import CandidateForward, LibraryForward
from ..concepts.library import Library
from ..routing.holding import PROMPT_WEIGHT
from ..utils.distributed import gather_rows
from .candidate import CandidateParameters
from .examples import TrainingExample, select_evenly
from .runner import Runner, pad_sequences

_BATCH_TOKENS = 512
"""Also the longest example whose gradient is recomputed, because that pass has no activation checkpointing."""


class ReplayBatch:
    """Examples whose states below the first target layer are computed once.

    Attributes:
        labels: (p,), the tokens that are scored.
    """

    def __init__(
        self, runner: Runner, library: Library, examples: Sequence[TrainingExample], max_positions: int
    ) -> None:
        sequences, layer = [example.input_ids[: example.end] for example in examples], library.layout.target_layers[0]
        states = torch.nn.utils.rnn.pad_sequence([s[layer] for s in runner.compute_states(sequences, [layer])], True)
        onsets = torch.tensor([(example.start, example.turn_start) for example in examples]).T[..., None]
        entries = [
            (row, offset, example.input_ids[offset + 1])
            for row, example in enumerate(examples)
            for offset in select_evenly(example.labeled, max_positions).tolist()
            if offset + 1 < len(example.input_ids)
        ]
        self._rows, self._offsets, self.labels = torch.tensor(entries, dtype=torch.long).view(-1, 3).unbind(1)
        self._runner, self._head = runner, runner.get_lm_head()
        self._empty_library = replace(library, stored=(), facts=None, space=None)
        self._inputs, self._states = pad_sequences(sequences) | {"use_cache": False}, {layer: states}
        self._is_reply, self._is_turn = (torch.arange(states.shape[1]) >= onsets).to(states.device)

    def compute_log_probs(self, edit: Edit | None, edits_prompt: bool) -> Tensor:
        """Return (p, vocabulary size), with `edit` on every completion. Gradients reach an `edit` that needs them."""
        weights = torch.where(self._is_reply, 1.0, self._is_turn * (PROMPT_WEIGHT * edits_prompt))
        candidate = None if edit is None else CandidateForward(edit.to(weights.device), lambda _: weights)
        hidden = self._runner.compute_last_hidden_state(
            self._inputs,
            lambda batch: LibraryForward(self._empty_library, batch, candidate=candidate),
            self._states,
            has_graph=edit is not None and edit.read.requires_grad,
        )
        return self._head.compute_log_probs(hidden[self._rows, self._offsets])


def create_replay_batches(
    runner: Runner, library: Library, examples: Sequence[TrainingExample], max_positions: int
) -> Iterator[ReplayBatch]:
    """Yield the examples whose token ids are known, each scored on at most `max_positions` tokens."""
    known = [example for example in examples if min(example.input_ids) >= 0]
    for batch in batched(known, max(_BATCH_TOKENS // max((example.end for example in known), default=1), 1)):
        yield ReplayBatch(runner, library, batch, max_positions)


def recompute_gradient(
    runner: Runner,
    parameters: CandidateParameters,
    library: Library,
    pooled_state: Tensor,
    examples: Sequence[TrainingExample],
    edits_prompt: bool,
) -> bool:
    """Replace the gradient of a spawn's step, which belongs to other weights, by that of the new candidate.

    The loss is the causal one. The result keeps the norm of the trainer's gradient, and with it any clipping or loss
    scaling. Every rank must make the call, with its own `examples`.

    Returns:
        Whether there is such a gradient. Otherwise the parameters are unchanged.
    """
    leaves = {name: weight.requires_grad_() for name, weight in parameters.copy_weights().items()}
    sums = [torch.zeros_like(weight) for weight in leaves.values()]
    examples = [example for example in examples if example.end <= _BATCH_TOKENS]
    for batch in create_replay_batches(runner, library, examples, _BATCH_TOKENS):
        with torch.enable_grad():
            log_probs = batch.compute_log_probs(parameters.create_edit(leaves, pooled_state), edits_prompt)
            loss = functional.nll_loss(log_probs, batch.labels.to(log_probs.device), reduction="sum")
        gradients = torch.autograd.grad(loss, list(leaves.values()), materialize_grads=True)
        sums = [total + gradient for total, gradient in zip(sums, gradients, strict=True)]
    sums = [parts.sum(0) for parts in gather_rows([total[None] for total in sums])]
    norm, trainer_norm = map(torch.nn.utils.get_total_norm, (sums, parameters.get_gradients().values()))
    if not 0 < (scale := float(trainer_norm / norm)) < torch.inf:
        return False
    parameters.zero_grad(set_to_none=False)
    parameters.add_gradients({name: scale * total for name, total in zip(leaves, sums, strict=True)})
    return True
