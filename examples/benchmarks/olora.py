"""O-LoRA (Wang et al. 2023, arXiv 2310.14152), implemented from the paper.

Each task adds a LoRA, and the earlier ones stay frozen and active. A penalty keeps the new down projections orthogonal
to the earlier ones.
"""

import torch
from common import Benchmark, Rows
from peft import PeftModel
from peft.tuners.lora import LoraLayer

ORTHOGONALITY_WEIGHT = 0.5


def add_task(benchmark: Benchmark, model: PeftModel, rows: Rows, rate: float) -> PeftModel:
    """Train one more LoRA beside those of `model`."""
    earlier, name = list(model.peft_config), f"task_{len(model.peft_config)}"
    model.add_adapter(name, model.peft_config[earlier[0]])
    model.base_model.set_adapter([*earlier, name])
    for parameter_name, parameter in model.named_parameters():
        parameter.requires_grad_(f".{name}." in parameter_name)
    layers = [module for module in model.modules() if isinstance(module, LoraLayer)]
    frozen = [torch.cat([layer.lora_A[other].weight for other in earlier]) for layer in layers]

    def compute_penalty() -> torch.Tensor:
        products = (old @ layer.lora_A[name].weight.T for old, layer in zip(frozen, layers, strict=True))
        return ORTHOGONALITY_WEIGHT * torch.stack([product.square().sum() for product in products]).sum()

    return benchmark.train_model(model, rows, rate=rate, penalty=compute_penalty)
