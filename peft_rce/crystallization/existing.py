"""Existing LoRAs, which are either saved or loaded in the model beneath the concepts."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
import transformers
from peft import LoraConfig, PeftConfig
from peft.tuners.lora import LoraLayer
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import CONFIG_NAME, AuxiliaryTrainingWrapper
from torch import Tensor, nn
from transformers import AutoConfig, PreTrainedModel

from ..modeling.upstream import get_pattern_key
from ..sharing.files import AdapterLocation, raise_as_adapter_error
from ..tuner.layer import RCELayer
from ..utils.location import LoadError, Name
from .lora import Factors, Lora, add_loras, get_module_shape, unwrap_module

PREFIX = "base_model.model."
CONCEPTS_KEY = "crystallized_concepts"
"""In the config's `auto_mapping`: the one free field that stock PEFT loads and saves again without a warning."""

_FACTOR_KEY = re.compile(r"(.+)\.(?:lora_([AB])\.weight|lora_embedding_([AB]))")
# With any of these, the adapter is more than a low-rank change of the base model's weights.
_UNSUPPORTED_OPTIONS = (
    "use_dora",
    "use_qalora",
    "lora_bias",
    "modules_to_save",
    "trainable_token_indices",
    "target_parameters",
    "layer_replication",
    "alora_invocation_tokens",
    "arrow_config",
)
_BASE_CHANGING_INITS = ("pissa", "olora", "corda", "loftq", "lora_ga")


@dataclass(frozen=True)
class ExistingLora:
    """A LoRA, and the ids of the concepts that were crystallized into it."""

    lora: Lora = field(default_factory=dict)
    concepts: tuple[str, ...] = ()


def crystallized_in(config: PeftConfig) -> tuple[str, ...]:
    """Find the concepts that were crystallized into an adapter.

    Args:
        config: The adapter's config.

    Returns:
        Their ids. An adapter that is not a crystal has none.
    """
    mapping = getattr(config, "auto_mapping", None)
    ids = mapping.get(CONCEPTS_KEY) if isinstance(mapping, dict) else None
    return tuple(map(str, ids)) if isinstance(ids, list) else ()


def load_lora_config(name: Name) -> tuple[str, LoraConfig]:
    """Return the directory or Hub id of a plain LoRA, and its config."""
    location = AdapterLocation.resolve_name(name)
    if not (fields := location.read_json(CONFIG_NAME)):
        raise LoadError(f"{location.name} is not an adapter: it has no {CONFIG_NAME}")
    with raise_as_adapter_error(f"load the config of {location.name}"):
        config = PeftConfig.from_peft_type(**fields)
    return location.name, _require_plain_lora(config, location.name)


def load_saved_lora(name: Name, model: PreTrainedModel) -> ExistingLora:
    """Return a saved LoRA under the module names of `model`."""
    path, config = load_lora_config(name)
    pairs: dict[str, dict[str, Tensor]] = {}
    for key, tensor in AdapterLocation.resolve_name(path).load_weights().items():
        key = key.removeprefix(PREFIX)
        if match := _FACTOR_KEY.fullmatch(key):
            pairs.setdefault(match[1], {})[match[2] or match[3]] = tensor.float()
        elif not _is_base_weight(model, key, tensor):
            raise ValueError(f"{path} contains {key}, which is neither a LoRA factor nor the base model's own weight")
    lora, own_names = {}, {saved: own for own, saved in find_checkpoint_names(model).items()}
    for module, pair in pairs.items():
        if len(pair) < 2:
            raise ValueError(f"{path} has only lora_{next(iter(pair))} for {module}")
        scaling = _get_scaling(config, module, len(pair["A"]))
        lora[own_names.get(module, module)] = Factors(pair["A"], pair["B"] * scaling)
    if not lora:
        raise ValueError(f"{path} contains no LoRA factors")
    check_compatibility(lora, model, path)
    return ExistingLora(lora, crystallized_in(config))


