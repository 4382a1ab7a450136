"""Auxiliary forward passes of the model, which change nothing and are not counted as training."""

import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from enum import IntEnum

import torch
from accelerate.utils import align_module_device
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from ..concepts.confirmation import REQUEST_WINDOW
from ..concepts.serialization import Fingerprint
from ..evolution.prompts import decode_request
from ..evolution.runner import ForwardFactory, LMHead, pad_sequences
from ..routing.space import KeySpace
from ..routing.tokens import TurnFormat
from ..utils.batching import batch_by_length
from ..utils.distributed import gather_full_tensor, gather_rows
from ..utils.transfer import upload_tensor
from .context import AuxiliaryForward, SharedPrefixCache, StopForward, run_auxiliary
from .cpu_linear import use_fast_linear
from .decoder import Decoder
from .delimiters import probe_template
from .encoder import VIEW_COUNT, find_encoder, load_encoder, select_encoder_name, split_views
from .logit_transform import measure_logit_transform
from .skipping import skip_lower_layers

logger = logging.getLogger(__name__)

_CPU_BATCH_TOKENS, _ACCELERATOR_BATCH_TOKENS = 512, 2048
_MIN_FILL = 0.6
_KEY_DEPTH = 0.2


class _Operation(IntEnum):
    """What a rank requests of a sharded model."""

    NONE = 0
    FORWARD = 1
    HEAD = 2


