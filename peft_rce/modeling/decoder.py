"""The parts of a causal language model that RCE needs, found by structure rather than by architecture."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedConfig, PreTrainedModel

from ..routing.tokens import TokenBatch
from ..utils.transfer import upload_tensor

_UNSUPPORTED_COUNTS = (
    (("altup_num_inputs", "hc_count", "hc_mult"), 1, "it has several residual streams, and concepts edit one"),
    (("n_recurrent_loops", "loop_num_passes"), 2, "it runs some layers repeatedly, and concepts edit each once"),
)
_UNSUPPORTED_TYPES = {
    "gemma4_assistant": "it drafts tokens from the states of another model",
    "git": "its loss expects an image before the text",
    **dict.fromkeys(("musicgen_decoder", "musicgen_melody_decoder"), "it predicts several codebooks of audio"),
}
_OTHER_STATE_ARGUMENTS = {"mems", "past_buckets_states", "state"}


@dataclass(eq=False)
class Decoder:
    """A causal language model. `backbone` runs `layers`, and its `forward` takes `argument_names`."""

    model: PreTrainedModel
    backbone: nn.Module
    layers: nn.ModuleList
    layers_name: str
    argument_names: list[str]

    @classmethod
    def from_model(cls, model: nn.Module) -> "Decoder":
        """Return the decoder of a transformers model or its wrapper, or raise `ValueError` if it is unsupported."""
        # A `PeftModel` of another tuner may wrap it.
        inner: PreTrainedModel = next(
            (module for module in model.modules() if hasattr(type(module), "can_generate")), None
        )
        is_causal = inner is not None and inner.can_generate() and not inner.config.is_encoder_decoder
        if not is_causal or _is_bidirectional(inner) or inner.get_output_embeddings() is None:
            raise ValueError(
                "`model` must be a decoder-only model with an `lm_head`, as from `AutoModelForCausalLM`, "
                f"and {type(inner or model).__name__} is not one"
            )
        layer_count = getattr(inner.config.get_text_config(), "num_hidden_layers", None)
        decoder_modules = set(inner.get_decoder().modules())
        for name, module in model.named_modules():
            if isinstance(module, nn.ModuleList) and len(module) == layer_count and module in decoder_modules:
                backbone = model.get_submodule(name.rpartition(".")[0])
                decoder = cls(inner, backbone, module, name, list(inspect.signature(backbone.forward).parameters))
                if limitation := find_config_limitation(inner.config) or decoder._find_limitation():
                    raise ValueError(f"RCE does not support {type(inner).__name__}: {limitation}")
                return decoder
        raise ValueError(f"RCE does not support {type(inner).__name__}: its decoder layers are not in one list")

    @cached_property
    def config(self) -> PreTrainedConfig:
        return self.model.config.get_text_config()

    def _find_limitation(self) -> str | None:
        if not {"input_ids", "inputs_embeds"}.intersection(self.argument_names):
            return "the module that runs its layers receives no tokens"
        if _OTHER_STATE_ARGUMENTS.intersection(self.argument_names) or self.config.model_type == "xlstm":
            return "it does not keep its state in a `Cache`, so the router's state would be lost in decoding"
        return None

    def recover_input_ids(self, batch: TokenBatch, inputs_embeds: Tensor, token_ids: list[int]) -> TokenBatch:
        """Return `batch` in which each unknown token whose embedding is that of one of `token_ids` has that id."""
        if not token_ids:
            return batch
        ids = upload_tensor(token_ids, inputs_embeds.device)
        embeddings = self.model.get_input_embeddings()(ids).detach().to(inputs_embeds.device)
        actual, known = (functional.normalize(x.detach().float(), dim=-1) for x in (inputs_embeds, embeddings))
        distance, index = torch.cdist(actual, known[None]).min(-1)
        return batch._replace(input_ids=ids[index].where((batch.input_ids < 0) & (distance < 0.02), batch.input_ids))

    def get_parameters_below(self, layer: int) -> Iterator[nn.Parameter]:
        """Return the parameters that determine the input of decoder layer `layer`."""
        embeddings = takewhile(lambda child: child is not self.layers, self.backbone.children())
        return (parameter for module in (*embeddings, *self.layers[:layer]) for parameter in module.parameters())


def find_config_limitation(config: PreTrainedConfig) -> str | None:
    """Return why RCE does not support the model that `config` describes, if its fields show that."""
    model_type, config = config.model_type, config.get_text_config(decoder=True)
    for names, minimum, limitation in _UNSUPPORTED_COUNTS:
        if any(isinstance(count := getattr(config, name, None), int) and count >= minimum for name in names):
            return limitation
    if getattr(config, "cross_attention_layers", None):
        return "it skips some of its layers for text, and concepts read and edit fixed layers"
    return _UNSUPPORTED_TYPES.get(model_type) or _UNSUPPORTED_TYPES.get(config.model_type)


@contextmanager
def replace_module_forwards(forwards: Mapping[nn.Module, Callable[..., object]]) -> Iterator[None]:
    """Replace the `forward` of some modules inside the block."""
    # Offloading sets `forward` on the instance, and that must be restored.
    originals = {module: vars(module).get("forward") for module in forwards}
    for module, forward in forwards.items():
        vars(module)["forward"] = forward
    try:
        yield
    finally:
        for module, original in originals.items():
            if original is None:
                del vars(module)["forward"]
            else:
                vars(module)["forward"] = original


def _is_bidirectional(model: PreTrainedModel) -> bool:
    """Detect an encoder such as BERT under an `lm_head`. GPT-NeoX is causal, although its `is_decoder` is false."""
    is_causal = any(getattr(module, "is_causal", False) for module in model.modules())
    return not getattr(model.config, "is_decoder", True) and not is_causal
