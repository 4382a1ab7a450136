"""`RCEConfig`: the target layers, in addition to the settings of evolution."""

import re
from dataclasses import dataclass
from typing import Any

from peft import PeftConfig

from ..concepts.library import Layout
from ..concepts.saved_sizes import check_saved_sizes
from ..concepts.serialization import FORMAT_VERSION, check_version
from ..evolution.config import DEFAULT_RANK, EvolutionConfig
from ..modeling.decoder import Decoder
from ..modeling.upstream import register_peft_type
from ..routing.view_gates import PoolingSpec

RCE = register_peft_type("RCE")
_MAX_VIEWS = 16


@dataclass(kw_only=True)
class RCEConfig(EvolutionConfig, PeftConfig):
    """The config of Recursive Concept Evolution. The defaults are meant for all data.

    Each field is described at its definition, here or in `EvolutionConfig`.

    Raises:
        ValueError: If a field has an invalid value. The message names both.
    """

    site_depths: tuple[float, float] = (0.4, 1.0)
    """Concepts edit the input of every decoder layer from the first of these fractions of the depth to the second."""
    layers_to_transform: list[int] | int | None = None
    """The target layers as indices of decoder layers, in place of `site_depths`."""
    target_modules: list[str] | str | None = None
    """The target layers as names of decoder layers, or a regular expression for them, in place of `site_depths`."""
    views: tuple[tuple[float, float], ...] = ((0.08, 0.9), (0.5, 0.9), (1.0, 0.9), (0.75, 1.0))
    """What a learned gate and format-1 concepts read: pairs of a depth, as a fraction of the first target layer's,
    and a decay per token."""
    modules_to_save: list[str] | None = None
    """As for LoRA. These modules have no gate, so training them changes every task."""
    trainable_token_indices: list[int] | dict[str, list[int]] | None = None
    """As for LoRA."""
    check_base: bool = True
    """Whether to reject a saved library that was trained on other weights."""
    init_weights: bool = True
    """False starts the library with one random concept that is always active, for tests."""

    format_version: int = FORMAT_VERSION
    saved_sizes: dict[str, Any] | None = None
    """Written on saving, for loaders that must know every shape before they read the weights."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.peft_type = RCE
        check_version(self.format_version)
        self.validate_fields()

    @classmethod
    def paper(cls, **overrides: Any) -> "RCEConfig":
        """Return the config of the paper's section 7.4, with causal pooling of normalized states.

        Args:
            **overrides: Fields that replace the paper's values.
        """
        published: dict[str, Any] = {
            "r": 16,
            "site_depths": (0.56, 0.56),
            "views": ((1.0, 1.0),),
            "tied": True,
            "gate": "learned",
            "robust_gate": False,
            "late_onset": 0.0,
            "spawn_on": "entropy",
            "detect_change": False,
            "warm_start": False,
            "average": False,
            "correct_steps": False,
            "generator": True,
            "generator_width": 512,
            "admission": "reconstruction",
            "merge_interval": 800,
            "prune_above": 96,
            "orthogonality_weight": 0.05,
            "orthonormality_weight": 0.02,
            "kl_weight": 0.1,
        }
        return cls(**published | overrides)

    def validate_fields(self) -> None:
        super().validate_fields()
        if self.task_type not in (None, "CAUSAL_LM"):
            raise ValueError(f"`task_type` must be CAUSAL_LM or None, but got {self.task_type}")
        self.site_depths = _parse_fractions("`site_depths`", self.site_depths)
        if self.site_depths[0] > self.site_depths[1]:
            raise ValueError(f"`site_depths` must be in ascending order, but got {self.site_depths}")
        if not isinstance(self.views, list | tuple) or not 0 < len(self.views) <= _MAX_VIEWS:
            raise ValueError(f"`views` must be 1 to {_MAX_VIEWS} pairs of a depth and a decay, but got {self.views!r}")
        self.views = tuple(_parse_fractions("each of `views`", view) for view in self.views)
        self._check_module_names()
        for name in ("check_base", "init_weights"):
            if not isinstance(getattr(self, name), bool):
                raise ValueError(f"`{name}` must be a boolean, but got {getattr(self, name)!r}")
        if self.layers_to_transform is not None and self.target_modules is not None:
            raise ValueError(
                "set either `layers_to_transform` or `target_modules`, but got "
                f"{self.layers_to_transform!r} and {self.target_modules!r}"
            )
        if self.saved_sizes is not None:
            check_saved_sizes(self.saved_sizes if isinstance(self.saved_sizes, dict) else {}, self.max_concepts)

    def create_layout(self, decoder: Decoder) -> Layout:
        """Return how this config attaches to `decoder`, or raise `ValueError` if it is incompatible with it."""
        hidden_size, layers = decoder.config.hidden_size, self._find_target_layers(decoder)
        if self.r > max(hidden_size, DEFAULT_RANK):
            raise ValueError(f"`r` must be at most the model's `hidden_size` ({hidden_size}), but got {self.r}")
        views = (PoolingSpec(max(round(depth * layers[0]), min(layers[0], 1)), decay) for depth, decay in self.views)
        gate_width = self.gate_width if self.gate == "learned" else None
        return Layout(hidden_size, min(self.r, hidden_size), layers, tuple(dict.fromkeys(views)), gate_width)

    def _find_target_layers(self, decoder: Decoder) -> tuple[int, ...]:
        count, prefix = len(decoder.layers), decoder.layers_name
        selected, targets = self.layers_to_transform, self.target_modules
        if targets is not None:
            patterns = [targets] if isinstance(targets, str) else [rf"(.*\.)?{re.escape(name)}" for name in targets]
            matches = [[i for i in range(count) if re.fullmatch(pattern, f"{prefix}.{i}")] for pattern in patterns]
            if not matches or not all(matches):
                raise ValueError(
                    f"`target_modules` must name whole decoder layers, from {prefix}.0 to {prefix}.{count - 1}, "
                    f"but got {targets!r}; omit it for the default target layers"
                )
            selected = [index for indices in matches for index in indices]
        if selected is None:
            first, last = (min(round(fraction * count), count - 1) for fraction in self.site_depths)
            return tuple(range(first, last + 1))
        selected = selected if isinstance(selected, list | tuple | range) else [selected]
        if not selected or not all(isinstance(index, int) and 0 <= index < count for index in selected):
            raise ValueError(f"`layers_to_transform` must be indices from 0 to {count - 1}, but got {selected!r}")
        return tuple(sorted(set(selected)))

    def _check_module_names(self) -> None:
        lists: dict[str, object] = {"target_modules": self.target_modules, "modules_to_save": self.modules_to_save}
        if isinstance(self.target_modules, str):
            try:
                re.compile(self.target_modules)
            except re.error as error:
                raise ValueError(
                    f"`target_modules` is not a regular expression: {self.target_modules!r} ({error})"
                ) from error
            del lists["target_modules"]
        for name, names in lists.items():
            is_valid = isinstance(names, list | tuple | set) and all(isinstance(each, str) for each in names)
            if names is not None and not is_valid:
                raise ValueError(f"`{name}` must be a list of module names, but got {names!r}")


def _parse_fractions(name: str, pair: object) -> tuple[float, float]:
    match pair:
        case [int() | float() as first, int() | float() as second] if 0 <= first <= 1 and 0 <= second <= 1:
            return float(first), float(second)
    raise ValueError(f"{name} must be two numbers from 0 to 1, but got {pair!r}")
