"""One training pass of `train` and `adapt`, without the work that cannot change the gradient of a concept."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

from torch import Tensor
from torch.nn import functional
from transformers.utils import ModelOutput

from ..data import Example
from ..evolution.engine import EvolutionEngine
from ..evolution.planning import applies_inside_prompts
from .activation_cache import ActivationCache
from .context import SharedPrefixCache, get_shift_labels
from .losses import find_labeled_indices, restrict_head
from .packing import describe_padded, isolates_sequences, pack_sequences
from .runner import DecoderRunner
from .shared_prefix import create_prefix_cache, find_shared_prefix
from .upstream import ForCausalLMLoss


class TrainingStep:
    """Runs the head only at labeled positions, a shared prefix once, and the lower layers once for each example."""

    def __init__(
        self,
        engine: EvolutionEngine,
        runner: DecoderRunner,
        examples: Sequence[Example],
        cache_bytes: int,
        *,
        is_sharded: bool,
        will_checkpoint: bool = False,
    ) -> None:
        """Probe the model, which must be in the mode of its training.

        Args:
            engine: The adapter that is trained.
            runner: The model.
            examples: All examples of the run.
            cache_bytes: The memory for the hidden states of examples that will occur more than once.
            is_sharded: Whether FSDP shards the model, which rules out these optimizations.
            will_checkpoint: Whether activation checkpointing will be enabled, which drops any KV cache.
        """
        self._arrange_batch, self._cache = describe_padded, None
        self._prefix_cache: SharedPrefixCache | None = None
        self._prefix_length = 0
        if is_sharded:
            return
        read_layers, library = engine.list_read_layers(runner), engine.admitted
        is_frozen = not any(w.requires_grad for w in runner.decoder.get_parameters_below(len(runner.decoder.layers)))
        if library.space is not None and is_frozen and not will_checkpoint and not applies_inside_prompts(library):
            prefix = find_shared_prefix(examples, library.space.formats)
            self._prefix_cache = create_prefix_cache(runner, library, prefix) if prefix else None
            self._prefix_length = 0 if self._prefix_cache is None else len(prefix)
        with runner.disable_concepts():
            if self._prefix_cache is None and isolates_sequences(runner.decoder.model):
                self._arrange_batch = pack_sequences
        cache = ActivationCache(runner, read_layers, self._prefix_cache)
        if cache_bytes and cache.is_exact():
            cache.fill_states((example["input_ids"][self._prefix_length :] for example in examples), cache_bytes)
            self._cache = cache

    @contextmanager
    def prepare_batch(self, batch: dict[str, Tensor]) -> Iterator[tuple[dict[str, object], Tensor]]:
        """Yield the arguments for one call of the model inside the block, and the labels for `compute_loss`."""
        arranged = self._arrange_batch({name: tensor[:, self._prefix_length :] for name, tensor in batch.items()})
        shift_labels = get_shift_labels(arranged.inputs)
        assert shift_labels is not None
        indices = find_labeled_indices(shift_labels)
        # Without `labels`, the model computes no loss of its own.
        inputs: dict[str, object] = {name: value for name, value in arranged.inputs.items() if name != "labels"}
        inputs |= {"shift_labels": shift_labels, "use_cache": False}
        if self._prefix_cache is not None:
            mask = arranged.inputs["attention_mask"]
            inputs["attention_mask"] = functional.pad(mask, (self._prefix_length, 0), value=1)
            inputs |= self._prefix_cache.get_arguments()
        skipping = nullcontext() if self._cache is None else self._cache.skip_layers(arranged)
        with skipping, restrict_head(shift_labels.shape, indices):
            yield inputs, shift_labels.flatten()[indices]


def compute_loss(output: ModelOutput, labels: Tensor, num_items_in_batch: Tensor | None = None) -> Tensor:
    """Return the causal loss of an `output` that was computed inside `TrainingStep.prepare_batch`."""
    return ForCausalLMLoss(output.logits, None, output.logits.shape[-1], num_items_in_batch, shift_labels=labels)
