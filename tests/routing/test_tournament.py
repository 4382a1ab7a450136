"""Seeded property tests of the choice among tasks."""

import pytest
import torch
from torch.nn.functional import normalize

from peft_rce.routing.features import PooledFeatures, Requests
from peft_rce.routing.keys import RoutingKeys, Trigger
from peft_rce.routing.tournament import Stage, Tournament

SIZE, REQUEST_COUNT = 6, 200


def sample_vectors(count):
    """Return unit vectors that are similar enough for every pair of stages to be rivals."""
    return normalize(torch.randn(count, SIZE) + 2)


def create_stage(index, has_balanced):
    keys = RoutingKeys.from_columns(
        sample_vectors(1),
        prefix=torch.ones(1, 1),
        balanced=sample_vectors(1) * has_balanced,
        trigger=torch.tensor([Trigger.ANYWHERE]),
    )
    return Stage(keys, torch.tensor([index]), torch.zeros(0, SIZE + 1), torch.zeros(0, SIZE + 1))


def choose_stages(stages, features):
    requests = Requests(features, torch.zeros(REQUEST_COUNT, dtype=torch.bool))
    return Tournament.from_stages(stages, torch.device("cpu")).match_keys(requests).key_index


@pytest.fixture(params=range(3))
def features(request):
    with torch.random.fork_rng():
        torch.manual_seed(request.param)
        features = PooledFeatures._make(torch.ones(REQUEST_COUNT, 1) for _ in PooledFeatures._fields)
        yield features._replace(content=sample_vectors(REQUEST_COUNT), balanced=sample_vectors(REQUEST_COUNT))


@pytest.mark.parametrize("has_balanced", [(True, True), (False, True), (True, False), (False, False)])
def test_balanced_decides_unless_a_key_lacks_it(features, has_balanced):
    stages, name = (
        [create_stage(*pair) for pair in enumerate(has_balanced)],
        "balanced" if all(has_balanced) else "content",
    )
    first, second = (getattr(features, name) @ getattr(stage.keys, name)[0].float() for stage in stages)
    is_clear = (first - second).abs() > 2e-3
    assert torch.equal(choose_stages(stages, features)[is_clear], (second > first).long()[is_clear])


def test_a_stage_of_format_2_does_not_change_the_choice_between_older_stages(features):
    stages = [create_stage(index, index < 2) for index in range(3)]
    before, after = choose_stages(stages[:2], features), choose_stages(stages, features)
    assert (after < 2).any() and torch.equal(after[after < 2], before[after < 2])
