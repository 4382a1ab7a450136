"""Registers RCE with PEFT and `Trainer`. It is imported once, right after PEFT."""

from peft.utils import register_peft_method

from ..modeling import upstream
from ..tuner.config import RCEConfig
from ..tuner.model import RCEModel
from .optimizer import copy_libraries, register_step_hooks, restore_candidates, save_candidates
from .saving import patch_models

register_peft_method(name="rce", config_cls=RCEConfig, model_cls=RCEModel)
upstream.register_optimizer_state_hooks(save_candidates, restore_candidates)
upstream.register_averaging_hook(copy_libraries)
register_step_hooks()
patch_models()


def register_callbacks() -> None:
    """Add the default callbacks. This is deferred because `Trainer` imports PEFT before `TrainerCallback` exists."""
    from .cards import CardCallback
    from .trainer import EvolutionCallback

    upstream.add_default_callback(EvolutionCallback)
    upstream.add_default_callback(CardCallback)
