"""The hooks that apply the adapters to one call of the model, and record it for the KV cache and for training."""

import logging
import sys
from functools import partial
from typing import Protocol

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers import Cache
from transformers.utils import ModelOutput

from ..concepts.forward import LibraryForward, combine_fact_masks
from ..concepts.library import Library
from ..evolution.engine import ForwardPlan
from ..evolution.planning import create_gradient_forward, create_inference_forward
from ..modeling import upstream
from ..modeling.cache import find_cache, get_cached_ids, get_state, is_prompt_open, update_state
from ..modeling.context import (
    BackboneCall,
    HeadCall,
    SharedPrefixCache,
    StopForward,
    context,
    get_shift_labels,
    get_tensor,
    parse_inputs,
)
from ..modeling.continuous_batching import find_paged_store, init_continuous_batching
from ..modeling.exact_answers import sharpen_logits
from ..modeling.generation import generate_replies
from ..modeling.losses import compute_sparse_loss, record_head_output, replace_loss_function, select_head_input
from ..modeling.paged_forward import PagedForward
from ..modeling.paged_state import LibrarySnapshot
from ..modeling.runner import DecoderRunner
from ..modeling.token_split import split_tokens
from ..routing.tokens import TokenBatch
from .adapter import Adapter
from .snapshot import apply_scalings, create_snapshot
from .validation import SetupError, check_training_pass

logger = logging.getLogger(__name__)


class AdapterSet(Protocol):
    """The part of `RCELayer` that the hooks read."""

    disable_adapters: bool

    def get_adapter(self, name: str) -> Adapter: ...

    def get_applied_names(self) -> list[str]: ...

    def is_trainable(self, name: str) -> bool: ...


