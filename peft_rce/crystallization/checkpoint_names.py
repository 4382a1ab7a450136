"""Module names in the checkpoint's own architecture, of which `AutoModelForCausalLM` may load only the text model."""

import torch
import transformers
from transformers import AutoConfig, PreTrainedModel


def find_checkpoint_names(model: PreTrainedModel) -> dict[str, str]:
    """Return the checkpoint's name for each module of the decoder whose name in `model` differs from it."""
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
