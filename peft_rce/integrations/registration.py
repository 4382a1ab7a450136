"""Every process-wide change to PEFT, transformers and torch. It is imported once, right after PEFT."""

from types import ModuleType

from peft import PeftModel
from peft.utils import register_peft_method
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.optim.swa_utils import AveragedModel
from transformers import PreTrainedModel

from ..modeling import upstream
from ..tuner.config import RCEConfig
from ..tuner.model import RCEModel
from .optimizer import copy_libraries, restore_candidates, run_after_step, run_before_step
from .saving import push_model, save_model

register_peft_method(name="rce", config_cls=RCEConfig, model_cls=RCEModel)
register_optimizer_step_pre_hook(run_before_step)
register_optimizer_step_post_hook(run_after_step)
# torch's own hook for loading is per instance, and a resumed optimizer loads before its first step.
upstream.call_after_method(Optimizer, "load_state_dict", lambda _, self, state_dict: restore_candidates(self))
# `AveragedModel` copies only parameters and buffers.
upstream.call_after_method(AveragedModel, "update_parameters", lambda _, self, model: copy_libraries(model, self))
for model_class in (PeftModel, PreTrainedModel):
    upstream.wrap_method(model_class, "save_pretrained", save_model)
    upstream.wrap_method(model_class, "push_to_hub", push_model)


def register_callbacks(trainer_module: ModuleType) -> None:
    """Add the default callbacks. This is deferred because `Trainer` imports PEFT before `TrainerCallback` exists."""
    from .cards import CardCallback
    from .trainer import EvolutionCallback

    upstream.add_default_callbacks(trainer_module, EvolutionCallback, CardCallback)
