"""Batches of sequences with similar lengths, which need little padding."""

from collections.abc import Sequence


def batch_by_length(
    lengths: Sequence[int], *, max_tokens: int, max_size: int | None = None, min_fill: float = 0.0
) -> list[list[int]]:
    """Group sequences into batches. The longest come first, so that an out-of-memory error is raised early.

    Args:
        lengths: The length of each sequence.
        max_tokens: The maximum number of tokens in a padded batch. A longer sequence is a batch of its own.
        max_size: The maximum number of sequences in a batch.
        min_fill: The minimum length of a sequence, as a fraction of the longest in its batch.

    Returns:
        The indices of the sequences in each batch.
    """
    batches: list[list[int]] = []
    max_length = 0
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        is_full = not batches or len(batches[-1]) == max_size or (len(batches[-1]) + 1) * max_length > max_tokens
        if is_full or lengths[index] < min_fill * max_length:
            batches.append([])
            max_length = lengths[index]
        batches[-1].append(index)
    return batches