class DecoderRunner:
    """Implements `evolution.runner.Runner`, which documents the shared methods, for a transformers model.

    Args:
        decoder: The model.
        fingerprint: Samples of its weights.

    Raises:
        ValueError: If the logits are not a scaled or capped linear function of the last hidden state.
    """

    def __init__(self, decoder: Decoder, fingerprint: Fingerprint) -> None:
        self.decoder, self.fingerprint = decoder, fingerprint
        self._logit_transform = measure_logit_transform(decoder)
        self._tokenizer: PreTrainedTokenizerBase | None = None
        self._has_searched = False
        self.fallback_name: str | None = None
        """The base model that an adapter names, whose tokenizer serves a model without a name."""
        self._can_start: dict[frozenset[int], bool] = {}

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase | None:
        """The tokenizer that the user or `Trainer` passed, or else the one that is published with the model."""
        name = self.decoder.model.name_or_path or self.fallback_name
        if self._tokenizer is None and name and not self._has_searched:
            self._has_searched = True
            try:
                self.tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            except (OSError, ValueError, TypeError, ImportError) as error:
                logger.warning(
                    "%s has no tokenizer; pass one to `concepts.use_tokenizer` for accurate keys: %s", name, error
                )
        return self._tokenizer

    @tokenizer.setter
    def tokenizer(self, tokenizer: PreTrainedTokenizerBase) -> None:
        # Some tokenizers add tokens that their text-only model lacks, and that no text contains.
        if not tokenizer("a", add_special_tokens=False)["input_ids"] or tokenizer.vocab_size > self.vocab_size:
            raise ValueError(
                f"`tokenizer` must encode text and have at most the model's `vocab_size` ({self.vocab_size}), "
                f"but its `vocab_size` is {tokenizer.vocab_size}"
            )
        self._tokenizer = tokenizer

    @property
    def vocab_size(self) -> int:
        return self.decoder.config.vocab_size

    @property
    def context_length(self) -> int:
        return getattr(self.decoder.config, "max_position_embeddings", None) or 2**20

    @property
    def key_layer(self) -> int:
        return round(_KEY_DEPTH * len(self.decoder.layers))

    @property
    def device(self) -> torch.device:
        device = self.decoder.model.device
        return torch.device("cpu") if device.type == "meta" else device

    @property
    def is_sharded(self) -> bool:
        parts = (self.decoder.model, self.decoder.backbone, *self.decoder.layers)
        return any(isinstance(part, FSDPModule) for part in parts)

    def find_delimiters(self) -> tuple[tuple[TurnFormat, ...], tuple[int, ...]]:
        tokenizer, configured = self.tokenizer, getattr(self.decoder.config, "eos_token_id", None)
        stop_ids = list(configured) if isinstance(configured, list | tuple) else [configured]
        formats = []
        if tokenizer is not None and (probe := probe_template(tokenizer)).turn_format is not None:
            formats = [probe.turn_format._replace(system_end=probe.system_separator), probe.tool_format]
        stop_ids += [] if tokenizer is None else [tokenizer.eos_token_id]
        return tuple(filter(None, formats)), tuple(id for id in stop_ids if id is not None and id >= 0)

    def add_encoder(self, space: KeySpace, configured: str | None) -> KeySpace:
        name = None if space.encoder else select_encoder_name(configured, self.decoder.model.name_or_path)
        if name is None or self.tokenizer is None:
            return space
        return replace(space, encoder=load_encoder(name, None, self.device).spec)

    def encode_prompts(self, space: KeySpace, prompts: Sequence[list[int]]) -> Tensor:
        assert space.encoder is not None
        if (tokenizer := self.tokenizer) is None:
            raise ValueError(
                "this library confirms routes with a sentence encoder, which needs the text of each request; pass the "
                "model's tokenizer to `concepts.use_tokenizer`"
            )
        texts = [
            view for ids in prompts for view in split_views(decode_request(ids[-REQUEST_WINDOW:], space, tokenizer))
        ]
        return find_encoder(space.encoder, self.device).embed_texts(texts).unflatten(0, (-1, VIEW_COUNT))

    def get_lm_head(self) -> LMHead:
        self._wait_for_ranks(_Operation.HEAD)
        return self._read_lm_head()

    def _read_lm_head(self) -> LMHead:
        module, (input_scale, scale, cap) = self.decoder.model.get_output_embeddings(), self._logit_transform
        with align_module_device(module):
            # PEFT's wrapper for the trainable tokens of a tied head has a `weight` and no `bias`.
            parameters = module.weight, getattr(module, "bias", None)
            weight, bias = (None if p is None else gather_full_tensor(p.detach()) for p in parameters)
        if weight is None or not weight.is_floating_point():
            raise ValueError("RCE cannot train through a quantized `lm_head`; exclude it from quantization")
        return LMHead(weight if input_scale == 1 else weight * input_scale, bias, scale, cap)

    def compute_states(
        self, sequences: Sequence[list[int]], layers: Collection[int], prefix_cache: SharedPrefixCache | None = None
    ) -> list[dict[int, Tensor]]:
        options = {"use_cache": False} if prefix_cache is None else prefix_cache.get_arguments()
        results: dict[int, dict[int, Tensor]] = {}
        max_tokens = _CPU_BATCH_TOKENS if self.device.type == "cpu" else _ACCELERATOR_BATCH_TOKENS
        groups = batch_by_length(list(map(len, sequences)), max_tokens=max_tokens, min_fill=_MIN_FILL)
        # FSDP expects every rank to run the same layers to their end.
        stop_layer = None if not groups or self.is_sharded else max(layers)
        with self._use_evaluation_mode():
            for group in groups:
                auxiliary = AuxiliaryForward(states=dict.fromkeys(layers), stop_layer=stop_layer)
                # Padding follows the tokens, so a causal model needs no mask.
                input_ids = pad_sequences([sequences[index] for index in group])["input_ids"]
                self.run_backbone({"input_ids": input_ids} | options, auxiliary)
                states = {layer: state for layer, state in auxiliary.states.items() if state is not None}
                for row, index in enumerate(group):
                    results[index] = {layer: state[row, : len(sequences[index])] for layer, state in states.items()}
        return [results[index] for index in range(len(sequences))]

    def compute_last_hidden_state(
        self,
        inputs: Mapping[str, object],
        create_forward: ForwardFactory,
        cached_hidden_states: Mapping[int, Tensor],
        *,
        has_graph: bool = False,
    ) -> Tensor:
        if (layers := frozenset(cached_hidden_states)) not in self._can_start:
            self._can_start[layers] = bool(layers) and not self.is_sharded and self.can_start_from(layers)
        cached = cached_hidden_states if self._can_start[layers] else {}
        auxiliary = AuxiliaryForward(create_forward, cached_hidden_states=cached, has_graph=has_graph)
        with self._use_evaluation_mode() if has_graph else nullcontext():
            return self.run_backbone(inputs, auxiliary)

    def can_start_from(self, layers: Collection[int]) -> bool:
        """Return whether the inputs of `layers` can replace all below. Dropout or shared states prevent it."""
        input_ids, device = list(range(min(8, self.context_length))), self.device
        cached = {layer: state[None] for layer, state in self.compute_states([input_ids], layers)[0].items()}

        def run_seeded(auxiliary: AuxiliaryForward) -> Tensor:
            with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
                return self.run_backbone({"input_ids": torch.tensor([input_ids]), "use_cache": False}, auxiliary)

        expected = run_seeded(AuxiliaryForward())
        try:
            return torch.equal(run_seeded(AuxiliaryForward(cached_hidden_states=cached)), expected)
        except (TypeError, ValueError, KeyError, IndexError, RuntimeError):
            return False

    def is_close(self, actual: Tensor, expected: Tensor) -> bool:
        """Return whether two results of the model differ by rounding only."""
        tolerance = max(1e-3, 8 * torch.finfo(self.decoder.model.dtype).eps)
        return bool((actual.float() - expected.float()).norm() <= tolerance * expected.float().norm())

    def serve_other_ranks(self) -> None:
        """Participate in the passes of the other ranks of a sharded model until they have finished too."""
        self._wait_for_ranks(_Operation.NONE)

    def _wait_for_ranks(self, requested: _Operation) -> None:
        """Under FSDP a pass needs all ranks, and the number of passes depends on each rank's examples."""
        while self.is_sharded:
            operation = int(gather_rows([torch.tensor([int(requested)], device=self.device)])[0].max())
            if operation == requested:
                return
            if operation == _Operation.HEAD:
                self._read_lm_head()
            else:
                with self._use_evaluation_mode():
                    self._call_backbone({"input_ids": torch.tensor([[0]]), "use_cache": False}, AuxiliaryForward())

    def run_backbone(self, inputs: Mapping[str, object], auxiliary: AuxiliaryForward) -> Tensor:
        """Return the last hidden state, or an empty tensor if `auxiliary` stops the pass early."""
        self._wait_for_ranks(_Operation.FORWARD)
        return self._call_backbone(inputs, auxiliary)

    def _call_backbone(self, inputs: Mapping[str, object], auxiliary: AuxiliaryForward) -> Tensor:
        device = self.device
        inputs = {name: upload_tensor(v, device) if isinstance(v, Tensor) else v for name, v in inputs.items()}
        try:
            with (
                run_auxiliary(auxiliary),
                use_fast_linear(self.decoder.model),
                skip_lower_layers(self.decoder, auxiliary.cached_hidden_states),
                torch.set_grad_enabled(auxiliary.has_graph),
            ):
                return self.decoder.backbone(**inputs)[0]
        except StopForward:
            return torch.empty(0)

    @contextmanager
    def disable_concepts(self) -> Iterator[None]:
        """Make the calls of this thread those of the base model in evaluation mode."""
        with run_auxiliary(AuxiliaryForward()), self._use_evaluation_mode():
            yield

    @contextmanager
    def _use_evaluation_mode(self) -> Iterator[None]:
        training = [module for module in self.decoder.backbone.modules() if module.training]
        for module in training:
            module.training = False
        try:
            yield
        finally:
            for module in training:
                module.training = True
