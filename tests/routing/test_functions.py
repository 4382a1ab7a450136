"""Seeded property tests of the router's tensor functions, against loops."""

import pytest
import torch
from torch.testing import assert_close

from peft_rce.routing.format_1 import SHRINKAGE, Covariance
from peft_rce.routing.holding import hold_routes
from peft_rce.routing.pooling import compute_running_sums
from peft_rce.routing.tokens import TokenBatch, TurnFormat, TurnMatcher
from peft_rce.utils.transfer import read_tensors


@pytest.fixture(autouse=True, params=range(4))
def _seed_torch(request):
    with torch.random.fork_rng():
        torch.manual_seed(request.param)
        yield


@pytest.mark.parametrize("split", [1, 7, 199])
def test_running_sums_equal_a_loop_however_the_tokens_are_split(split):
    values, pooled, reset = torch.randn(2, 200, 3), torch.rand(2, 200) < 0.8, torch.rand(2, 200) < 0.02
    total, expected = torch.zeros(2, 3), []
    for value, is_pooled, is_reset in zip(values.unbind(1), pooled.T[..., None], reset.T[..., None], strict=True):
        total = torch.where(is_pooled, 0.9 * total * ~is_reset + value, total * ~is_reset)
        expected.append(total)
    first = compute_running_sums(values[:, :split], 0.9, pooled[:, :split], reset[:, :split])
    second = compute_running_sums(values[:, split:], 0.9, pooled[:, split:], reset[:, split:], first[:, -1])
    assert_close(torch.cat([first, second], dim=1), torch.stack(expected, dim=1), atol=1e-4, rtol=0)


def test_held_routes_equal_a_loop():
    targets, holds = torch.randint(9, (1, 80)), torch.randint(1, 9, (1, 80))
    mask, releases = torch.rand(1, 80) < 0.9, torch.rand(1, 80) < 0.05
    accepts = (torch.rand(1, 80, 1) < 0.3) & mask[..., None]
    similarity, route, remaining, score, expected = torch.randint(4096, (1, 80)) / 4096, -1, 0, 0, []
    for index in range(80):
        remaining = 0 if releases[0, index] else remaining - int(mask[0, index])
        score -= int(mask[0, index]) / 256
        if accepts[0, index]:
            if remaining <= 0 or similarity[0, index] >= score:
                route, score = int(targets[0, index]), float(similarity[0, index])
            remaining = max(remaining, int(holds[0, index]))
        expected.append(route if remaining > 0 else -1)
    previous, actual = None, []
    for span in (slice(0, 31), slice(31, 32), slice(32, 80)):
        state = hold_routes(*(x[:, span] for x in (targets, holds, similarity, accepts, releases, mask)), previous)
        previous = state[:, -1].float()
        actual += torch.where(state[..., 1] > 0, state[..., 0], -1).flatten().tolist()
    assert actual == expected


def test_delimiters_are_found_across_calls():
    matcher = TurnMatcher.from_formats([TurnFormat((1, 2), (3, 1, 4), True)], [3], torch.device("cpu"))
    input_ids = torch.tensor([[1, 2, 9, 4, 3, 1, 4, 9, 3]])
    first, history = matcher.find_turns(TokenBatch.from_input_ids(input_ids[:, :5]))
    second, _ = matcher.find_turns(TokenBatch.from_input_ids(input_ids[:, 5:]), history[:, -1])
    found = [torch.cat(masks, dim=1)[0].nonzero().flatten().tolist() for masks in zip(first, second, strict=True)]
    assert found == [[1], [6], [1, 4, 5, 6, 8], [4, 8], []]


def test_covariance_solves_as_its_dense_matrix():
    factor, vectors = torch.randn(3, 8), torch.randn(2, 8)
    variance = factor.square().sum(0) + torch.rand(8)
    dense = factor.T @ factor + torch.diag((1 + SHRINKAGE) * variance - factor.square().sum(0))
    assert_close(Covariance(factor, variance).solve_linear(vectors) @ dense, vectors, atol=1e-4, rtol=0)


def test_tensors_are_read_back_unchanged():
    tensors = [torch.randint(2**62, (3, 2)), torch.zeros(0, 4), torch.randn(5), torch.randint(9, (1, 3)).int()]
    assert [array.tolist() for array in read_tensors(*tensors)] == [tensor.tolist() for tensor in tensors]
