"""How far a crystal is from the model that it replaces."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ..evolution.runner import LMHead
from .examples import Split, compute_kl_divergence, compute_log_probs, create_batches
from .partial_forward import PartialForward

_DEFAULT_SERVER_RANK = 16
"""The default of vLLM's `--max-lora-rank`."""


@dataclass(frozen=True)
class Gap:
    """The difference between a crystal and a teacher at the completion tokens, under teacher forcing.

    Attributes:
        rows: The evaluated rows, as indices into `encode_rows(data, tokenizer)`.
        tokens: The number of their completion tokens.
        agreement: The fraction of rows on which both have the same top token at every position.
        token_agreement: The fraction of tokens at which they do.
        kl: KL(teacher ‖ crystal), in nats per token.
        loss_change: The crystal's loss minus the teacher's, in nats per token.
        held_out: Whether none of the rows was fitted.
    """

    rows: list[int]
    tokens: int
    agreement: float
    token_agreement: float
    kl: float
    loss_change: float
    held_out: bool

    def __str__(self) -> str:
        return (
            f"agreement on {self.agreement:.1%} of {len(self.rows)} {'held-out ' * self.held_out}rows and "
            f"{self.token_agreement:.1%} of their completion tokens, KL {self.kl:.3f}"
        )


def measure_gap(forward: PartialForward, split: Split, lm_head: LMHead, *, is_cached: bool = True) -> Gap:
    """Compare the current model with the teacher of `split.evaluated`. Unless `is_cached`, all its layers run."""
    agreeing_count, token_count, sums = 0, 0, torch.zeros(3)
    for batch in create_batches(split.evaluated, min_fill=0.6):
        teacher, student = compute_log_probs(forward, batch, lm_head, is_cached=is_cached)
        labels = [example.shift_labels[example.label_mask] for example in batch]
        index, is_equal = torch.cat(labels).to(teacher.device)[:, None], teacher.argmax(-1) == student.argmax(-1)
        loss_change = teacher.gather(1, index) - student.gather(1, index)
        sums += torch.stack([is_equal.sum(), compute_kl_divergence(teacher, student).sum(), loss_change.sum()]).cpu()
        agreeing_count += sum(bool(part.all()) for part in is_equal.split(list(map(len, labels))))
        token_count += len(is_equal)
    rows = sorted(example.index for example in split.evaluated)
    token_agreement, kl, mean_loss_change = (sums / token_count).tolist()
    return Gap(rows, token_count, agreeing_count / len(rows), token_agreement, kl, mean_loss_change, split.is_held_out)


def pool_gaps(gaps: Sequence[Gap]) -> Gap:
    rows, token_count = sorted(row for gap in gaps for row in gap.rows), sum(gap.tokens for gap in gaps)
    means = {
        name: sum(getattr(gap, name) * gap.tokens for gap in gaps) / token_count
        for name in ("token_agreement", "kl", "loss_change")
    }
    agreement = sum(gap.agreement * len(gap.rows) for gap in gaps) / len(rows)
    return Gap(rows, token_count, agreement, **means, held_out=all(gap.held_out for gap in gaps))


@dataclass(frozen=True)
class CrystalReport:
    """The measurements of a crystal. It contains no text from the data.

    Attributes:
        concepts: The ids of the concepts that this run crystallized.
        gap: Against the routed model.
        by_concept: The same, by concept id.
        replay: Against the model before the change, on the replay rows.
        drift: The increase in loss over the base model on held-out generic text, in nats per token.
        drift_kl: KL(base ‖ crystal) on the same text.
        trust_region: `Δθᵀ F Δθ`, measured as twice the KL from the model before the change on the same text.
        epsilon: The bound on `trust_region`.
        rank: The rank of the saved LoRA.
        rank_needed: The rank at which every module would keep 99% of its closed-form fit.
        losses: A description of each KL that is above `max_kl`.
        notes: What was left out, or was not held out.
    """

    concepts: list[str]
    gap: Gap
    by_concept: dict[str, Gap]
    replay: Gap | None
    drift: float
    drift_kl: float
    trust_region: float
    epsilon: float | None
    rank: int
    rank_needed: int
    losses: list[str]
    notes: list[str]

    @property
    def agreement(self) -> float:
        return self.gap.agreement

    @property
    def kl(self) -> float:
        return self.gap.kl

    @property
    def lossy(self) -> bool:
        return bool(self.losses)

    def __str__(self) -> str:
        bound = "with no bound" if self.epsilon is None else f"of {self.epsilon:g}"
        hint = f"; vLLM needs --max-lora-rank of at least {self.rank}" if self.rank > _DEFAULT_SERVER_RANK else ""
        lines = [
            f"Concepts: {', '.join(self.concepts)}",
            f"Against the routed model: {self.gap}",
            *(f"  {id}: {gap}" for id, gap in self.by_concept.items() if len(self.by_concept) > 1),
            *([f"Replay, against the model before: {self.replay}"] if self.replay else []),
            f"Drift on held-out generic text: {self.drift:.4f} nats, KL {self.drift_kl:.4f}",
            f"Trust region: {self.trust_region:.4g} {bound}",
            f"Rank: {self.rank}{hint}",
            *(f"Lossy: {loss}" for loss in self.losses),
            *(f"Note: {note}" for note in self.notes),
        ]
        return "\n".join(lines)
