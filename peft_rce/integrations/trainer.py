"""What `Trainer` adds: events in its logs, its tokenizer, and the end of a run. Evolution does not depend on it."""

import logging
from collections import Counter

from torch import nn
from torch.optim import Optimizer
from transformers import PreTrainedTokenizerBase, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ..tuner.adapter import Adapter
from ..tuner.layer import RCELayer
from ..tuner.validation import check_training_arguments
from . import require_tested_version
from .optimizer import restore_candidates

logger = logging.getLogger(__name__)


class EvolutionCallback(TrainerCallback):
    """A default callback of `Trainer` that validates, logs and ends a run. It ignores a model with no RCE adapter."""

    def __init__(self) -> None:
        self._adapters: list[Adapter] = []

    def on_train_begin(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        model: nn.Module | None = None,
        optimizer: Optimizer | None = None,
        **kwargs: object,
    ) -> None:
        layers = [module for module in model.modules() if isinstance(module, RCELayer)] if model is not None else []
        self._adapters = [
            layer.get_adapter(name) for layer in layers for name in layer.rce_library if layer.is_trainable(name)
        ]
        if not self._adapters:
            return
        if any(config_class.__module__.startswith("trl.") for config_class in type(args).__mro__):
            require_tested_version("trl")
        check_training_arguments(args)
        for adapter in self._adapters:
            # A resumed run passed this check when it started.
            adapter.trains_lower_layers = state.global_step > 0
        if optimizer is not None:
            # The optimizers of bitsandbytes load their state without torch's method.
            restore_candidates(getattr(optimizer, "optimizer", optimizer))
        tokenizer = kwargs.get("processing_class")
        if isinstance(tokenizer, PreTrainedTokenizerBase):
            try:
                layers[0].runner.tokenizer = tokenizer
            except ValueError as error:
                logger.warning("keys are fitted without the trainer's tokenizer: %s", error)

    def on_log(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        logs: dict[str, float] | None = None,
        **_: object,
    ) -> None:
        if not self._adapters or logs is None:
            return
        engines = [adapter.engine for adapter in self._adapters]
        kinds = Counter(event.kind for engine in engines for event in engine.admitted.events)
        counts = {f"rce/{kind}": count for kind, count in kinds.items()}
        counts["rce/concepts"] = sum(len(engine.admitted) + (engine.state is not None) for engine in engines)
        logs.update(counts)
        if state.log_history:
            state.log_history[-1].update(counts)

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        for adapter in self._adapters:
            adapter.engine.finish_run()
            if reason := adapter.engine.get_rejection_reason():
                logger.warning("the latest training has added nothing to the library: %s", reason)
        self.on_log(args, state, control, {})
