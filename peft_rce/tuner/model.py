"""`RCEModel`: the tuner, which injects the layer and converts libraries to and from state dicts."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import NoReturn, TypedDict, Unpack

import torch
from peft.tuners.tuners_utils import BaseTuner
from peft.utils import AuxiliaryTrainingWrapper
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from ..concepts.saved_sizes import describe_tensors
from ..concepts.serialization import FORMAT_VERSION
from ..data import Rows, Source
from ..editing.adapt import Adaptation, adapt_library
from ..editing.facts import AddedFacts
from ..evolution.candidate import CandidateParameters, split_by_layer
from ..modeling import upstream
from ..modeling.context import context
from ..modeling.cpu_linear import use_fast_linear
from ..modeling.decoder import Decoder
from ..modeling.fused_head import call_at_labeled_positions, can_select_positions
from ..modeling.late_logits import LateLogits
from ..modeling.preference import REJECTED_PREFIX, add_discriminative_loss
from ..sharing.files import LIBRARY_MARKER, select_library_tensors
from ..utils.distributed import distribute_like
from ..utils.progress import Progress, ignore_progress
from .concepts import Concepts
from .config import RCEConfig
from .facts import Facts
from .layer import BASE_ADAPTER_NAME, NOT_MERGEABLE, PLACEHOLDER_NAME, RCELayer

logger = logging.getLogger(__name__)


class AdaptOptions(TypedDict, total=False):
    """The keyword arguments of `RCEModel.adapt`."""

    steps: int | None
    batch_size: int
    learning_rate: float
    seed: int
    keep: bool


class RCEModel(BaseTuner):
    """Recursive Concept Evolution as a PEFT tuner. `get_peft_model` creates it from an `RCEConfig`.

    A `PeftModel` forwards `concepts`, `facts`, `add_facts`, `remove_facts` and `adapt` to it.

    Args:
        model: A decoder-only transformers model with an `lm_head`.
        peft_config: The `RCEConfig`, or a dict of configs by adapter name.
        adapter_name: The name of the first adapter.
        low_cpu_mem_usage: As in PEFT.

    Raises:
        ValueError: If the config is incompatible with the model, or RCE does not support the architecture.
    """

    prefix = "rce_"
    tuner_layer_cls = RCELayer

    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)
        self._late_logits = LateLogits(find_layer(self.model)[1].runner)

    @property
    def concepts(self) -> Concepts:
        """The library of the active adapter."""
        return concepts_of(self.model)

    @property
    def facts(self) -> Facts:
        """The facts of the active adapter."""
        return facts_of(self.model)

    def add_facts(
        self,
        rows: Source | Rows,
        tokenizer: PreTrainedTokenizerBase,
        *,
        negatives: Source | Rows | Iterable[str] | None = None,
        progress: Progress = ignore_progress,
    ) -> AddedFacts:
        """Teach single answers, or correct earlier ones. After an error the library is unchanged.

        Args:
            rows: Prompts and completions or conversations, in any shape that `read_rows` takes. Rows with the same
                `id` are phrasings of one fact, and an existing `id` gets the new answer for all its phrasings. A row
                without an `id` replaces only the answer of a fact with the same prompt.
            tokenizer: The model's tokenizer.
            negatives: Prompts that these facts must not answer, in any shape that `read_prompts` takes. If `rows`
                are conversations, a string is a user's message.
            progress: Receives the name of each stage, the number of completed units and their total.

        Returns:
            The id of each fact, with the rows that were not learned and those that collide.

        Raises:
            ValueError: If a row is malformed, a size limit is exceeded, or the adapter has a learned gate.
            RuntimeError: If another thread is changing the library.
        """
        return self.facts.add(rows, tokenizer, negatives=negatives, progress=progress)

    def remove_facts(self, fact_ids: str | Iterable[str]) -> None:
        """Erase the keys and the vectors of facts.

        Args:
            fact_ids: One id or several.

        Raises:
            KeyError: If an id is unknown. Nothing is erased then.
        """
        self.facts.remove(fact_ids)

    @contextmanager
    def adapt(
        self, examples: Source | str, tokenizer: PreTrainedTokenizerBase, **options: Unpack[AdaptOptions]
    ) -> Iterator[Adaptation]:
        """Learn from a few rows or from one prompt, and undo it when the `with` block ends.

        Until then, other threads see the library as it was, and get a `RuntimeError` if they try to change it.

        Args:
            examples: Rows in any shape that `read_rows` takes, or an unlabeled prompt. A string that is the name of a
                data file, such as "rows.jsonl", is that file.
            tokenizer: The model's tokenizer.
            **options: `steps`, `batch_size`, `learning_rate`, `seed`, and `keep`, which keeps what was learned.

        Yields:
            An `Adaptation`, which lists the new concepts.

        Raises:
            ValueError: If `examples` has no usable row or an option is not positive.
            RuntimeError: If another thread is changing the library.
        """
        concepts = self.concepts
        arguments = concepts.adapter.engine, concepts.runner, concepts.summary, examples, tokenizer
        with concepts.adapter.binding.preserve_optimizer(), adapt_library(*arguments, **options) as adaptation:
            yield adaptation

    def forward(self, *args: object, **kwargs: object) -> object:
        """Call the base model. Arguments such as `rejected_input_ids` add the discriminative loss (Eq. 10)."""
        rejected_names = [name for name in kwargs if name.startswith(REJECTED_PREFIX)]
        rejected = {name.removeprefix(REJECTED_PREFIX): kwargs.pop(name) for name in rejected_names}
        _check_batch_size(context.adapter_names, args, kwargs)
        if rejected:
            output = self.model(*args, **kwargs)
            weight = self.peft_config[self.active_adapters[0]].discriminative_weight
            return add_discriminative_loss(self.model, output, kwargs, rejected, weight)
        with use_fast_linear(self.model) if self.model.training and torch.is_grad_enabled() else nullcontext():
            if can_select_positions(self.model, kwargs):
                return call_at_labeled_positions(self.model, args, kwargs)
            return self._late_logits.call_model(self.model, args, kwargs)

    def set_adapter(self, adapter_name: str | list[str], inference_mode: bool = False) -> None:
        """Activate one adapter or several, or raise `ValueError` if a name is unknown."""
        self._check_adapter_names([adapter_name] if isinstance(adapter_name, str) else adapter_name)
        super().set_adapter(adapter_name, inference_mode)

    def _check_adapter_names(self, names: list[str]) -> None:
        if unknown := [name for name in names if name not in self.peft_config]:
            raise ValueError(f"unknown adapter {unknown[0]!r}; the model has {', '.join(self.peft_config)}")

    @contextmanager
    def _enable_peft_forward_hooks(
        self, *args: object, adapter_names: Sequence[str] | None = None, **kwargs: object
    ) -> Iterator[None]:
        if adapter_names is None:
            yield
            return
        if self.training:
            raise ValueError("`adapter_names` cannot be passed while the model is in training mode")
        self._check_adapter_names([name for name in adapter_names if name != BASE_ADAPTER_NAME])
        _check_batch_size(adapter_names, args, kwargs)
        previous, context.adapter_names = context.adapter_names, list(adapter_names)
        wrappers = (module for module in self.model.modules() if isinstance(module, AuxiliaryTrainingWrapper))
        hooks = [
            module.register_forward_pre_hook(partial(_pass_adapter_names, context.adapter_names), with_kwargs=True)
            for module in wrappers
        ]
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()
            context.adapter_names = previous

    # Injection

    def _prepare_adapter_config(self, peft_config: RCEConfig, model_config: dict[str, object]) -> RCEConfig:
        peft_config.validate_fields()
        return peft_config

    def _prepare_model(self, peft_config: RCEConfig, model: nn.Module) -> None:
        decoder = Decoder.from_model(model)
        peft_config.create_layout(decoder)
        if not hasattr(decoder.backbone, PLACEHOLDER_NAME):
            decoder.backbone.add_module(PLACEHOLDER_NAME, nn.Identity())

    @staticmethod
    def _check_target_module_exists(peft_config: RCEConfig, key: str) -> bool:
        return key.rpartition(".")[2] == PLACEHOLDER_NAME

    def _create_and_replace(
        self, config: RCEConfig, adapter_name: str, target: nn.Module, target_name: str, parent: nn.Module, **_: object
    ) -> None:
        layer = target if isinstance(target, RCELayer) else RCELayer(target, Decoder.from_model(self.model))
        layer.update_layer(adapter_name, config)
        if layer is not target:
            self._replace_module(parent, target_name, layer, target)
        copied = [name for name in layer.rce_library if name != adapter_name and self.peft_config[name] is config]
        if adapter_name == upstream.REFERENCE_ADAPTER and copied:
            source, reference = layer.get_adapter(copied[0]).engine, layer.get_adapter(adapter_name)
            source.finish_candidate()
            reference.remove_placeholders()
            reference.engine.set_library(source.library)

    def _replace_module(self, parent: nn.Module, child_name: str, new_module: nn.Module, child: nn.Module) -> None:
        if isinstance(child, RCELayer):
            delattr(parent, child_name)
        else:
            setattr(parent, child_name, new_module)

    def _cast_adapter_dtype(self, adapter_name: str, autocast_adapter_dtype: bool = True) -> None:
        super()._cast_adapter_dtype(adapter_name, autocast_adapter_dtype)
        _, layer = find_layer(self.model)
        # Only `PeftModel` calls this, and its loader takes a library of any size.
        layer.get_adapter(adapter_name).remove_placeholders()
        if not autocast_adapter_dtype:
            layer.rce_candidate[adapter_name].to(layer.decoder.model.dtype)

    def _check_merge_allowed(self) -> NoReturn:
        raise NotImplementedError(NOT_MERGEABLE)

    # Saving and loading

    @classmethod
    def _get_adapter_state_dict(
        cls, model: nn.Module, config: RCEConfig, adapter_name: str, state_dict: dict[str, Tensor], **_: object
    ) -> dict[str, Tensor]:
        marker = f"{PLACEHOLDER_NAME}{LIBRARY_MARKER}{adapter_name}."
        tensors = {key: tensor for key, tensor in state_dict.items() if marker in key}
        if tensors:
            config.format_version = FORMAT_VERSION
            config.saved_sizes = describe_tensors(select_library_tensors(tensors))
        if reason := find_layer(model)[1].get_adapter(adapter_name).engine.get_rejection_reason():
            logger.warning("the latest training has added nothing to the library: %s", reason)
        return tensors

    @classmethod
    def _remove_adapter_name_from_key(cls, key: str, adapter_name: str) -> str:
        return key.replace(f"{LIBRARY_MARKER}{adapter_name}.", LIBRARY_MARKER)

    @classmethod
    def _remap_adapter_state_dict_for_load(
        cls, model: nn.Module, config: RCEConfig, adapter_name: str, state_dict: dict[str, Tensor]
    ) -> dict[str, Tensor]:
        path, layer = find_layer(model)
        adapter, tensors = layer.get_adapter(adapter_name), select_library_tensors(state_dict)
        # An invalid file must fail before a loaded adapter is modified.
        adapter.validate_tensors(tensors)
        parameters = layer.rce_candidate[adapter_name]
        assert isinstance(parameters, CandidateParameters)
        mapped = {key: tensor for key, tensor in state_dict.items() if LIBRARY_MARKER not in key}
        mapped |= {f"{path}{LIBRARY_MARKER}{adapter_name}.{name}": tensor for name, tensor in tensors.items()}
        for name, value in split_by_layer(parameters.create_initial_weights()).items():
            parameter = parameters.get_parameter(name)
            mapped[f"{path}.rce_candidate.{adapter_name}.{name}"] = (
                value.clone() if parameter.is_meta else distribute_like(value, parameter)
            )
        return mapped


def _check_batch_size(names: Sequence[str] | None, args: tuple[object, ...], kwargs: Mapping[str, object]) -> None:
    inputs = (*args[:1], *(kwargs.get(name) for name in ("inputs", "input_ids", "inputs_embeds")))
    batch_size = next((len(tensor) for tensor in inputs if isinstance(tensor, Tensor)), None)
    if names is not None and batch_size is not None and len(names) != batch_size:
        raise ValueError(f"`adapter_names` has {len(names)} names, but the batch size is {batch_size}")


def _pass_adapter_names(
    names: list[str], module: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, object]
) -> tuple[tuple[Tensor, ...], dict[str, object]] | None:
    """Pass an adapter name per sequence to a wrapper of `modules_to_save`, in the thread that set `names`."""
    if names is not context.adapter_names:
        return None
    return args, kwargs | {"adapter_names": [name for name in names for _ in range(len(args[0]) // len(names))]}


def find_layer(model: nn.Module) -> tuple[str, RCELayer]:
    """Return the qualified name and the `RCELayer` of `model`, or raise `ValueError` if it has none."""
    for name, module in model.named_modules():
        if isinstance(module, RCELayer):
            return name, module
    raise ValueError(f"this {type(model).__name__} has no RCE adapter")


def concepts_of(model: nn.Module, adapter_name: str | None = None) -> Concepts:
    """Return the concepts of an adapter.

    Args:
        model: A model with an RCE adapter, however it was loaded or wrapped.
        adapter_name: The adapter. The default is the active one.

    Raises:
        ValueError: If there is no such adapter, or if `adapter_name` is None and not exactly one is active.
    """
    _, layer = find_layer(model)
    active = layer.get_active_names()
    if adapter_name is None and len(active) != 1:
        raise ValueError(f"{len(active)} RCE adapters are active; pass `adapter_name` to `concepts_of` or `facts_of`")
    return Concepts(layer.get_adapter(adapter_name or active[0]), layer.runner)


def facts_of(model: nn.Module, adapter_name: str | None = None) -> Facts:
    """Return the facts of an adapter.

    Args:
        model: A model with an RCE adapter, however it was loaded or wrapped.
        adapter_name: The adapter. The default is the active one.

    Raises:
        ValueError: If there is no such adapter, or if `adapter_name` is None and not exactly one is active.
    """
    concepts = concepts_of(model, adapter_name)
    return Facts(concepts.adapter, concepts.runner)
