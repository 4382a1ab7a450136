"""Stop sequences, sampling and the engine, without a server."""

import random

import pytest
import torch

from peft_rce.serving.decoding import StopFilter
from peft_rce.serving.engine import BatchingEngine
from peft_rce.serving.sampling import Sampler
from tests.tiny import create_tiny_model


def test_stop_filter_does_not_depend_on_token_boundaries():
    rng = random.Random(0)
    for _ in range(500):
        pieces, stops = (["".join(rng.choices("abc", k=rng.randint(1, 4))) for _ in range(n)] for n in (6, 2))
        text, stop_filter = "".join(pieces), StopFilter(stops)
        prefixes = (text[:end] for end in range(len(text) + 1))
        stopped = next((prefix for prefix in prefixes if prefix.endswith(tuple(stops))), None)
        expected = text if stopped is None else min((stopped.removesuffix(stop) for stop in stops), key=len)

        assert "".join(map(stop_filter.filter_text, pieces)) + stop_filter.withheld == expected


@pytest.mark.parametrize(
    ("options", "weights"),
    [({}, [5, 3, 2]), ({"temperature": 0.5}, [25, 9, 4]), ({"top_p": 0.7}, [5, 3, 0]), ({"top_k": 1}, [1, 0, 0])],
)
def test_samples_have_the_requested_distribution(options, weights):
    sampler = Sampler(**{"temperature": 1.0} | options, generator=torch.Generator().manual_seed(0))
    logits = torch.tensor([0.5, 0.3, 0.2]).log().repeat(1500, 1)

    for row in logits:
        sampler.perturb_logits(row, [])

    frequencies = logits.argmax(1).bincount(minlength=3) / len(logits)
    assert frequencies.tolist() == pytest.approx([weight / sum(weights) for weight in weights], abs=0.04)


def test_recurrent_model_is_rejected_by_name():
    with pytest.raises(ValueError, match="cannot run MambaForCausalLM with continuous batching"):
        BatchingEngine(create_tiny_model("mamba"))


def test_penalties_and_bias():
    logits = torch.zeros(4)

    Sampler(frequency_penalty=0.5, presence_penalty=2.0, logit_bias={3: 7.0}).perturb_logits(logits, [0, 1, 0])

    assert logits.tolist() == [-3.0, -2.5, 0.0, 7.0]
