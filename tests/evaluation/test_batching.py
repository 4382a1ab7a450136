import random

import pytest

from peft_rce.utils.batching import batch_by_length


def test_the_longest_sequences_are_batched_first():
    assert batch_by_length([2, 9, 3, 5, 1, 4], max_tokens=10, max_size=2) == [[1], [3, 5], [2, 0], [4]]


@pytest.mark.parametrize("seed", range(5))
def test_batches_partition_the_sequences_within_every_limit(seed):
    rng = random.Random(seed)
    lengths = [rng.randint(1, 120) for _ in range(200)]
    batches = batch_by_length(lengths, max_tokens=100, max_size=6, min_fill=0.8)
    assert sorted(index for batch in batches for index in batch) == list(range(200))
    for batch_lengths in ([lengths[index] for index in batch] for batch in batches):
        assert len(batch_lengths) <= 6
        assert len(batch_lengths) == 1 or len(batch_lengths) * max(batch_lengths) <= 100
        assert min(batch_lengths) >= 0.8 * max(batch_lengths)