class ModelHooks:
    """Every change to the model of `runner`, from its creation until `remove_hooks`."""

    def __init__(self, adapters: AdapterSet, runner: DecoderRunner) -> None:
        decoder = runner.decoder
        self.adapters, self.runner, self.decoder = adapters, runner, decoder
        self._hooks = [
            decoder.model.register_forward_pre_hook(self._record_model_inputs, with_kwargs=True),
            decoder.backbone.register_forward_pre_hook(self._begin_call, with_kwargs=True),
            decoder.backbone.register_forward_hook(self._end_call, always_call=True),
        ]
        self._module_hooks: dict[int | None, tuple[nn.Module, list[RemovableHandle]]] = {}
        self._update_hooks()
        replace_loss_function(decoder.model, upstream.ForCausalLMLoss, compute_sparse_loss)
        decoder.model.init_continuous_batching = partial(init_continuous_batching, decoder.model, self._create_snapshot)
        decoder.model.generate = partial(generate_replies, decoder.model, self._get_libraries)

    def remove_hooks(self) -> None:
        for handle in self._hooks + [handle for _, handles in self._module_hooks.values() for handle in handles]:
            handle.remove()
        self._hooks, self._module_hooks = [], {}
        replace_loss_function(self.decoder.model, compute_sparse_loss, upstream.ForCausalLMLoss)
        for name in ("init_continuous_batching", "generate"):
            vars(self.decoder.model).pop(name, None)

    def _update_hooks(self) -> None:
        """Keep the hooks outside any wrapper around a decoder layer (by index) or the head (None).

        A checkpointing wrapper runs its content again after the call, and PEFT's wrappers may not run it at all.
        """
        for index, module in [(None, self.decoder.model.get_output_embeddings()), *enumerate(self.decoder.layers)]:
            hooked, handles = self._module_hooks.get(index, (None, []))
            if hooked is module:
                continue
            for handle in handles:
                handle.remove()
            if index is None:
                handles = [module.register_forward_pre_hook(select_head_input)]
                handles.append(module.register_forward_hook(record_head_output, prepend=True))
                handles.append(module.register_forward_hook(sharpen_logits))
            else:
                handles = [module.register_forward_pre_hook(partial(self._edit_arguments, index), with_kwargs=True)]
            self._module_hooks[index] = module, handles

    def _get_libraries(self) -> list[Library]:
        return [self.adapters.get_adapter(name).engine.library for name in self.adapters.get_applied_names()]

    def _create_snapshot(self) -> LibrarySnapshot:
        return create_snapshot(map(self.adapters.get_adapter, self.adapters.get_applied_names()))

    def _edit_layer_input(self, hidden_states: Tensor, layer: int) -> Tensor:
        """Return the input of decoder layer `layer`, as the adapters of the current call edit it."""
        if (call := context.call) is None:
            if self.adapters.disable_adapters:
                return hidden_states
            raise RuntimeError(
                "a decoder layer ran outside its model's forward, so concepts cannot be routed; "
                "for checkpointing, use the model's own or torch's checkpoint_wrapper"
            )
        if hidden_states.ndim != 3:
            raise ValueError(
                f"RCE edits one residual stream of shape (b, t, d), and decoder layer {layer} of "
                f"{type(self.decoder.model).__name__} takes {tuple(hidden_states.shape)}"
            )
        if call.auxiliary is not None and layer in call.auxiliary.states:
            call.auxiliary.states[layer] = hidden_states
            if layer == call.auxiliary.stop_layer:
                raise StopForward
        if layer == call.detach_layer:
            hidden_states = hidden_states.detach()
        for forward in call.forwards.values():
            hidden_states = forward.edit_layer_input(layer, hidden_states)
        if call.paged_forward is not None:
            hidden_states = call.paged_forward.edit_layer_input(layer, hidden_states)
        return hidden_states

    def _edit_arguments(
        self, index: int, module: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]
    ) -> tuple[tuple[Tensor, ...], dict[str, Tensor]] | None:
        if (call := context.call) is not None and index < call.first_layer:
            return None
        if args:
            return (self._edit_layer_input(args[0], index), *args[1:]), kwargs
        return args, kwargs | {"hidden_states": self._edit_layer_input(kwargs["hidden_states"], index)}

    def _record_model_inputs(self, module: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
        context.shift_labels, context.input_ids = get_shift_labels(kwargs), args[0] if args else kwargs.get("input_ids")
        context.kept_positions, context.fact_mask = get_tensor(kwargs, "logits_to_keep"), None

    def _begin_call(
        self, module: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> tuple[tuple[object, ...], dict[str, object]] | None:
        outer_inputs, context.shift_labels, context.input_ids = (context.shift_labels, context.input_ids), None, None
        generation, names = context.generation, self.adapters.get_applied_names()
        call = BackboneCall(context.auxiliary, is_sampling=generation is not None and generation.is_sampling)
        if torch.is_grad_enabled():
            self._update_hooks()
        arguments = dict(zip(self.decoder.argument_names, args, strict=False)) | kwargs
        cache = find_cache(arguments.values())
        call.cache = None if isinstance(cache, SharedPrefixCache) else cache
        is_edited = names if call.auxiliary is None else call.auxiliary.create_forward
        if (store := find_paged_store(arguments.values())) is not None:
            if (input_ids := get_tensor(arguments, "input_ids")) is None:
                input_ids = outer_inputs[1]
            assert input_ids is not None
            call.is_sampling = store.is_sampling
            # It may run whole prompts outside the paged cache, where paged attention applies no causal mask.
            with upstream.use_plain_attention(self.decoder.model):
                call.paged_forward = PagedForward(
                    store.get_sequences(), input_ids, store.processor.page_size, self.runner
                )
        elif generation and call.auxiliary is None and (replies := generation.get_replies(cache, names)) is not None:
            input_ids = get_tensor(arguments, "input_ids") if outer_inputs[1] is None else outer_inputs[1]
            assert input_ids is not None
            call.forwards = {name: reply.prepare_step(input_ids) for name, reply in replies.items()}
            call.first_layer = min((reply.first_layer for reply in replies.values()), default=sys.maxsize)
        elif is_edited and (batch := parse_inputs(arguments, cache, *outer_inputs)) is not None:
            if call.auxiliary is not None and call.auxiliary.create_forward is not None:
                call.forwards[""] = forward = call.auxiliary.create_forward(batch)
                forward.confirmation.encode_prompts = self.runner.encode_prompts
            else:
                call.inputs = arguments if call.cache is None else None
                self._add_forwards(names, call, batch, get_tensor(arguments, "inputs_embeds"), module)
            for forward in call.forwards.values():
                if (
                    isinstance(cache, SharedPrefixCache)
                    and cache.router_state is not None
                    and forward.library.space is cache.space
                ):
                    forward.previous_state = cache.router_state.expand(len(batch.input_ids), -1)
        # Creating a forward can run auxiliary passes, so the call becomes current only now.
        context.call = call
        if call.forwards and "logits_to_keep" in kwargs and "logits_to_keep" in self.decoder.argument_names:
            # Layers that share KV states would receive only the last tokens. The outer model slices them instead.
            return args, kwargs | {"logits_to_keep": 0}
        return None

    def _add_forwards(
        self, names: list[str], call: BackboneCall, batch: TokenBatch, inputs_embeds: Tensor | None, backbone: nn.Module
    ) -> None:
        for name in names:
            call.forwards[name] = forward = self._create_forward(name, call, batch, inputs_embeds, backbone)
            if forward.applies_library:
                forward.previous_state = get_state(call.cache, name, forward.library.version)
                forward.prompt_mask = context.generation is None or context.generation.get_prompt_mask(
                    call.cache, batch
                )
                self._set_scaling(name, forward)
                self._enable_encoder(name, forward, call.cache)
        if call.plans:
            call.detach_layer = self._find_detach_layer(call, inputs_embeds)
            if not torch.compiler.is_compiling():
                self._split_tokens(call)

    def _create_forward(
        self, name: str, call: BackboneCall, batch: TokenBatch, inputs_embeds: Tensor | None, backbone: nn.Module
    ) -> LibraryForward:
        engine = self.adapters.get_adapter(name).engine
        is_learning = torch.is_grad_enabled() and self.adapters.is_trainable(name) and context.adapter_names is None
        is_learning = is_learning and not engine.is_owned_by_other_thread
        is_training = is_learning and engine.parameters.training
        if is_training:
            self._prepare_training(name, backbone)
        library = engine.admitted if is_training else engine.library
        if library.space is not None and inputs_embeds is not None:
            token_ids = list(range(self.runner.vocab_size)) if library.space.encoder else library.space.delimiter_ids
            batch = self.decoder.recover_input_ids(batch, inputs_embeds, token_ids)
        if not is_learning:
            return create_inference_forward(engine.parameters, library, batch)
        if not is_training:
            return create_gradient_forward(engine.parameters, library, lambda _: batch.attention_mask.float(), batch)
        plan = torch.compiler.disable(engine.plan_forward)(self.runner, batch)
        if not context.is_unobserved:
            call.plans[name] = plan
        return plan.forward

    @torch.compiler.disable
    def _prepare_training(self, name: str, backbone: nn.Module) -> None:
        engine = self.adapters.get_adapter(name).engine
        # `DataParallel` runs the hooks of the backbone on copies of it.
        check_training_pass(engine.parameters, is_replica=backbone is not self.decoder.backbone)
        engine.prepare_training(self.runner)

    def _enable_encoder(self, name: str, forward: LibraryForward, cache: Cache | None) -> None:
        """A decode step reads nothing from the device, so only the passes of a prompt use the sentence encoder."""
        if forward.library.space is None or forward.library.space.encoder is None:
            return
        if forward.batch.input_ids.shape[1] > 1 or is_prompt_open(cache, name):
            forward.confirmation.encode_prompts = self.runner.encode_prompts
            if cache is not None and forward.previous_state is not None:
                forward.confirmation.get_previous_ids = partial(get_cached_ids, cache, name)

    def _set_scaling(self, name: str, forward: LibraryForward) -> None:
        apply_scalings(forward, self.adapters.get_adapter(name).scalings)
        if (names := context.adapter_names) is not None:
            # Beams and repeated samples of a row are adjacent.
            repeats = len(forward.batch.attention_mask) // len(names)
            forward.row_scaling = torch.tensor([float(name == other) for other in names]).repeat_interleave(repeats)

    def _split_tokens(self, call: BackboneCall) -> None:
        plan, runner = next(iter(call.plans.values())), self.runner
        if plan.masks and call.detach_layer is not None and not (len(call.forwards) > 1 or runner.is_sharded):
            call.token_split = split_tokens(self.decoder, call.detach_layer, *plan.masks, runner.device)

    def _find_detach_layer(self, call: BackboneCall, inputs_embeds: Tensor | None) -> int | None:
        """Checkpointing makes the embeddings require a gradient, which extends the backward pass to all layers."""
        first = min(plan.forward.library.layout.target_layers[0] for plan in call.plans.values())
        if not any(parameter.requires_grad for parameter in self.decoder.get_parameters_below(first)):
            return None if inputs_embeds is not None and inputs_embeds.requires_grad else first
        problem = f"weights below decoder layer {first} are being trained, and the router reads their outputs"
        # A run is rejected at its start or not at all, so the concepts that it admits later do not end it.
        for adapter in (
            adapter for adapter in map(self.adapters.get_adapter, call.plans) if not adapter.trains_lower_layers
        ):
            if adapter.engine.admitted.version and adapter.engine.state is None:
                raise SetupError(f"{problem}, so earlier concepts would be lost; freeze them, or start a new adapter")
            logger.warning("%s; train one task in this run, and freeze them for later tasks", problem)
            adapter.trains_lower_layers = True
        return None

    def _end_call(self, module: nn.Module, args: object, output: ModelOutput | None) -> object:
        call, context.call = context.call, None
        if call is not None and call.token_split is not None:
            call.token_split.close()
        if call is None or output is None:
            return None
        hidden = output[0]
        for forward in call.forwards.values():
            hidden = forward.edit_output(hidden)
        if call.paged_forward is not None:
            hidden = call.paged_forward.edit_output(hidden)
        if hidden is not output[0] and isinstance(output, dict):
            output[next(iter(output))] = hidden
        elif hidden is not output[0]:
            output = hidden, *output[1:]
        if call.auxiliary is None:
            self._record_call(call, output)
        return output

    def _record_call(self, call: BackboneCall, output: ModelOutput) -> None:
        if call.paged_forward is not None:
            call.paged_forward.save_states()
        if call.is_sampling:
            paged = call.paged_forward
            context.fact_mask = combine_fact_masks(call.forwards.values()) if paged is None else paged.get_fact_mask()
        cache = find_cache([*(output.values() if isinstance(output, dict) else output), call.cache])
        cache = None if isinstance(cache, SharedPrefixCache) else cache
        if (generation := context.generation) is not None and generation.prompt_passes:
            is_traced = any(self.adapters.get_adapter(name).traces for name in call.forwards)
            generation.record_pass(cache, call.forwards, is_traced=is_traced)
        for name, forward in call.forwards.items():
            adapter = self.adapters.get_adapter(name)
            if cache is not None and (state := forward.get_state()) is not None:
                update_state(cache, name, forward.library.version, state, is_open=forward.confirmation.is_prompt_open)
            for trace in adapter.traces:
                trace.record_forward(forward)
            if name in call.plans:
                observe = partial(self._observe_forward, adapter, call.plans[name], call.inputs, output[0])
                if context.head is None or context.head.indices is None or self.runner.is_sharded:
                    observe(None)
                else:
                    context.head.callbacks.append(observe)

    @torch.compiler.disable
    def _observe_forward(
        self,
        adapter: Adapter,
        plan: ForwardPlan,
        inputs: dict[str, object] | None,
        hidden: Tensor,
        head: HeadCall | None,
    ) -> None:
        adapter.engine.observe_forward(
            self.runner, plan, inputs, hidden, None if head is None else head.get_logits(hidden)
        )
        self.runner.serve_other_ranks()
        if plan.examples is None and self.runner.is_sharded:
            # Without labels, the examples are measured when their gradient arrives.
            hidden.register_hook(lambda _: self.runner.serve_other_ranks())
