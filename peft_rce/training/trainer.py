"""A `Trainer` that skips work which cannot change the gradient of a concept."""

from peft import PeftModel
from torch import Tensor, nn
from transformers import Trainer, TrainingArguments
from transformers.utils import ModelOutput

from ..data import Examples
from ..modeling.training_step import TrainingStep, compute_loss


class ConceptTrainer(Trainer):
    """Trains an RCE adapter with sequence packing, activation caching, and `lm_head` only at labeled positions.

    `args.max_steps` must be set, and `train_dataset` must have no rejected completions.
    """

    def __init__(
        self, model: PeftModel, args: TrainingArguments, train_dataset: Examples, cache_bytes: int, **kwargs: object
    ) -> None:
        super().__init__(model=model, args=args, train_dataset=train_dataset, compute_loss_func=compute_loss, **kwargs)
        # With several processes, an example goes to another rank in each epoch.
        sample_count = args.max_steps * self.get_total_train_batch_size(args)
        repeats_examples = args.world_size == 1 and sample_count > len(train_dataset)
        concepts, cache_bytes = model.train().concepts, cache_bytes if repeats_examples else 0
        self._step = TrainingStep(
            concepts.adapter.engine,
            concepts.runner,
            train_dataset,
            cache_bytes,
            is_sharded=self.is_fsdp_enabled,
            will_checkpoint=args.activation_checkpointing,
        )

    def compute_loss(
        self, model: nn.Module, inputs: dict[str, Tensor], *args: object, **kwargs: object
    ) -> Tensor | tuple[Tensor, ModelOutput]:
        with self._step.prepare_batch(inputs) as (model_inputs, labels):
            # `Trainer` removes `labels` from the inputs and passes them to `compute_loss_func`.
            return super().compute_loss(model, model_inputs | {"labels": labels}, *args, **kwargs)
