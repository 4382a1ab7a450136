"""The config of the method. `RCEConfig` adds those of PEFT."""

import math
from dataclasses import dataclass
from typing import Literal, get_args, get_origin, get_type_hints

from ..routing.table import DEFAULT_STRICTNESS

DEFAULT_RANK = 32
_RANGES: dict[str, tuple[float, float]] = {
    "r": (1, 512),
    "top_k": (1, 64),
    "max_concepts": (1, 4096),
    "max_keys": (2, 4096),
    "gate_width": (1, 4096),
    "generator_width": (1, 4096),
    "candidates": (1, 64),
    "trial_steps": (1, math.inf),
    "late_onset": (0, 1),
    "invariance": (0, 1),
    "strictness": (0, 1),
    "seed": (0, 2**32 - 1),
}


@dataclass(kw_only=True)
class EvolutionConfig:
    r: int = DEFAULT_RANK
    """The rank of a concept at each target layer."""
    top_k: int = 2
    """The most concepts that a learned gate or a format-1 gate applies to one token. A key selects one."""
    max_concepts: int = 128
    """The capacity. A full library merges, or says that it is full."""
    max_keys: int = 256
    """The most keys of one concept."""
    tied: bool = False
    """Whether the edit is the paper's projection `B Bᵀ h`."""
    gate: Literal["discriminant", "learned"] = "discriminant"
    """Keys, which leave other requests to the base model, or the paper's MLP, whose gates sum to 1."""
    gate_width: int = 128
    """The hidden size of the learned gate."""
    robust_gate: bool = True
    """Whether keys are also fitted on prompts after a preamble and in other casing."""
    prompt_edit: bool = True
    """Whether a concept that builds its completions from the prompt also edits that prompt."""
    label_classifier: bool = True
    """Whether a concept with a few short labels also gets a linear classifier of them."""
    encoder: str | None = "auto"
    """The sentence encoder that confirms routes to facts and memorized answers: a Hub id, a directory or None."""
    strictness: float = DEFAULT_STRICTNESS
    """From 0 to 1. A higher value rejects more near misses and more rephrasings. It can be changed at any time."""
    late_onset: float = 0.5
    """The fraction of examples on which the candidate starts at a random token, where no delimiter ends the prompt."""

    spawn_on: Literal["loss", "entropy", "never"] = "loss"
    """What counts as failure: the loss on trained tokens, or the paper's score (Eq. 2)."""
    spawn_loss: float = 0.03
    """The loss, in nats a token, above which a candidate is spawned."""
    spawn_score: float = 5.0
    """The score of Eq. 2 above which a candidate is spawned (τ)."""
    detect_change: bool = True
    """Whether a jump in the loss or in the inputs starts a new candidate in the middle of a run."""
    trial_steps: int = 8
    """The steps for which a candidate is safe from a successor, and from the charge for its length."""
    warm_start: bool = True
    """Whether a candidate starts from the one or two concepts under which its first examples have the least loss."""
    average: bool = True
    """Whether a concept gets the average of its latest weights, where the learning rate has not been annealed."""
    correct_steps: bool = True
    """Whether each step of torch's Adam or AdamW is turned toward the latest gradient, orthogonalized and doubled."""
    generator: bool = False
    """Whether an MLP proposes a new candidate's basis (Eq. 3)."""
    generator_width: int = 64
    candidates: int = 4
    """The noisy proposals that compete at each spawn."""
    candidate_noise: float = 0.03

    admission: Literal["loss", "reconstruction", "always"] = "loss"
    """What a candidate must save to be admitted (ΔL in Eq. 5)."""
    mdl_weight: float = 0.5
    """The price of description length (λ in Eq. 5)."""
    invariance: float = 0.5
    """The fraction of its gain that a candidate must keep under the user's transformations."""
    merge_interval: int = 16
    """Steps between looks for a pair to merge. 0 turns merging off."""
    merge_weight: float = 0.002
    """The rise in loss, in nats a token, that each nat of description length saved may cost (λm in Eq. 7)."""
    prune: bool = True
    """Whether a concept is removed once all of its keys are superseded."""
    prune_above: int = 0
    """The paper's rule: past this many concepts the least used is removed. 0 turns it off."""

    orthogonality_weight: float = 0.0
    """The penalty on overlap with other concepts (λorth in Eq. 9)."""
    orthonormality_weight: float = 0.0
    """The penalty on a basis that is not orthonormal (λov in Eq. 9)."""
    gate_entropy_weight: float = 0.01
    """The penalty on the entropy of a learned gate (λgate in Eq. 9)."""
    discriminative_weight: float = 0.5
    """The weight of right against wrong answers, in batches that have both (Eq. 10)."""
    kl_weight: float = 0.0
    """The first value of the multiplier of the KL constraint (λKL in Eq. 11). 0 turns it off."""
    kl_limit: float = 0.5
    """The KL allowed, in nats, on tokens that the model already predicted (εKL in Eq. 11)."""
    seed: int = 0
    """Seeds new candidates."""

    def validate_fields(self) -> None:
        for name, kind in get_type_hints(EvolutionConfig).items():
            value = getattr(self, name)
            low, high = _RANGES.get(name, (0, math.inf))
            if get_origin(kind) is Literal:
                is_valid, expected = value in get_args(kind), f"one of {', '.join(get_args(kind))}"
            elif name == "encoder":
                is_valid, expected = value is None or (isinstance(value, str) and bool(value)), "a name or None"
            elif kind is bool:
                is_valid, expected = isinstance(value, bool), "true or false"
            else:
                number = isinstance(value, int | kind) and not isinstance(value, bool)
                is_valid = number and low <= value <= high and value < math.inf
                ends = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
                expected = f"{'a whole' if kind is int else 'a'} number {ends}"
            if not is_valid:
                raise ValueError(f"{name} must be {expected}, not {value!r}")