def get_active_lora(model: nn.Module, configs: Mapping[str, PeftConfig]) -> ExistingLora:
    """Return the sum of the active LoRAs."""
    lora: Lora = {}
    concepts: dict[str, None] = {}
    for name, module in model.named_modules():
        if isinstance(module, AuxiliaryTrainingWrapper):
            raise ValueError(
                f"{name} was trained whole (modules_to_save or trainable tokens), which no LoRA can represent"
            )
        if not isinstance(module, BaseTunerLayer) or isinstance(module, RCELayer):
            continue
        if not isinstance(module, LoraLayer):
            raise ValueError(f"{name} has an adapter that is not a LoRA; merge it into the base model first")
        if module.merged:
            raise ValueError(f"the LoRA in {name} is merged and still loaded; unmerge it, or use merge_and_unload")
        for adapter in (adapter for adapter in module.active_adapters if adapter in module.r):
            if adapter in module.lora_variant or module.lora_bias.get(adapter):
                raise ValueError(f"the adapter {adapter!r} is not a plain LoRA; merge it into the base model instead")
            # Where both adapters have one name, PEFT keeps only the config of the later.
            if isinstance(configs.get(adapter), LoraConfig):
                _require_plain_lora(configs[adapter], f"the adapter {adapter!r}")
                concepts |= dict.fromkeys(crystallized_in(configs[adapter]))
            if adapter in module.lora_A:
                pair = module.lora_A[adapter].weight, module.lora_B[adapter].weight
            else:
                pair = module.lora_embedding_A[adapter], module.lora_embedding_B[adapter]
            down, up = (weight.detach().to("cpu", torch.float32, copy=True) for weight in pair)
            lora = add_loras(lora, {name: Factors(down, up * module.scaling[adapter])})
    check_compatibility(lora, model, "the model's LoRA")
    return ExistingLora(lora, tuple(concepts))


def check_compatibility(lora: Lora, model: nn.Module, description: str) -> None:
    """Raise a `ValueError` unless every factor is finite and has the shape that `model` requires."""
    modules = dict(model.named_modules())
    for name, (down, up) in lora.items():
        shape = get_module_shape(modules[name]) if name in modules else None
        if shape is None:
            raise ValueError(f"{description} changes {name}, which is no linear module or embedding of this model")
        if down.shape[1:] != shape[:1] or up.shape != (shape[1], len(down)):
            raise ValueError(
                f"{description} is for another model: {name} maps {shape[0]} to {shape[1]}, and its factors have the "
                f"shapes {tuple(down.shape)} and {tuple(up.shape)}"
            )
        if not (down.isfinite().all() and up.isfinite().all()):
            raise ValueError(f"{description} has weights that are not finite in {name}")


def _require_plain_lora(config: PeftConfig, description: str) -> LoraConfig:
    if not isinstance(config, LoraConfig) or config.peft_type != "LORA":
        peft_type = getattr(config.peft_type, "value", config.peft_type)
        raise ValueError(f"{description} is not a LoRA: its type is {peft_type}")
    options = [name for name in _UNSUPPORTED_OPTIONS if getattr(config, name, None)]
    options += [f"bias={config.bias}"] * (config.bias != "none")
    options += [f"init_lora_weights={init}" for init in _BASE_CHANGING_INITS if init in str(config.init_lora_weights)]
    if options:
        raise ValueError(f"{description} uses {options[0]}, so it is not a plain LoRA; merge it into the base model")
    return config


def _get_scaling(config: LoraConfig, module: str, rank: int) -> float:
    alphas = config.alpha_pattern or {}
    alpha = alphas.get(get_pattern_key(alphas, module), config.lora_alpha)
    return alpha / (math.sqrt(rank) if config.use_rslora else rank)


def _is_base_weight(model: nn.Module, key: str, tensor: Tensor) -> bool:
    """PEFT saves the embeddings beside a LoRA that targets them."""
    name, _, leaf = key.replace(".base_layer.", ".").rpartition(".")
    try:
        weight = getattr(unwrap_module(model.get_submodule(name)), leaf).detach().cpu()
    except AttributeError:
        return False
    return weight.shape == tensor.shape and torch.allclose(weight.float(), tensor.float(), rtol=0.01, atol=1e-6)


def find_checkpoint_names(model: PreTrainedModel) -> dict[str, str]:
    """Return the checkpoint's name for each module whose name differs, because `model` is only its text model."""
    name = model.name_or_path
    try:
        config = AutoConfig.from_pretrained(name, local_files_only=True, trust_remote_code=False) if name else None
    except (OSError, ValueError):
        # The model was built from a config, or by code that is not part of transformers.
        return {}
    if config is None or not config.architectures or config.get_text_config() is config:
        return {}
    architecture = getattr(transformers, config.architectures[0], type(model))
    if isinstance(model, architecture):
        return {}
    with torch.device("meta"):
        composite = architecture(config)
    own_prefix, prefix = (_get_decoder_name(candidate) for candidate in (model, composite))
    return {f"{own_prefix}.{name}": f"{prefix}.{name}" for name, _ in model.get_decoder().named_modules() if name}


def _get_decoder_name(model: PreTrainedModel) -> str:
    decoder = model.get_decoder()
    # Llama 4's decoder is a causal LM, which has a decoder of its own.
    decoder = decoder.get_decoder() if isinstance(decoder, PreTrainedModel) else decoder
    return next(name for name, module in model.named_modules() if module is decoder)
