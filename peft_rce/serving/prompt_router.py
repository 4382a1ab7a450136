"""The route of a prompt, from a model of which only the layers below the keys are loaded."""

import tempfile

import torch
from peft import get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

from ..concepts.confirmation import Confirmation
from ..concepts.forward import LibraryForward
from ..loading import get_default_device, get_default_dtype
from ..modeling.decoder import Decoder
from ..modeling.runner import DecoderRunner
from ..routing.tokens import TokenBatch
from ..tuner.config import RCEConfig
from ..tuner.model import find_layer
from ..utils.location import Location
from .versions import AdapterVersion


def load_lower_layers(base: Location, layer_count: int) -> DecoderRunner:
    """Return a runner for the model at `base`, in which the decoder layers from `layer_count` on have no weights."""
    with torch.device("meta"):
        meta_model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(base.name, revision=base.revision))
    decoder, device = Decoder.from_model(meta_model), get_default_device()
    dtype = get_default_dtype(device)
    device_map: dict[str, torch.device | str] = {}
    path = decoder.layers_name.split(".")
    for depth in range(len(path) + 1):
        prefix = ".".join(path[:depth])
        parent = meta_model.get_submodule(prefix)
        members = (
            *parent.named_children(),
            *parent.named_parameters(recurse=False),
            *parent.named_buffers(recurse=False),
        )
        device_map.pop(prefix, None)
        device_map |= {f"{prefix}.{name}".lstrip("."): device for name, _ in members}
    # An offloaded layer is read from the checkpoint when it runs, and these never run.
    device_map |= {f"{decoder.layers_name}.{index}": "disk" for index in range(layer_count, len(decoder.layers))}
    with tempfile.TemporaryDirectory() as directory:
        model = AutoModelForCausalLM.from_pretrained(
            base.name, revision=base.revision, dtype=dtype, device_map=device_map, offload_folder=directory
        )
    return find_layer(get_peft_model(model, RCEConfig(task_type="CAUSAL_LM")).eval())[1].runner


@torch.no_grad()
def route_prompt(
    runner: DecoderRunner, version: AdapterVersion, input_ids: list[int]
) -> tuple[int, list[float] | None]:
    """Return the entry of `Router.targets` for the last token, or -1, and the scores as in `RequestRouting`."""
    if (space := version.library.space) is None:
        return -1, None
    states = runner.compute_states([input_ids], [space.layer])[0][space.layer][None]
    batch = TokenBatch.from_input_ids(torch.tensor([input_ids], device=runner.device))
    forward = LibraryForward(
        version.library, batch, confirmation=Confirmation(version.strictness, runner.encode_prompts)
    )
    forward.match_keys(states, None)
    if forward.targets is None or (match := forward.match) is None:
        return -1, None
    return int(forward.targets[0, -1]), [float(match.similarity[0, -1]), float(match.confirmation[0, -1])]
