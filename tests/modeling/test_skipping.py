"""The pass without the candidate starts from the states of the training pass, and gives the same gain."""

import pytest
import torch

from peft_rce.modeling.runner import DecoderRunner
from tests.learning import create_rce_model, train_task


def train_second_concept(name):
    model, calls = train_task(create_rce_model(name), 0, 4), []
    with next(model.concepts.runner.decoder.layers[0].children()).register_forward_hook(lambda *_: calls.append(1)):
        *_, concept = train_task(model, 1, 8).concepts
    return concept, len(calls)


@pytest.mark.parametrize(("name", "skips"), [("llama", True), ("mamba", True), ("bloom", False)])
def test_skipping_lower_layers_does_not_change_the_loss_reduction(name, skips, monkeypatch):
    optimized, optimized_count = train_second_concept(name)
    monkeypatch.setattr(DecoderRunner, "can_start_from", lambda self, layers: False)
    reference, reference_count = train_second_concept(name)
    assert optimized.gain == reference.gain != 0
    assert torch.equal(optimized.edit.write, reference.edit.write)
    assert (optimized_count < reference_count) == skips
