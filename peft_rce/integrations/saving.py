"""`save_pretrained` and `push_to_hub` of models with an RCE adapter. PEFT has no hook for either."""

import inspect
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from peft import PeftModel
from peft.utils import SAFETENSORS_WEIGHTS_NAME
from transformers import PreTrainedModel

from ..sharing.card import CARD_NAME, Card
from ..sharing.files import read_adapters
from ..sharing.hub import upload_directory
from ..sharing.staging import stage_files
from ..tuner.config import RCEConfig
from ..utils.output import apply_umask

Method = Callable[..., object]


def get_rce_configs(model: PeftModel | PreTrainedModel) -> dict[str, RCEConfig]:
    """Return the configs of the RCE adapters that saving `model` would write, by adapter name."""
    configs = getattr(model, "peft_config", None)
    if not isinstance(configs, dict) or not any(isinstance(config, RCEConfig) for config in configs.values()):
        return {}
    if isinstance(model, PreTrainedModel):
        try:
            configs = {name: configs[name] for name in model.active_adapters()}
        except ValueError:
            # This is the base inside a `PeftModel`, and it saves its own weights.
            return {}
    return {name: config for name, config in configs.items() if isinstance(config, RCEConfig)}


def get_base_model_name(model: PeftModel | PreTrainedModel) -> str | None:
    """Return the name or path of the base model of `model`, which must have an RCE adapter."""
    return next(iter(get_rce_configs(model).values())).base_model_name_or_path or model.name_or_path or None


def save_model(save: Method, /, self: PeftModel | PreTrainedModel, *args: object, **kwargs: object) -> object:
    """Wrap `save_pretrained`, so that it writes an RCE adapter atomically and with its card."""
    if not get_rce_configs(self):
        return save(self, *args, **kwargs)
    bound = inspect.signature(save).bind(self, *args, **kwargs)
    target = Path(bound.arguments["save_directory"])
    # In these cases the original method writes nothing.
    if not bound.arguments.get("is_main_process", True) or target.is_file():
        return save(self, *args, **kwargs)
    if bound.arguments.get("push_to_hub"):
        # The original method derives the repository id from the name of the directory.
        result = save(self, *args, **kwargs)
        apply_umask([target / SAFETENSORS_WEIGHTS_NAME])
        return result
    with stage_files(target) as directory:
        bound.arguments["save_directory"] = str(directory)
        result = save(*bound.args, **bound.kwargs)
        # Reading the files back also prevents an invalid library from replacing a valid one.
        libraries = {name: saved.library for name, saved in read_adapters(directory).items()}
        card = Card.from_file(target / CARD_NAME)
        if libraries:
            card = card.add_tags(Card.from_file(directory / CARD_NAME).tags)
            card.describe_libraries(libraries, get_base_model_name(self)).write_file(directory / CARD_NAME)
        elif (target / CARD_NAME).exists():
            (directory / CARD_NAME).unlink(missing_ok=True)
    return result


def push_model(push: Method, /, self: PeftModel | PreTrainedModel, repo_id: str, *args: Any, **options: Any) -> object:
    """Wrap `push_to_hub`, so that it uploads an RCE adapter with its own card, which transformers would replace."""
    if not get_rce_configs(self):
        return push(self, repo_id, *args, **options)
    # An adapter is never sharded.
    options.pop("max_shard_size", None)
    with tempfile.TemporaryDirectory() as directory:
        self.save_pretrained(directory)
        return upload_directory(Path(directory), repo_id, get_base_model_name(self), *args, **options)
