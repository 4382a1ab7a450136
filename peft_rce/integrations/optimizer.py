"""Evolution under an optimizer that the user created: it runs at each step, and its candidate is saved with it.

The statistics of a candidate are needed to resume it exactly, but do not belong in an adapter. They are stored in the
optimizer's state, as bytes in a parameter group, which is where FSDP's checkpoints keep a value of changing size.
"""

import io
import logging
from weakref import WeakSet

import torch
from torch import nn
from torch.optim.optimizer import Optimizer, StateDict

from ..evolution.candidate import CANDIDATE_PREFIX, CandidateParameters
from ..tuner.adapter import Adapter, OptimizerBinding, get_bindings

logger = logging.getLogger(__name__)

type _Args = tuple[object, ...]
type _Kwargs = dict[str, object]

_STATE_KEY = "rce_candidate_{}"
_FORMAT_1_STATE_KEY = "rce_trial_{}"
# The state of torch's optimizers, and of bitsandbytes', whose 8-bit moments are codes that `absmax` scales.
_MOMENTS = {
    *("step", "exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_inf", "momentum_buffer", "square_avg", "grad_avg", "sum"),
    *("state1", "state2", "absmax1", "absmax2"),
}
_hooked_optimizers: WeakSet[Optimizer] = WeakSet()


def _find_bindings(optimizer: Optimizer) -> list[tuple[int, int, OptimizerBinding]]:
    """Return the engines that `optimizer` trains, each with its group and index, in the same order on all ranks."""
    bindings = {id(binding.engine.parameters.reference_parameter): binding for binding in get_bindings()}
    return [
        (group_index, index, bindings[id(parameter)])
        for group_index, group in enumerate(optimizer.param_groups if bindings else ())
        for index, parameter in enumerate(group["params"])
        if id(parameter) in bindings
    ]


def _decide_step(optimizer: Optimizer) -> None:
    for *_, binding in _find_bindings(optimizer):
        _register_save_hook(optimizer)
        engine, was_stepping, binding.is_stepping = binding.engine, binding.is_stepping, True
        if not engine.has_pending_statistics:
            # An optimizer that wraps or extends another takes two nested steps on one gradient.
            if not was_stepping:
                _discard_unobserved_gradient(optimizer, engine.parameters)
            continue
        previous_steps = engine.admitted.steps
        decision = engine.decide_step(is_new_run=not binding.is_bound_to(optimizer))
        binding.has_unrecorded_step = engine.admitted.steps > previous_steps
        if decision.has_examples:
            binding.bind_optimizer(optimizer)
        if decision.has_spawned:
            reset_moments(optimizer, engine.parameters)
        if not decision.applies_gradient:
            engine.parameters.zero_grad()
        # Other optimizers may keep a copy of the weights, which a correction would not reach.
        elif engine.config.correct_steps and isinstance(optimizer, torch.optim.Adam):
            binding.weights_before_step = engine.parameters.copy_weights()


def _discard_unobserved_gradient(optimizer: Optimizer, parameters: CandidateParameters) -> None:
    has_gradient = any(gradient.any() for gradient in parameters.get_gradients().values())
    if has_gradient and not parameters.training:
        # LoRA trains in either mode, so loops that never leave evaluation mode are common.
        logger.warning("a step was taken in evaluation mode; the adapter is now in training mode")
        parameters.train()
    # torch's distributed checkpoints create an optimizer's state by a first step on zero gradients.
    if has_gradient or optimizer.state:
        parameters.zero_grad()


def run_before_step(optimizer: Optimizer, args: _Args, kwargs: _Kwargs) -> tuple[_Args, _Kwargs] | None:
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if not callable(closure) or not _find_bindings(optimizer):
        _decide_step(optimizer)
        return None

    def run_closure() -> object:
        loss = closure()
        _decide_step(optimizer)
        return loss

    return ((args[0], run_closure, *args[2:]), kwargs) if args[1:] else (args, kwargs | {"closure": run_closure})


def run_after_step(optimizer: Optimizer, args: _Args, kwargs: _Kwargs) -> None:
    for group_index, _, binding in _find_bindings(optimizer):
        binding.is_stepping = False
        # A dropped step, or the outer of two nested steps, must not advance the average of the weights.
        if binding.has_unrecorded_step:
            binding.has_unrecorded_step = False
            before, binding.weights_before_step = binding.weights_before_step, None
            binding.engine.record_weights(float(optimizer.param_groups[group_index].get("lr") or 0.0), before)


def reset_moments(optimizer: Optimizer, parameters: CandidateParameters) -> None:
    """Zero the optimizer's state for a new candidate, so that it does not inherit the previous one's momentum."""
    for name, parameter in parameters.named_parameters():
        state = optimizer.state.get(parameter, {}) if name.startswith(CANDIDATE_PREFIX) else {}
        state.update({key: value * 0 for key, value in state.items() if key in _MOMENTS and value is not None})


def _register_save_hook(optimizer: Optimizer) -> None:
    if optimizer not in _hooked_optimizers:
        _hooked_optimizers.add(optimizer)
        optimizer.register_state_dict_post_hook(_save_candidates)


def _save_candidates(optimizer: Optimizer, state: StateDict) -> None:
    """Add the candidates that `optimizer` trains to its `state`.

    The key is present without a candidate too, because FSDP loads only the keys that the new optimizer has.
    """
    for group_index, index, binding in _find_bindings(optimizer):
        content = None
        if binding.is_bound_to(optimizer) and (saved := binding.engine.state_dict()) is not None:
            torch.save(saved, buffer := io.BytesIO())
            content = buffer.getvalue()
        state["param_groups"][group_index][_STATE_KEY.format(index)] = content


def restore_candidates(optimizer: Optimizer) -> None:
    """Restore the candidates that `optimizer` has loaded. The adapter of the same step must be loaded by now."""
    for group_index, index, binding in _find_bindings(optimizer):
        group, parameters = optimizer.param_groups[group_index], binding.engine.parameters
        if group.pop(_FORMAT_1_STATE_KEY.format(index), False) is not False:
            # The adapter contains that candidate as a concept. Its moments may be those of another rank.
            for name, parameter in parameters.named_parameters():
                if name.startswith(CANDIDATE_PREFIX):
                    optimizer.state.pop(parameter, None)
        if content := group.pop(_STATE_KEY.format(index), None):
            device = parameters.reference_parameter.device
            binding.engine.load_state_dict(torch.load(io.BytesIO(content), map_location=device, weights_only=True))
            binding.bind_optimizer(optimizer)
            _register_save_hook(optimizer)


def copy_libraries(source: nn.Module, target: nn.Module) -> None:
    """Copy the libraries of `source` to its averaged copy `target`. Concepts already average their own weights."""
    adapters = ([module for module in model.modules() if isinstance(module, Adapter)] for model in (source, target))
    for original, copy in zip(*adapters, strict=False):
        copy.engine.set_library(original.engine.library)
