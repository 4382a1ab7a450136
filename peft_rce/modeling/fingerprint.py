"""Identifies the base model. A quantized copy must match and a fine-tuned one must not, which rules out a hash."""

from collections.abc import Collection

from torch import Tensor, distributed

from ..concepts.serialization import Fingerprint
from .decoder import Decoder
from .upstream import is_fsdp_enabled

_SAMPLE_SIZE = 32


def compute_fingerprint(decoder: Decoder, adapter_names: Collection[str]) -> Fingerprint:
    """Return samples of the embeddings and of three layers, except for quantized, offloaded and adapter weights."""
    if is_fsdp_enabled() and distributed.get_rank() > 0:
        # When FSDP saves memory in loading, only the first rank has the weights yet.
        return {}
    modules = {"embeddings": decoder.model.get_input_embeddings()}
    modules |= {str(index): decoder.layers[index] for index in (0, len(decoder.layers) // 2, len(decoder.layers) - 1)}
    samples = {}
    for prefix, module in modules.items():
        for name, weight in module.named_parameters():
            parts = [part for part in name.split(".") if part not in ("base_layer", "original_module")]
            is_plain = type(weight.data) is Tensor and weight.is_floating_point() and weight.element_size() > 1
            if is_plain and not weight.is_meta and not set(parts) & set(adapter_names):
                # The first rows of the embeddings do not move when tokens are added.
                values = weight.detach()[:8] if prefix == "embeddings" else weight.detach()
                sample = values.flatten()[:: max(values.numel() // _SAMPLE_SIZE - 1, 1)][:_SAMPLE_SIZE]
                kind = "vector" if weight.ndim == 1 else "matrix"
                samples[f"{kind} {prefix}.{'.'.join(parts)}"] = [float(f"{x:.5g}") for x in sample.tolist()]
    return samples
